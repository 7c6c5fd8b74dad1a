"""The default family: the inputs on which a default can fail, invariances and transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import exhaustive, thorough
from scipy import special, stats

import ebjax as eb

F = eb.families


def means(data, family=None):
    return eb.fit(data, family).posterior(data).mean()


def covered(ends, theta):
    return (ends[0] <= theta) & (theta <= ends[1])


def sparse(rng, size):
    return 3 * rng.normal(size=size) * (rng.random(size) < 0.1)


def draw(model, rng, size, spread=0.5):
    """Data with skewed effects, and their θ."""
    u, precision = spread * (rng.gamma(2, 1, size) - 2), rng.lognormal(2, 0.7, size)
    trials, theta = np.ceil(3 * precision), np.exp(u / 2)
    return {
        "normal": lambda: (eb.NormalData(rng.normal(u, precision**-0.5), precision**-0.5), u),
        "poisson": lambda: (eb.PoissonData(rng.poisson(theta * precision), precision), theta),
        "binomial": lambda: (
            eb.BinomialData(rng.binomial(trials.astype(int), special.expit(u)), trials),
            special.expit(u),
        ),
        "variance": lambda: (
            eb.VarianceData(theta * rng.chisquare(trials) / trials, trials),
            theta,
        ),
        "student": lambda: (eb.StudentData(u + 0.4 * rng.standard_t(5, size), 0.4, 5), u),
    }[model]()


@pytest.mark.parametrize(
    ("model", "size"),
    [
        *((model, size) for model in ("normal", "poisson") for size in (1000, 5000)),
        *(thorough(model, size) for model in ("binomial", "variance") for size in (1000, 5000)),
        thorough("student", 1000),
        exhaustive("student", 5000),
    ],
)
def test_it_is_as_good_as_the_npmle_and_covers(model, size):
    data, theta = draw(model, np.random.default_rng(0), size)
    fit = eb.fit(data)
    assert (fit.family, fit.status) == ("Adaptive", eb.Status.OK) and fit.predictive is fit.prior
    assert_allclose(fit.log_likelihood, eb.marginal_log_prob(fit.prior, data).sum())
    errors = [np.mean((means(data, family) - theta) ** 2) for family in (None, F.NPMLE())]
    assert errors[0] < 1.02 * errors[1]
    for level in 0.5, 0.95:
        assert covered(fit.interval(data, level), theta).mean() == pytest.approx(level, abs=0.05)


def test_a_normal_prior_gets_the_closed_form(x64):
    rng = np.random.default_rng(1)
    x = rng.normal(3, 5**0.5, 20_000)
    found = means(eb.NormalData(jnp.asarray(x)))
    assert found.dtype == jnp.asarray(x).dtype
    assert np.std(found - (x.mean() + (1 - 1 / x.var()) * (x - x.mean()))) < 0.02


def test_a_diffuse_prior_does_no_harm():
    rng, errors = np.random.default_rng(2), np.zeros(2)
    for _ in range(20):
        theta = rng.normal(1, 20, 100)
        data = eb.NormalData(rng.normal(theta))
        errors += [((estimate - theta) ** 2).sum() for estimate in (means(data), data.x)]
    assert errors[0] < 1.02 * errors[1]


def test_new_units_that_are_precise_or_far_out():
    rng = np.random.default_rng(3)
    for theta, x, se, mean in (
        (rng.normal(size=500), 1, 0.1, 0.99),
        (rng.standard_t(2.5, 3000), 4, 0.3, 3.92),
    ):
        row = eb.fit(eb.NormalData(rng.normal(theta))).summary(eb.NormalData([x], se))
        assert_allclose(row["mean"], mean, atol=0.2 * se)
        assert_allclose(row["sd"], se, rtol=0.1)
        assert covered((row["lower"], row["upper"]), row["mean"])


@pytest.mark.parametrize("kind", [eb.PoissonData, thorough(eb.BinomialData)])
def test_counts_that_are_all_zero(kind):
    table = eb.fit(kind(np.zeros(200), 20)).summary(kind([5, 0], 20))
    assert 0.15 < table["mean"][0] < 0.26 and table["upper"][0] > 0.33
    # No events in 4,000 trials leave rates of about 3 / 4,000 plausible.
    assert 1e-4 < table["upper"][1] < 3e-3


@pytest.mark.thorough
@pytest.mark.parametrize("family", [None, F.Beta()], ids=["default", "Beta"])
def test_rare_rates_with_very_unequal_trials(family):
    rng = np.random.default_rng(4)
    trials = np.minimum(np.ceil(rng.pareto(0.5, 100_000)), 1e9).astype(int)
    data = eb.BinomialData(rng.binomial(trials, rng.beta(4, 8000, 100_000)), trials)
    upper = eb.fit(data, family).interval(eb.BinomialData([1], 100))[1]
    assert_allclose(upper, stats.beta.ppf(0.975, 5, 8099), rtol=0.2)


@pytest.mark.thorough
def test_click_rates_with_trials_from_one_to_a_hundred_million():
    rng = np.random.default_rng(5)
    trials = np.ceil(10 ** rng.uniform(0, 8, 10**6)).astype(int)
    data = eb.BinomialData(rng.binomial(trials, rng.beta(4, 200, 10**6)), trials)
    fit = eb.fit(data)
    truth = stats.betabinom.logpmf(data.successes, trials, 4, 200).sum()
    assert (
        fit.converged
        and (truth - fit.log_likelihood) / 10**6 < 1e-3
        and len(fit.prior.weights) <= 32
    )


def test_the_top_units_are_covered():
    rng, hits = np.random.default_rng(6), []
    for _ in range(60):
        theta, se = rng.normal(size=100), rng.lognormal(0, 0.5, 100)
        data = eb.NormalData(rng.normal(theta, se), se)
        table = eb.fit(data).summary(data)
        top = table["mean"].argmax()
        # The true posterior's probability of the interval.
        kept = 1 / (1 + se[top] ** 2)
        ends = table["lower"][top], table["upper"][top]
        hits += [np.diff(stats.norm.cdf(ends, kept * data.x[top], kept**0.5 * se[top]))]
    assert np.mean(hits) > 0.91


def test_a_common_offset_makes_no_discoveries():
    data = eb.NormalData(np.random.default_rng(0).normal(0.2, 1, 12625))
    fit = eb.fit(data)
    assert (fit.summary(data)["svalue"] < 0.05).sum() < 10
    assert (fit.summary(data, margin=0)["svalue"] < 0.05).mean() > 0.5


@pytest.mark.parametrize(
    "family", [None, F.ScaleMixture(loc=0, null_weight=10)], ids=["default", "ScaleMixture"]
)
def test_shuffled_labels_on_correlated_probes_make_few_discoveries(family):
    rng, found = np.random.default_rng(7), []
    # Each array has an offset and shares factors among its probes, as real ones do.
    loadings = np.c_[np.full(6000, 0.2), 0.2 * rng.normal(size=(6000, 4))]
    values = loadings @ rng.normal(size=(5, 80)) + rng.normal(size=(6000, 80))
    for _ in range(8):
        first, second = np.split(values[:, rng.permutation(80)], 2, axis=1)
        se = np.sqrt((first.var(axis=1, ddof=1) + second.var(axis=1, ddof=1)) / 40)
        data = eb.NormalData(first.mean(axis=1) - second.mean(axis=1), se)
        found.append((eb.fit(data, family).summary(data)["svalue"] < 0.05).sum())
    assert np.median(found) < 10 and max(found) < 300


@pytest.mark.parametrize("true_se", [1.04, 1.1])
def test_understated_errors_keep_the_error_rate(true_se):
    rng = np.random.default_rng(8)
    theta = sparse(rng, 50_000)
    data = eb.NormalData(rng.normal(theta, true_se))
    chosen = eb.fit(data).select(data, above=0)
    assert chosen.sum() > 700 and (theta[chosen] <= 0).mean() < 0.12


def test_understated_errors_keep_it_with_a_thousand_units():
    rng, errors = np.random.default_rng(8), []
    for _ in range(30):
        theta = sparse(rng, 1000)
        data = eb.NormalData(rng.normal(theta), 0.9)
        errors.append((theta[eb.fit(data).select(data, above=0, below=0)] == 0).mean())
    assert np.mean(errors) < 0.12


def test_a_unit_that_understated_errors_cannot_explain_is_a_discovery():
    rng = np.random.default_rng(8)
    fit = eb.fit(eb.NormalData(rng.normal(1.3 * rng.normal(size=6000) * (rng.random(6000) < 0.15))))
    rates = fit.summary(eb.NormalData([3.0, 6.0]))["lfsr"]
    assert rates[0] > 0.3 and rates[1] < 0.05


def test_theta_that_follows_the_standard_error():
    rng = np.random.default_rng(9)
    z, u = rng.normal(size=(2, 4000))
    theta, se = 0.7 * u - z, np.exp(0.6 * z)
    data = eb.NormalData(rng.normal(theta, se), se)
    fit = eb.fit(data)
    table, oracle = fit.summary(data), 0.49 / (0.49 + se**2) * (data.x + z) - z
    assert np.mean((table["mean"] - theta) ** 2) < 1.05 * np.mean((oracle - theta) ** 2)
    assert covered((table["lower"], table["upper"]), theta)[z > 0.84].mean() > 0.92
    assert (theta[fit.select(data, above=0)] <= 0).mean() < 0.12
    assert_allclose(fit.prior.given_se([1.0, np.exp(0.6)]).mean(), [0, -1], atol=0.1)
    assert "one more of log se moves the centre by -1." in str(fit)


def test_covariates_are_used_on_evidence_and_not_extrapolated():
    rng = np.random.default_rng(10)
    z, *others = rng.uniform(0, 5, (21, 400))
    x = rng.normal(1 + z, 1.2)
    priors = [eb.fit(eb.NormalData(x, covariates=other)).prior for other in others]
    assert sum(isinstance(prior, eb.dist.Conditional) for prior in priors) <= 2
    fit = eb.fit(eb.NormalData(x, covariates={"dose": z}))
    assert fit.parameters["loc"]["dose"] == pytest.approx(1, abs=0.1)
    new = eb.NormalData([np.nan] * 3, covariates={"dose": [2.5, 5, 100]}, missing="omit")
    table = fit.summary(new)
    assert_allclose(table["mean"], [3.5, 6, 6], atol=0.3)
    assert table["sd"][2] > 4 * table["sd"][0]


@pytest.mark.parametrize("size", [150, 3000])
def test_order_weights_scale_and_sign_do_not_matter(size):
    rng = np.random.default_rng(11)
    data, counts = draw("normal", rng, size)[0], rng.integers(1, 4, size)
    weighted = means(eb.NormalData(data.x, data.se, weights=counts))
    rows = rng.permutation(np.repeat(np.arange(size), counts))
    flipped = means(eb.NormalData(-1e-7 * data.x[rows], 1e-7 * data.se[rows]))
    # Above 1,024 rows, cells stand in for the data.
    assert_allclose(-1e7 * flipped, weighted[rows], atol=1e-6 if size == 150 else 0.05)


def test_outliers_and_huge_errors_leave_the_rest_alone():
    data = draw("normal", np.random.default_rng(12), 300)[0]
    for x, se in (1e9, 1.0), (-1e100, 1.0), (3e7, 1e8):
        found = means(eb.NormalData(np.r_[data.x, x], np.r_[data.se, se]))
        assert np.std(found[:-1] - means(data)) < 0.04
        assert found[-1] == pytest.approx(x) if se == 1 else abs(found[-1]) < 1


def test_variances_over_fifty_orders_of_magnitude_keep_their_own():
    data = eb.VarianceData(np.exp([-40.0, -20, 0, 20, 80]), 40)
    assert_allclose(means(data), data.s2, rtol=0.25)


def test_bad_requests():
    data = eb.NormalData([1.0, 2.0, 4.0])
    for call, message in [
        (lambda: eb.fit(data, solver=eb.solvers.EM()), r"pass families.NPMLE\(\)"),
        (lambda: eb.fit(data, init=np.ones(3) / 3), r"pass families.NPMLE\(\)"),
        (
            lambda: eb.fit(eb.MultivariateNormalData(np.eye(3), se=1.0), F.Adaptive()),
            "one θ a unit",
        ),
        (lambda: eb.fit(eb.NormalData(data.x, covariates=np.ones((3, 300)))), "limit of 256"),
        (lambda: eb.fit(eb.NormalData([0, 1, 1e300])), "beyond 1e±140"),
        (lambda: F.LocationScale(F.Adaptive()), "base must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.warns(eb.FitWarning, match="one unit"):
        assert eb.fit(eb.NormalData([3.0])).status == eb.Status.SINGLE_UNIT


def test_jit_and_vmap_match_eager_and_isolate_an_invalid_problem():
    rng = np.random.default_rng(13)
    se = rng.lognormal(0, 0.5, 200).astype("float32")
    x = rng.normal([sparse(rng, 200), 3 * np.log(se), 0 * se], se).astype("float32")
    x[2, 7] = np.inf

    def run(x):
        fit = eb.fit(eb.NormalData(x, se))
        return fit.posterior(eb.NormalData(x, se)).mean(), fit.status

    found, status = jax.jit(jax.vmap(run))(x)
    assert status.tolist() == [0, 0, eb.Status.INVALID_INPUT] and np.isnan(found[2]).all()
    assert_allclose(found[:2], [run(row)[0] for row in x[:2]], atol=1e-5)


@pytest.mark.parametrize(
    ("model", "size", "slope"),
    [
        exhaustive("normal", 60, 0.0),
        exhaustive("normal", 3000, 1.0),
        exhaustive("variance", 60, 0.0),
        thorough("poisson", 200, 1.0),
    ],
)
def test_gradients_match_central_differences(model, size, slope):
    rng = np.random.default_rng(14)
    data, z = draw(model, rng, size)[0], rng.normal(size=size)
    first, second = data.columns
    first = first + slope * z if model == "normal" else first
    second = second * np.exp(slope * z) if model == "poisson" else second
    steps = rng.normal(size=(2, size))

    def loss(at):
        moved = (
            first * (1 + at[0] * steps[0] * (model != "poisson")),
            second * (1 + at[1] * steps[1]),
        )
        data = type(kind)(*moved, covariates=z if slope else None)
        fit = eb.fit(data, tol=1e-12)
        return (fit.posterior(data).mean() ** 2).mean() + fit.log_likelihood / size

    kind = data
    with jax.enable_x64(True):
        both = jax.value_and_grad(loss)
        value, gradient = (jax.jit(both) if slope else both)(jnp.zeros(2))
    assert_allclose(value, loss(np.zeros(2)), rtol=1e-8)
    # The loss is rounded to about 1e-12, which a step of 1e-5 keeps well under the tolerance.
    expected = [(loss(step) - loss(-step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert_allclose(gradient, expected, rtol=1e-4, atol=1e-6)
