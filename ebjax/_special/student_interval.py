"""The t density over an interval, for moments by a fixed rule and for its mean from the tails."""

import numpy as np

from .._numerics.backend import constant, where, xp
from .._numerics.broadcasting import dot, for_each, vector
from .._numerics.pytree import Array
from .elementary import exp, log, log1p
from .incomplete import student_tails

_GAUSS = np.polynomial.legendre.leggauss(40)
_NODES, _WEIGHTS = (1 + _GAUSS[0]) / 2, _GAUSS[1] / 2
_SQUARINGS = 6
_SHORT = np.polynomial.legendre.leggauss(5)
_FAR = 30.0  # beyond this a tail may underflow, and its series is accurate


def _log_ratio(start: Array, r: Array, df: Array) -> Array:
    """log t(start + r) - log t(start)."""
    return -0.5 * (df + 1) * log1p(r * (r + 2 * start) * (1 / (df + start * start)))


def _steepness(z: Array, df: Array) -> Array:
    """The reciprocal of the distance over which the density changes much, near z >= 0."""
    curvature = (df + 1) / (df + z * z)
    return curvature * z + xp.sqrt(curvature)


def _far_tail_ratio(z: Array, df: Array) -> Array:
    """P(T > z) / t(z), from its hypergeometric series in 1 / z²."""
    total, inverse = 1.0, 1 / z
    for k in range(6, 0, -1):
        total = 1 - (2 * k - 1) * (df / (df + 2 * k)) * inverse * inverse * total
    return (inverse + z / df) * total


def log_mean_density(near: Array, width: Array, df: Array, log_peak: Array) -> Array:
    """The log of the mean of t over [near, near + width], whose middle is not below 0.

    `log_peak` is log t(0), and df is finite. Tails would cancel over a short interval.
    """
    middle = near + width / 2
    short = width * _steepness(middle, df) < 0.2
    far = ~short & (near > _FAR)
    half, centre = where(short, width / 2, 0.0), where(short, middle, 0.0)
    by_rule = dot(vector(_SHORT[1] / 2), exp(_log_ratio(centre, half * vector(_SHORT[0]), df)))
    start, length = where(far, near, _FAR), where(far, width, 1.0)
    beyond = exp(_log_ratio(start, length, df)) * _far_tail_ratio(start + length, df)
    by_series = _far_tail_ratio(start, df) - beyond
    ends = [where(short | far, 1.0, end) for end in (near, near + width)]
    tails = for_each(lambda end: student_tails(end, df)[1], ends)
    mass = where(far, by_series, tails[0] - tails[1])
    mean = where(short, by_rule, mass / where(short, 1.0, width))
    height = log_peak + _log_ratio(0.0, where(short, centre, start), df)
    return log(mean) + where(short | far, height, 0.0)


def _graded(x: Array, rate: Array) -> tuple[Array, Array]:
    """Nearly sinh(64 · rate · x) / rate, and its slope, with no loss of digits as rate nears 0."""
    rise = x
    for _ in range(_SQUARINGS):
        rise = rise * (2 + rate * rise)
    growth = 1 + rate * rise
    decay = 1 / growth
    return rise * (1 + decay) / 2, 2**_SQUARINGS * (growth + decay) / (2 + 2 * rate * x)


def side_rule(start: Array, length: Array, df: Array) -> tuple[Array, Array]:
    """Nodes r in [0, length], and weights that sum to the mean of t(start + r) / t(start).

    The density must fall from `start`, unless `length` is small next to its scale. df is finite.
    """
    z, span, nu = constant((xp.abs(start), xp.abs(length), df))
    # Beyond `reach`, even r² times the density is negligible.
    power = 56 / xp.maximum(nu - 2, 0.25)
    growth = (nu + z * z) * where(power < 0.01, 1.01 * power, exp(power) - 1)
    reach = growth / (z + xp.sqrt(z * z + growth))
    cut = span > reach
    covered = where(cut, reach, length)
    rate = log1p(4 * constant(xp.abs(covered)) * _steepness(z, nu)) / 2**_SQUARINGS
    (grade, slope), unit = _graded(vector(_NODES), rate), 1 / _graded(xp.ones(()), rate)[0]
    r = covered * unit * grade
    density = exp(_log_ratio(start, r, df))
    share = where(cut, reach / where(cut, length, 1.0), 1.0)
    return r, share * unit * vector(_WEIGHTS) * slope * density
