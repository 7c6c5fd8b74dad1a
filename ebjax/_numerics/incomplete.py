"""Both tails of the beta, gamma and Student distributions, in a fixed amount of work.

All three are tails of w, the log odds of a beta variable relative to those of its mean: a gamma
variable is the limit of a large b, and t² has a = 1/2. The tail that points away from the bulk is
computed, and the other is its complement.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .log_gamma import (
    LARGEST_EXPONENT,
    log_beta_kernel,
    log_beta_peak,
    log_gamma_kernel,
    log_ratio,
    stirling_remainder,
)
from .pytree import Array
from .special import LOG_2PI, exp, log, log1p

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


@functools.partial(jax.jit, static_argnums=0)
def _density(kind: Kind, a: Array, b: Array, w: Array) -> Array:
    width = jnp.sqrt(1 / a + 1 / b)
    if kind == "gamma":
        kernel, peak = log_gamma_kernel(w / width, width), -stirling_remainder(1 / a) - LOG_2PI / 2
    else:
        scale = width, a / (a + b), b / (a + b)
        kernel, peak = log_beta_kernel(w / width, *scale), log_beta_peak(*scale)
    return exp(kernel + peak) / width


def _position(a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    """The beta variable and its complement."""
    w = jnp.where(jnp.abs(w) > LARGEST_EXPONENT, jnp.sign(w) * LARGEST_EXPONENT, w)
    raised = a * exp(w)
    return raised / (raised + b), b / (raised + b)


def _by_fraction(a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    """Whether the lower tail is the one computed, and that tail over the density.

    This is the even part of the usual continued fraction, in the form of DiDonato and Morris,
    which does not cancel when one shape is huge.
    """
    x, y = _position(a, b, w)
    lower = x * (b + 1.5) < y * (a + 1.5)
    a, b, x, y = (jnp.where(lower, *pair) for pair in [(a, b), (b, a), (x, y), (y, x)])
    offset = a * y - b * x + 1

    def term(rest: Array, m: Array) -> tuple[Array, None]:
        before, after = 1 / (a + (2 * m - 1)), 1 / (a + (2 * m + 1))
        shared = m * (b - m) * x * before
        denominator = m + shared + (a + m) * after * (offset + m * (1 + y))
        return shared * (a + (m - 1)) * before * (a + b + (m - 1)) * x / (denominator + rest), None

    rest = jax.lax.scan(term, jnp.zeros_like(offset), np.arange(_TERMS, 0.0, -1))[0]
    return lower, 1 / (a * offset / (a + 1) + rest)


def _reach(a: Array, b: Array, w: Array) -> Array:
    """The step from w, away from 0, over which the log density falls by about `_DROP`."""
    # For large shapes it is near a parabola, with the curvature found a third of the way along.
    slope, step = jnp.abs(jnp.expm1(w)) * a * _position(a, b, w)[1], jnp.zeros(())
    for _ in range(2):
        x, y = _position(a, b, w + step / 3)
        length = 2 * _DROP / (slope + jnp.sqrt(slope**2 + 2 * _DROP * (a + b) * x * y))
        step = jnp.where(w < 0, -length, length)
    return step


def _by_quadrature(kind: Kind, a: Array, b: Array, w: Array) -> Array:
    """The tail beyond w, away from 0, when both shapes are large."""
    half, (nodes, weights) = _reach(*jax.lax.stop_gradient((a, b, w))) / 2, _RULE
    densities = jax.vmap(lambda node: _density(kind, a, b, w + half * (1 + node)))(nodes)
    return densities @ weights * jnp.abs(half)


@functools.partial(jax.jit, static_argnums=0)
def _outer_tail(kind: Kind, a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    """One tail, and whether it is the lower."""
    bell = (a >= _BELL_SHAPE) & (b >= _BELL_SHAPE)
    lower, ratio = _by_fraction(jnp.where(bell, 1.0, a), b, w)
    tail = ratio * _density(kind, a, b, w)
    if kind != "student":
        # Beyond 100 such a tail has long underflowed.
        inside = jnp.where(jnp.abs(w) < 100, w, jnp.sign(w) * 100)
        a, b = (jnp.where(shape < _BELL_SHAPE, _BELL_SHAPE, shape) for shape in (a, b))
        tail = jnp.where(bell, _by_quadrature(kind, a, b, inside), tail)
    return tail, jnp.where(bell, w < 0, lower)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tails(kind: Kind, a: Array, b: Array, w: Array) -> tuple[Array, Array]:
    tail, lower = _outer_tail(kind, a, b, w)
    tail = jnp.minimum(tail, 1.0)
    return jnp.where(lower, tail, 1 - tail), jnp.where(lower, 1 - tail, tail)


@functools.partial(_tails.defjvp, symbolic_zeros=True)
def _moved_tails(kind: Kind, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """Shapes are differentiated forwards, so that reverse mode stores nothing for each term."""

    def partial(index: int) -> Array:
        if index == 2:
            return _density(kind, *primals)

        def outer(shape: Array) -> tuple[Array, Array]:
            return _outer_tail(kind, *primals[:index], shape, *primals[index + 1 :])

        _, slope, lower = jax.jvp(outer, (primals[index],), (jnp.ones(()),), has_aux=True)
        return jnp.where(lower, slope, -slope)

    moved = sum(partial(i) * t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero))
    return _tails(kind, *primals), (moved, -moved)


def _bounded(shape: Array) -> Array:
    return jnp.where(shape > LARGEST_SHAPE, LARGEST_SHAPE, shape).astype(float)


def _or_step(smooth: Array, tails: tuple[Array, Array], passed: Array) -> tuple[Array, Array]:
    """`tails` where `smooth`; elsewhere all the mass has been `passed`, or none."""
    step = jnp.where(passed, 1.0, 0.0)
    return jnp.where(smooth, tails[0], step), jnp.where(smooth, tails[1], 1 - step)


def gamma_tails(shape: Array, mean: Array, t: Array) -> tuple[Array, Array]:
    """P(θ <= t) and P(θ > t) for a gamma θ. With `mean` = `shape`, the regularised P and Q.

    An infinite shape, or a mean of 0 or inf, is a point at the mean.
    """
    smooth = (t > 0) & (t < jnp.inf) & (mean > 0) & (mean < jnp.inf) & (shape < jnp.inf)
    top, bottom = jnp.where(smooth, t, 1.0), jnp.where(smooth, mean, 1.0)
    w = log_ratio(top, bottom, top - bottom)
    return _or_step(smooth, _tails("gamma", _bounded(shape), jnp.array(_GAMMA_LIMIT), w), t >= mean)


def relative_log_odds(mean: Array, complement: Array, t: Array) -> Array:
    """logit(t) - logit(mean), for both inside (0, 1)."""
    gap = jnp.where(mean < 0.5, t - mean, complement - (1 - t))
    return log_ratio(t, mean, gap) - log_ratio(1 - t, complement, -gap)


def beta_tails(total: Array, mean: Array, complement: Array, t: Array) -> tuple[Array, Array]:
    """P(θ <= t) and P(θ > t) for a beta θ with a = total · mean and b = total · complement.

    An infinite total, or a mean or complement of 0, is a point at the mean.
    """
    spread_out = (mean > 0) & (complement > 0) & (total < jnp.inf)
    smooth, passed = spread_out & (t > 0) & (t < 1), t >= jnp.where(spread_out, 1.0, mean)
    mean, complement, t = (jnp.where(smooth, value, 0.5) for value in (mean, complement, t))
    a, b = _bounded(total) * mean, _bounded(total) * complement
    return _or_step(smooth, _tails("beta", a, b, relative_log_odds(mean, complement, t)), passed)


def student_tails(t: Array, df: Array) -> tuple[Array, Array]:
    """P(T <= t) and P(T > t) for Student's T, whose `df` may be infinite."""
    a, b = jnp.array(0.5), _bounded(df / 2)
    # log t² is singular at 0, where the distribution is not.
    central, finite = jnp.abs(t) < 1e-4, jnp.abs(t) != jnp.inf
    small, size = jnp.where(central, t, 0.0), jnp.where(central | ~finite, 1.0, jnp.abs(t))
    beyond = jnp.where(finite, _tails("student", a, b, 2 * log(size))[1] / 2, 0.0)
    # The density of w is |t| times that of T, which is (1 + 1/df) ** -(b + a) of its peak at t = 1.
    peak = _density("student", a, b, jnp.zeros(())) * exp((b + a) * log1p(a / b))
    rise = peak * small * (1 - (1 + a / b) * small * small / 6)
    below, above = jnp.where(t < 0, beyond, 1 - beyond), jnp.where(t < 0, 1 - beyond, beyond)
    return jnp.where(central, 0.5 + rise, below), jnp.where(central, 0.5 - rise, above)
