"""Continuous priors, their posteriors and the classical rules, against SciPy."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import X, certificate, exhaustive, simulate, thorough
from scipy import integrate, stats

import ebjax as eb
from ebjax import dist

PRIORS = {
    "normal": (dist.Normal(1, 2), stats.norm(1, 2)),
    "laplace": (dist.Laplace(1, 2), stats.laplace(1, 2)),
    "exponential": (dist.Exponential(1, 2), stats.expon(1, 2)),
    "uniform": (dist.Uniform(0.2, 3), stats.uniform(0.2, 2.8)),
    "gamma": (dist.Gamma(0.7, 2), stats.gamma(0.7, scale=0.5)),
    "beta": (dist.Beta(2, 0.8), stats.beta(2, 0.8)),
    "inverse_chi2": (dist.ScaledInvChi2(7, 2), stats.invgamma(3.5, scale=7)),
}
LIKELIHOODS = {
    "normal": (eb.NormalData([2.5, 0], [0.7, np.inf]), lambda t: stats.norm.pdf(2.5, t, 0.7)),
    "student": (
        eb.StudentData([2.5, 0], [0.7, np.inf], df=3),
        lambda t: stats.t.pdf(2.5, 3, t, 0.7),
    ),
    "poisson": (eb.PoissonData([4, 0], [1.5, 0]), lambda t: stats.poisson.pmf(4, 1.5 * t)),
    "binomial": (eb.BinomialData([3, 0], [8, 0]), lambda t: stats.binom.pmf(3, 8, t)),
    "variance": (eb.VarianceData([1.5, 1], [4, 0]), lambda t: stats.gamma.pdf(1.5, 2, scale=t / 2)),
}
SPIKED = dist.Mixture([0.7, 0.3], [dist.PointMass(0), dist.Normal(0, 2)])


@pytest.mark.parametrize("name", PRIORS)
def test_prior_methods(name):
    prior, twin = PRIORS[name]
    assert_allclose([prior.mean(), prior.sd()], [twin.mean(), twin.std()], rtol=1e-12)
    levels = np.array([0, 1e-12, 0.2, 0.5, 0.99, 1])
    assert_allclose(prior.quantile(levels), twin.ppf(levels), rtol=1e-9)
    points = np.r_[-np.inf, twin.ppf(levels[2:-1]), np.inf]
    assert_allclose(prior.cdf(points), twin.cdf(points), rtol=1e-10)
    assert stats.kstest(prior.sample(jax.random.key(0), 2000), twin.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("normal", "normal"),
        thorough("laplace", "normal"),
        thorough("uniform", "normal"),
        ("gamma", "poisson"),
        thorough("beta", "binomial"),
        thorough("inverse_chi2", "variance"),
        thorough("normal", "student"),
        exhaustive("exponential", "poisson"),
    ],
)
def test_posterior_methods(name, model):
    """The second unit is uninformative, and gets the prior."""
    (prior, twin), (data, likelihood) = PRIORS[name], LIKELIHOODS[model]
    low, high = twin.ppf(1e-300), twin.isf(1e-17)

    def mass(function=np.ones_like, upto=high):
        integrand = lambda t: function(t) * twin.pdf(t) * likelihood(t)  # noqa: E731
        edges = np.clip([low, -5, 0.5, 1, 3, 10, 100, high], low, upto)
        return sum(integrate.quad(integrand, a, b, epsabs=1e-14)[0] for a, b in pairwise(edges))

    total, post = mass(), eb.posterior(prior, data)
    mean = mass(lambda t: t) / total
    sd = (mass(lambda t: (t - mean) ** 2) / total) ** 0.5
    assert_allclose(eb.marginal_log_prob(prior, data), [np.log(total), 0], atol=1e-8)
    assert_allclose([post.mean(), post.sd()], [[mean, twin.mean()], [sd, twin.std()]], rtol=1e-7)
    assert_allclose(post.expect(jnp.tanh)[0], mass(np.tanh) / total, rtol=1e-7)
    lower, upper = post.interval(0.9)
    assert_allclose(
        [mass(upto=lower[0]), mass(upto=upper[0])], total * np.r_[0.05, 0.95], rtol=1e-7
    )
    assert_allclose([lower[1], upper[1]], twin.interval(0.9), rtol=1e-8)
    assert_allclose(post.sf(upper), 0.05, rtol=1e-8)


def test_spike_and_slab_posterior(x64):
    x = np.array([-6.0, 0.3, 2.0, 30.0])
    post = eb.posterior(SPIKED, eb.NormalData(x))
    odds = np.exp(stats.norm.logpdf(x) - stats.norm.logpdf(x, 0, 5**0.5)) * 0.7 / 0.3
    null, slab = odds / (1 + odds), stats.norm(0.8 * x, 0.8**0.5)
    assert_allclose(post.lfdr(), null, rtol=1e-11)
    assert_allclose(
        post.lfsr(), null + (1 - null) * np.minimum(slab.cdf(0), slab.sf(0)), rtol=1e-11
    )
    assert_allclose(post.mean(), (1 - null) * 0.8 * x, rtol=1e-12)
    for q in 1e-30, 0.03, 0.5, 0.9:
        below, above = (slab.ppf(np.clip((q - m) / (1 - null), 0, 1)) for m in (0, null))
        expected = np.where(below < 0, below, np.maximum(above, 0))
        assert_allclose(post.quantile(q), expected, rtol=1e-10)
    draws = post.sample(jax.random.key(1), 4000)
    assert_allclose((draws == 0).mean(axis=0), null, atol=0.03)
    assert_allclose(draws.mean(axis=0), post.mean(), atol=0.07)


@pytest.mark.thorough
def test_quantile_derivatives_on_and_off_a_spike():
    def quantiles(p):
        prior = dist.Mixture([0.7, 0.3], [dist.PointMass(p[0]), dist.Normal(0, p[1])])
        return eb.posterior(prior, eb.NormalData([0.3, 4.0])).quantile(0.6)

    at, step = np.array([0.1, 2.0]), 1e-5 * np.eye(2)
    with jax.enable_x64(True):
        slope = jax.jit(jax.jacrev(quantiles))
        for function, derivative in (quantiles, slope), (slope, jax.jit(jax.jacfwd(slope))):
            expected = [(function(at + h) - function(at - h)) / 2e-5 for h in step]
            assert_allclose(derivative(at), np.stack(expected, axis=-1), atol=1e-7)


def test_listed_and_stacked_components_agree():
    scales, data = np.array([0, 1, 3.0]), eb.NormalData(X)
    listed = [dist.Discrete([0], [1]), dist.Mixture([1], [dist.Normal(0, 1)]), dist.Normal(0, 3)]
    weights = np.random.default_rng(0).dirichlet(np.ones(3), 5)
    by_unit = dist.Normal(0, np.tile(scales, (5, 1)))
    expected = eb.posterior(dist.Mixture(weights, listed), data).lfsr()
    assert_allclose(eb.posterior(dist.Mixture(weights, by_unit), data).lfsr(), expected, rtol=1e-13)
    assert_allclose(dist.Mixture(weights, by_unit).sd(), (weights @ scales**2) ** 0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dist.Normal(0, -1), "scale: entry 0"),
        (lambda: dist.Normal(np.zeros(2), np.ones(3)), r"\(2,\).*\(3,\)"),
        (lambda: dist.Mixture([0.5, 0.2], dist.Normal(0, [1, 2])), "do not sum to 1"),
        (lambda: dist.Mixture([0.5, 0.5], [dist.Normal(0, 1)]), "for 1 components"),
        (lambda: eb.posterior(dist.Normal(X, 1), eb.NormalData(X[:2])), "for 2 units"),
        (lambda: eb.posterior(dist.Normal(0, 1), eb.NormalData(X)).lfdr(), "PointNormal"),
        (lambda: eb.posterior(dist.Normal(0, 1), eb.PoissonData([1])).mean(), "support of Normal"),
        (lambda: eb.james_stein(X, se=0), "se: row 0 is 0"),
        (lambda: eb.robbins([1, 2.5]), "row 1 is not a whole number"),
        (lambda: eb.tweedie(dist.Beta(1, 1), eb.BinomialData([1], 2)), "data must be"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("prior", "model"),
    [
        (SPIKED, "normal"),
        (dist.Laplace(0, 1), "normal"),
        (dist.Mixture([0.5, 0.5], dist.Uniform([-2, 0], [0, 5])), "normal"),
        (dist.Discrete([-1, 0, 3], [0.2, 0.5, 0.3]), "normal"),
        (dist.Gamma(1.5, 0.5), "poisson"),
        (dist.Discrete([0, 1, 6], [0.2, 0.5, 0.3]), "poisson"),
    ],
)
def test_posterior_means_follow_from_the_marginal(prior, model):
    data = getattr(eb, f"{model.title()}Data")(*simulate(model, 100)[1])
    assert_allclose(
        eb.tweedie(prior, data), eb.posterior(prior, data).mean(), rtol=1e-11, atol=1e-11
    )


def test_james_stein(x64):
    assert_allclose(eb.james_stein(X), (1 - 3 / 22) * X)
    assert_allclose(eb.james_stein(X, 2.0, loc=None), 0.4 + (1 - 8 / 21.2) * (X - 0.4))
    assert_allclose(eb.james_stein(X, 4.0, positive_part=False), (1 - 48 / 22) * X)
    assert_array_equal(eb.james_stein(X, 4.0, loc=1), 1)
    assert_array_equal(eb.james_stein(X[:2]), X[:2])
    assert_array_equal(eb.james_stein(np.zeros(5), positive_part=False), 0)
    assert_allclose(jax.jit(eb.james_stein)(X), (1 - 3 / 22) * X, rtol=1e-6)


def test_robbins(x64):
    counts = np.array([0, 1, 0, 2, 1, 0, 4, 0])
    expected = np.array([0.5, 1, 0, 0, 0])[counts]
    assert_allclose(eb.robbins(counts), expected)
    assert_allclose(jax.jit(eb.robbins)(counts), expected)
    assert_allclose(eb.robbins([10**12, 10**12 + 1], [2, 1]), [(10**12 + 1) / 2, 0])


def test_moderated_t_is_uniform_under_the_null():
    rng = np.random.default_rng(0)
    variances = 6 * 2 / rng.chisquare(6, 3000)
    data = eb.VarianceData(variances * rng.chisquare(3, 3000) / 3, 3)
    effects = 0.5 * rng.normal(0, variances**0.5)
    test = eb.moderated_t(effects, data, unscaled_se=0.5)
    assert_allclose(test.t, effects / (0.5 * eb.moderated_variance(data) ** 0.5))
    assert_allclose(test.p_value, 2 * stats.t.sf(np.abs(test.t), test.df), rtol=1e-9)
    assert stats.kstest(test.p_value, "uniform").pvalue > 0.01


def test_student_errors_with_unequal_df():
    rng = np.random.default_rng(0)
    df = rng.integers(2, 9, 5000)
    x = rng.choice([0, 3], 5000) + rng.standard_t(df)
    fit = eb.fit(eb.StudentData(x, df=df), eb.families.NPMLE(np.linspace(-5, 8, 40)))
    matrix = stats.t.logpdf(x[:, None], df[:, None], fit.prior.atoms)
    total, gap = certificate(matrix, fit.prior.weights)
    assert_allclose(fit.log_likelihood, total, rtol=1e-11)
    assert gap < 1e-8 * 5000
