"""Simulated problems and dense SciPy answers that share no code with ebjax."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ebjax as eb

X = np.array([-2.0, -1, 0, 1, 4])
MODELS = ["normal", "poisson", "binomial", "variance", "custom"]


def laplace(theta, x, scale):
    return -jnp.abs(x - theta) / scale - jnp.log(2 * scale)


def simulate(model, n, seed=0):
    """θ and the two columns of `model`."""
    rng = np.random.default_rng(seed)
    noise = np.exp(0.4 * rng.normal(size=n))
    if model == "poisson":
        theta = rng.gamma(1.5, 2, n)
        return theta, (rng.poisson(theta * noise), noise)
    if model == "binomial":
        theta, trials = rng.beta(0.7, 1.5, n), rng.integers(1, 60, n)
        return theta, (rng.binomial(trials, theta), trials)
    if model == "variance":
        theta, df = np.exp(rng.normal(size=n)), rng.integers(2, 20, n)
        return theta, (theta * rng.chisquare(df) / df, df)
    theta = np.where(rng.random(n) < 0.6, 0, 2 * rng.standard_t(8, n))
    error = rng.normal(size=n) if model == "normal" else rng.laplace(size=n)
    return theta, (theta + noise * error, noise)


def make_data(model, *columns, **options):
    if model == "student":
        return eb.StudentData(*columns, df=5, **options)
    if model == "custom":
        return eb.CustomData(laplace, *columns, **options)
    return getattr(eb, f"{model.title()}Data")(*columns, **options)


def family_for(model, size=None):
    return eb.families.NPMLE(np.linspace(-15, 15, size or 120) if model == "custom" else size)


def log_likelihoods(model, columns, grid):
    a, b = (np.asarray(column, float)[:, None] for column in np.broadcast_arrays(*columns))
    grid = np.asarray(grid, float)
    return {
        "normal": lambda: stats.norm.logpdf(a, grid, b),
        "poisson": lambda: stats.poisson.logpmf(a, grid * b),
        "binomial": lambda: stats.binom.logpmf(a, b, grid),
        "variance": lambda: stats.gamma.logpdf(a, b / 2, scale=2 * grid / b),
        "custom": lambda: stats.laplace.logpdf(a, grid, b),
    }[model]()


def bayes(matrix, weights):
    """Log marginals and posterior probabilities."""
    with np.errstate(divide="ignore"):
        joint = matrix + np.log(np.asarray(weights, float))
    marginal = special.logsumexp(joint, axis=1)
    return marginal, np.exp(joint - marginal[:, None])


def certificate(matrix, weights, counts=1.0):
    """The total log-likelihood and the gap."""
    marginal, _ = bayes(matrix, weights)
    counts = np.broadcast_to(counts, marginal.shape)
    gradient = counts @ np.exp(matrix - marginal[:, None]) / counts.sum()
    return counts @ marginal, counts.sum() * np.log(gradient.max())


def assert_certified(fit, model, columns, counts=1.0, tol=1e-8):
    matrix = log_likelihoods(model, columns, fit.prior.atoms)
    value, gap = certificate(matrix, fit.prior.weights, counts)
    total = np.broadcast_to(counts, len(matrix)).sum()
    assert fit.converged
    assert gap <= tol * total * 1.001
    assert abs(fit.gap - gap) <= 1e-11 * total
    np.testing.assert_allclose(fit.log_likelihood, value, rtol=1e-11, atol=1e-11)
    assert abs(np.sum(fit.prior.weights) - 1) < 1e-12
    assert np.min(fit.prior.weights) >= 0


def _spiked(x, se, loc, pi0, log_slab):
    if not np.all((pi0 >= 0) & (pi0 <= 1)):
        return np.full(len(x), -1e10)
    with np.errstate(divide="ignore"):
        return np.logaddexp(np.log(pi0) + stats.norm.logpdf(x, loc, se), np.log1p(-pi0) + log_slab)


def _exponential(x, se, loc, scale):
    return stats.exponnorm.logpdf(x, scale / se, loc, se)


# Log marginal densities, from a model's two columns and a family's parameters.
FAMILY_LIKELIHOODS = {
    "normal": lambda x, se, loc, scale: stats.norm.logpdf(x, loc, np.hypot(se, scale)),
    "gamma": lambda k, e, mean, shape: stats.nbinom.logpmf(k, shape, shape / (shape + mean * e)),
    "beta": lambda k, n, mean, concentration: stats.betabinom.logpmf(
        k, n, mean * concentration, (1 - mean) * concentration
    ),
    "inverse_chi2": lambda s2, own, df, scale: stats.f.logpdf(s2, own, df, scale=scale),
    "point_normal": lambda x, se, loc, pi0, scale: _spiked(
        x, se, loc, pi0, stats.norm.logpdf(x, loc, np.hypot(se, scale))
    ),
    "point_laplace": lambda x, se, loc, pi0, scale: _spiked(
        x,
        se,
        loc,
        pi0,
        np.logaddexp(_exponential(x, se, loc, scale), _exponential(-x, se, -loc, scale))
        - np.log(2),
    ),
    "point_exponential": lambda x, se, loc, pi0, scale: _spiked(
        x, se, loc, pi0, _exponential(x, se, loc, scale)
    ),
}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)
