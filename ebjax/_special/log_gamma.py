"""Ratios of gamma functions without cancellation.

Stirling's formula is subtracted analytically, which leaves its small remainder and deviances, none
of which is negative. A shape enters through its inverse, so an infinite one is a regular point.
"""

import functools
import math
from typing import NamedTuple

from .._numerics.backend import traced_once, where, xp
from .._numerics.broadcasting import may_hold, replaced
from .._numerics.derivatives import Function, with_partials
from .._numerics.pytree import Array
from .elementary import LOG_2PI, exp, log, log1p, polynomial

# Stirling's series in 1/x², good to 1e-16 from x = 8.
_STIRLING = (
    1 / 12,
    -1 / 360,
    1 / 1260,
    -1 / 1680,
    1 / 1188,
    -691 / 360360,
    1 / 156,
    -3617 / 122400,
)
_STIRLING_SLOPE = tuple((2 * k + 1) * c for k, c in enumerate(_STIRLING))
_STIRLING_BEND = tuple(2 * k * c for k, c in enumerate(_STIRLING_SLOPE))[1:]
_ATANH = tuple(1 / (2 * k + 3) for k in range(10))
_EXP = tuple(1 / math.factorial(k + 2) for k in range(13))
# Second derivatives square an exponential, which must not overflow.
LARGEST_EXPONENT = 300.0


@functools.cache
def _series(coefficients: tuple[float, ...]) -> Function:
    """A polynomial, lowest order first, whose derivatives are polynomials and no larger graphs."""
    slope = tuple(k * c for k, c in enumerate(coefficients))[1:] or (0.0,)
    return with_partials(lambda x: _series(slope)(x))(lambda x: polynomial(x, coefficients))


@traced_once
def _log_remainders(x: Array, ratio: Array) -> tuple[Array, Array, Array]:
    """g = (x - log(1 + x)) / x², for `ratio` = 1 + x; whether x is small; then (1/2 - g) / x."""
    near = (x > -0.29) & (x < 0.41)
    # log(1 + x) = 2 atanh(s) with s = x / (2 + x).
    inverse = 1 / where(near, 2 + x, x)
    small = where(near, x, 0.0)
    third = inverse * (0.5 + 2 * inverse**2 * _series(_ATANH)((small * inverse) ** 2))
    return where(near, 0.5 - small * third, inverse * (1 - inverse * log(ratio))), near, third


@traced_once
def _exp_remainder(x: Array) -> Array:
    """(exp(x) - 1 - x) / x²."""
    near = xp.abs(x) < 0.4
    inverse = 1 / where(near, 1.0, x)
    return replaced(near, ((exp(x) - 1) * inverse - 1) * inverse, _series(_EXP), x)


def _raised(inverse: Array) -> tuple[Array, Array, Array]:
    """Whether x = 1 / `inverse` is below 8; x if so; and the inverse of x, raised by 8 if so."""
    small = inverse > 1 / 8
    x = 1 / where(small, inverse, 1.0)
    return small, x, where(small, 1.0, inverse) / where(small, x + 8, 1.0)


def _rising(x: Array) -> Array:
    """(x + 1) ... (x + 7), with factors paired around x + 4."""
    square = (x + 4) * (x + 4)
    return (x + 4) * (square - 1) * (square - 4) * (square - 9)


@traced_once
def _stirling(inverse: Array) -> tuple[Array, Array]:
    """The remainder at x = 1 / `inverse` as term - log(factor).

    Below 8, x is raised through the recurrence. Callers take one log of several factors.
    """
    small, x, w = _raised(inverse)
    term = w * _series(_STIRLING)(w * w)
    if not may_hold(small):
        return term, 1.0
    return (
        term + where(small, (x + 0.5) * log(1 + 8 * inverse) - 8, 0.0),
        where(small, _rising(x) * ((w * w) * w) ** 2 * w, 1.0),
    )


