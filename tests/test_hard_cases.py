"""Awkward inputs with known answers. Numbers come from mpmath or SciPy."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import X

import ebjax as eb
from ebjax.families import NPMLE

pytestmark = pytest.mark.usefixtures("x64")


def assert_last_row_is_ignored(data):
    fit, plain = eb.fit(data, NPMLE()), eb.fit(eb.NormalData(X), eb.families.NPMLE())
    assert_allclose(fit.prior.atoms, plain.prior.atoms)
    assert_allclose(fit.log_likelihood, plain.log_likelihood, rtol=1e-12)
    return fit, plain.posterior(eb.NormalData(X)).mean()


def test_outlier_on_a_given_grid():
    fit = eb.fit(eb.NormalData(np.r_[X, 1e6]), NPMLE(np.r_[-2, 0, 2, 4, 1e6]))
    assert_allclose(fit.prior.weights, [0.171144612, 0.494647478, 0, 0.167541243, 1 / 6], atol=1e-8)
    assert fit.prior.weights[2] == 0
    assert abs(fit.log_likelihood + 13.28230494) < 1e-8


@pytest.mark.parametrize("outlier", [1e6, -1e6, 1e30, -1e300])
def test_outlier_leaves_the_default_grid_to_the_others(outlier):
    data, plain = eb.NormalData(np.r_[X, outlier]), eb.NormalData(X)
    mean = eb.fit(data, NPMLE()).posterior(data).mean()
    assert_allclose(mean[:5], eb.fit(plain, NPMLE()).posterior(plain).mean(), atol=0.02)
    assert_allclose(mean[5], outlier, rtol=1e-6)


@pytest.mark.parametrize("n", [1, 5])
def test_all_equal(n):
    data = eb.NormalData(np.full(n, 3.0))
    with pytest.warns(eb.FitWarning, match="one unit") if n == 1 else contextlib.nullcontext():
        fit = eb.fit(data, NPMLE())
    assert_allclose(fit.log_likelihood, -0.9189385332 * n)
    assert_allclose(fit.posterior(data).mean(), 3)
    assert_allclose(fit.posterior(data).sd(), 0, atol=1e-12)


def test_no_units():
    empty = eb.NormalData(np.empty(0))
    with pytest.raises(ValueError, match="no observations"):
        eb.fit(empty, NPMLE())
    fit = eb.fit(eb.NormalData(X), NPMLE())
    post = fit.posterior(empty)
    for result in post.mean(), post.sd(), post.lfsr(), *post.interval(0.9):
        assert result.shape == (0,)
    assert eb.marginal_log_prob(fit.prior, empty).shape == (0,)
    assert jax.jit(lambda x: fit.posterior(eb.NormalData(x)).mean())(jnp.zeros(0)).shape == (0,)


@pytest.mark.parametrize(
    "x",
    [
        np.r_[X, np.nan],
        [*X, None],
        pd.Series([-2, -1, 0, 1, 4, None], dtype="Int64"),
        pd.Series([-2, -1, 0, 1, 4, pd.NA], dtype=object),
        pd.Series([-2, -1, 0, 1, 4, None], dtype="int64[pyarrow]"),
        pl.Series([-2, -1, 0, 1, 4, None]),
        np.ma.array(np.r_[X, 99], mask=np.arange(6) == 5),
    ],
)
def test_missing_row(x):
    with pytest.raises(ValueError, match="x: row 5 is missing"):
        eb.NormalData(x)
    data = eb.NormalData(x, missing="omit")
    fit, expected = assert_last_row_is_ignored(data)
    prior_mean = fit.prior.weights @ fit.prior.atoms
    assert_allclose(fit.posterior(data).mean(), np.r_[expected, prior_mean], atol=1e-9)
    assert eb.marginal_log_prob(fit.prior, data)[5] == 0


@pytest.mark.parametrize(("last", "se"), [(np.nan, 1), (7, np.inf), (7, np.nan)])
def test_gradients_stay_finite_beside_an_ignored_row(last, se):
    prior = eb.fit(eb.NormalData(X), NPMLE()).prior

    def loss(x, se, prior):
        data = eb.NormalData(x, se, missing="omit")
        post = eb.posterior(prior, data)
        return (eb.marginal_log_prob(prior, data) + post.mean() + post.sd()).sum()

    gradients = jax.grad(loss, (0, 1, 2))(np.r_[X, last], np.r_[np.ones(5), se], prior)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert gradients[0][5] == 0


def test_bad_counts():
    with pytest.raises(ValueError, match=r"row 1 .*successes exceed trials"):
        eb.BinomialData(np.array([3, 11]), trials=10)
    with pytest.raises(ValueError, match="counts: row 1 is not a whole number"):
        eb.PoissonData(np.array([1.0, 2.5]))
    assert eb.fit(eb.PoissonData(np.array([1.0, 2.0])), NPMLE()).converged


@pytest.mark.parametrize("data", [eb.PoissonData(np.zeros(5)), eb.BinomialData(np.zeros(5), 10)])
def test_all_zero_counts(data):
    fit = eb.fit(data, NPMLE())
    assert abs(fit.log_likelihood) < 1e-12
    assert_array_equal(fit.posterior(data).mean(), 0)


def test_counts_past_int32():
    data = eb.PoissonData(np.array([1, 2, 3]) * 10**9)
    assert_allclose(eb.fit(data, NPMLE()).posterior(data).mean(), data.counts, rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda **k: eb.NormalData(X, np.r_[0, np.ones(4)], **k), "se: row 0 is 0"),
        (lambda **k: eb.VarianceData([0, 1, 2, 4, 3], 4, **k), "s2: row 0 is 0"),
    ],
)
def test_rows_that_cannot_be_fitted(make, message):
    with pytest.raises(ValueError, match=f"{message}.*weight 0 leaves the row out"):
        eb.fit(make(), NPMLE())
    fit = eb.fit(make(weights=[0, 1, 1, 1, 1]), NPMLE())
    assert fit.converged


def test_grid_misses_the_data():
    with pytest.warns(eb.FitWarning, match="grid does not cover the data"):
        fit = eb.fit(eb.NormalData(X + 100), NPMLE(np.r_[-1.0, 0, 1]))
    assert_array_equal(fit.prior.weights, [0, 0, 1])
    assert abs(fit.log_likelihood + 24716.09469) < 1e-5
    assert fit.status == eb.Status.GRID_MISSES_DATA


def test_dead_column_and_zero_start_weights():
    fit = eb.fit(eb.NormalData(X), NPMLE(np.r_[-2.0, 0, 2, 4, 1000]), init=np.eye(5)[0])
    assert_allclose(fit.prior.weights, [0.205373535, 0.593576974, 0, 0.201049492, 0], atol=1e-8)
    assert abs(fit.log_likelihood + 9.659999155) < 1e-8


def test_zero_unit_weights():
    data = eb.NormalData(np.r_[X, 1e300], weights=np.r_[np.ones(5), 0])
    fit, expected = assert_last_row_is_ignored(data)
    with pytest.warns(eb.FitWarning, match="row 5"):
        mean = fit.posterior(data).mean()
    assert_allclose(mean, np.r_[expected, fit.prior.atoms[fit.prior.weights > 0].max()])
    with pytest.raises(ValueError, match="no positive weight"):
        eb.fit(eb.NormalData(data.x, weights=np.zeros(6)), NPMLE())


def test_gradients_stay_finite_beside_a_huge_weightless_row(x64):
    prior, weights = eb.fit(eb.NormalData(X), NPMLE()).prior, np.r_[np.ones(5), 0]

    def loss(x):
        return eb.posterior(prior, eb.NormalData(x, weights=weights)).mean()[:5].sum()

    assert np.isfinite(jax.grad(loss)(np.r_[X, 1e300 if x64 else 1e30])).all()


def test_far_new_unit():
    prior, data = eb.dist.Discrete([-1, 1], [0.5, 0.5]), eb.NormalData([1000.0, 0.0])
    post = eb.posterior(prior, data)
    with pytest.warns(eb.FitWarning, match="outside the support") as caught:
        assert (post.mean()[0], post.sd()[0]) == (1, 0)
    assert caught[0].filename == __file__
    assert abs(eb.marginal_log_prob(prior, data)[0] + 499002.1121) < 1e-4
    assert_array_equal(post.outside_support(), [True, False])


def test_small_integers_and_booleans():
    small = eb.NormalData(np.array([0, 100, 200], np.uint8), se=np.uint8(20))
    mean = eb.fit(small, NPMLE()).posterior(small).mean()
    assert mean.dtype == np.float64
    assert_allclose(mean, [0, 100, 200], atol=1)
    with pytest.warns(eb.FitWarning, match="not identified"):
        flags = eb.fit(eb.BinomialData(np.array([True, False, True]), trials=1), NPMLE())
    assert_allclose(flags.log_likelihood, np.log(4 / 27))
    for se in True, np.ones(5, bool), pl.Series([True] * 4 + [None]):
        with pytest.raises(ValueError, match="se must be numeric, not boolean"):
            eb.NormalData(X, se=se)


def test_column_against_vector():
    with pytest.raises(ValueError, match=r"\(5, 1\).*\(5,\)"):
        eb.NormalData(X[:, None], se=np.ones(5))
