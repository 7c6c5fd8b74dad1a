"""Awkward simulated inputs. Each takes a generator and N, and returns a model's columns."""

import numpy as np
from multivariate import normal, ring, simulate

COVARIATES = 5


def _log_uniform(rng, low, high, n):
    return np.exp(rng.uniform(np.log(low), np.log(high), n))


def _observed(rng, theta, se):
    return rng.normal(theta, se), se


def _mild_se(rng, n):
    return rng.lognormal(0, 0.5, n)


def _wide_se(rng, n):
    return _log_uniform(rng, 0.01, 100, n)


def _spiked(rng, null_share, effects):
    return np.where(rng.random(len(effects)) < null_share, 0, effects)


def heavy_tails(rng, n):
    """θ ~ t(2), whose variance is infinite."""
    return _observed(rng, rng.standard_t(2, n), _mild_se(rng, n))


def wide_se(rng, n):
    """se from 0.01 to 100, and half of θ null."""
    return _observed(rng, _spiked(rng, 0.5, 2 * rng.standard_t(5, n)), _wide_se(rng, n))


def nearly_null(rng, n):
    """98% of θ null."""
    return _observed(rng, _spiked(rng, 0.98, 4 * rng.standard_t(4, n)), _mild_se(rng, n))


def one_sided_tail(rng, n):
    """80% of θ null and the rest Pareto, with se from 0.01 to 100."""
    return _observed(rng, _spiked(rng, 0.8, 4 * rng.pareto(2.5, n)), _wide_se(rng, n))


def student_noise(rng, n):
    """90% of θ null, with noise of 3 to 30 degrees of freedom."""
    se, df = _mild_se(rng, n), rng.uniform(3, 30, n)
    return _spiked(rng, 0.9, 3 * rng.standard_t(4, n)) + se * rng.standard_t(df), se, df


def laplace_noise(rng, n):
    """θ ~ t(4)."""
    scale = _mild_se(rng, n)
    return rng.laplace(rng.standard_t(4, n), scale), scale


def huge_counts(rng, n):
    """Exposures from 1 to 1e7."""
    exposure = _log_uniform(rng, 1, 1e7, n)
    return rng.poisson(rng.lognormal(0, 0.7, n) * exposure).astype(float), exposure


def rare_counts(rng, n):
    """About 90% of counts 0."""
    exposure = rng.lognormal(0, 1, n)
    return rng.poisson(rng.lognormal(-3.5, 1.5, n) * exposure).astype(float), exposure


def _successes(rng, trials):
    p = 1 / (1 + np.exp(1.5 - 0.7 * rng.standard_t(5, len(trials))))
    return rng.binomial(trials.astype(int), p).astype(float), trials


def huge_trials(rng, n):
    """From 1 to 1e7 trials."""
    return _successes(rng, np.floor(_log_uniform(rng, 1, 1e7, n)))


def few_trials(rng, n):
    """From 1 to 100 trials."""
    return _successes(rng, np.floor(_log_uniform(rng, 1, 101, n)))


def wide_variances(rng, n):
    """Variances over six orders of magnitude, on 1 to 200 degrees of freedom."""
    df = _log_uniform(rng, 1, 200, n)
    return rng.lognormal(-3, 2, n) * rng.chisquare(df) / df, df


def _covariates(rng, n):
    """A table whose columns are correlated and on unlike scales, and two indices of it."""
    z = rng.normal(size=(n, COVARIATES)) + 0.7 * rng.normal(size=(n, 1))
    return z * np.geomspace(0.3, 10, COVARIATES) + 1, z[:, 0] - z[:, 1] / 2, z[:, 2] / 3


def regression_wide_se(rng, n):
    """θ linear in five covariates with t(4) residuals, and se from 0.01 to 100."""
    z, trend, _ = _covariates(rng, n)
    return *_observed(rng, trend + rng.standard_t(4, n), _wide_se(rng, n)), z


def regression_spread(rng, n):
    """The centre and the spread of a skewed θ depend on five covariates."""
    z, trend, spread = _covariates(rng, n)
    theta = trend + 2 * np.exp(spread) * (rng.exponential(size=n) - 1)
    return *_observed(rng, theta, _mild_se(rng, n)), z


def regression_null_share(rng, n):
    """About 80% of θ null, at a rate that depends on five covariates."""
    z, trend, _ = _covariates(rng, n)
    theta = _spiked(rng, 1 / (1 + np.exp(-1.7 - trend)), 4 * rng.standard_t(4, n))
    return *_observed(rng, theta, _mild_se(rng, n)), z


def regression_counts(rng, n):
    """Log rates linear in five covariates, with exposures from 0.1 to 1e4."""
    z, trend, _ = _covariates(rng, n)
    exposure = _log_uniform(rng, 0.1, 1e4, n)
    return rng.poisson(rng.lognormal(trend / 2, 0.7) * exposure).astype(float), exposure, z


def vector_ring(rng, n):
    """θ on a circle, with a covariance for each unit."""
    return simulate(ring, n, 2, rng)[1:]


def vector_cloud(rng, n):
    """θ normal in three dimensions, with a covariance for each unit."""
    return simulate(normal, n, 3, rng)[1:]