@traced_once
def _stirling_slopes(inverse: Array) -> tuple[Array, Array]:
    """The remainder's first two derivatives in `inverse`."""
    small, x, w = _raised(inverse)
    slope, bend = (_series(c)(w * w) for c in (_STIRLING_SLOPE, _STIRLING_BEND))
    if not may_hold(small):
        return slope, w * bend
    # Two derivatives of the log of the rising product.
    square, rising = (x + 4) * (x + 4), _rising(x)
    rate = (((7 * square - 70) * square + 147) * square - 36) / rising
    curve = (x + 4) * ((42 * square - 280) * square + 294) / rising - rate * rate
    # The first two derivatives in x, without their poles at 0.
    first = log(1 + 8 * inverse) - (0.5 + slope * w) * w - rate
    second = w * (1 + w * (0.5 + w * (2 * slope + w * w * bend))) - curve
    return (
        where(small, x * (0.5 - x * first), slope),
        where(small, x * x * (x * (2 * first + x * second - 1) - 0.5), w * bend),
    )


@with_partials(with_partials(lambda v: _stirling_slopes(v)[1])(lambda v: _stirling_slopes(v)[0]))
def stirling_remainder(inverse: Array) -> Array:
    """log Γ(x) - (x - 1/2) log x + x - log(2π) / 2, at x = 1 / `inverse`."""
    term, factor = _stirling(inverse)
    return term - log(factor)


def log_poisson_peak(count: Array) -> Array:
    """count * log(count) - count - log(count!): the log probability of a count at its own mean."""
    positive = where(count > 0, count, 1.0)
    peak = -0.5 * (LOG_2PI + log(positive)) - stirling_remainder(1 / positive)
    return where(count > 0, peak, 0.0)


def _peak_bend(count: Array, dispersion: Array) -> Array:
    kept = 1 / (1 + count * dispersion)
    (slope, bend), share = _stirling_slopes(dispersion * kept), count * kept
    of_sum = kept**2 * (bend * kept**2 - 2 * share * slope)
    return where(count > 0, of_sum - _stirling_slopes(dispersion)[1] + 0.5 * share**2, 0.0)


@with_partials(None, _peak_bend)
def _peak_slope(count: Array, dispersion: Array) -> Array:
    kept = 1 / (1 + count * dispersion)
    of_sum = _stirling_slopes(dispersion * kept)[0] * kept**2
    return where(count > 0, of_sum - _stirling_slopes(dispersion)[0] - 0.5 * count * kept, 0.0)


@with_partials(None, _peak_slope)
def log_negative_binomial_peak(count: Array, dispersion: Array) -> Array:
    """The log probability of a count at its own mean, for a shape of 1 / `dispersion`."""
    kept, positive = 1 / (1 + count * dispersion), where(count > 0, count, 1.0)
    of_sum, of_shape, of_count = map(_stirling, (dispersion * kept, dispersion, 1 / positive))
    factors = (of_shape[1] * of_count[1]) ** 2 * kept / (2 * math.pi * positive * of_sum[1] ** 2)
    return where(count > 0, of_sum[0] - of_shape[0] - of_count[0] + 0.5 * log(factors), 0.0)


class _Update(NamedTuple):
    """What a count does to a gamma prior whose mean is 1."""

    observed: Array  # count / mean
    residual: Array  # (observed - 1) / (1 + excess)
    ratio: Array  # the posterior mean, 1 + excess · residual
    remainder: Array  # (ratio - 1 - log(ratio)) / (ratio - 1)²
    pull: Array  # 1 / (1 + excess · observed)
    bend: Array  # (pull - 2 · remainder) / excess


@traced_once
def _update(count: Array, mean: Array, excess: Array) -> _Update:
    divisor, kept = where(count > 0, mean, 1.0), 1 / (1 + excess)
    observed, residual = count / divisor, where(count > 0, count - mean, -1.0) * kept / divisor
    ratio, pull = (1 + excess * observed) * kept, 1 / (1 + excess * observed)
    remainder, near, third = _log_remainders(excess * residual, ratio)
    direct = (pull - 2 * remainder) / where(near, 1.0, excess)
    bend = where(near, 2 * residual * third - observed * pull, direct)
    return _Update(observed, residual, ratio, remainder, pull, bend)


