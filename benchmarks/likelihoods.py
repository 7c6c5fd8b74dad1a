"""Log marginal densities in NumPy and SciPy that share no code with ebjax.

SciPy's own log densities of counts lose their digits at the sizes that the sweep reaches, so all of
them are written here through one Poisson term, in the form of a deviance.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

_LOG_2PI = np.log(2 * np.pi)
_NODES, _NODE_WEIGHTS = special.roots_legendre(12)
_RUNGS = 2.0 ** np.arange(-3, 44)
_LADDER = np.concatenate([-_RUNGS, [0.0], _RUNGS])


class Units(NamedTuple):
    """A sampling model's two columns. Those of vector data are x (N, d) and cov (N, d, d)."""

    model: str
    observed: np.ndarray
    known: np.ndarray  # se, exposure, trials, df or cov
    df: float = np.inf  # of Student data

    def at(self, index):
        return self._replace(observed=self.observed[index], known=self.known[index])

    def estimates(self):
        """Each unit's own estimate of θ, and about its standard error."""
        a, b = self.observed, self.known
        if self.model == "poisson":
            return a / b, np.sqrt(a + 1) / b
        if self.model == "binomial":
            return a / b, np.sqrt((a + 1) * (b - a + 1) / (b + 2)) / b
        if self.model == "variance":
            return a, a * np.sqrt(2 / b)
        return a, np.sqrt(np.diagonal(b, 0, 1, 2)) if self.model == "vector" else b


def _poisson(k, mean):
    """log(mean^k exp(−mean) / k!), for any real k >= 0."""
    large = np.maximum(k, 30.0)
    s = large**-2
    stirling = (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s / 1680))) / large
    ratio = (mean - k) / large
    log_ratio = np.where(ratio > -0.5, np.log1p(ratio), np.log(mean / large))
    saddle = k * (log_ratio - ratio) - stirling - (_LOG_2PI + np.log(large)) / 2
    return np.where(k < 30, special.xlogy(k, mean) - mean - special.gammaln(k + 1), saddle)


def _binomial(successes, failures, p, q):
    n = successes + failures
    return _poisson(successes, n * p) + _poisson(failures, n * q) - _poisson(n, n)


def _gamma(theta, shape, rate):
    return _poisson(shape, rate * theta) + np.log(shape / theta)


def _beta(p, q, a, b):
    return _binomial(a, b, p, q) + np.log(a * b / (a + b) / (p * q))


def _gaussian(residual, sd):
    return -((residual / sd) ** 2 + _LOG_2PI) / 2 - np.log(sd)


def point(units, theta):
    model, a, b, df = units
    if model == "normal":
        return _gaussian(a - theta, b)
    if model == "student":
        constant = special.betaln(df / 2, 0.5) + np.log(b * df**0.5)
        return -(df + 1) / 2 * np.log1p(((a - theta) / b) ** 2 / df) - constant
    if model == "custom":
        return -np.abs(a - theta) / b - np.log(2 * b)
    if model == "poisson":
        return _poisson(a, theta * b)
    if model == "binomial":
        return _binomial(a, b - a, theta, 1 - theta)
    return np.where(theta > 0, _gamma(a, b / 2, b / 2 / theta), -np.inf)


def _integral(units, log_density, loc, scale, low, high):
    """Over θ = loc + scale · u, for u from `low` to `high`, with a point where `scale` is 0.

    Gauss–Legendre panels double in length away from `loc` and from the likelihood's peak.
    """
    arrays = np.broadcast_arrays(units.observed, units.known, loc, scale)
    observed, known, loc, scale = (array.reshape(-1, 1) for array in arrays)
    if units.model in ("normal", "student", "custom"):  # Offsets would round the nodes.
        observed, loc = observed - loc, 0 * loc
    flat, unit = units._replace(observed=observed, known=known), np.where(scale == 0, 1.0, scale)
    peak, width = flat.estimates()
    about_peak = (peak - loc + width * _LADDER) / unit
    edges = np.concatenate([about_peak, 0 * peak + _LADDER], axis=1)
    edges = np.sort(np.clip(edges, low, high), axis=1)
    row, panel = np.nonzero(np.diff(edges, axis=1) > 0)
    start, half = edges[row, panel, None], (edges[row, panel + 1] - edges[row, panel])[:, None] / 2
    u = start + half * (1 + _NODES)
    logs = point(flat.at(row), loc[row] + scale[row] * u) + log_density(u)
    first = np.searchsorted(row, np.arange(len(edges)))
    top = np.maximum(np.maximum.reduceat(logs.max(axis=1), first), -1e300)
    total = np.add.reduceat((half * np.exp(logs - top[row, None])) @ _NODE_WEIGHTS, first)
    return (top + np.log(total)).reshape(arrays[0].shape)


