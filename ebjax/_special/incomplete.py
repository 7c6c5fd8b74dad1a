"""Both tails of the beta, gamma and Student distributions, in a fixed amount of work.

All three are tails of w, the log odds of a beta variable relative to those of its mean: a gamma
variable is the limit of a large b, and t² has a = 1/2. The tail that points away from the bulk is
computed, and the other is its complement.
"""

import functools
from typing import Literal

import jax
import numpy as np

from .._numerics.backend import constant, traced_once, where, xp
from .._numerics.broadcasting import by_cases, dot, over_components, vector
from .._numerics.derivatives import Function, with_partials
from .._numerics.pytree import Array
from .._numerics.staging import repeat
from .elementary import LOG_2PI, exp, log, log1p
from .log_gamma import (
    LARGEST_EXPONENT,
    log_beta_kernel,
    log_beta_peak,
    log_gamma_kernel,
    log_ratio,
    stirling_remainder,
)

# A larger shape has a spread far below the spacing of floats, and may as well be this one.
LARGEST_SHAPE = 1e40
_GAMMA_LIMIT = 1e60
# The fraction slows down as the smaller shape grows, while the density gets easier to integrate.
_BELL_SHAPE = 40.0
_TERMS = 32
_RULE = np.polynomial.legendre.leggauss(20)
# The rule covers the density until it has fallen by this much, in logs.
_DROP = 30.0


Kind = Literal["beta", "gamma", "student"]


@functools.partial(traced_once, static_argnums=0)
def _density(kind: Kind, a: Array, b: Array, w: Array) -> Array:
    width = xp.sqrt(1 / a + 1 / b)
    if kind == "gamma":
        kernel, peak = log_gamma_kernel(w / width, width), -stirling_remainder(1 / a) - LOG_2PI / 2
    else:
        scale = width, a / (a + b), b / (a + b)
        kernel, peak = log_beta_kernel(w / width, *scale), log_beta_peak(*scale)
    return exp(kernel + peak) / width