def _deviance_in_mean_twice(count: Array, mean: Array, excess: Array) -> Array:
    update = _update(count, mean, excess)
    return update.observed * update.pull / where(count > 0, mean, 1.0)


def _deviance_in_both(*arguments: Array) -> Array:
    update = _update(*arguments)
    return update.residual * (update.observed * update.pull - update.residual * update.remainder)


def _deviance_in_excess_twice(count: Array, mean: Array, excess: Array) -> Array:
    update = _update(count, mean, excess)
    return -(mean * update.residual) * (update.residual * update.bend)


@with_partials(None, _deviance_in_mean_twice, _deviance_in_both)
def _deviance_in_mean(count: Array, mean: Array, excess: Array) -> Array:
    update = _update(count, mean, excess)
    return update.residual * (excess * update.residual * update.remainder - 1)


@with_partials(None, _deviance_in_both, _deviance_in_excess_twice)
def _deviance_in_excess(count: Array, mean: Array, excess: Array) -> Array:
    update = _update(count, mean, excess)
    return -(mean * update.residual) * (update.residual * update.remainder)


@with_partials(None, _deviance_in_mean, _deviance_in_excess)
def negative_binomial_deviance(count: Array, mean: Array, excess: Array) -> Array:
    """How far the log probability is below its peak, for a variance of mean · (1 + `excess`).

    It is the Poisson deviance of the count plus that of the shape, both at the posterior mean.
    The mean may be 0 only if the count is.
    """
    update = _update(count, mean, excess)
    gap, inverse = mean * update.residual, 1 / where(count > 0, count, 1.0)
    fitted = where(count > 0, mean * update.ratio * inverse, 1.0)
    of_count = where(count > 0, gap * inverse * _log_remainders(-gap * inverse, fitted)[0], -1.0)
    return gap * (excess * update.residual * update.remainder + of_count)


def capped(exponent: Array) -> Array:
    return where(exponent > LARGEST_EXPONENT, LARGEST_EXPONENT, exponent)


def log_gamma_kernel(u: Array, width: Array) -> Array:
    """The log density of u less that at 0, for a gamma variable of mean 1 and log width · u."""
    return -u * u * _exp_remainder(capped(width * u))


@traced_once
def log_beta_kernel(u: Array, width: Array, mean: Array, complement: Array) -> Array:
    """The log density of u, less that at 0, where a beta variable has log odds width · u.

    The odds are relative to those of the mean, and width² = 1/a + 1/b. A mean of 0 is the limit
    in which they are a gamma variable over its mean.
    """
    flip = mean > complement
    rare, common = where(flip, complement, mean), where(flip, mean, complement)
    w = where(flip, -width, width) * u
    # The drop is (a + b) · (log(1 + y) - rare · w), with y = rare · (exp(w) - 1).
    curve = _exp_remainder(capped(w))
    growth = 1 + capped(w) * curve
    y = rare * capped(w) * growth
    near = y < 0.4
    series = curve - rare * growth * (growth * _log_remainders(y, 1 + y)[0])
    direct = (log(1 + y) + (w - capped(w)) - rare * w) / where(near, 1.0, rare * w * w)
    return -u * u * where(near, series, direct) / common


@traced_once
def log_beta_peak(width: Array, mean: Array, complement: Array) -> Array:
    """The log density of that u at 0."""
    of_a, of_b = width * width * complement, width * width * mean
    remainders = stirling_remainder(of_a) + stirling_remainder(of_b)
    return stirling_remainder(of_a * mean) - remainders - 0.5 * LOG_2PI


def log_ratio(top: Array, bottom: Array, difference: Array) -> Array:
    """log(top / bottom) for positive numbers, to the relative accuracy of their `difference`."""
    near = xp.abs(difference) < 0.25 * bottom
    x = where(near, difference, 0.0) / where(near, bottom, 1.0)
    return where(near, log1p(x), log(top) - log(bottom))
