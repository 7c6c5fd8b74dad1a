"""Closed forms for normal observations.

An exact observation, with se = 0, is the limit of precise ones. Its marginal is the prior's
density, halved at a jump. Where that is 0 or infinite, a finite log stands in that ranks components
by their distance. Its posterior is the observation itself.
"""

import math
from typing import Any, NamedTuple

from .._numerics.backend import constant, where, xp
from .._numerics.broadcasting import may_hold
from .._numerics.pytree import Array
from .._special.elementary import LOG_2PI, log
from .._special.gaussian import magnitude
from ..data.normal import NormalData
from ..dist.exponential import HalfLine
from ..dist.normal import Normal
from ..dist.truncated import TruncatedHalfLine, TruncatedNormal
from ..dist.uniform import Uniform, clamp

# What `NormalData` takes for se = 0 against an atom.
_EXACT_SE = 1e-100


def without_density(miss: Array) -> Array:
    """The log marginal of an exact observation that is on an atom, or misses the support."""
    miss = constant(xp.abs(miss))
    z = where(miss == 0, 0.0, xp.clip(miss * (1 / _EXACT_SE), 1e50, 1e150))
    return -0.5 * z * z - (0.5 * LOG_2PI + math.log(_EXACT_SE))


def _or_one(x: Array) -> Array:
    return where(x == 0, 1.0, x)


class _NormalSum(NamedTuple):
    """x − loc as a signal plus an error, whose sds are in units of the larger."""

    log_density: Array
    wider: Array  # whether that is the signal's
    degenerate: Array  # whether both are 0
    signal: Array
    error: Array
    precision: Array


def _normal_sum(prior: Normal, x: Array, se: Array) -> _NormalSum:
    offset, size = x - prior.loc, constant(xp.abs(prior.scale))
    # In units of the larger spread nothing overflows. Rows and components each give their own
    # reciprocal and logarithm, so that the choice costs neither.
    noise = constant(_or_one(se))
    wider, degenerate = size > se, (size == 0) & (se == 0)
    per_unit = where(wider, 1 / _or_one(size), 1 / noise)
    log_unit = where(wider, log(_or_one(size)), log(noise))
    signal, error = prior.scale * per_unit, where(degenerate, 1.0, se * per_unit)
    variance, z = signal * signal + error * error, offset * per_unit
    precision = 1 / variance
    marginal = -0.5 * (z * z * precision + log(variance) + LOG_2PI) - log_unit
    if may_hold(degenerate):
        marginal = where(degenerate, without_density(offset), marginal)
    return _NormalSum(marginal, wider, degenerate, signal, error, precision)


def normal_normal(prior: Normal, x: Array, se: Array) -> tuple[Array, Normal]:
    """The log of N(x; loc, scale² + se²), and the normal posterior."""
    marginal, wider, degenerate, signal, error, precision = _normal_sum(prior, x, se)
    # Measured from the nearer of the two, the mean is exact when either is.
    offset = x - prior.loc
    from_x = x - offset * (error * error * precision)
    mean = where(wider, from_x, prior.loc + offset * (signal * signal * precision))
    sd = where(wider, signal * se, prior.scale * error) * xp.sqrt(precision)
    return marginal, Normal._unchecked(where(degenerate, x, mean), sd)


def normal_uniform(prior: Uniform, x: Array, se: Array) -> tuple[Array, TruncatedNormal]:
    exact, (low, high) = se == 0, prior._support()
    marginal = TruncatedNormal._unchecked(prior.low, prior.high, x, _or_one(se))._log_evidence()
    if not may_hold(exact):
        return marginal, TruncatedNormal._unchecked(low, high, x, se)

    nearest = where(low == high, low, clamp(x, low, high))
    density = -log(_or_one(high - low)) - where((x == low) | (x == high), math.log(2), 0.0)
    limit = where((nearest == x) & (low < high), density, without_density(x - nearest))
    ends = where(exact, x, low), where(exact, x, high)
    return where(exact, limit, marginal), TruncatedNormal._unchecked(*ends, x, _or_one(se))


def normal_half_line(prior: HalfLine, x: Array, se: Array) -> tuple[Array, TruncatedHalfLine]:
    posterior = TruncatedHalfLine._unchecked(prior.loc, prior.scale, x, _or_one(se))
    exact, marginal = se == 0, posterior._log_evidence()
    if not may_hold(exact):
        return marginal, posterior

    offset, scale = x - prior.loc, _or_one(prior.scale)
    within = (prior.scale != 0) & ((offset == 0) | ((offset < 0) == (scale < 0)))
    # The derivatives of a tiny scale's reciprocal overflow, and must not reach other rows.
    rate = where(exact, 1.0, 0.0) / where(exact, scale, 1.0)
    log_scale = log(where(exact, magnitude(scale), 1.0))
    density = -offset * rate - log_scale - where(offset == 0, math.log(2), 0.0)
    limit = where(within, density, without_density(offset))
    fields = where(exact, x, prior.loc), where(exact, 0.0, prior.scale)
    return where(exact, limit, marginal), TruncatedHalfLine._unchecked(*fields, x, _or_one(se))


PAIRS = {
    (NormalData, Normal): normal_normal,
    (NormalData, Uniform): normal_uniform,
    (NormalData, HalfLine): normal_half_line,
}
# Where the posterior is much of a pair's work, which NumPy would not skip.
MARGINALS: dict[Any, Any] = {(NormalData, Normal): lambda *args: _normal_sum(*args).log_density}
