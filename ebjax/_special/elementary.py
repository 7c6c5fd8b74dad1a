"""Special functions where JAX's own are slow or lose digits."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.backend import is_eager, where, xp
from .._numerics.broadcasting import replaced
from .._numerics.derivatives import Function
from .._numerics.pytree import Array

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
        if type(total) is type(x) is np.ndarray and type(coefficient) is float:
            # NumPy is twice as fast in place, which is safe after the first product.
            total = np.multiply(total, x, out=None if total is coefficients[-1] else total)
            total += coefficient
        else:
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


def _elementary(name: str, on_cpu: Function, tangent: Function) -> Function:
    """NumPy's or an accelerator's function `name`. `tangent` takes x, the value and x's tangent."""

    @jax.custom_jvp
    def traced(x: Array) -> Array:
        x = jnp.asarray(x, float)
        return jax.lax.platform_dependent(x, cpu=on_cpu, default=getattr(jnp, name))

    @traced.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value = traced(*primals)
        return value, tangent(*primals, value, *tangents)

    eager = getattr(np, name)
    return lambda x: eager(x) if is_eager() else traced(x)


# Passes over the data spend most of their time in these. For x <= 708, the relative error of `exp`
# is under 2e-15 + 2e-16·|x|, about that of rounding x itself. `log` is good to 2 ulp and `log1p`
# to 3, in a form that vectorises; XLA's CPU counts subnormal numbers as 0.
exp = _elementary("exp", _exp_on_cpu, lambda x, value, step: value * step)
log = _elementary("log", _log_on_cpu, lambda x, value, step: step / x)
log1p = _elementary("log1p", lambda x: _log_on_cpu(1 + x, x), lambda x, value, step: step / (1 + x))


def normal_quantile(q: Array) -> Array:
    """Of the standard normal distribution. On NumPy, each distinct `q` costs one call."""
    if not is_eager():
        return jax.scipy.special.ndtri(q)
    from statistics import NormalDist  # Only quantiles pay for the import.

    levels, index = np.unique(q, return_inverse=True)
    inside = (levels > 0) & (levels < 1)
    z = np.where(levels == 0, -np.inf, np.where(levels == 1, np.inf, np.nan))
    z[inside] = list(map(NormalDist().inv_cdf, levels[inside].tolist()))
    return z[index].reshape(np.shape(q))


def root(x: Array) -> Array:
    """The square root, with slope 0 at 0."""
    return where(x == 0, 0.0, xp.sqrt(where(x == 0, 1.0, x)))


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
    return exp(where(log_value >= shift, 0.0, log_value - shift))


def floored_log(x: Array, complement: Array | None = None) -> Array:
    """log(x), with a huge finite number for log(0), so that a zero count can multiply it.

    Given `complement` = 1 - x to full precision, the result is accurate near x = 1 too.
    """
    value = xp.log(where(x == 0, 1.0, x))
    if complement is not None:
        near_one = complement < 0.5
        value = where(near_one, xp.log1p(-where(near_one, complement, 0.0)), value)
    return where(x == 0, _LOG_OF_ZERO, value)


def log_likelihood_ratio(direct: Array, u: Array, terms: list[tuple[Array, Array]]) -> Array:
    """Σ count · (log(1 + slope·u) − slope·u) over (count, slope) in `terms`, with |slope| <= 1.

    `direct` is that sum from `floored_log`, once for each row and column and never for each pair.
    It cancels near u = 0 when counts are large, so a series takes over there.
    """
    near = xp.abs(u) < 0.01
    series, powers = [], [-count * slope for count, slope in terms]
    for order in range(2, 8):
        powers = [power * -slope for power, (_, slope) in zip(powers, terms, strict=True)]
        series.append(-sum(powers) / order)
    direct = where(direct < 1e-20 * _LOG_OF_ZERO, -xp.inf, direct)
    return replaced(near, direct, lambda u, *series: u * u * polynomial(u, series), u, *series)


def relative_to(reference: Array, difference: Array) -> Array:
    """difference / reference, or 1, which no series covers, where the reference is 0."""
    positive = reference > 0
    return difference * (positive / where(positive, reference, 1.0)) + ~positive
