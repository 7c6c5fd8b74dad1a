"""SciPy's L-BFGS-B on vectorised NumPy likelihoods with analytic gradients, from moment starts.

Each fit takes a model's columns and returns the maximised log-likelihood.
"""

import numpy as np
from scipy import optimize
from scipy.special import digamma, expit, gammaln, log_expit, log_ndtr, softmax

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


def spike_density(x, se):
    return -((x / se) ** 2 + LOG_2PI) / 2 - np.log(se)


def spike_and_slab(slab, x, se, start_scale):
    """`slab(scale)` gives its log density and that density's derivative in log scale."""
    spike = spike_density(x, se)

    def objective(logit, log_scale):
        pi0, (log_slab, slope) = expit(logit), slab(np.exp(log_scale))
        log_slab = log_slab + np.log1p(-pi0)
        total = np.logaddexp(np.log(pi0) + spike, log_slab)
        signal = np.exp(log_slab - total)
        return total.mean(), (1 - pi0 - signal.mean(), np.mean(signal * slope))

    return maximise(objective, [0.0, np.log(start_scale)], len(x))


def normal_slab(x, se):
    noise, squares = se * se, x * x

    def slab(scale):
        precision = 1 / (noise + scale * scale)
        z2 = squares * precision
        return (np.log(precision) - z2 - LOG_2PI) / 2, scale * scale * precision * (z2 - 1)

    return slab


def point_normal(x, se):
    return spike_and_slab(normal_slab(x, se), x, se, np.sqrt(2 * excess_variance(x, se)))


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


def design(z):
    """An intercept and the whitened covariates as rows, on which L-BFGS-B takes few steps."""
    centred = (z - z.mean(axis=0)).T
    whitening = np.linalg.inv(np.linalg.cholesky(centred @ centred.T / len(z)))
    return np.vstack([np.ones(len(z)), whitening @ centred])


def meta_regression(x, se, z, reml=False):
    """Searches the variance alone, with the coefficients by weighted least squares."""
    rows, noise, n = design(z), se * se, len(x)

    def profile(log_variance, restricted):
        precision = 1 / (noise + np.exp(log_variance))
        weighted = rows * precision
        information = weighted @ rows.T
        residual = x - np.linalg.solve(information, weighted @ x) @ rows
        score = residual * precision
        value = np.log(precision).sum() - score @ residual - n * LOG_2PI
        slope = score @ score - precision.sum()
        if restricted:
            value -= np.linalg.slogdet(information)[1]
            slope += np.trace(np.linalg.solve(information, weighted @ weighted.T))
        return value / (2 * n), np.exp(log_variance) * slope / (2 * n)

    def loss(parameters):
        value, slope = profile(parameters[0], reml)
        return -value, [-slope]

    start = np.log(excess_variance(x - (rows @ x / n) @ rows, se))
    found = optimize.minimize(loss, [start], jac=True, method="L-BFGS-B")
    return n * profile(found.x[0], False)[0] if reml else -n * found.fun


def normal_regression(x, se, z):
    """The centre and the log variance are both linear."""
    rows, noise, n = design(z), se * se, len(x)

    def objective(*parameters):
        loc, log_variance = np.reshape(parameters, (2, -1)) @ rows
        variance = np.exp(log_variance)
        precision = 1 / (noise + variance)
        score = (x - loc) * precision
        value = np.mean(np.log(precision) - score * (x - loc)) / 2 - LOG_2PI / 2
        return value, np.append(rows @ score, rows @ (variance * (score**2 - precision)) / 2) / n

    trend = rows @ x / n
    spread = np.log(excess_variance(x - trend @ rows, se))
    return maximise(objective, [*trend, spread, *np.zeros(z.shape[1])], n)


def gamma_regression(k, exposure, z):
    """Negative binomial regression."""
    rows, offset, n = design(z), np.log(exposure), len(k)
    constant = np.mean(gammaln(k + 1))

    def objective(log_shape, *coefficients):
        a, log_mean = np.exp(log_shape), np.array(coefficients) @ rows + offset
        total = a + np.exp(log_mean)
        log_total, ratio = np.log(total), (a + k) / total
        value = np.mean(gammaln(a + k) + k * log_mean - (a + k) * log_total)
        by_shape = np.mean(digamma(a + k) - log_total - ratio) - digamma(a) + log_shape + 1
        gradient = a * np.append(by_shape, rows @ (ratio - 1) / n)
        return value - gammaln(a) + a * log_shape - constant, gradient

    return maximise(objective, [0.0, *(rows @ (np.log(k + 0.5) - offset) / n)], n)


def point_normal_regression(x, se, z):
    """The logit of the spike's share is linear."""
    rows, spike, slab = design(z), spike_density(x, se), normal_slab(x, se)

    def objective(log_scale, *coefficients):
        logit, (log_slab, slope) = np.array(coefficients) @ rows, slab(np.exp(log_scale))
        log_share, odds = log_expit(-logit), log_slab - spike - logit
        log_signal = log_expit(odds)
        signal = np.exp(log_signal)
        gradient = np.append(signal @ slope, rows @ (np.exp(log_share) - signal)) / len(x)
        return np.mean(log_share + log_slab - log_signal), gradient

    return maximise(
        objective, [np.log(2 * excess_variance(x, se)) / 2, *np.zeros(len(rows))], len(x)
    )


def log_spline(k, n, grid, basis):
    """Binomial data, with a penalty of ‖α‖ that the result leaves out."""
    ways = gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
    likelihood = np.exp(np.stack([k, n - k, ways], 1) @ [np.log(grid), np.log1p(-grid), grid**0])

    def loss(alpha):
        weights, length = softmax(basis @ alpha), np.linalg.norm(alpha)
        marginal = likelihood @ weights
        gradient = (weights * ((1 / marginal) @ likelihood - len(k))) @ basis
        return (length - np.log(marginal).sum()) / len(k), (alpha / length - gradient) / len(k)

    found = optimize.minimize(loss, np.ones(basis.shape[1]), jac=True, method="L-BFGS-B")
    return np.linalg.norm(found.x) - len(k) * found.fun


def multivariate_normal(x, cov):
    """The prior's covariance is L Lᵀ, with L lower triangular."""
    n, d = x.shape
    lower = np.tril_indices(d)

    def objective(*parameters):
        factor = np.zeros((d, d))
        factor[lower] = parameters[d:]
        total, residual = cov + factor @ factor.T, x - parameters[:d]
        precision = np.linalg.inv(total)
        score = np.einsum("nij,nj->ni", precision, residual)
        value = np.linalg.slogdet(total)[1].mean() + np.vdot(score, residual) / n + d * LOG_2PI
        by_factor = (score.T @ score / n - precision.mean(axis=0)) @ factor
        return -value / 2, np.append(score.mean(axis=0), by_factor[lower])

    values, vectors = np.linalg.eigh(np.cov(x.T) - cov.mean(axis=0))
    start = np.linalg.cholesky((vectors * np.maximum(values, 0.01)) @ vectors.T)
    return maximise(objective, np.append(x.mean(axis=0), start[lower]), n)
