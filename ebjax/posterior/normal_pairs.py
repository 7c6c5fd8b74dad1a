"""Closed forms for normal observations.

An exact observation, with se = 0, is the limit of precise ones. Its marginal is the prior's
density, halved at a jump. Where that is 0 or infinite, a finite log stands in that ranks components
by their distance. Its posterior is the observation itself.
"""

import math

import jax
import jax.numpy as jnp

from .._numerics.gaussian import magnitude
from .._numerics.pytree import Array
from .._numerics.special import LOG_2PI, log
from ..data.normal import NormalData
from ..dist.exponential import HalfLine
from ..dist.normal import Normal
from ..dist.truncated import TruncatedHalfLine, TruncatedNormal
from ..dist.uniform import Uniform, clamp

# What `NormalData` takes for se = 0 against an atom.
_EXACT_SE = 1e-100


def without_density(miss: Array) -> Array:
    """The log marginal of an exact observation that is on an atom, or misses the support."""
    miss = jax.lax.stop_gradient(jnp.abs(miss))
    z = jnp.where(miss == 0, 0.0, jnp.clip(miss * (1 / _EXACT_SE), 1e50, 1e150))
    return -0.5 * z * z - (0.5 * LOG_2PI + math.log(_EXACT_SE))


def _or_one(x: Array) -> Array:
    return jnp.where(x == 0, 1.0, x)


def normal_normal(prior: Normal, x: Array, se: Array) -> tuple[Array, Normal]:
    offset, size = x - prior.loc, jax.lax.stop_gradient(jnp.abs(prior.scale))
    # In units of the larger spread nothing overflows. Rows and components each give their own
    # reciprocal and logarithm, so that the choice costs neither.
    noise = jax.lax.stop_gradient(_or_one(se))
    wider, degenerate = size > se, (size == 0) & (se == 0)
    per_unit = jnp.where(wider, 1 / _or_one(size), 1 / noise)
    log_unit = jnp.where(wider, log(_or_one(size)), log(noise))
    signal, error = prior.scale * per_unit, jnp.where(degenerate, 1.0, se * per_unit)
    variance, z = signal * signal + error * error, offset * per_unit
    precision = 1 / variance
    marginal = -0.5 * (z * z * precision + log(variance) + LOG_2PI) - log_unit

    # Measured from the nearer of the two, the mean is exact when either is.
    from_x = x - offset * (error * error * precision)
    mean = jnp.where(wider, from_x, prior.loc + offset * (signal * signal * precision))
    mean = jnp.where(degenerate, x, mean)
    sd = jnp.where(wider, signal * se, prior.scale * error) * jnp.sqrt(precision)
    return jnp.where(degenerate, without_density(offset), marginal), Normal._unchecked(mean, sd)


def normal_uniform(prior: Uniform, x: Array, se: Array) -> tuple[Array, TruncatedNormal]:
    exact, (low, high) = se == 0, prior._support()
    marginal = TruncatedNormal._unchecked(prior.low, prior.high, x, _or_one(se))._log_evidence()

    nearest = jnp.where(low == high, low, clamp(x, low, high))
    density = -log(_or_one(high - low)) - jnp.where((x == low) | (x == high), math.log(2), 0.0)
    limit = jnp.where((nearest == x) & (low < high), density, without_density(x - nearest))
    ends = jnp.where(exact, x, low), jnp.where(exact, x, high)
    return jnp.where(exact, limit, marginal), TruncatedNormal._unchecked(*ends, x, _or_one(se))


def normal_half_line(prior: HalfLine, x: Array, se: Array) -> tuple[Array, TruncatedHalfLine]:
    exact, offset = se == 0, x - prior.loc
    marginal = TruncatedHalfLine._unchecked(prior.loc, prior.scale, x, _or_one(se))._log_evidence()

    scale = _or_one(prior.scale)
    within = (prior.scale != 0) & ((offset == 0) | ((offset < 0) == (scale < 0)))
    # The derivatives of a tiny scale's reciprocal overflow, and must not reach other rows.
    rate = jnp.where(exact, 1.0, 0.0) / jnp.where(exact, scale, 1.0)
    log_scale = log(jnp.where(exact, magnitude(scale), 1.0))
    density = -offset * rate - log_scale - jnp.where(offset == 0, math.log(2), 0.0)
    limit = jnp.where(within, density, without_density(offset))
    fields = jnp.where(exact, x, prior.loc), jnp.where(exact, 0.0, prior.scale)
    return jnp.where(exact, limit, marginal), TruncatedHalfLine._unchecked(*fields, x, _or_one(se))


PAIRS = {
    (NormalData, Normal): normal_normal,
    (NormalData, Uniform): normal_uniform,
    (NormalData, HalfLine): normal_half_line,
}
