"""Cross-validation, against refitting by hand on the rows that remain."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import ebjax as eb
from ebjax.comparing import _held_out, compare
from ebjax.families import NPMLE, Gamma, Normal

X = np.random.default_rng(0).normal(1, 2, 12)


def test_leaving_one_out_matches_closed_forms():
    rest = np.array([np.delete(X, i) for i in range(len(X))])
    free = stats.norm.logpdf(X, rest.mean(axis=1), rest.std(axis=1))
    fixed = stats.norm.logpdf(X, -4, np.sqrt(1.25))
    families = {"fixed": Normal(-4, 1), "free": Normal()}
    # An omitted, an uninformative and a weightless row count for nothing.
    x, se = [*X, np.nan, 3, 50], [0.5] * 13 + [np.inf, 0]
    data = eb.NormalData(x, se, weights=[1] * 14 + [0], missing="omit")
    table = compare(data, families, folds=len(X))
    assert table["family"] == ["free", "fixed"]
    np.testing.assert_allclose(table["log_likelihood"], [free.sum(), fixed.sum()], rtol=1e-4)
    np.testing.assert_allclose(table["difference"], [0, (fixed - free).sum()], rtol=1e-4)
    np.testing.assert_allclose(table["se"], [0, np.std(fixed - free, ddof=1) * 12**0.5], rtol=1e-4)
    assert table["converged"].all()
    assert pd.DataFrame(table).shape == pl.DataFrame(table).shape == (2, 5)


def test_a_table_of_frequencies_equals_its_units():
    weights = np.arange(1, 13)
    families = [Normal(), Normal(0, 1)]
    table = compare(eb.NormalData(X, np.full(12, 0.5), weights=weights), families, seed=3)
    units = compare(eb.NormalData(np.repeat(X, weights), np.full(78, 0.5)), families, seed=3)
    assert table["family"] == units["family"] == [repr(family) for family in families]
    for column in "log_likelihood", "se":
        np.testing.assert_allclose(table[column], units[column], rtol=1e-4)


@pytest.mark.parametrize("scale", [1, 0.37, 1e9 + 0.1])
def test_folds_share_out_the_weights_at_random(scale):
    weights = np.array([7840, 1317, 239, 42, 14, 0, 4, 1]) * scale
    parts = np.array(list(_held_out(weights, 5, np.random.default_rng(0))))
    np.testing.assert_allclose(parts.sum(axis=0), weights, rtol=1e-14)
    np.testing.assert_allclose(parts.sum(axis=1), weights.sum() / 5, rtol=0.01)
    assert (parts >= 0).all()
    assert np.ptp(parts[:, 0]) > 2


@pytest.mark.thorough
def test_an_outlier_costs_the_npmle_its_whole_density():
    data = eb.NormalData(jnp.asarray([*X, 60.0]))
    with pytest.warns(eb.FitWarning, match="'NPMLE': 1 of the rows, first row 12"):
        table = compare(data, [NPMLE(), Normal(0, 20)])
    assert table["family"] == ["Normal", "NPMLE"]
    assert table["se"][1] > 0.9 * -table["difference"][1] > 1000


@pytest.mark.thorough
def test_zero_density_comes_last():
    with pytest.warns(eb.FitWarning, match="'NPMLE'.*first row 9"):
        table = compare(eb.PoissonData([0] * 9 + [2]), [NPMLE(), Gamma(1, 1)])
    assert table["family"] == ["Gamma", "NPMLE"]
    assert table["difference"][1] == -np.inf
    assert np.isnan(table["se"][1])


@pytest.mark.thorough
def test_covariates_and_per_unit_parameters():
    rng = np.random.default_rng(1)
    z = rng.normal(size=300)
    data = eb.NormalData(2 * z + rng.normal(0, 1.5, 300), covariates=z)
    table = compare(data, {0: Normal(), 1: Normal(eb.Linear()), 2: Normal(loc=z)})
    assert table["family"] == ["1", "2", "0"]


def test_a_status_is_reported_by_family():
    with pytest.warns(eb.FitWarning, match="'Normal', in 2 of 2 folds: one unit"):
        compare(eb.NormalData([0.0, 1.0], [1.0, 1.0]), [Normal()], folds=2)


@pytest.mark.parametrize(
    ("families", "options", "message"),
    [
        ([], {}, "families is empty"),
        (Normal(), {}, "list or a dict"),
        ([Gamma(), Normal], {}, "entry 1"),
        ([Gamma()], {"folds": 1}, "folds must"),
        ([Gamma()], {"folds": 4}, "only 3 units"),
        ([Gamma()], {"seed": None}, "seed must"),
        ({"bell": Normal()}, {"folds": 3}, "'bell' fails on these data"),
    ],
)
def test_bad_input(families, options, message):
    with pytest.raises(ValueError, match=message):
        compare(eb.PoissonData([1, 2, 3]), families, **options)


def test_traced_input_is_refused():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda x: compare(eb.NormalData(x), [Normal()]))(X)
