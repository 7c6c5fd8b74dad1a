"""Posteriors in vectorised NumPy and SciPy, with the methods of `eb.Posterior`.

Each class takes a model's columns and then the prior's parameters. None checks its input.
"""

from functools import cached_property

import numpy as np
from baselines import LOG_2PI
from scipy import special

BLOCK = 2048  # A block of a units-by-components matrix stays in the cache.
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
NODE_WEIGHTS /= NODE_WEIGHTS.sum()


def in_blocks(function, columns):
    """`function(*columns)` returns a tuple of arrays with one entry a unit."""
    starts = range(0, len(columns[0]), BLOCK)
    parts = [function(*(column[i : i + BLOCK] for column in columns)) for i in starts]
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


class Posterior:
    def interval(self, level):
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def lfsr(self, null):
        below = self.cdf(null)
        return np.minimum(below, 1 - below)


class NormalNormal(Posterior):
    def __init__(self, x, se, loc, scale):
        self.centred, self.noise, self.loc, self.scale = x - loc, se * se, loc, scale

    @cached_property
    def kept(self):
        return self.scale**2 / (self.noise + self.scale**2)

    def mean(self):
        return self.loc + self.kept * self.centred

    def sd(self):
        return np.sqrt(self.kept * self.noise)

    def cdf(self, t):
        return special.ndtr((t - self.mean()) / self.sd())

    def interval(self, level):
        mean, reach = self.mean(), special.ndtri((1 + level) / 2) * self.sd()
        return mean - reach, mean + reach

    def expect(self, f):
        return f(self.mean()[:, None] + self.sd()[:, None] * NODES) @ NODE_WEIGHTS

    def sample(self, rng):
        return self.mean() + self.sd() * rng.standard_normal(len(self.noise))

    def marginal_log_prob(self):
        total = self.noise + self.scale**2
        return -(self.centred**2 / total + np.log(total) + LOG_2PI) / 2


class GammaPoisson(Posterior):
    def __init__(self, k, exposure, shape, rate):
        self.inputs = k, exposure, shape, rate
        self.shape, self.rate = shape + k, rate + exposure

    def mean(self):
        return self.shape / self.rate

    def sd(self):
        return np.sqrt(self.shape) / self.rate

    def cdf(self, t):
        return special.gammainc(self.shape, self.rate * t)

    def quantile(self, q):
        return special.gammaincinv(self.shape, q) / self.rate

    def expect(self, f):
        """The trapezoid rule in log θ."""
        steps = np.linspace(-12, 7, 32) / np.sqrt(self.shape)[:, None]
        growth = np.exp(steps)
        weights = np.exp(self.shape[:, None] * (steps + 1 - growth))
        return np.vecdot(weights, f(self.mean()[:, None] * growth)) / weights.sum(axis=1)

    def sample(self, rng):
        return rng.standard_gamma(self.shape) / self.rate

    def marginal_log_prob(self):
        k, exposure, shape, rate = self.inputs
        ways = special.gammaln(self.shape) - special.gammaln(k + 1) - special.gammaln(shape)
        return ways + k * np.log(exposure) + shape * np.log(rate) - self.shape * np.log(self.rate)


class BetaBinomial(Posterior):
    def __init__(self, k, n, a, b):
        self.a, self.b, self.total = a + k, b + n - k, a + b + n

    def mean(self):
        return self.a / self.total

    def sd(self):
        return np.sqrt(self.a * self.b / (self.total + 1)) / self.total

    def cdf(self, t):
        return special.betainc(self.a, self.b, t)

    def quantile(self, q):
        return special.betaincinv(self.a, self.b, q)


class InverseChi2Variance(Posterior):
    def __init__(self, s2, df, prior_df, scale):
        self.df, self.squares = prior_df + df, prior_df * scale + df * s2

    def mean(self):
        return self.squares / (self.df - 2)

    def sd(self):
        return self.mean() * np.sqrt(2 / (self.df - 4))


class Weighted(Posterior):
    """A posterior over components, from their joint log densities."""

    def __init__(self, logs, constant):
        peak = logs.max(axis=1, keepdims=True)
        self.weights = np.exp(logs - peak)
        total = self.weights.sum(axis=1, keepdims=True)
        self.weights /= total
        self.marginal = (np.log(total) + peak)[:, 0] + constant

    def marginal_log_prob(self):
        return self.marginal

    def component_at(self, q):
        passed = (self.cumulative < q).sum(axis=1)
        return np.minimum(passed, self.weights.shape[1] - 1)

    @cached_property
    def cumulative(self):
        return self.weights.cumsum(axis=1)


