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

from .._numerics.backend import constant, is_eager, where, xp
from .._numerics.broadcasting import elementwise, iterate, replaced, total, vector
from .._numerics.pytree import Array, Tree
from .elementary import LOG_2PI, exp, log, polynomial
from .gaussian import normal_tails
from .log_gamma import log_poisson_peak

_CHUNK = 16
_MAX_CHUNKS = 1000
_DEPTH = 23.0  # mass this far below the top, in the log, is negligible
_UNDERFLOW = 740.0
# (e**y - 1 - y) / y²
_EXP_REST = (1 / np.cumprod(np.arange(2.0, 11))).tolist()


class _March(NamedTuple):
    y: Array
    shift: Array
    sums: tuple[Array, ...]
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


def _per_root(x: Array) -> Array:
    return 1 / np.sqrt(x) if is_eager() else jax.lax.rsqrt(x)


def _terms(y: Array, signal: Array, noise: Array, a: Array) -> tuple[Array, ...]:
    """w, the gamma's log kernel, the sum's precision, and the noise's share of its variance."""
    w = exp(y)
    gamma = -a * replaced(xp.abs(y) < 0.1, w - 1 - y, lambda y: y * y * polynomial(y, _EXP_REST), y)
    inverse = 1 / (signal * w + noise)
    return w, gamma, w * inverse, noise * inverse


def _march(*parameters: Array, moments: bool) -> tuple[Array, list[Array]]:
    """The log integral, and the means of the noise's share, the signal's, and their product.

    Given the gap and a threshold as further parameters, the means are of the normal term's tails.
    """
    square, signal, noise, a, *given = constant(parameters)
    spacing = 2 * np.pi * _per_root(48 * a + 330)
    depth: Array = _DEPTH
    if moments:  # The share of the noise may be tiny except in a tail.
        depth = depth + xp.minimum(log(1 + (square + signal) / where(noise > 0, noise, xp.inf)), 40)
    skipped = depth
    if given:  # A tail needs the w that suit a signal at the threshold, however little they weigh.
        distance = xp.minimum((given[0] - given[1]) ** 2 / (2 * a * noise), 1e300)
        depth, skipped = (
            depth + xp.minimum((a + 0.5) * xp.log1p(distance), _UNDERFLOW),
            _UNDERFLOW,
        )

    def advance(known: Tree, state: _March) -> _March:
        parameters, spacing, depth, skipped = known
        square, signal, noise, a = constant(parameters[:4])
        y = state.y - spacing * vector(np.arange(_CHUNK))
        w, gamma, precision, share = _terms(y, *parameters[1:4])
        exponent = gamma - 0.5 * parameters[0] * precision
        shift = xp.maximum(state.shift, constant(exponent).max(axis=0))
        excess = exponent - shift
        excess = excess - constant(where(excess > 0, excess, 0.0))
        density, kept = exp(excess) * xp.sqrt(precision), parameters[1] * precision
        factors = [1.0, share, kept, share * kept] if moments else [1.0]
        if given:
            gap, t = parameters[4:]
            # Measured from the nearer of 0 and the gap, the mean keeps its digits.
            offset = where(kept < 0.5, t - gap * kept, t - gap + gap * share)
            factors = [1.0, *normal_tails(offset * _per_root(parameters[1] * share))]
        decay, earlier = exp(state.shift - shift), zip(factors, state.sums, strict=True)
        sums = tuple(total(density * factor) + decay * old for factor, old in earlier)

        y = state.y - spacing * _CHUNK
        w, gamma, precision, share = _terms(y, signal, noise, a)
        misfit, ceiling = 0.5 * square * precision, gamma + 0.5 * log(precision)
        height, rise = ceiling - misfit, a * (w - 1) + share * (misfit - 0.5)
        # Below y, the second derivative of the log integrand is between -concave and convex.
        concave, convex = a * w + misfit + 0.125, where(share < 0.5, misfit / 8, 0.0)
        ahead = where(rise > 0, 0.5 * rise * (rise / concave), 0.0)
        reached = shift + log(constant(sums[0]) / (state.chunks + 1) / _CHUNK)
        best = xp.maximum(state.best, xp.maximum(height + ahead, reached))
        room = xp.maximum(best - skipped - 2 - height, 0.0)
        root = xp.sqrt(rise * rise + 2 * convex * room)
        jump = where(rise > 0, 2 * room / (root + rise), (root - rise) / convex)
        jump = where(room > 0, jump, 0.0)
        done = ~((y > 0) | (ceiling > best - depth)) | ~(y - jump > -700)
        return _March(y - jump, shift, sums, best, done, state.chunks + 1)

    tail = (_DEPTH + 3) / a
    top = xp.log1p(tail + xp.sqrt(2 * tail))
    lowest, sums = xp.full((), -1e300), (xp.zeros(()),) * (4 if moments else 3 if given else 1)
    start = _March(top, lowest, sums, lowest, xp.zeros((), bool), xp.zeros((), int))
    known = parameters, spacing, depth, skipped
    end = iterate(advance, lambda s: ~s.done & (s.chunks < _MAX_CHUNKS), known, start)
    mass, *others = end.sums
    return end.shift + log(mass * spacing), [other / mass for other in others]


def _integrals(*parameters: Array, moments: bool = False) -> Tree:
    march = partial(_march, moments=moments)
    return elementwise(march if is_eager() else _forward_differentiated(march), *parameters)


def log_density(gap: Array, signal: Array, noise: Array, df: Array) -> Array:
    """The log density at `gap` of N(0, signal) + sqrt(noise) · t(df), for finite df."""
    a = df / 2
    integral, _ = _integrals(gap**2, signal, noise, a)
    return integral + (log_poisson_peak(a) + log(a) - 0.5 * LOG_2PI)


def signal_moments(gap: Array, signal: Array, noise: Array, df: Array) -> tuple[Array, Array]:
    """The mean and variance of the normal term, given that the sum is `gap`."""
    share, kept, both = _integrals(gap**2, signal, noise, df / 2, moments=True)[1]
    return gap * kept, signal * share + gap**2 * (share * kept - both)


def signal_tails(t: Array, gap: Array, signal: Array, noise: Array, df: Array) -> Array:
    """The chances that the normal term is below and above `t`, given that the sum is `gap`."""
    return _integrals(gap**2, signal, noise, df / 2, gap, t)[1]
