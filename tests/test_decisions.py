"""Intervals, summaries, selections and standard errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize, stats

import ebjax as eb

F = eb.families
SCHOOLS = eb.NormalData([28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18])
pytestmark = pytest.mark.usefixtures("quick_compilation")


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


@pytest.mark.parametrize("family", [F.Normal(), F.NPMLE()], ids=["Normal", "NPMLE"])
@pytest.mark.parametrize("shape", ["normal", "noise", "sparse"])
def test_intervals_cover_with_twenty_units(family, shape):
    rng, hits = np.random.default_rng(0), []
    for _ in range(40):
        theta = effects(rng, shape, 20)
        data = normal_data(rng, theta)
        hits.append(covered(eb.fit(data, family).interval(data), theta))
    assert np.mean(hits) >= 0.93


def laplace(theta, x):
    return -jnp.abs(x - theta) - jnp.log(2.0)


@pytest.mark.parametrize(
    "model",
    [
        "poisson",
        *(
            pytest.param(m, marks=pytest.mark.thorough)
            for m in ["binomial", "variance", "student", "custom"]
        ),
    ],
)
def test_other_models_cover_and_select(model):
    rng = np.random.default_rng(1)
    theta = np.where(rng.random(2000) < 0.7, 0.2, 0.8)
    theta *= 6 if model in ("student", "custom") else 1
    data = {
        "poisson": lambda: eb.PoissonData(rng.poisson(20 * theta), 20),
        "binomial": lambda: eb.BinomialData(rng.binomial(12, theta), 12),
        "variance": lambda: eb.VarianceData(theta * rng.chisquare(12, 2000) / 12, 12),
        "student": lambda: eb.StudentData(theta + rng.standard_t(4, 2000), 1, 4),
        "custom": lambda: eb.CustomData(laplace, rng.laplace(theta)),
    }[model]()
    fit = eb.fit(data, F.NPMLE(np.linspace(-2, 8, 50) if model == "custom" else None))
    assert covered(fit.interval(data), theta).mean() >= 0.94
    chosen = fit.select(data, above=theta.min())
    assert (theta[chosen] == theta.min()).mean() < 0.13
    assert chosen[theta > theta.min()].mean() > 0.7
    assert ("lfsr" in fit.summary(data)) == (model == "student")


def test_a_collapsed_prior_still_gives_wide_intervals_and_no_discovery(x64):
    fit = eb.fit(SCHOOLS, F.Normal())
    table = fit.summary(SCHOOLS)
    assert list(table) == ["mean", "sd", "lower", "upper", "lfsr", "svalue"]
    assert pd.DataFrame(table).shape == pl.DataFrame(table).shape == (8, 6)
    np.testing.assert_array_equal([table["lower"], table["upper"]], fit.interval(SCHOOLS))
    assert (table["sd"] == 0).all() and (table["upper"] - table["lower"] > 2 * SCHOOLS.se).all()
    assert not fit.select(SCHOOLS, above=0).any()
    assert "scale           0 (on its boundary)" in str(fit) and "Normal prior" in str(fit)


def test_an_outlier_gets_its_own_interval_and_an_omitted_row_the_priors():
    rng = np.random.default_rng(2)
    fit = eb.fit(normal_data(rng, effects(rng, "normal", 500)), F.Normal())
    new = eb.NormalData([40.0, np.nan, 1.0], [1.0, 1.0, 0.0], missing="omit")
    lower, upper = fit.interval(new, [0.95, 0.95, 0.5])
    np.testing.assert_allclose([lower[0], upper[0]], stats.norm.interval(0.95, 40), atol=1e-6)
    assert 1 < (upper[1] - lower[1]) / (3.92 * fit.prior.scale) < 1.25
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

    fit = eb.fit(data, family)
    for chosen, right in [
        (fit.select(data, above=0), beyond(0)),
        (fit.select(data, below=-0.5), beyond(0.5, -1)),
        (fit.select(data, above=0.5, below=-0.5), beyond(0.5) + beyond(0.5, -1)),
        (fit.summary(data)["svalue"] <= 0.1, np.maximum(beyond(0), beyond(0, -1))),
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


def test_decisions_follow_weights_order_shift_and_scale():
    rng = np.random.default_rng(5)
    data, counts = normal_data(rng, effects(rng, "sparse", 100)), rng.integers(1, 4, 100)
    weighted = eb.NormalData(data.x, data.se, weights=counts)
    rows = rng.permutation(np.repeat(np.arange(100), counts))
    moved = eb.NormalData(7 + 1e-3 * data.x[rows], 1e-3 * data.se[rows])
    first = eb.fit(weighted, F.Normal()).summary(weighted)
    second = eb.fit(moved, F.Normal()).summary(moved, null=7)
    np.testing.assert_allclose(first["lower"][rows], (second["lower"] - 7) * 1e3, atol=1e-5)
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
    for call, message in [
        (lambda: fit.select(SCHOOLS), "needs a threshold"),
        (lambda: fit.select(SCHOOLS, above=0, fdr=10), "fdr must be"),
        (lambda: fit.select(SCHOOLS, above=np.nan), "above is nan"),
        (lambda: fit.select(SCHOOLS, below=[0, 1]), "below has shape"),
        (lambda: fit.interval(SCHOOLS, 95), "level"),
        (lambda: eb.fit(counts).select(counts, above=-1), "above is -1.0, outside"),
        (lambda: jax.jit(lambda t: fit.select(SCHOOLS, above=t))(0.0), "cannot be traced"),
        (fit.standard_errors, "mixture weights"),
        (jax.tree.map(np.asarray, fit).standard_errors, "need the fit's data"),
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
