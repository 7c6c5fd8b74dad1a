"""Users' own likelihoods get the guards and the answers that built-in ones do."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax.scipy.stats import norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import ebjax as eb
from ebjax import dist, families

X = np.random.default_rng(0).normal(0, 1.7, 60)


def normal(theta, x):
    return norm.logpdf(x, theta)


@pytest.mark.parametrize(
    ("shape", "x", "sds"),
    [
        (lambda xp, t: t**2, [1.0, 9.0, 0.04], [2, 100]),
        (lambda xp, t: xp.cos(t), [0.3, -0.9], [2]),
        (lambda xp, t: t**3 - 4 * t, [1.0, -2.0, 8.0], [2]),
    ],
)
def test_every_mode_of_a_likelihood_counts(shape, x, sds):
    data = eb.CustomData(lambda t, x: norm.logpdf(x, shape(jnp, t), 0.03), x)
    theta, step = np.linspace(-14, 14, 400_001, retstep=True)
    for sd in sds:
        joint = stats.norm.pdf(np.c_[x], shape(np, theta), 0.03) * stats.norm.pdf(theta, 0.3, sd)
        post = eb.posterior(dist.Normal(0.3, sd), data)
        assert_allclose(post.mean(), joint @ theta / joint.sum(axis=1), atol=1e-6)
        assert_allclose(eb.marginal_log_prob(post.prior, data), np.log(joint.sum(1) * step), 1e-6)


def test_too_many_modes_are_refused():
    data = eb.CustomData(lambda t, x: norm.logpdf(x, jnp.cos(t), 0.03), [0.3, -0.9])
    with pytest.raises(ValueError, match=r"row 0 .* over 8 peaks"):
        eb.posterior(dist.Normal(0.3, 30), data).mean()


GRID = np.linspace(-6, 6, 25)


@pytest.mark.parametrize(
    ("family", "x"),
    [
        (families.NPMLE(GRID), X + 50),
        (families.NPMLE(np.r_[GRID[:-1], 100]), np.r_[X[1:], 50]),
        (families.LogSpline(GRID), np.r_[X[1:], -50]),
    ],
)
def test_a_grid_that_misses_custom_data(family, x):
    with pytest.warns(eb.FitWarning, match="does not cover"):
        fit = eb.fit(eb.CustomData(normal, x), family)
    assert fit.status == eb.Status.GRID_MISSES_DATA
    marks = (eb.posterior(fit.prior, d) for d in (eb.CustomData(normal, x), eb.NormalData(x)))
    assert_array_equal(*(post.outside_support() for post in marks))


@pytest.mark.parametrize(
    "log_likelihood",
    [
        lambda t, k: jax.scipy.special.xlogy(k, t) - t,
        lambda t, k: jax.scipy.special.xlogy(k, t / (5 + t)) - 5 * jnp.log(5 + t),
    ],
)
def test_a_formula_that_rises_outside_its_range_is_no_miss(log_likelihood):
    data = eb.CustomData(log_likelihood, np.arange(60) % 5)
    assert eb.fit(data, families.NPMLE(np.linspace(0.1, 6, 25))).status == eb.Status.OK


def test_a_table_that_a_function_closes_over_is_not_sliced_by_row():
    rng, table = np.random.default_rng(1), np.array([0.5, 1.0, 2.0])
    x, group = rng.normal(0, 2, 9000), rng.integers(3, size=9000)
    custom = eb.CustomData(lambda t, x, g: norm.logpdf(x, t, jnp.asarray(table)[g]), x, group)
    plain = eb.NormalData(x, table[group])
    prior = dist.Discrete(np.linspace(-4, 4, 600), np.full(600, 1 / 600))
    for rank in eb.expected_ranks, lambda *pair: eb.top_probability(*pair, 20):
        assert_allclose(rank(prior, custom), rank(prior, plain), atol=1e-6)


class Wider(eb.NormalData):
    def _log_kernel(self, theta, x, se):
        return super()._log_kernel(theta, x, 1.4 * se)

    def _log_peak(self, x, se):
        return super()._log_peak(x, 1.4 * se)


def test_a_subclass_with_its_own_likelihood_gets_no_closed_form():
    fit = eb.fit(Wider(X), families.Normal())
    assert_allclose(fit.prior.scale, (X.var() - 1.4**2) ** 0.5, rtol=1e-6)
    grid = dist.Discrete([-1, 2], [0.5, 0.5])
    means = (eb.posterior(grid, data).mean() for data in (Wider(X), eb.NormalData(X, 1.4)))
    assert_allclose(*means)
    for refused in (
        lambda: eb.fit(Wider(X), families.Normal(reml=True)),
        lambda: eb.fit(Wider(X), families.LocationScale(families.NPMLE(), 0, 1)),
        lambda: eb.tweedie(fit.prior, Wider(X)),
    ):
        with pytest.raises(ValueError, match="Wider"):
            refused()


def test_a_subclass_with_the_same_likelihood_keeps_its_closed_forms():
    class Named(eb.VarianceData):
        pass

    assert_allclose(eb.moderated_variance(Named([0, 4], 4), dist.ScaledInvChi2(4, 2)), [1, 3])


LARGE = 2**53 + 1


@pytest.mark.parametrize(
    "column",
    [
        np.array([LARGE, -LARGE - 2, 2**63 - 1]),
        [LARGE, -LARGE - 2, None],
        pd.Series([LARGE, -LARGE - 2, None], dtype="Int64"),
        pl.Series([LARGE, -LARGE - 2, None]),
        pa.chunked_array([[LARGE], [-LARGE - 2, None]]),
        np.ma.array([LARGE, -LARGE - 2, 0], mask=[0, 0, 1]),
    ],
)
def test_integers_arrive_as_they_are(column):
    data = eb.CustomData(lambda t, k: t * (k & 7), column, missing="omit")
    assert_array_equal(eb.marginal_log_prob(dist.PointMass(1), data)[:2], [1, 5])


def test_booleans_with_a_null_and_integers_that_a_function_closes_over():
    keys = np.array([LARGE, LARGE + 2])
    flags = pd.Series([True, None, False], dtype="boolean")
    data = eb.CustomData(lambda t, f: t * (jnp.asarray(keys)[1 * ~f] % 4), flags, missing="omit")
    assert_array_equal(eb.marginal_log_prob(dist.PointMass(1), data), [1, 0, 3])
    with pytest.raises(ValueError, match="row 1 is too large for int64"):
        eb.CustomData(normal, np.array([1, 2**63], np.uint64))


def test_a_likelihood_with_a_reverse_rule():
    @jax.custom_vjp
    def square(z):
        return z * z

    square.defvjp(lambda z: (square(z), z), lambda z, change: (2 * z * change,))
    data = eb.CustomData(lambda t, x: -square(x - t) / 2, X)
    fit = eb.fit(data, families.Custom(lambda params, _: dist.PointMass(params), 3.0))
    assert_allclose([fit.parameters, fit.standard_errors()], [X.mean(), 60**-0.5])


def censored(transform):
    def log_likelihood(theta, low, high):
        return jnp.log(norm.cdf(transform(high) - theta) - norm.cdf(transform(low) - theta))

    return log_likelihood


TWO_POINTS = families.Custom(lambda at, _: dist.Discrete(at, [0.5, 0.5]), np.array([-0.5, 0.5]))
LOW, HIGH = np.where(X < -1, -np.inf, np.floor(X)), np.where(X > 1, np.inf, np.ceil(X))


@pytest.mark.parametrize(("forth", "back"), [(np.asarray, jnp.asarray), (np.exp, jnp.log)])
def test_infinite_censoring_bounds(forth, back):
    def loss(at):
        masses = stats.norm.cdf(HIGH[:, None] - at) - stats.norm.cdf(LOW[:, None] - at)
        return -np.log(masses.mean(axis=1)).sum()

    fit = eb.fit(eb.CustomData(censored(back), forth(LOW), forth(HIGH)), TWO_POINTS)
    assert_allclose(fit.parameters, optimize.minimize(loss, [-0.5, 0.5]).x, atol=1e-4)


def test_an_undefined_derivative_is_named():
    data = eb.CustomData(lambda t, x: normal(t, x) + jnp.sqrt(x * x * t * t), np.r_[X[:3], 0])
    with pytest.raises(ValueError, match="row 3 has a likelihood whose first or second derivative"):
        eb.fit(data, TWO_POINTS)
