"""Numbers that are 0 or whole but for rounding, and floats that are too coarse."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ebjax as eb
from ebjax import families

RNG = np.random.default_rng(0)
S2 = RNG.chisquare(4, 10_000) / 4 * 10 / RNG.chisquare(10, 10_000)
X = RNG.normal(0, 2**0.5, 400)


@pytest.mark.parametrize(("rows", "zero"), [(300, 1e-30), (300, 3e-13), (6000, 1e-28)])
@pytest.mark.parametrize("unit", [1.0, 1e-40])
def test_constant_probes_leave_the_variance_prior_alone(rows, zero, unit):
    s2 = unit * np.r_[zero * np.linspace(0.5, 2, rows), S2[rows:]]
    fit = eb.fit(eb.VarianceData(s2, 4), families.ScaledInvChi2())
    assert_allclose([fit.prior.df, fit.prior.scale / unit], [10, 1], rtol=0.15)
    rest = eb.fit(eb.VarianceData(s2[rows:], 4), families.ScaledInvChi2())
    assert_allclose([fit.units, fit.prior.df], [rest.units, rest.prior.df], rtol=1e-6)


def test_a_constant_probe_is_no_discovery():
    data = eb.VarianceData([1e-30, 0.8, 1.1, 0.7, 1.5, 1.0], 4)
    assert eb.moderated_t([0.01, 0, 0, 0, 0, 0], data).p_value[0] > 0.95
    mixed = eb.VarianceData([1e-30, 0.0, 1.1, 0.7, 1.5, 1.0], 4)
    assert (eb.moderated_t(np.full(6, 0.01), mixed).p_value > 0.95).all()


def test_constant_groups_leave_the_prior_of_means_alone():
    x, se = np.r_[np.zeros(40), X], np.r_[np.full(40, 3e-17), np.ones(400)]
    expected = (X.var() - 1) ** 0.5

    def scale(x, se):
        return eb.fit(eb.NormalData(x, se), families.Normal()).prior.scale

    assert_allclose(scale(x, se), expected, rtol=1e-6)
    assert_allclose(jax.jit(scale)(x, se), expected, rtol=1e-5)
    batches = [eb.NormalData(x[i : i + 110], se[i : i + 110]) for i in range(0, 440, 110)]
    assert_allclose(eb.fit(batches, families.Normal()).prior.scale, expected, rtol=1e-6)
    assert_allclose(eb.fit(eb.NormalData(x, se)).prior.sd(), eb.fit(eb.NormalData(X)).prior.sd())


@pytest.mark.parametrize(
    ("s2", "df"), [(np.geomspace(1e-15, 1e15, 500), 4), (RNG.chisquare(0.3, 500), 0.3)]
)
def test_variances_that_really_are_small_are_kept(s2, df):
    assert eb.fit(eb.VarianceData(s2, df), families.ScaledInvChi2()).units == 500


def test_a_grid_point_that_misses_zero_by_rounding_has_no_sign():
    grid, data = np.arange(-3, 3, 0.1), eb.NormalData(np.r_[np.zeros(50), 2.0], 0.05)
    assert 0 not in grid
    assert eb.fit(data, families.NPMLE(grid)).posterior(data).lfsr()[0] == 1
    for tiny in np.geomspace(1e-30, 1, 9), np.r_[-1, np.geomspace(1e-30, 1, 61)]:
        assert_array_equal(families.NPMLE(tiny).grid, tiny)


@pytest.mark.parametrize("kind", [np.float64, np.float32, jnp.asarray])
def test_counts_from_rates_are_whole(kind):
    successes = kind(np.array([0.07, 0.29, 0.58, 1.0])) * 100
    assert_array_equal(eb.BinomialData(successes, 100).successes, [7, 29, 58, 100])


def test_other_numbers_that_are_whole_but_for_rounding():
    assert_array_equal(eb.robbins([0.3 - 0.1 - 0.2, 0.1 * 3 / 0.3, 1 - 1e-16]), [2, 0, 0])
    assert len(next(eb.NormalData(X).batches(0.07 * 100))) == 7
    with pytest.raises(ValueError, match=r"row 1 is not a whole number \(it is 7.001\)"):
        eb.PoissonData([1, 7.001])


def test_an_eager_fit_of_float32_data_certifies_the_prior_that_it_returns():
    x = jnp.asarray(np.random.default_rng(1).normal(1000, 2, 200_000), jnp.float32)
    fit = eb.fit(eb.NormalData(x), families.NPMLE(np.linspace(992, 1008, 40)))
    matrix = stats.norm.pdf(np.asarray(x, float)[:, None] - fit.prior.atoms)
    density = matrix @ fit.prior.weights
    assert_allclose(fit.log_likelihood, np.log(density).sum(), rtol=1e-12)
    assert_allclose(len(x) * np.log(((1 / density) @ matrix).max() / len(x)), fit.gap, atol=1e-6)
    assert fit.posterior(eb.NormalData(x)).mean().dtype == jnp.float32


@pytest.mark.parametrize(
    "family", [None, families.Normal(), families.LocationScale(families.NPMLE(), None, None)]
)
def test_float32_data_give_the_totals_of_the_same_numbers_in_float64(family):
    x = X.astype(np.float32)
    narrow, wide = (eb.fit(eb.NormalData(a, weights=2.5e5), family) for a in (jnp.asarray(x), x))
    assert_allclose(narrow.log_likelihood, wide.log_likelihood, rtol=1e-13)
    assert_allclose(narrow.prior.sd(), wide.prior.sd(), rtol=1e-13)


def test_a_float32_jit_reports_an_offset_that_swamps_the_noise():
    status = jax.jit(lambda x: eb.fit(eb.NormalData(x, 1.0), families.Normal()).status)
    assert status(1.7e9 + X) == eb.Status.COARSE_INPUT
    assert status(1.7e4 + X) == status(np.r_[1.7e9, X[1:]]) == eb.Status.OK


@pytest.mark.parametrize(
    "x",
    [
        np.float32(1.7e9 + X),
        pd.Series(1.7e9 + X, dtype="Float32"),
        jnp.asarray(3000 + X, jnp.bfloat16),
        1_700_000_000_000_000_000 + X.astype(int),
    ],
)
def test_coarse_input_warns(x):
    with pytest.warns(eb.FitWarning, match="float type rounds"):
        assert eb.fit(eb.NormalData(x), families.Normal()).status == eb.Status.COARSE_INPUT
