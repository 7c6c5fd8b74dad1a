"""Special functions where JAX's own are slow or lose digits."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .pytree import Array
from .staging import is_eager, namespace

LOG_2PI = math.log(2 * math.pi)
_LOG_OF_ZERO = -1e200

# The [5/5] Padé approximant of 2**r, whose denominator is this polynomial at -r.
_EXP2 = [c * math.log(2) ** k for k, c in enumerate([1, 1 / 2, 1 / 9, 1 / 72, 1 / 1008, 1 / 30240])]
# A least-squares fit of (log(1 + r) − r) / r² for 1 + r between 1/√2 and √2.
# fmt: off
_LOG_NUMERATOR = [
    -0.49999999999999983, -1.2825341977126354, -1.192564270435686, -0.4848456679201904,
    -0.08107661012613293, -0.003952004043757048,
]
_LOG_DENOMINATOR = [
    1.0, 3.231735062091938, 4.039618582265907, 2.4469028596382802, 0.7329731937213777,
    0.09741807200593969, 0.004033275602148361,
]
# fmt: on
_SMALLEST = 2.0**-1022
_ROOT_HALF_BITS = 0x3FE6A09E667F3BCD


def polynomial(x: Array, coefficients: Sequence[Array]) -> Array:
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
    even, odd = polynomial(rest * rest, _EXP2[::2]), rest * polynomial(rest * rest, _EXP2[1::2])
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


def _log_on_cpu(x: Array, excess: Array | None = None) -> Array:
    """log(x) from x = 2**power · (1 + rest). `excess` is x − 1, if that is known better than x."""
    # The offset makes the exponent field step at √2, and so centres `rest` on 0.
    bits = jax.lax.bitcast_convert_type(x, jnp.uint64) + ((1023 << 52) - _ROOT_HALF_BITS)
    power = jax.lax.bitcast_convert_type(bits >> 52 | 1075 << 52, jnp.float64) - (2.0**52 + 1023)
    rest = jax.lax.bitcast_convert_type((bits & (2**52 - 1)) + _ROOT_HALF_BITS, jnp.float64) - 1
    if excess is not None:
        rest = jnp.where(power == 0, excess, rest)
    curve = rest * rest * polynomial(rest, _LOG_NUMERATOR) / polynomial(rest, _LOG_DENOMINATOR)
    value = power * math.log(2) + (rest + curve)
    # The division gives the infinities and NaN, and like that of `exp` prevents recomputation.
    divisor = jnp.where((x >= _SMALLEST) & (x < jnp.inf), 1.0, jnp.where(x >= 0, 0.0, jnp.nan))
    return jnp.where(x < _SMALLEST, -1.0, value) / divisor


@jax.custom_jvp
def log(x: Array) -> Array:
    """Float64 `log` to 2 ulp, in a form that vectorises. On CPU, subnormal numbers count as 0."""
    return jax.lax.platform_dependent(jnp.asarray(x, float), cpu=_log_on_cpu, default=jnp.log)


@log.defjvp
def _log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log(*primals), tangents[0] / primals[0]


@jax.custom_jvp
def log1p(x: Array) -> Array:
    """Float64 `log1p` to 3 ulp, in a form that vectorises."""
    x = jnp.asarray(x, float)
    return jax.lax.platform_dependent(x, cpu=lambda x: _log_on_cpu(1 + x, x), default=jnp.log1p)


@log1p.defjvp
def _log1p_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return log1p(*primals), tangents[0] / (1 + primals[0])


def root(x: Array) -> Array:
    """The square root, with slope 0 at 0."""
    xp = namespace()
    return xp.where(x == 0, 0.0, xp.sqrt(xp.where(x == 0, 1.0, x)))


def angle(y: Array, x: Array) -> Array:
    """`arctan2` in the first quadrant, in a form that vectorises. It halves the angle twice."""
    if is_eager():
        return np.arctan2(y, x)
    slope = jnp.where(y < x, y, x) / jnp.where(y < x, x, y)
    for _ in range(2):
        slope /= 1 + jnp.sqrt(1 + slope * slope)
    smaller = 4 * slope * polynomial(-slope * slope, [1 / (2 * k + 1) for k in range(11)])
    return jnp.where(y < x, smaller, math.pi / 2 - smaller)


def shifted_exp(log_value: Array, shift: Array) -> Array:
    """exp(log_value - shift) for a shift that is the largest `log_value`.

    A fused multiply-add can leave a residue in the difference of two equal numbers, which
    overflows when they are huge; the comparison cannot.
    """
    return exp(jnp.where(log_value >= shift, 0.0, log_value - shift))


def floored_log(x: Array, complement: Array | None = None) -> Array:
    """log(x), with a huge finite number for log(0), so that a zero count can multiply it.

    Given `complement` = 1 - x to full precision, the result is accurate near x = 1 too.
    """
    value = jnp.log(jnp.where(x == 0, 1.0, x))
    if complement is not None:
        near_one = complement < 0.5
        value = jnp.where(near_one, jnp.log1p(-jnp.where(near_one, complement, 0.0)), value)
    return jnp.where(x == 0, _LOG_OF_ZERO, value)


def log_likelihood_ratio(direct: Array, u: Array, terms: list[tuple[Array, Array]]) -> Array:
    """Σ count · (log(1 + slope·u) − slope·u) over (count, slope) in `terms`, with |slope| <= 1.

    `direct` is that sum from `floored_log`, once for each row and column and never for each pair.
    It cancels near u = 0 when counts are large, so a series takes over there.
    """
    near = jnp.abs(u) < 0.01
    small = jnp.where(near, u, 0.0)
    series = [-sum(c * (-slope) ** order for c, slope in terms) / order for order in range(2, 8)]
    direct = jnp.where(direct < 1e-20 * _LOG_OF_ZERO, -jnp.inf, direct)
    return jnp.where(near, small * small * polynomial(small, series), direct)


def relative_to(reference: Array, difference: Array) -> Array:
    """difference / reference, or 1, which no series covers, where the reference is 0."""
    positive = reference > 0
    return difference * (positive / jnp.where(positive, reference, 1.0)) + ~positive


def log_poisson_peak(count: Array) -> Array:
    """count * log(count) - count - log(count!): the log probability of a count at its own mean."""
    large = count >= 15
    big, small = jnp.where(large, count, 15.0), jnp.where(large, 1.0, count)
    stirling = polynomial(big**-2, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188]) / big
    direct = small * jnp.log(jnp.where(small > 0, small, 1.0)) - small - jax.lax.lgamma(small + 1)
    return jnp.where(large, -0.5 * (LOG_2PI + jnp.log(big)) - stirling, direct)
