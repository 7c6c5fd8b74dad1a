"""Intervals, summaries, selections and standard errors."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from oracle import exhaustive, thorough
from scipy import optimize, stats

import ebjax as eb

F = eb.families
SCHOOLS = eb.NormalData([28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18])


def effects(rng, shape, size):
    return {
        "normal": rng.normal(size=size),
        "noise": np.zeros(size),
        "sparse": 3 * rng.normal(size=size) * (rng.random(size) < 0.1),
    }[shape]


def normal_data(rng, theta, **options):
    se = np.exp(0.3 * rng.normal(size=len(theta)))
    return eb.NormalData(rng.normal(theta, se), se, **options)


def covered(ends, theta):
    return (ends[0] <= theta) & (theta <= ends[1])


@pytest.mark.parametrize(
    "family", [None, F.Normal(), F.NPMLE()], ids=["default", "Normal", "NPMLE"]
)
@pytest.mark.parametrize("shape", ["normal", "noise", "sparse"])
def test_intervals_cover_with_twenty_units(family, shape):
    rng, hits = np.random.default_rng(0), []
    for _ in range(40):
        theta = effects(rng, shape, 20)
        data = normal_data(rng, theta)
        hits.append(covered(eb.fit(data, family).interval(data), theta))
    assert np.mean(hits) >= 0.9


def laplace(theta, x):
    return -jnp.abs(x - theta) - jnp.log(2.0)


@pytest.mark.parametrize(
    "model",
    [
        "poisson",
        *(thorough(m) for m in ["binomial", "variance", "student"]),
        exhaustive("custom"),
    ],
)
def test_other_models_cover_and_select(model):
    samples = [other_model(model, np.random.default_rng(seed)) for seed in range(3)]
    family = F.NPMLE(np.linspace(-2, 8, 50) if model == "custom" else None)
    fit, errors = eb.fit(samples[0][0], family), []
    for data, theta in samples:
        table, chosen = fit.summary(data), fit.select(data, above=theta.min())
        assert covered((table["lower"], table["upper"]), theta).mean() >= 0.94
        assert ("lfsr" in table) == (model == "student")
        assert chosen[theta > theta.min()].mean() > 0.7
        errors.append((theta[chosen] == theta.min()).mean())
    assert np.mean(errors) < 0.13


def other_model(model, rng):
    theta = np.where(rng.random(2000) < 0.7, 0.2, 0.8)
    theta *= 6 if model in ("student", "custom") else 1
    data = {
        "poisson": lambda: eb.PoissonData(rng.poisson(20 * theta), 20),
        "binomial": lambda: eb.BinomialData(rng.binomial(12, theta), 12),
        "variance": lambda: eb.VarianceData(theta * rng.chisquare(12, 2000) / 12, 12),
        "student": lambda: eb.StudentData(theta + rng.standard_t(4, 2000), 1, 4),
        "custom": lambda: eb.CustomData(laplace, rng.laplace(theta)),
    }[model]()
    return data, theta


def test_a_collapsed_prior_still_gives_wide_intervals_and_no_sure_discovery(x64):
    fit = eb.fit(SCHOOLS, F.Normal())
    table = fit.summary(SCHOOLS)
    assert list(table) == ["mean", "sd", "lower", "upper", "lfsr", "svalue"]
    assert pd.DataFrame(table).shape == pl.DataFrame(table).shape == (8, 6)
    np.testing.assert_array_equal([table["lower"], table["upper"]], fit.interval(SCHOOLS))
    # Gelman et al., Bayesian Data Analysis, table 5.3, from flat priors on the mean and sd.
    np.testing.assert_allclose(table["lower"], [-2, -5, -11, -6, -9, -7, -1, -6], atol=4)
    np.testing.assert_allclose(table["upper"], [31, 20, 19, 21, 16, 19, 26, 33], atol=7)
    assert not fit.select(SCHOOLS, above=0, fdr=0.01).any()
    assert "scale           0 (on its boundary)" in str(fit) and "Normal prior" in str(fit)


def test_an_outlier_gets_its_own_interval_and_an_omitted_row_the_priors():
    rng = np.random.default_rng(2)
    fit = eb.fit(normal_data(rng, effects(rng, "normal", 500)), F.Normal())
    new = eb.NormalData([40.0, np.nan, 1.0], [1.0, 1.0, 0.0], missing="omit")
    lower, upper = fit.interval(new, [0.95, 0.95, 0.5])
    np.testing.assert_allclose([lower[0], upper[0]], stats.norm.interval(0.95, 40), atol=0.2)
    assert 0.99 < (upper[1] - lower[1]) / (3.92 * fit.prior.scale) < 1.25
    assert lower[2] == upper[2] == 1
    np.testing.assert_array_equal(fit.select(new, above=0, fdr=0.6), [True, False, True])


@pytest.mark.parametrize("family", [F.Normal(), F.NPMLE()], ids=["Normal", "NPMLE"])
@pytest.mark.parametrize("shape", ["normal", "sparse"])
def test_selections_are_safe_and_near_the_oracle(family, shape):
    rng = np.random.default_rng(3)
    data = normal_data(rng, effects(rng, shape, 10_000))
    share, scale = (1.0, 1.0) if shape == "normal" else (0.1, 3.0)
    kept = scale**2 / (scale**2 + data.se**2)
    slab = share * stats.norm.pdf(data.x, 0, np.hypot(scale, data.se))
    slab /= slab + (1 - share) * stats.norm.pdf(data.x, 0, data.se)

    def beyond(t, side=1):
        return slab * stats.norm.sf(t, side * kept * data.x, kept**0.5 * data.se)

    fit, margin = eb.fit(data, family), {"margin": 0} if shape == "normal" else {}
    for chosen, right in [
        (fit.select(data, above=0, **margin), beyond(0)),
        (fit.select(data, below=-0.5, **margin), beyond(0.5, -1)),
        (fit.select(data, above=0.5, below=-0.5, **margin), beyond(0.5) + beyond(0.5, -1)),
        (fit.summary(data, **margin)["svalue"] <= 0.1, np.maximum(beyond(0), beyond(0, -1))),
    ]:
        best = np.cumsum(np.sort(right)[::-1])
        assert 1 - right[chosen].mean() < 0.12
        assert right[chosen].sum() > 0.8 * best[best >= 0.9 * np.arange(1, 10_001)].max()


def test_pure_noise_gives_no_discovery():
    rng, found = np.random.default_rng(4), 0
    for size in [20, 200, 2000] * 4:
        data = normal_data(rng, np.zeros(size))
        fit = eb.fit(data)
        found += fit.select(data, above=0).any() or (fit.summary(data)["svalue"] <= 0.1).any()
    assert found <= 1


def test_decisions_follow_weights_order_and_scale():
    rng = np.random.default_rng(5)
    data, counts = normal_data(rng, effects(rng, "sparse", 100)), rng.integers(1, 4, 100)
    weighted = eb.NormalData(data.x, data.se, weights=counts)
    rows = rng.permutation(np.repeat(np.arange(100), counts))
    moved = eb.NormalData(1e-3 * data.x[rows], 1e-3 * data.se[rows])
    first = eb.fit(weighted, F.Normal()).summary(weighted)
    second = eb.fit(moved, F.Normal()).summary(moved)
    np.testing.assert_allclose(first["lower"][rows], second["lower"] * 1e3, atol=1e-5)
    np.testing.assert_allclose(first["svalue"][rows], second["svalue"], atol=2e-3)
    means = [second["lfsr"][second["lfsr"] <= rate].mean() for rate in second["lfsr"]]
    np.testing.assert_allclose(second["svalue"], means)


@pytest.mark.thorough
def test_covariates_sharpen_a_selection():
    rng = np.random.default_rng(6)
    z = rng.normal(size=5000)
    theta = z + 0.4 * rng.normal(size=5000)
    data = normal_data(rng, theta, covariates=z)
    chosen = eb.fit(data, F.Normal(loc=eb.Linear())).select(data, above=0.5)
    assert (theta[chosen] <= 0.5).mean() < 0.115
    assert chosen.sum() > 1.5 * eb.fit(data, F.Normal()).select(data, above=0.5).sum()


@pytest.mark.thorough
def test_intervals_under_jit_and_grad():
    def length(x):
        data = eb.NormalData(x, SCHOOLS.se / 3)
        lower, upper = eb.fit(data, F.Normal()).interval(data)
        return (upper - lower).sum()

    value, slope = jax.jit(jax.value_and_grad(length))(jnp.asarray(SCHOOLS.x))
    np.testing.assert_allclose(value, length(SCHOOLS.x), rtol=1e-5)
    np.testing.assert_allclose(slope, optimize.approx_fprime(SCHOOLS.x, length, 1e-5), atol=1e-4)


def test_standard_errors_match_finite_differences():
    rng = np.random.default_rng(7)
    counts = rng.poisson(rng.gamma(3, 2, 200))
    fit = eb.fit(eb.PoissonData(counts), F.Gamma())

    def minus_total(at):
        return -stats.nbinom.logpmf(counts, at[1], at[1] / (at[0] + at[1])).sum()

    at = np.array([fit.parameters["mean"], fit.parameters["shape"]])
    steps = 1e-4 * np.eye(2)
    hessian = [
        [
            sum(s * t * minus_total(at + s * a + t * b) for s in (1, -1) for t in (1, -1))
            for a in steps
        ]
        for b in steps
    ]
    errors = fit.standard_errors()
    expected = np.diag(np.linalg.inv(np.array(hessian) / 4e-8)) ** 0.5
    np.testing.assert_allclose([errors["mean"], errors["shape"]], expected, rtol=1e-4)


def test_bad_requests():
    fit, counts = eb.fit(SCHOOLS), eb.PoissonData([1, 5, 9])
    bare = jax.tree.map(np.asarray, eb.fit(SCHOOLS, F.Normal()))
    for call, message in [
        (lambda: fit.select(SCHOOLS), "needs a threshold"),
        (lambda: fit.select(SCHOOLS, above=0, fdr=10), "fdr must be"),
        (lambda: fit.select(SCHOOLS, above=np.nan), "above is nan"),
        (lambda: fit.select(SCHOOLS, below=[0, 1]), "below has shape"),
        (lambda: fit.interval(SCHOOLS, 95), "level"),
        (lambda: eb.fit(counts).select(counts, above=-1), "above is -1.0, outside"),
        (lambda: fit.summary(SCHOOLS, margin=-1), "margin must be"),
        (lambda: bare.select(SCHOOLS, above=0), r"fit again, and pass fit.detached\(\)"),
        (fit.standard_errors, "mixture weights"),
        (bare.standard_errors, "need the fitted data"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.thorough
@pytest.mark.parametrize("family", [F.Normal(), F.NPMLE()], ids=["Normal", "NPMLE"])
def test_vector_intervals_cover_each_coordinate(family):
    rng = np.random.default_rng(8)
    theta = effects(rng, "sparse", 600)[:, None] * [1, 0.5] + [0, 1] * rng.normal(size=(600, 1))
    data = eb.MultivariateNormalData(rng.normal(theta), se=1.0)
    fit = eb.fit(data, family)
    table = pd.DataFrame(fit.summary(data))
    assert covered(fit.interval(data), theta).mean(axis=0).min() > 0.93
    assert (table.upper_1 - table.lower_1).mean() < 0.9 * 3.92


def test_an_interval_does_not_depend_on_the_other_units_asked_about():
    rng = np.random.default_rng(9)
    data = normal_data(rng, rng.normal(size=50), covariates=rng.normal(size=(50, 2)))
    fit = eb.fit(data, F.Normal(eb.Linear()))
    ends = [fit.interval(next(data.batches(size)))[0][0] for size in (1, 2, 50)]
    np.testing.assert_allclose(ends, ends[0], rtol=1e-12)


@pytest.mark.parametrize("family", [None, F.Normal()], ids=["default", "Normal"])
def test_every_column_comes_from_one_posterior(family):
    rng = np.random.default_rng(10)
    data = normal_data(rng, rng.standard_t(5, 300))
    fit = eb.fit(data, family)
    post, table = eb.posterior(fit.predictive, data), fit.summary(data, 0.9, margin=0)
    expected = post.mean(), post.sd(), *post.interval(0.9), post.lfsr(), post.svalue()
    np.testing.assert_allclose(list(table.values()), expected, rtol=1e-9)
    for claim, error in [
        ({"above": 1}, post.cdf(1)),
        ({"below": 1}, post.sf(1)),
        ({"above": -1, "below": 1}, post.cdf(-1) + post.sf(1)),
        ({"above": 1, "below": -1}, post.cdf(1) - post.cdf(-1)),
        ({"above": 0, "below": 0}, post.lfsr()),
    ]:
        exact, usual = (fit.summary(data, margin=m, **claim)["error_rate"] for m in (0, 0.5))
        np.testing.assert_allclose(exact, error, atol=1e-12)
        assert (usual >= exact - 1e-12).all()
        running = np.cumsum(np.sort(usual)) / np.arange(1, 301)
        assert fit.select(data, **claim).sum() == (running <= 0.1).sum()
    np.testing.assert_array_equal(eb.expected_ranks(fit, data), eb.expected_ranks(post.prior, data))


def test_a_named_family_gives_way_only_when_it_is_rejected():
    rng = np.random.default_rng(11)
    right, wrong = (normal_data(rng, effects(rng, shape, 2000)) for shape in ("normal", "sparse"))
    fit = eb.fit(right, F.Normal())
    assert fit.predictive.share == 0 and "from this family" in str(fit)
    assert np.std(np.subtract(fit.interval(right), fit.posterior(right).interval())) < 0.01
    fit = eb.fit(wrong, F.Normal())
    assert fit.predictive.share == 1 and "the data reject this family" in str(fit)
    np.testing.assert_allclose(fit.interval(wrong), eb.fit(wrong).interval(wrong), atol=1e-8)


def test_a_spike_familys_rates_are_never_below_its_own():
    rng = np.random.default_rng(12)
    data = normal_data(rng, effects(rng, "sparse", 500))
    fit = eb.fit(data, F.PointNormal(loc=0))
    post = fit.posterior(data)
    for margin in 0, 0.5:
        table = fit.summary(data, margin=margin)
        for name in "lfsr", "lfdr":
            assert (table[name] >= getattr(post, name)() - 1e-12).all()
        for name in "svalue", "qvalue":
            assert (np.sort(table[name]) >= np.sort(getattr(post, name)()) - 1e-12).all()
    np.testing.assert_array_equal(fit.select(data, above=0, below=0), table["qvalue"] <= 0.1)


def test_leverage_widens_an_extrapolation():
    z = np.tile(np.arange(6.0), 50)
    data = eb.NormalData(np.random.default_rng(13).normal(1 + z, 1.2), covariates=z)
    fit = eb.fit(data, F.Normal(eb.Linear()))
    sds = fit.summary(eb.NormalData([0, 0], np.inf, covariates=[2.5, 100]))["sd"]
    # The least-squares line's variance, with the prior's.
    signal, leverage = fit.parameters["scale"] ** 2, (1 + np.array([0, 97.5**2]) / z.var()) / 300
    np.testing.assert_allclose(sds, np.sqrt(signal + (signal + 1) * leverage), rtol=0.1)


@pytest.mark.parametrize("family", [None, F.Normal()], ids=["default", "Normal"])
def test_a_stored_or_copied_fit_answers_as_the_original(family, tmp_path):
    x = np.random.default_rng(14).normal(size=2000)
    fit, largest = eb.fit(eb.NormalData(x), family), eb.NormalData(np.sort(x)[-50:])
    eb.save(tmp_path / "fit.json", fit)
    copies = [eb.load(tmp_path / "fit.json"), pickle.loads(pickle.dumps(fit)), copy.deepcopy(fit)]
    for other in [*copies, jax.tree.map(np.array, fit.detached())]:
        assert not other.select(largest, above=0).any()
        np.testing.assert_equal(other.summary(largest), fit.summary(largest))
    assert len(pickle.dumps(fit)) < x.nbytes / 2


def log_rate(theta, count):
    return count * theta - jnp.exp(theta)


@pytest.mark.thorough
def test_a_one_sided_custom_likelihood_gets_a_bounded_interval():
    rng = np.random.default_rng(15)
    fit = eb.fit(eb.CustomData(log_rate, rng.poisson(rng.lognormal(size=300))), F.Normal())
    grid = np.linspace(-8, 8, 4001)
    mass = np.cumsum(stats.norm.pdf(grid) * np.exp(-np.exp(grid)))
    expected = np.interp([0.025, 0.975], mass / mass[-1], grid)
    np.testing.assert_allclose(
        np.ravel(fit.interval(eb.CustomData(log_rate, [0]))), expected, atol=0.4
    )


@pytest.mark.thorough
def test_summaries_and_selections_under_jit():
    rng = np.random.default_rng(16)
    data = normal_data(rng, effects(rng, "sparse", 200))
    fit = eb.fit(data, F.PointNormal(loc=0)).detached()

    def answers(fit, data, above):
        return fit.summary(data, above=above), fit.select(data, above=above)

    found, expected = jax.jit(answers)(fit, data, 1.0), answers(fit, data, 1.0)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_repeated_counts_get_the_answers_of_single_ones():
    rng = np.random.default_rng(17)
    data = eb.PoissonData(rng.poisson(rng.gamma(2, 2, 3000)), rng.choice([0, 1, 1.5], 3000) + 0.5)
    fit = eb.fit(data)
    whole, few = fit.summary(data, above=3), fit.summary(next(data.batches(50)), above=3)
    np.testing.assert_allclose([column[:50] for column in whole.values()], list(few.values()))


@pytest.mark.parametrize("family", [F.Normal(), F.NPMLE()], ids=["Normal", "NPMLE"])
def test_a_fit_without_its_data_still_covers(family):
    rng = np.random.default_rng(18)
    for shape in "normal", "noise", "sparse":
        theta = effects(rng, shape, 1000)
        data = normal_data(rng, theta)
        bare = jax.tree.map(np.asarray, eb.fit(data, family))
        assert covered(bare.interval(data), theta).mean() > 0.93 and "intervals only" in str(bare)
