"""Special functions where JAX's own are slow or lose digits."""

import math

import jax
import jax.numpy as jnp

from .pytree import Array

LOG_2PI = math.log(2 * math.pi)

# The [5/5] Padé approximant of 2**r, whose denominator is this polynomial at -r.
_EXP2 = [c * math.log(2) ** k for k, c in enumerate([1, 1 / 2, 1 / 9, 1 / 72, 1 / 1008, 1 / 30240])]


def _polynomial(x: Array, coefficients: list[float]) -> Array:
    """Horner's rule, lowest order first."""
    total: Array = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _exp_on_cpu(x: Array) -> Array:
    exponent = jnp.maximum(x * math.log2(math.e), -1023.0)
    power = jnp.round(exponent)
    # Adding 2**52 leaves the biased power in the low bits; shifted into place, -1023 gives 0.
    bits = jax.lax.bitcast_convert_type(power + (2.0**52 + 1023), jnp.int64) << 52
    rest = exponent - power
    even, odd = _polynomial(rest * rest, _EXP2[::2]), rest * _polynomial(rest * rest, _EXP2[1::2])
    # XLA does not repeat a division, so ending on one keeps it from recomputing this for each use.
    return (even + odd) * jax.lax.bitcast_convert_type(bits, jnp.float64) / (even - odd)


@jax.custom_jvp
def exp(x: Array) -> Array:
    """Float64 `exp` for x <= 708, where passes over the data spend most of their time.

    The relative error is under 2e-15 + 2e-16·|x|, about that of rounding x itself.
    """
    return jax.lax.platform_dependent(x, cpu=_exp_on_cpu, default=jnp.exp)


@exp.defjvp
def _exp_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = exp(*primals)
    return value, value * tangents[0]


def shifted_exp(log_value: Array, shift: Array) -> Array:
    """exp(log_value - shift) for a shift that is the largest `log_value`.

    A fused multiply-add can leave a residue in the difference of two equal numbers, which
    overflows when they are huge; the comparison cannot.
    """
    return exp(jnp.where(log_value >= shift, 0.0, log_value - shift))


def safe_log(x: Array) -> Array:
    """log(x) for x >= 0, with a zero derivative at 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1.0, x)))


def half_deviance(count: Array, excess: Array, log_ratio: Array) -> Array:
    """mean - count - count * log(mean / count), given mean - count and that logarithm.

    The terms cancel where the mean is near a large count, so a series takes over there. Callers
    build `log_ratio` from one logarithm a row and one a column, never one for each pair.
    """
    positive = count > 0
    relative = excess * (1 / jnp.where(positive, count, 1.0))
    near = positive & (jnp.abs(relative) < 0.01)
    small = jnp.where(near, relative, 0.0)
    series = excess * small * _polynomial(-small, [1 / order for order in range(2, 8)])
    impossible = positive & (log_ratio == -jnp.inf)
    direct = excess - count * jnp.where(positive & ~impossible, log_ratio, 0.0)
    return jnp.where(near, series, jnp.where(impossible, jnp.inf, direct))


def log_poisson_peak(count: Array) -> Array:
    """count * log(count) - count - log(count!): the log probability of a count at its own mean."""
    large = count >= 15
    big, small = jnp.where(large, count, 15.0), jnp.where(large, 1.0, count)
    stirling = _polynomial(big**-2, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188]) / big
    direct = small * jnp.log(jnp.where(small > 0, small, 1.0)) - small - jax.lax.lgamma(small + 1)
    return jnp.where(large, -0.5 * (LOG_2PI + jnp.log(big)) - stirling, direct)
