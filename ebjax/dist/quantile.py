"""Quantiles of any law, from its tails and atoms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.gaussian import ROOT_2PI, bell, mills
from .._numerics.pytree import Array
from .._numerics.special import exp, log

# Halving a bracket of floats closes it in 64 steps. After the free ones, every third step halves.
_FREE_STEPS, _MAX_STEPS = 12, 210
_LARGEST = 1.7e308
_FEW_COMPONENTS, _NORMAL_STEPS = 4, 24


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


def _of_normals(weights: Array, means: Array, sds: Array, q: Array) -> tuple[Array, Array]:
    """A normal mixture's quantile by Halley's steps on the log tail, and whether they converged."""
    target, sign = jnp.minimum(q, 1 - q), jnp.where(q > 0.5, -1.0, 1.0)
    rates, mean = sign / sds, weights @ means
    sd, narrowest = jnp.sqrt(weights @ (sds**2 + (means - mean) ** 2)), sds.min()

    def step(state: _Search) -> _Search:
        z = (state.point - means) * rates
        density = bell(z) * (1 / ROOT_2PI)
        smaller = density * mills(jnp.abs(z))
        tail = jnp.where(z < 0, smaller, 1 - smaller) @ weights
        slope = density @ (weights * rates) / tail
        bend = -(density * z) @ (weights * rates**2) / tail - slope**2
        move = jnp.log(target / tail) / slope
        move /= jnp.clip(1 + move * bend / (2 * slope), 0.5, 2.0)
        reached, point = sign * (tail - target) >= 0, state.point + move
        low, high = (
            jnp.where(reached, state.low, state.point),
            jnp.where(reached, state.point, state.high),
        )
        inside = (point >= low) & (point <= high)
        # The error after a step is about its cube, in units of the narrowest component.
        done = inside & (jnp.abs(move) < 2e-4 * narrowest)
        return _Search(
            low, high, jnp.where(inside, point, low / 2 + high / 2), done, state.steps + 1
        )

    # Cantelli's inequality gives the bracket.
    low, high = mean - sd * jnp.sqrt((1 - q) / q), mean + sd * jnp.sqrt(q / (1 - q))
    point = jnp.clip(mean + sd * jax.scipy.special.ndtri(q), low, high)
    start = _Search(low, high, point, ~(target * sd > 0), jnp.zeros((), int))
    found = jax.lax.while_loop(lambda s: ~s.done & (s.steps < _NORMAL_STEPS), step, start)
    return found.point, found.done


def _mixture_guess(law: Any, q: Array, bottom: Array, top: Array) -> tuple[Array, Array]:
    """With each component taken as normal, and whether that is exact.

    Distances from an end of the support are first replaced by their cube roots.
    """
    weights, (means, variances) = law._joined(lambda component: component._moments())
    mean, variance = law._moments()
    if all(group.components._is_normal for group in law.groups):
        smooth = (variances > 0) | (weights == 0)
        sds = jnp.sqrt(jnp.where((variances > 0) & (weights > 0), variances, variance))
        point, done = _of_normals(weights, means, sds, q)
        return point, done & smooth.all()
    edge, side = (
        jnp.where(mean - bottom < top - mean, bottom, top),
        jnp.where(mean - bottom < top - mean, 1.0, -1.0),
    )
    edge = jnp.where(jnp.isfinite(edge), edge, mean + 1e3 * jnp.sqrt(variance))
    distances = jnp.maximum(side * (means - edge), 1e-300)
    spreads, roots = jnp.clip(variances / (9 * distances**2), 1e-12, 1.0), exp(log(distances) / 3)
    q = jnp.where(side > 0, q, 1 - q)
    point = _of_normals(weights, roots * (1 - spreads), roots * jnp.sqrt(spreads), q)[0]
    return edge + side * point**3, jnp.asarray(False)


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
    exact = jnp.asarray(False)
    if sum(group.weights.size for group in getattr(law, "groups", ())) > _FEW_COMPONENTS:
        better, exact = _mixture_guess(law, q, bottom, top)
        guess = jnp.where((better > bottom) & (better < top), better, guess)
    guess = jnp.where((guess > bottom) & (guess < top), guess, mean)
    guess = jnp.where((guess >= bottom) & (guess <= high), guess, _float_between(low, high))
    trivial = ~(target > 0) | (bottom == top)
    start = _Search(low, high, guess, trivial | exact, jnp.zeros((), int))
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
