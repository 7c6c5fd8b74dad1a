"""SciPy's L-BFGS-B on vectorised NumPy likelihoods with analytic gradients, from moment starts.

Each function takes a model's two columns and returns the maximised log-likelihood.
"""

import numpy as np
from scipy import optimize
from scipy.special import digamma, expit, gammaln, log_ndtr

LOG_2PI = np.log(2 * np.pi)


def maximise(mean_and_gradient, start, n):
    def loss(parameters):
        value, gradient = mean_and_gradient(*parameters)
        return -value, -np.array(gradient)

    return -n * optimize.minimize(loss, start, jac=True, method="L-BFGS-B").fun


def excess_variance(x, se):
    return max(np.mean(x * x - se * se), 0.01 * np.mean(se * se))


def normal(x, se):
    noise = se * se

    def objective(loc, log_variance):
        precision = 1 / (noise + np.exp(log_variance))
        score = (x - loc) * precision
        value = np.mean(np.log(precision) - score * (x - loc)) / 2 - LOG_2PI / 2
        return value, (score.mean(), np.exp(log_variance) * np.mean(score * score - precision) / 2)

    return maximise(objective, [x.mean(), np.log(excess_variance(x - x.mean(), se))], len(x))


def gamma(k, exposure):
    constant = np.mean(k * np.log(exposure) - gammaln(k + 1))

    def objective(log_shape, log_rate):
        a, b = np.exp(log_shape), np.exp(log_rate)
        log_total = np.log(b + exposure)
        value = np.mean(gammaln(a + k) - (a + k) * log_total) - gammaln(a) + a * log_rate
        by_shape = np.mean(digamma(a + k) - log_total) - digamma(a) + log_rate
        return value + constant, (a * by_shape, a - b * np.mean((a + k) / (b + exposure)))

    rates = k / exposure
    mean = rates.mean()
    variance = max(rates.var() - mean * np.mean(1 / exposure), 0.01 * mean**2)
    return maximise(objective, np.log([mean**2 / variance, mean / variance]), len(k))


def beta(k, n):
    constant = np.mean(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))

    def objective(log_a, log_b):
        a, b = np.exp(log_a), np.exp(log_b)
        value = np.mean(gammaln(a + k) + gammaln(b + n - k) - gammaln(a + b + n))
        value += gammaln(a + b) - gammaln(a) - gammaln(b)
        shared = digamma(a + b) - np.mean(digamma(a + b + n))
        by_a, by_b = np.mean(digamma(a + k)) - digamma(a), np.mean(digamma(b + n - k)) - digamma(b)
        return value + constant, (a * (by_a + shared), b * (by_b + shared))

    p = (k / n).mean()
    concentration = max(p * (1 - p) / (k / n).var() - 1, 0.1)
    return maximise(objective, np.log([p * concentration, (1 - p) * concentration]), len(k))


def inverse_chi2(s2, df):
    half, squares = df / 2, df * s2 / 2
    constant = np.mean(half * np.log(squares) - np.log(s2) - gammaln(half))

    def objective(log_shape, log_rate):
        a, b = np.exp(log_shape), np.exp(log_rate)
        log_total = np.log(b + squares)
        value = np.mean(gammaln(a + half) - (a + half) * log_total) - gammaln(a) + a * log_rate
        by_shape = np.mean(digamma(a + half) - log_total) - digamma(a) + log_rate
        return value + constant, (a * by_shape, a - b * np.mean((a + half) / (b + squares)))

    return maximise(objective, np.log([2, 2 * np.exp(np.log(s2).mean())]), len(s2))


def spike_and_slab(slab, x, se, start_scale):
    """`slab(scale)` gives its log density and that density's derivative in log scale."""
    spike = -((x / se) ** 2 + LOG_2PI) / 2 - np.log(se)

    def objective(logit, log_scale):
        pi0, (log_slab, slope) = expit(logit), slab(np.exp(log_scale))
        log_slab = log_slab + np.log1p(-pi0)
        total = np.logaddexp(np.log(pi0) + spike, log_slab)
        signal = np.exp(log_slab - total)
        return total.mean(), (1 - pi0 - signal.mean(), np.mean(signal * slope))

    return maximise(objective, [0.0, np.log(start_scale)], len(x))


def point_normal(x, se):
    noise, squares = se * se, x * x

    def slab(scale):
        precision = 1 / (noise + scale * scale)
        z2 = squares * precision
        return (np.log(precision) - z2 - LOG_2PI) / 2, scale * scale * precision * (z2 - 1)

    return spike_and_slab(slab, x, se, np.sqrt(2 * excess_variance(x, se)))


def one_sided(z, ratio, scale):
    """For an exponential slab, with z = x / se and ratio = se / scale."""
    log_tail = log_ndtr(z - ratio)
    hazard = np.exp(-((z - ratio) ** 2 + LOG_2PI) / 2 - log_tail)
    value = ratio * (ratio / 2 - z) + log_tail - np.log(scale)
    return value, ratio * (z - ratio + hazard) - 1


def point_exponential(x, se):
    z = x / se
    start = np.sqrt(excess_variance(x, se))
    return spike_and_slab(lambda scale: one_sided(z, se / scale, scale), x, se, start)


def point_laplace(x, se):
    z = x / se

    def slab(scale):
        (right, by_right), (left, by_left) = (one_sided(s, se / scale, scale) for s in (z, -z))
        total = np.logaddexp(right, left)
        return total - np.log(2), by_left + np.exp(right - total) * (by_right - by_left)

    return spike_and_slab(slab, x, se, np.sqrt(excess_variance(x, se)))