def _position(a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    """The beta variable and its complement."""
    w = where(xp.abs(w) > LARGEST_EXPONENT, xp.sign(w) * LARGEST_EXPONENT, w)
    raised = a * exp(w)
    return raised / (raised + b), b / (raised + b)


def _by_fraction(a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    """Whether the lower tail is the one computed, and that tail over the density.

    This is the even part of the usual continued fraction, in the form of DiDonato and Morris,
    which does not cancel when one shape is huge.
    """
    x, y = _position(a, b, w)
    lower = x * (b + 1.5) < y * (a + 1.5)
    a, b, x, y = (where(lower, *pair) for pair in [(a, b), (b, a), (x, y), (y, x)])
    offset = a * y - b * x + 1

    def term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, m = state
        before, after = 1 / (a + (2 * m - 1)), 1 / (a + (2 * m + 1))
        shared = m * (b - m) * x * before
        denominator = m + shared + (a + m) * after * (offset + m * (1 + y))
        return shared * (a + (m - 1)) * before * (a + b + (m - 1)) * x / (denominator + rest), m - 1

    rest = repeat(_TERMS, term, (xp.zeros_like(offset), np.float64(_TERMS)))[0]
    return lower, 1 / (a * offset / (a + 1) + rest)


def _reach(a: Array, b: Array, w: Array) -> Array:
    """The step from w, away from 0, over which the log density falls by about `_DROP`."""
    # For large shapes it is near a parabola, with the curvature found a third of the way along.
    slope, step = xp.abs(xp.expm1(w)) * a * _position(a, b, w)[1], xp.zeros(())
    for _ in range(2):
        x, y = _position(a, b, w + step / 3)
        length = 2 * _DROP / (slope + xp.sqrt(slope**2 + 2 * _DROP * (a + b) * x * y))
        step = where(w < 0, -length, length)
    return step


def _by_quadrature(kind: Kind, a: Array, b: Array, w: Array) -> Array:
    """The tail beyond w, away from 0, when both shapes are large."""
    half, (nodes, weights) = _reach(*constant((a, b, w))) / 2, _RULE
    places = vector(1 + nodes)
    densities = over_components(lambda place: _density(kind, a, b, w + half * place), places)
    return dot(vector(weights), densities) * xp.abs(half)


@functools.partial(traced_once, static_argnums=0)
def _outer_tail(kind: Kind, a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    """One tail, and whether it is the lower."""

    def by_fraction(a: Array, b: Array, w: Array) -> tuple[Array, Array]:
        lower, ratio = _by_fraction(where((a >= _BELL_SHAPE) & (b >= _BELL_SHAPE), 1.0, a), b, w)
        return ratio * _density(kind, a, b, w), lower

    def by_quadrature(a: Array, b: Array, w: Array) -> tuple[Array, Array]:
        # Beyond 100 such a tail has long underflowed.
        inside = where(xp.abs(w) < 100, w, xp.sign(w) * 100)
        a, b = (where(shape < _BELL_SHAPE, _BELL_SHAPE, shape) for shape in (a, b))
        return _by_quadrature(kind, a, b, inside), w < 0

    if kind == "student":
        return by_fraction(a, b, w)
    return by_cases((a >= _BELL_SHAPE) & (b >= _BELL_SHAPE), by_quadrature, by_fraction, a, b, w)


@functools.cache
def _tails(kind: Kind) -> Function:
    """Shapes are differentiated forwards, so that reverse mode stores nothing for each term."""

    def in_shape(index: int, *at: Array) -> tuple[Array, Array]:
        def outer(shape: Array) -> tuple[Array, Array]:
            return _outer_tail(kind, *at[:index], shape, *at[index + 1 :])

        _, slope, lower = jax.jvp(outer, (at[index],), (xp.ones(()),), has_aux=True)
        return where(lower, slope, -slope), where(lower, -slope, slope)

    def in_place(*at: Array) -> tuple[Array, Array]:
        density = _density(kind, *at)
        return density, -density

    @with_partials(functools.partial(in_shape, 0), functools.partial(in_shape, 1), in_place)
    def tails(a: Array, b: Array, w: Array) -> tuple[Array, Array]:
        tail, lower = _outer_tail(kind, a, b, w)
        tail = xp.minimum(tail, 1.0)
        return where(lower, tail, 1 - tail), where(lower, 1 - tail, tail)

    return tails


def _bounded(shape: Array) -> Array:
    return where(shape > LARGEST_SHAPE, LARGEST_SHAPE, shape).astype(float)


def _or_step(smooth: Array, tails: tuple[Array, Array], passed: Array) -> tuple[Array, Array]:
    """`tails` where `smooth`; elsewhere all the mass has been `passed`, or none."""
    step = where(passed, 1.0, 0.0)
    return where(smooth, tails[0], step), where(smooth, tails[1], 1 - step)


def gamma_tails(shape: Array, mean: Array, t: Array) -> tuple[Array, Array]:
    """P(θ <= t) and P(θ > t) for a gamma θ. With `mean` = `shape`, the regularised P and Q.

    An infinite shape, or a mean of 0 or inf, is a point at the mean.
    """
    smooth = (t > 0) & (t < xp.inf) & (mean > 0) & (mean < xp.inf) & (shape < xp.inf)
    top, bottom = where(smooth, t, 1.0), where(smooth, mean, 1.0)
    w = log_ratio(top, bottom, top - bottom)
    return _or_step(smooth, _tails("gamma")(_bounded(shape), xp.array(_GAMMA_LIMIT), w), t >= mean)


def relative_log_odds(mean: Array, complement: Array, t: Array) -> Array:
    """logit(t) - logit(mean), for both inside (0, 1)."""
    gap = where(mean < 0.5, t - mean, complement - (1 - t))
    return log_ratio(t, mean, gap) - log_ratio(1 - t, complement, -gap)


def beta_tails(total: Array, mean: Array, complement: Array, t: Array) -> tuple[Array, Array]:
    """P(θ <= t) and P(θ > t) for a beta θ with a = total · mean and b = total · complement.

    An infinite total, or a mean or complement of 0, is a point at the mean.
    """
    spread_out = (mean > 0) & (complement > 0) & (total < xp.inf)
    smooth, passed = spread_out & (t > 0) & (t < 1), t >= where(spread_out, 1.0, mean)
    mean, complement, t = (where(smooth, value, 0.5) for value in (mean, complement, t))
    a, b = _bounded(total) * mean, _bounded(total) * complement
    return _or_step(smooth, _tails("beta")(a, b, relative_log_odds(mean, complement, t)), passed)


def student_tails(t: Array, df: Array) -> tuple[Array, Array]:
    """P(T <= t) and P(T > t) for Student's T, whose `df` may be infinite."""
    a, b = xp.array(0.5), _bounded(df / 2)
    # log t² is singular at 0, where the distribution is not.
    central, finite = xp.abs(t) < 1e-4, xp.abs(t) != xp.inf
    small, size = where(central, t, 0.0), where(central | ~finite, 1.0, xp.abs(t))
    beyond = where(finite, _tails("student")(a, b, 2 * log(size))[1] / 2, 0.0)
    # The density of w is |t| times that of T, which is (1 + 1/df) ** -(b + a) of its peak at t = 1.
    peak = _density("student", a, b, xp.zeros(())) * exp((b + a) * log1p(a / b))
    rise = peak * small * (1 - (1 + a / b) * small * small / 6)
    below, above = where(t < 0, beyond, 1 - beyond), where(t < 0, 1 - beyond, beyond)
    return where(central, 0.5 + rise, below), where(central, 0.5 - rise, above)
