"""A normal plus a scaled t, as a mixture of normals.

With w ~ Gamma(a, rate a) and a = df / 2, the sum is N(0, signal + noise / w) given w. The
trapezoid rule in y = log w converges geometrically. It runs downwards in chunks, and jumps over
stretches that bounds on the curvature show to hold no mass, so it finds both modes of an outlier.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.lax import stop_gradient

from .gaussian import normal_tails
from .log_gamma import log_poisson_peak
from .pytree import Array, Tree
from .special import LOG_2PI, exp, log, polynomial

_CHUNK = 16
_MAX_CHUNKS = 1000
_DEPTH = 23.0  # mass this far below the top, in the log, is negligible
_UNDERFLOW = 740.0
# (e**y - 1 - y) / y²
_EXP_REST = list(1 / np.cumprod(np.arange(2.0, 11)))


class _March(NamedTuple):
    y: Array
    shift: Array
    sums: Array
    best: Array  # a lower bound on the largest log integrand
    done: Array
    chunks: Array


def _forward_differentiated(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function` of scalars, with reverse derivatives of any order although it has a while loop."""

    def rule(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Tree, Tree]:
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def with_slopes(*args: Array) -> tuple[Tree, Tree]:
            def moved(values: Array) -> tuple[Tree, Tree]:
                given = dict(zip(moving, values, strict=True))
                result = function(*(given.get(i, arg) for i, arg in enumerate(args)))
                return result, result

            return jax.jacfwd(moved, has_aux=True)(jnp.stack([args[i] for i in moving]))

        slopes, value = _forward_differentiated(with_slopes)(*primals)
        direction = jnp.stack([tangents[i] for i in moving])
        return value, jax.tree.map(lambda slope: slope @ direction, slopes)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def _terms(y: Array, signal: Array, noise: Array, a: Array) -> tuple[Array, ...]:
    """w, the gamma's log kernel, the sum's precision, and the noise's share of its variance."""
    w = exp(y)
    gamma = -a * jnp.where(jnp.abs(y) < 0.1, y * y * polynomial(y, _EXP_REST), w - 1 - y)
    inverse = 1 / (signal * w + noise)
    return w, gamma, w * inverse, noise * inverse


def _march(*parameters: Array, moments: bool) -> tuple[Array, Array]:
    """The log integral, and the means of the noise's share, the signal's, and their product.

    Given the gap and a threshold as further parameters, the means are of the normal term's tails.
    """
    square, signal, noise, a, *given = stop_gradient(parameters)
    spacing = 2 * np.pi * jax.lax.rsqrt(48 * a + 330)
    depth: Array = _DEPTH
    if moments:  # The share of the noise may be tiny except in a tail.
        depth += jnp.minimum(log(1 + (square + signal) / jnp.where(noise > 0, noise, jnp.inf)), 40)
    skipped = depth
    if given:  # A tail needs the w that suit a signal at the threshold, however little they weigh.
        distance = jnp.minimum((given[0] - given[1]) ** 2 / (2 * a * noise), 1e300)
        depth, skipped = (
            depth + jnp.minimum((a + 0.5) * jnp.log1p(distance), _UNDERFLOW),
            _UNDERFLOW,
        )

    def advance(state: _March) -> _March:
        y = state.y - spacing * np.arange(_CHUNK)
        w, gamma, precision, share = _terms(y, *parameters[1:4])
        exponent = gamma - 0.5 * parameters[0] * precision
        shift = jnp.maximum(state.shift, stop_gradient(exponent).max())
        excess = exponent - shift
        excess -= stop_gradient(jnp.where(excess > 0, excess, 0.0))
        density, kept = exp(excess) * jnp.sqrt(precision), parameters[1] * precision
        factors = [1.0, share, kept, share * kept] if moments else [1.0]
        if given:
            gap, t = parameters[4:]
            # Measured from the nearer of 0 and the gap, the mean keeps its digits.
            offset = jnp.where(kept < 0.5, t - gap * kept, t - gap + gap * share)
            factors = [1.0, *normal_tails(offset * jax.lax.rsqrt(parameters[1] * share))]
        sums = jnp.stack([(density * factor) @ jnp.ones(_CHUNK) for factor in factors])
        sums += state.sums * exp(state.shift - shift)

        y = state.y - spacing * _CHUNK
        w, gamma, precision, share = _terms(y, signal, noise, a)
        misfit, ceiling = 0.5 * square * precision, gamma + 0.5 * log(precision)
        height, rise = ceiling - misfit, a * (w - 1) + share * (misfit - 0.5)
        # Below y, the second derivative of the log integrand is between -concave and convex.
        concave, convex = a * w + misfit + 0.125, jnp.where(share < 0.5, misfit / 8, 0.0)
        ahead = jnp.where(rise > 0, 0.5 * rise * (rise / concave), 0.0)
        reached = shift + log(stop_gradient(sums[0]) / (state.chunks + 1) / _CHUNK)
        best = jnp.maximum(state.best, jnp.maximum(height + ahead, reached))
        room = jnp.maximum(best - skipped - 2 - height, 0.0)
        root = jnp.sqrt(rise * rise + 2 * convex * room)
        jump = jnp.where(rise > 0, 2 * room / (root + rise), (root - rise) / convex)
        jump = jnp.where(room > 0, jump, 0.0)
        done = ~((y > 0) | (ceiling > best - depth)) | ~(y - jump > -700)
        return _March(y - jump, shift, sums, best, done, state.chunks + 1)

    tail = (_DEPTH + 3) / a
    top = jnp.log1p(tail + jnp.sqrt(2 * tail))
    lowest, sums = jnp.full((), -1e300), jnp.zeros(4 if moments else 3 if given else 1)
    start = _March(top, lowest, sums, lowest, jnp.zeros((), bool), jnp.zeros((), int))
    end = jax.lax.while_loop(lambda s: ~s.done & (s.chunks < _MAX_CHUNKS), advance, start)
    return end.shift + log(end.sums[0] * spacing), end.sums[1:] / end.sums[0]


def log_density(gap: Array, signal: Array, noise: Array, df: Array) -> Array:
    """The log density at `gap` of N(0, signal) + sqrt(noise) · t(df), for finite df."""
    a = df / 2
    integral, _ = _forward_differentiated(partial(_march, moments=False))(gap**2, signal, noise, a)
    return integral + (log_poisson_peak(a) + log(a) - 0.5 * LOG_2PI)


def signal_moments(gap: Array, signal: Array, noise: Array, df: Array) -> tuple[Array, Array]:
    """The mean and variance of the normal term, given that the sum is `gap`."""
    march = _forward_differentiated(partial(_march, moments=True))
    share, kept, both = march(gap**2, signal, noise, df / 2)[1]
    return gap * kept, signal * share + gap**2 * (share * kept - both)


def signal_tails(t: Array, gap: Array, signal: Array, noise: Array, df: Array) -> Array:
    """The chances that the normal term is below and above `t`, given that the sum is `gap`."""
    march = _forward_differentiated(partial(_march, moments=False))
    return march(gap**2, signal, noise, df / 2, gap, t)[1]
