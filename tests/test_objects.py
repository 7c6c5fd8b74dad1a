"""Objects act as they print, and statuses reach the user."""

import importlib.metadata
import pickle
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ebjax as eb
from ebjax import dist, families

X = np.random.default_rng(0).normal(0, 2, 100)


def test_flags_are_the_tuples_that_they_print_as():
    fit = eb.fit(eb.NormalData([3.0, 3.0]), families.Normal())
    assert fit.boundary == ("scale",) and fit.boundary != ("loc",) and fit.unidentified == ()
    assert fit.boundary[0] == "scale" and {("scale",): 1}[fit.boundary] == 1


def test_equal_values_are_equal():
    assert dist.Normal(0, [1, 2]) == dist.Normal(0.0, np.array([1, 2])) != dist.Normal(0, [1, 3])
    assert families.Normal(loc=eb.Linear("a")) in {families.Normal(loc=eb.Linear(["a"]))}
    assert dist.Normal(0, 1) != dist.Laplace(0, 1)


def test_coefficients_are_a_mapping():
    fit = eb.fit(eb.NormalData(2 * X, covariates={"x": X}), families.Normal(eb.Linear(), 1))
    assert_allclose(pd.Series(fit.parameters["loc"])[["intercept", "x"]], [0, 2], atol=1e-9)


def test_the_module_lists_its_names_and_version():
    assert {"compare", "load", "plot", "save", "top_probability", "fit"} <= set(dir(eb))
    assert all(hasattr(eb, name) for name in dir(eb))
    assert eb.__version__ == importlib.metadata.version("ebjax")


@pytest.mark.parametrize("plot", ["marginal", "shrinkage", "intervals"])
def test_a_figure_with_an_outlier_can_be_pickled(plot):
    data = eb.NormalData(np.r_[X, 1e6])
    ax = getattr(eb.plot, plot)(dist.Normal(0, 2), data, ax=Figure().subplots())
    assert ax.get_xscale() == "function"
    assert b"_tick_label" in pickle.dumps(ax.figure)


def test_tables_and_masks_of_jax_data_suit_data_frames(x64):
    data = eb.NormalData(jnp.asarray(X))
    fit = eb.fit(data)
    frame = pl.DataFrame(fit.summary(data) | {"rank": eb.expected_ranks(dist.Normal(0, 2), data)})
    chosen = fit.select(data, above=0)
    assert len(frame.to_pandas()[chosen]) == len(frame.filter(chosen)) == chosen.sum() > 0


def test_so_does_the_table_of_vectors():
    data = eb.MultivariateNormalData(jnp.asarray(X.reshape(50, 2)), se=1)
    assert pl.DataFrame(eb.fit(data, families.Normal()).summary(data)).shape == (50, 8)


@pytest.mark.parametrize(
    ("data", "family"),
    [
        (eb.NormalData([3.0]), families.NPMLE()),
        (eb.NormalData([3.0]), families.LocationScale(families.Normal(0, 1), None, None)),
        (eb.NormalData([3.0, 1.0], weights=[1, 0]), families.SmoothNPMLE()),
        (eb.NormalData([3.0]), families.LogSpline(np.linspace(-6, 6, 25))),
        (eb.MultivariateNormalData([[3.0, 1.0]], se=1), families.NPMLE([[3, 1], [0, 0]])),
    ],
)
def test_one_unit_cannot_show_a_spread(data, family):
    with pytest.warns(eb.FitWarning, match="one unit cannot show"):
        assert eb.fit(data, family).status == eb.Status.SINGLE_UNIT


@pytest.mark.parametrize("family", [None, families.NPMLE()])
def test_single_trials_cannot_either(family):
    with pytest.warns(eb.FitWarning, match="not identified"):
        assert eb.fit(eb.BinomialData(X > 0, 1), family).status == eb.Status.UNIDENTIFIED
    with warnings.catch_warnings(action="error"):
        eb.fit(eb.BinomialData(X > 0, 2), family)


def test_a_fitted_variance_prior_holds_no_more_than_its_data():
    test = eb.moderated_t([3.5, 0, 0], eb.VarianceData([1, 1, 1], 2))
    assert_allclose(test.p_value[0], 0.0128, atol=5e-5)
    data = eb.VarianceData([1, 1.1, 1, np.nan], [2, 3, 5, 7], weights=[2, 1, 0, 1], missing="omit")
    assert_array_equal(eb.moderated_t(1.0, data).df, 7)
    assert_allclose(eb.moderated_t(1.0, data, dist.ScaledInvChi2(50, 1)).df, [52, 53, 55, 50])


def test_weights_near_one_are_normalised():
    weights, data = np.array([0.5, 0.5009]), eb.NormalData(X)
    expected = np.log(stats.norm.pdf(X[:, None] - [0, 1]) @ weights / weights.sum())
    for prior in (
        dist.Discrete([0, 1], weights),
        dist.Shifted(dist.Discrete([0, 2], weights), 0, 0.5),
    ):
        assert_allclose(eb.marginal_log_prob(prior, data), expected)
    vectors = dist.Discrete([[0], [1]], weights), eb.MultivariateNormalData(X[:, None], se=1)
    assert_allclose(eb.marginal_log_prob(*vectors), expected)