class DiscreteNormal(Weighted):
    def __init__(self, x, se, atoms, weights):
        z = (x[:, None] - atoms) * (0.5**0.5 / se)[:, None]
        super().__init__(np.log(weights) - z * z, -np.log(se) - LOG_2PI / 2)
        self.atoms = atoms

    def mean(self):
        return self.weights @ self.atoms

    def sd(self):
        return np.sqrt(np.maximum(self.expect(np.square) - self.mean() ** 2, 0))

    def cdf(self, t):
        return self.expect(lambda theta: 1.0 * (theta <= t))

    def quantile(self, q):
        return self.atoms[self.component_at(q)]

    def lfsr(self, null):
        return np.minimum(self.cdf(null), self.expect(lambda theta: 1.0 * (theta >= null)))

    def lfdr(self, null):
        return self.expect(lambda theta: 1.0 * (theta == null))

    def expect(self, f):
        return self.weights @ f(self.atoms)

    def sample(self, rng):
        return self.quantile(rng.random((len(self.weights), 1)))


class ScaleMixtureNormal(Weighted):
    """Normals around 0, of which the first has scale 0. The null is 0 too."""

    def __init__(self, x, se, scales, weights):
        self.x, self.se = x[:, None], se[:, None]
        precision = 1 / (self.se**2 + scales**2)
        logs = np.log(weights) + (np.log(precision) - self.x**2 * precision) / 2
        super().__init__(logs, -LOG_2PI / 2)
        self.spike, self.shares = self.weights[:, 0], self.weights[:, 1:]
        self.kept = (scales**2 * precision)[:, 1:]

    @cached_property
    def slabs(self):
        return self.kept * self.x, np.sqrt(self.kept) * self.se

    def mean(self):
        return np.vecdot(self.shares, self.kept) * self.x[:, 0]

    def sd(self):
        second = np.vecdot(self.shares, self.kept * (self.kept * self.x**2 + self.se**2))
        return np.sqrt(np.maximum(second - self.mean() ** 2, 0))

    def _slab_cdf(self, t):
        return np.vecdot(self.shares, special.ndtr((t - self.slabs[0]) / self.slabs[1]))

    def cdf(self, t):
        return self._slab_cdf(t) + self.spike * (t >= 0)

    def quantile(self, q):
        """Bracketed Newton steps on the units that have not yet settled."""
        (locs, scales), negative = self.slabs, self._slab_cdf(0)
        left = q < negative
        target, reach = np.where(left, q, q - self.spike), (abs(locs) + 9 * scales).max(axis=1)
        low, high = np.where(left, -reach, 0), np.where(left, 0, reach)
        active = np.flatnonzero(left | (target > negative))
        found, sd = np.zeros(len(left)), self.sd()
        found[active] = np.clip(self.mean() + special.ndtri(q) * sd, low, high)[active]
        while len(active):
            t, shares, widths = found[active], self.shares[active], scales[active]
            z = (t[:, None] - locs[active]) / widths
            excess = np.vecdot(shares, special.ndtr(z)) - target[active]
            density = np.vecdot(shares, np.exp(-(z * z + LOG_2PI) / 2) / widths)
            low[active] = below = np.where(excess < 0, t, low[active])
            high[active] = above = np.where(excess < 0, high[active], t)
            step = t - excess / density
            found[active] = np.where((below <= step) & (step <= above), step, (below + above) / 2)
            active = active[abs(found[active] - t) > 1e-7 * sd[active]]
        return found

    def lfsr(self, null):
        negative = self._slab_cdf(null)
        return np.minimum(negative + self.spike, 1 - negative)

    def lfdr(self, null):
        return self.spike

    def expect(self, f):
        by_slab = zip(self.shares.T, self.slabs[0].T, self.slabs[1].T, strict=True)
        parts = (w * (f(m[:, None] + s[:, None] * NODES) @ NODE_WEIGHTS) for w, m, s in by_slab)
        return self.spike * f(0.0) + sum(parts)

    def sample(self, rng):
        n = len(self.spike)
        slab = self.component_at(rng.random((n, 1))) - 1
        kept = np.where(slab < 0, 0, self.kept[np.arange(n), slab])
        return kept * self.x[:, 0] + np.sqrt(kept) * self.se[:, 0] * rng.standard_normal(n)
