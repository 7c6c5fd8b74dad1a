"""Rows without data, rows that are only left out of a fit, and exact observations."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import ebjax as eb
from ebjax import dist, families

RNG = np.random.default_rng(0)
Z = RNG.normal(size=600)
THETA = 3 * Z + 0.3 * RNG.normal(size=600)
X = RNG.normal(THETA)
GAPS = np.arange(600) % 4 == 0


@pytest.mark.parametrize("name", ["covariates", "weights"])
def test_an_observation_counts_in_its_posterior_whatever_else_is_missing(name):
    x, se = np.r_[9.0, X], np.r_[0.1, np.ones(600)]
    data = eb.NormalData(x, se, missing="omit", **{name: np.r_[np.nan, np.ones(600)]})
    fit = eb.fit(data, families.Normal())
    assert fit.units == 600 + (name == "covariates")
    assert_allclose(fit.posterior(data).mean()[0], 8.99, atol=0.005)
    expected = stats.norm.logpdf(9, fit.prior.loc, np.hypot(fit.prior.scale, 0.1))
    assert_allclose(eb.marginal_log_prob(fit.prior, data)[0], expected)
    assert fit.select(data, above=0)[0]


@pytest.mark.parametrize(
    "family",
    [
        families.Normal(loc=eb.Linear(["z"])),
        families.LocationScale(families.Normal(), loc=eb.Linear(["z"]), scale=None),
    ],
)
def test_only_the_covariates_that_a_family_uses_drop_rows(family, tmp_path):
    z = np.where(GAPS, np.nan, Z)
    unused = {"sparse": np.roll(z, 1), "empty": np.full(600, np.nan)}
    data = eb.NormalData(X, covariates={"z": z} | unused, missing="omit")
    fit = eb.fit(data, family)
    complete = eb.fit(eb.NormalData(X[~GAPS], covariates={"z": Z[~GAPS]}), family)
    assert_allclose(fit.log_likelihood, complete.log_likelihood)
    eb.save(tmp_path / "prior.json", fit.prior)
    loaded = eb.load(tmp_path / "prior.json")
    assert_array_equal(eb.posterior(loaded, data).mean(), fit.posterior(data).mean())


@pytest.mark.parametrize("family", [None, families.Normal(loc=eb.Linear())])
def test_intervals_allow_for_a_missing_covariate(family):
    data = eb.NormalData(X, covariates={"z": np.where(GAPS, np.nan, Z)}, missing="omit")
    lower, upper = eb.fit(data, family).interval(data)
    covered = (lower < THETA) & (upper > THETA)
    assert covered[GAPS].mean() > 0.9 and covered[~GAPS].mean() > 0.9


def test_rows_without_data_are_in_no_list():
    x, se = np.random.default_rng(1).normal(0, 6, 300), np.ones(300)
    x[:20], se[20:30] = np.nan, np.inf
    data, rest = eb.NormalData(x, se, missing="omit"), eb.NormalData(x[30:])
    fit = eb.fit(data)
    for svalues in lambda d: fit.summary(d)["svalue"], lambda d: fit.posterior(d).svalue():
        assert_allclose(svalues(data), np.r_[np.ones(30), svalues(rest)])
    chosen = fit.select(data, above=0, below=0, fdr=1)
    assert_array_equal(chosen, np.arange(300) >= 30)


def test_units_without_trials_are_not_selected_for_the_prior_alone():
    data = eb.BinomialData([0, 8, 9], [0, 10, 10])
    svalues = eb.posterior(dist.Beta(20, 2), data).svalue(0.5)
    assert svalues[0] == 1 and svalues[1:].max() < 1e-4


@pytest.mark.parametrize("cov", [np.eye(2), np.zeros((2, 2))])
def test_a_lone_omitted_vector_gets_the_prior(cov):
    data = eb.MultivariateNormalData([[np.nan, 1.0]], cov, missing="omit")
    post = eb.posterior(dist.MultivariateNormal([1, 2], [[4, 1], [1, 1]]), data)
    assert_allclose([post.mean()[0], post.sd()[0]], [[1, 2], [2, 1]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: eb.StudentData([5.0, 1.0], [np.nan, 1.0], df=[0, 3], missing="omit"),
        lambda: eb.PoissonData([np.nan, 1], [-999, 1], missing="omit"),
        lambda: eb.BinomialData([-1, 1], [None, 3], missing="omit"),
    ],
)
def test_the_rest_of_an_omitted_row_is_not_read(make):
    assert_allclose(eb.posterior(dist.Discrete([0.2, 0.6], [0.5, 0.5]), make()).mean()[0], 0.4)


def test_moderated_t_passes_over_omitted_rows():
    data = eb.VarianceData([np.nan, np.nan, 1, 2], [0, 0, 4, 4], missing="omit")
    prior = dist.ScaledInvChi2(4, 1)
    test = eb.moderated_t([np.nan, 1, 1, 1], data, prior, unscaled_se=[np.nan, np.inf, 1, 1])
    assert_allclose(test.t, [np.nan, np.nan, 1, 1.5**-0.5])


SPIKED = dist.Mixture([0.5, 0.5], [dist.PointMass(0), dist.Laplace(0, 1)])
BOUNDED = [
    dist.Discrete([-1, 2.91], [0.5, 0.5]),
    dist.PointMass(3),
    dist.Normal(3, 0),
    dist.Mixture([0.5, 0.5], dist.Uniform([2, 3], [2, 4])),
    dist.Exponential(2, 1),
]


@pytest.mark.parametrize("prior", [SPIKED, *BOUNDED])
def test_an_exact_observation_is_its_own_posterior(prior):
    x = np.array([0, 1.7, 3.0])
    post = eb.posterior(prior, eb.NormalData(x, 0.0))
    assert_allclose([post.mean(), post.quantile(0.1), post.sd()], [x, x, 0 * x], atol=1e-15)


@pytest.mark.parametrize("prior", [BOUNDED[0], BOUNDED[3]])
def test_exact_student_observations_too_and_under_jit(prior):
    def mean(x):
        return eb.posterior(prior, eb.StudentData(x, 0.0, df=3)).mean()

    assert_allclose([mean([0, 1.7]), jax.jit(mean)(np.array([0, 1.7]))], [[0, 1.7]] * 2, atol=1e-6)


def test_exact_observations_on_a_spike_outside_a_slab_and_in_ranks():
    data = eb.NormalData([0, 1.7, 1.6], 0.0)
    assert_array_equal(eb.posterior(SPIKED, data).lfdr(), [1, 0, 0])
    assert_allclose(eb.expected_ranks(BOUNDED[0], data), [3, 1, 2])
    assert_array_equal(eb.posterior(dist.Gamma(2, 1), eb.NormalData([-1, 2], 0.0)).mean(), [-1, 2])


@pytest.mark.parametrize(("df", "marginal"), [(1, np.inf), (2, np.log(0.625)), (4, -np.inf)])
def test_a_variance_of_zero_has_the_limiting_posterior(df, marginal):
    prior = dist.Mixture([0.5, 0.5], dist.ScaledInvChi2(8, [1, 4]))
    data, scales = eb.VarianceData([0.0], df), np.array([1.0, 4.0])
    expected = np.average(8 * scales / (6 + df), weights=scales ** (-df / 2))
    assert_allclose(eb.posterior(prior, data).mean(), expected)
    assert_allclose(eb.marginal_log_prob(prior, data), marginal)