def normal(units, loc, scale):
    if units.model == "normal":
        return _gaussian(units.observed - loc, np.hypot(units.known, scale))
    return _integral(units, lambda u: _gaussian(u, 1.0), loc, scale, -64, 64)


def exponential(units, loc, scale):
    """A negative `scale` lies below `loc`."""
    if units.model != "normal":
        return _integral(units, np.negative, loc, scale, 0, 2.0**40)
    residual, se, size = (units.observed - loc) * np.sign(scale), units.known, np.abs(scale)
    z = se / size - residual / se
    mills = _gaussian(residual, se) + np.log(special.erfcx(z / 2**0.5) * se / size * 0.5)
    direct = se / size * (z - se / size / 2) + special.log_ndtr(-z) - np.log(size)
    return np.where(size == 0, point(units, loc), np.where(z > 0, mills + _LOG_2PI / 2, direct))


def laplace(units, loc, scale):
    return np.logaddexp(exponential(units, loc, scale), exponential(units, loc, -scale)) - np.log(2)


def uniform(units, low, high):
    if units.model != "normal":
        return _integral(units, np.zeros_like, low, high - low, 0, 1)
    ends = (low - units.observed) / units.known, (high - units.observed) / units.known
    flip = np.where(ends[0] + ends[1] > 0, -1, 1)
    near = special.log_ndtr(np.maximum(flip * ends[0], flip * ends[1]))
    far = special.log_ndtr(np.minimum(flip * ends[0], flip * ends[1]))
    wide = near + np.log(-np.expm1(far - near) / (high - low))
    # The difference of tails cancels over a short stretch, where a series does not.
    z, length = (ends[0] + ends[1]) / 2, (high - low) / units.known
    series = _gaussian(z, 1.0) - np.log(units.known) + length**2 * (z * z - 1) / 24
    return np.where(length * (1 + np.abs(z)) < 3e-3, series, wide)


# In a conjugate pair the marginal is likelihood · prior / posterior at any θ, here the posterior's
# mean. `spread` is the inverse root of the prior's shape, concentration or df, and 0 at a point.


def gamma(units, mean, spread):
    if spread < 1e-14:
        return point(units, mean)
    shape, rate = spread**-2, spread**-2 / mean
    after = shape + units.observed, rate + units.known
    theta = after[0] / after[1]
    return point(units, theta) + _gamma(theta, shape, rate) - _gamma(theta, *after)


def beta(units, mean, spread):
    if spread < 1e-14:
        return point(units, mean)
    before = mean / spread**2, (1 - mean) / spread**2
    counts = units.observed, units.known - units.observed
    a, b = before[0] + counts[0], before[1] + counts[1]
    p, q = a / (a + b), b / (a + b)
    return _binomial(*counts, p, q) + _beta(p, q, *before) - _beta(p, q, a, b)


def inverse_chi2(units, scale, spread):
    if spread < 1e-14:
        return point(units, scale)
    before = spread**-2 / 2, spread**-2 / 2 * scale
    after = before[0] + units.known / 2, before[1] + units.known / 2 * units.observed
    precision = after[0] / after[1]
    return point(units, 1 / precision) + _gamma(precision, *before) - _gamma(precision, *after)


def vector_normal(units, locs, cov):
    """Of shape (N, M), for `locs` of shape (M, d)."""
    factor = np.linalg.cholesky(units.known + cov)
    z = (units.observed[:, None] - locs) @ np.linalg.inv(factor).swapaxes(1, 2)
    log_size = np.log(np.diagonal(factor, 0, 1, 2)).sum(axis=1, keepdims=True)
    return -(z * z + _LOG_2PI).sum(axis=2) / 2 - log_size
