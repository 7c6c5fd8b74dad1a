from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import X

import ebjax as eb

COUNTS = [0, 1, 1, 3, 8, 100, 2]
CONTAINERS = [
    tuple,
    lambda v: np.array(v, np.int8),
    lambda v: np.array(v, np.float16),
    lambda v: np.array(v, ">f4"),
    lambda v: np.array(v[::-1])[::-1],
    lambda v: [Decimal(entry) for entry in v],
    lambda v: pd.Series(v, index=v),
    lambda v: pd.Series(v, dtype="UInt8"),
    lambda v: pd.Series(v, dtype="Float32"),
    lambda v: pd.Series(v, dtype="category"),
    lambda v: pl.Series(v, dtype=pl.UInt16),
    lambda v: pl.Series(v, dtype=pl.Decimal(10, 2)),
    lambda v: jnp.array(v, jnp.int8),
    lambda v: jnp.array(v, jnp.bfloat16),
    lambda v: jnp.array(v, float),
]


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_answer(container, x64):
    plain, data = eb.PoissonData(COUNTS), eb.PoissonData(container(COUNTS))
    mean = eb.fit(data).posterior(data).mean()
    assert_allclose(mean, eb.fit(plain).posterior(plain).mean(), rtol=1e-5)
    if isinstance(data.counts, jax.Array):
        assert isinstance(mean, jax.Array)
        assert mean.dtype == (
            jnp.float64 if x64 and data.counts.dtype != jnp.bfloat16 else jnp.float32
        )
    else:
        assert (type(mean), mean.dtype) == (np.ndarray, np.float64)
    assert jax.config.jax_enable_x64 == x64


def test_data_is_immutable_and_apart_from_the_users_array():
    x = X.copy()
    data = eb.NormalData(x)
    eb.fit(data).posterior(data).mean()
    assert_array_equal(x, X)
    x[0] = 99
    assert data.x[0] == -2
    with pytest.raises(AttributeError, match="immutable"):
        data.weights = x


def test_reprs():
    assert repr(eb.NormalData([1, 2], 0.5)) == "NormalData(x=[1, 2], se=0.5)"
    assert repr(eb.PoissonData(np.zeros(9))) == "PoissonData(counts=<float64[9]>, exposure=1)"
    assert repr(eb.families.NPMLE(50)) == "NPMLE(grid=50)"
    assert "converged=True" in repr(eb.fit(eb.NormalData(X)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: eb.NormalData([1, np.inf]), "x: row 1 is infinite"),
        (lambda: eb.NormalData([1, 2, np.nan], [1, -1, 1]), "se: row 1 is negative"),
        (lambda: eb.NormalData(jnp.array([1, jnp.nan])), "x: row 1 is missing"),
        (lambda: eb.NormalData([1, 2], weights=[1, -1]), "weights: row 1 is negative"),
        (lambda: eb.NormalData([1, 2], weights=[1, 2, 3]), r"weights has shape \(3,\)"),
        (lambda: eb.NormalData([1, 2], covariates=[[1], [np.nan]]), "covariates: row 1, column 0"),
        (lambda: eb.NormalData([1, 2], covariates=[[1]]), "covariates has shape"),
        (lambda: eb.NormalData([1, 2], missing="drop"), "missing must be"),
        (lambda: eb.NormalData(pd.Series([1, "2"])), "x: row 1 is '2', not a number"),
        (lambda: eb.NormalData([1.5, 2, "n/a"]), "x: row 2 is 'n/a', not a number"),
        (lambda: eb.NormalData([1j]), "real numbers"),
        (lambda: eb.NormalData(3.0), r"x has shape \(\)"),
        (lambda: eb.PoissonData([1, -1]), "counts: row 1 is negative"),
        (lambda: eb.PoissonData([0, 1], [0, 0]), "counts: row 1 is positive at zero exposure"),
        (lambda: eb.BinomialData([0, 1], [2, 2.5]), "trials: row 1 is not a whole number"),
        (lambda: eb.VarianceData([1, -1], 3), "s2: row 1 is negative"),
        (lambda: eb.CustomData(lambda t, x: jnp.stack([t, x]), X), "must return one number"),
        (lambda: eb.CustomData(lambda t, x, y: t, X, [1, 2]), r"columns\[1\] has shape"),
    ],
)
def test_errors(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (eb.NormalData, 7, np.inf),
        (eb.PoissonData, 0, 0),
        (eb.BinomialData, 0, 0),
        (eb.VarianceData, 0, 0),
    ],
)
def test_an_uninformative_unit_gets_the_prior(make, first, second):
    data = make([first, 1, 2, 9], [second, 9, 9, 9])
    fit = eb.fit(data)
    assert_allclose(fit.log_likelihood, eb.fit(make([1, 2, 9], 9)).log_likelihood)
    assert_allclose(fit.posterior(data).mean()[0], fit.prior.mean())


def test_custom_rows_can_be_vectors():
    x = np.random.default_rng(0).normal(size=(200, 4)) + np.arange(200)[:, None] % 3
    family = eb.families.NPMLE(np.linspace(-2, 4, 31))
    custom = eb.CustomData(lambda t, row, se: -0.5 * (((row - t) / se) ** 2).sum(), x, 1.0)
    expected = eb.fit(eb.NormalData(x.mean(axis=1), 0.5), family).prior.weights
    assert_allclose(eb.fit(custom, family).prior.weights, expected, atol=1e-6)


def test_custom_flags_stay_boolean_and_constants_leave_results_in_numpy():
    scale = jnp.array([2.0])
    data = eb.CustomData(lambda t, flag: jnp.where(~flag, t, -t) * scale[0], [True, False])
    result = eb.marginal_log_prob(eb.dist.PointMass(1), data)
    assert (type(result), result.dtype) == (np.ndarray, np.float64)
    assert_array_equal(result, [-2, 2])
