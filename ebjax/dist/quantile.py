"""Quantiles of any law, from its tails and atoms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.pytree import Array

# Halving a bracket of floats closes it in 64 steps. After the free ones, every third step halves.
_FREE_STEPS, _MAX_STEPS = 12, 210
_LARGEST = 1.7e308


class _Search(NamedTuple):
    low: Array  # the quantile is above this
    high: Array  # and at most this
    point: Array
    done: Array
    steps: Array


def _float_between(low: Array, high: Array) -> Array:
    """The float with as many floats on each side, so that any scale is reached quickly."""

    def flipped(bits: Array) -> Array:
        return jnp.where(bits < 0, -(bits & (2**63 - 1)), bits)

    a, b = (flipped(jax.lax.bitcast_convert_type(end, jnp.int64)) for end in (low, high))
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    return jnp.sign(middle) * jax.lax.bitcast_convert_type(jnp.abs(middle), jnp.float64)


def _guess(q: Array, mean: Array, sd: Array, bottom: Array, top: Array) -> Array:
    """Wilson and Hilferty's, for a gamma law that starts at the nearer end; normal without one."""
    skew = sd / jnp.where(mean - bottom < top - mean, mean - bottom, mean - top) / 3
    z = jax.scipy.special.ndtri(q) - skew
    z = jnp.where(skew * z < -0.9, -0.9 / skew, z)
    return mean + sd * z * (1 + skew * z * (1 + skew * z / 3))


def _search(law: Any, q: Array) -> Array:
    """Newton steps on the log of the smaller tail, kept in a bracket. Atoms are tried first."""
    upper = q > 0.5
    target, sign = jnp.where(upper, 1 - q, q), jnp.where(upper, -1.0, 1.0)
    (bottom, top), (atoms, masses) = law._support(), law._atoms()
    mean, variance = law._moments()
    # A bounded side is approached geometrically, where a tail is close to a power.
    edge = jnp.where(upper, top, bottom)

    def step(state: _Search) -> _Search:
        t = state.point
        tail, slope = jax.jvp(lambda t: jnp.where(upper, *law._tails(t)[::-1]), (t,), (1.0,))
        # Within rounding of a step of the cdf counts as on it.
        jump, excess = law._mass_at(t), sign * (tail - target)
        reached = excess >= jnp.where(jump > 0, -1e-14 * target, 0.0)
        low, high = jnp.where(reached, state.low, t), jnp.where(reached, t, state.high)
        beside = tail - sign * jump * reached  # The limit from the quantile's side of an atom.
        misfit = jnp.log(target / beside)
        move = misfit * beside / slope
        inward = jnp.isfinite(edge) & (move / (t - edge) < -1e-3)
        newton = jnp.where(inward, edge + (t - edge) * jnp.exp(move / (t - edge)), t + move)
        useful = (
            (newton > low) & (newton < high) & (state.steps % 3 < 2 + (state.steps < _FREE_STEPS))
        )
        middle = _float_between(low, high)
        # An overshoot within an ordinary bracket needs no search over all scales.
        ordinary = (state.steps < _FREE_STEPS) & (high - low < 1e3 * jnp.sqrt(variance))
        following = jnp.where(useful, newton, jnp.where(ordinary, low / 2 + high / 2, middle))
        inside = (masses > 0) & (atoms > low) & (atoms < high)
        nearest = jnp.argmin(jnp.where(inside, jnp.abs(atoms - following), jnp.inf))
        following = jnp.where(inside.any(), atoms[nearest], following)
        on_atom = reached & (jump > 0) & (excess - jump < -1e-14 * target)
        # Newton's error is about the square of its misfit.
        close = ((jnp.abs(misfit) < 1e-8) | (newton == t)) & (jnp.abs(move) < jnp.inf) & (jump == 0)
        close &= ~(inside & (jnp.abs(atoms - t) <= jnp.abs(move))).any()
        closed = ~(middle > low) | ~(middle < high)
        following = jnp.where(close, t + move, jnp.where(closed, high, following))
        done = on_atom | close | closed | jnp.isnan(tail)
        return _Search(low, high, jnp.where(on_atom, t, following), done, state.steps + 1)

    low = jnp.maximum(jnp.nextafter(bottom, -jnp.inf) - 1e-307, -_LARGEST)
    high = jnp.minimum(top, _LARGEST)
    guess = _guess(q, mean, jnp.sqrt(variance), bottom, top)
    guess = jnp.where((guess > bottom) & (guess < top), guess, mean)
    guess = jnp.where((guess >= bottom) & (guess <= high), guess, _float_between(low, high))
    trivial = ~(target > 0) | (bottom == top)
    start = _Search(low, high, guess, trivial, jnp.zeros((), int))
    found = jax.lax.while_loop(lambda s: ~s.done & (s.steps < _MAX_STEPS), step, start).point
    return jnp.where(trivial, edge, found)


@jax.custom_jvp
def invert_cdf(law: Any, q: Array) -> Array:
    """The smallest θ whose cdf is at least `q`; the ends of the support at 0 and 1."""
    return _search(law, q)


@invert_cdf.defjvp
def _moved_quantile(primals: tuple[Any, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    """A quantile on an atom moves with it. Elsewhere it moves so as to keep its cdf at `q`."""
    (law, q), found = primals, invert_cdf(*primals)
    t = jnp.where(jnp.isfinite(found), found, 0.0)

    def excess(law: Any, q: Array, t: Array) -> Array:
        below, above = law._tails(t)
        return jnp.where(q > 0.5, (1 - q) - above, below - q)

    density = jax.jvp(lambda t: excess(law, q, t), (t,), (jnp.ones(()),))[1]
    moved = jax.jvp(lambda law, q: excess(law, q, t), primals, tangents)[1]
    (atoms, masses), (atoms_moved, _) = jax.jvp(lambda law: law._atoms(), (law,), tangents[:1])
    share = jnp.where(atoms == t, masses, 0.0)
    on_atom = share.sum() > 0
    smooth = ~on_atom & (density > 0) & jnp.isfinite(found)
    rate = jnp.where(smooth, -1 / jnp.where(smooth, density, 1.0), 0.0)
    return found, rate * moved + (share / jnp.where(on_atom, share.sum(), 1.0)) @ atoms_moved
