"""Quantiles of any law, from its tails and atoms."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.backend import is_eager, where, xp
from .._numerics.broadcasting import dot, iterate, may_hold, take
from .._numerics.derivatives import with_slope
from .._numerics.pytree import Array, Tree
from .._special.elementary import exp, log, normal_quantile
from .._special.gaussian import ROOT_2PI, bell, mills, normal_tails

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
        return where(bits < 0, -(bits & (2**63 - 1)), bits)

    a, b = (flipped(xp.asarray(end, float).view(xp.int64)) for end in (low, high))
    middle = (a >> 1) + (b >> 1) + (a & b & 1)
    return xp.sign(middle) * xp.abs(middle).view(xp.float64)


def _guess(q: Array, mean: Array, sd: Array, bottom: Array, top: Array) -> Array:
    """Wilson and Hilferty's, for a gamma law that starts at the nearer end; normal without one."""
    skew = sd / where(mean - bottom < top - mean, mean - bottom, mean - top) / 3
    z = normal_quantile(q) - skew
    z = where(skew * z < -0.9, -0.9 / skew, z)
    return mean + sd * z * (1 + skew * z * (1 + skew * z / 3))


def _of_normals(weights: Array, means: Array, sds: Array, q: Array) -> tuple[Array, Array]:
    """A normal mixture's quantile by Halley's steps on the log tail, and whether they converged."""
    target, sign = xp.minimum(q, 1 - q), where(q > 0.5, -1.0, 1.0)
    rates, mean = sign / sds, dot(weights, means)
    sd, narrowest = xp.sqrt(dot(weights, sds**2 + (means - mean) ** 2)), sds.min(axis=0)

    def step(given: Tree, state: _Search) -> _Search:
        weights, means, rates, target, sign, narrowest = given
        z = (state.point - means) * rates
        density = bell(z) * (1 / ROOT_2PI)
        smaller = density * mills(xp.abs(z))
        tail = dot(weights, where(z < 0, smaller, 1 - smaller))
        slope = dot(weights * rates, density) / tail
        bend = -dot(weights * rates**2, density * z) / tail - slope**2
        move = xp.log(target / tail) / slope
        move = move / xp.clip(1 + move * bend / (2 * slope), 0.5, 2.0)
        reached, point = sign * (tail - target) >= 0, state.point + move
        low, high = (
            where(reached, state.low, state.point),
            where(reached, state.point, state.high),
        )
        inside = (point >= low) & (point <= high)
        # The error after a step is about its cube, in units of the narrowest component.
        done = inside & (xp.abs(move) < 2e-4 * narrowest)
        return _Search(low, high, where(inside, point, low / 2 + high / 2), done, state.steps + 1)

    # Cantelli's inequality gives the bracket.
    low, high = mean - sd * xp.sqrt((1 - q) / q), mean + sd * xp.sqrt(q / (1 - q))
    point = xp.clip(mean + sd * normal_quantile(q), low, high)
    start = _Search(low, high, point, ~(target * sd > 0), xp.zeros((), int))
    given = weights, means, rates, target, sign, narrowest
    found = iterate(step, lambda s: ~s.done & (s.steps < _NORMAL_STEPS), given, start)
    return found.point, found.done


def _beside_spike(weights: Array, means: Array, sds: Array, q: Array) -> tuple[Array, Array]:
    """`_of_normals`, where components of sd 0 may share one place.

    The quantile is that place, or one of the other components at a level that allows for it.
    """
    point, smooth = (sds == 0) & (weights > 0), (sds > 0) & (weights > 0)
    sds = where(smooth, sds, where(smooth, sds, 0.0).max(axis=0))
    if not may_hold(point):
        return _of_normals(weights, means, sds, q)
    place, weights = take(means, xp.argmax(point, axis=0)), where(smooth, weights, 0.0)
    below, above = (dot(weights, tail) for tail in normal_tails((place - means) / sds))
    # How far the level is inside the spike. Near its ends rounding decides, in the full search.
    depth, rest = xp.minimum(1 - below / q, 1 - above / (1 - q)), below + above
    level = where(depth > 0, 0.0, where(below > q, q / rest, 1 - (1 - q) / rest))
    found, done = _of_normals(weights / rest, means, sds, level)
    certain = (xp.abs(depth) > 1e-9) & ~(point & (means != place)).any(axis=0)
    return where(depth > 0, place, found), done & certain


def _mixture_guess(law: Any, q: Array, hull: Tree, moments: Tree) -> tuple[Array, Array]:
    """With each component taken as normal, and whether that is exact.

    Distances from an end of the support are first replaced by their cube roots.
    """
    weights, (means, variances) = law._joined(lambda component: component._moments())
    (bottom, top), (mean, variance) = hull, moments
    if all(group.components._is_normal for group in law.groups):
        return _beside_spike(weights, means, xp.sqrt(variances), q)
    edge, side = (
        where(mean - bottom < top - mean, bottom, top),
        where(mean - bottom < top - mean, 1.0, -1.0),
    )
    edge = where(xp.isfinite(edge), edge, mean + 1e3 * xp.sqrt(variance))
    distances = xp.maximum(side * (means - edge), 1e-300)
    spreads, roots = xp.clip(variances / (9 * distances**2), 1e-12, 1.0), exp(log(distances) / 3)
    q = where(side > 0, q, 1 - q)
    point = _of_normals(weights, roots * (1 - spreads), roots * xp.sqrt(spreads), q)[0]
    return edge + side * point * point**2, xp.asarray(False)


def _search(law: Any, q: Array) -> Array:
    """Newton steps on the log of the smaller tail, kept in a bracket. Atoms are tried first."""
    upper = q > 0.5
    target, sign = where(upper, 1 - q, q), where(upper, -1.0, 1.0)
    (bottom, top), (atoms, masses) = law._support(), law._atoms()
    mean, variance = law._moments()
    # A bounded side is approached geometrically, where a tail is close to a power.
    edge = where(upper, top, bottom)

    def step(given: Tree, state: _Search) -> _Search:
        (law, upper, target, sign, atoms, masses, variance, edge), t = given, state.point
        tail, slope = with_slope(lambda t: where(upper, *law._tails(t)[::-1]), t)
        # Within rounding of a step of the cdf counts as on it.
        jump, excess = law._mass_at(t), sign * (tail - target)
        reached = excess >= where(jump > 0, -1e-14 * target, 0.0)
        low, high = where(reached, state.low, t), where(reached, t, state.high)
        beside = tail - sign * jump * reached  # The limit from the quantile's side of an atom.
        misfit = xp.log(target / beside)
        move = misfit * beside / slope
        inward = xp.isfinite(edge) & (move / (t - edge) < -1e-3)
        newton = where(inward, edge + (t - edge) * xp.exp(move / (t - edge)), t + move)
        useful = (
            (newton > low) & (newton < high) & (state.steps % 3 < 2 + (state.steps < _FREE_STEPS))
        )
        middle = _float_between(low, high)
        # An overshoot within an ordinary bracket needs no search over all scales.
        ordinary = (state.steps < _FREE_STEPS) & (high - low < 1e3 * xp.sqrt(variance))
        following = where(useful, newton, where(ordinary, low / 2 + high / 2, middle))
        inside = (masses > 0) & (atoms > low) & (atoms < high)
        nearest = xp.argmin(where(inside, xp.abs(atoms - following), xp.inf), axis=0)
        following = where(inside.any(axis=0), take(atoms, nearest), following)
        on_atom = reached & (jump > 0) & (excess - jump < -1e-14 * target)
        # Newton's error is about the square of its misfit.
        close = ((xp.abs(misfit) < 1e-8) | (newton == t)) & (xp.abs(move) < xp.inf) & (jump == 0)
        close = close & ~(inside & (xp.abs(atoms - t) <= xp.abs(move))).any(axis=0)
        closed = ~(middle > low) | ~(middle < high)
        following = where(close, t + move, where(closed, high, following))
        done = on_atom | close | closed | xp.isnan(tail)
        return _Search(low, high, where(on_atom, t, following), done, state.steps + 1)

    low = xp.maximum(xp.nextafter(bottom, -xp.inf) - 1e-307, -_LARGEST)
    high = xp.minimum(top, _LARGEST)
    guess = _guess(q, mean, xp.sqrt(variance), bottom, top)
    exact = xp.asarray(False)
    if sum(group.size for group in getattr(law, "groups", ())) > _FEW_COMPONENTS:
        better, exact = _mixture_guess(law, q, (bottom, top), (mean, variance))
        guess = where((better > bottom) & (better < top), better, guess)
    guess = where((guess > bottom) & (guess < top), guess, mean)
    guess = where((guess >= bottom) & (guess <= high), guess, _float_between(low, high))
    trivial = ~(target > 0) | (bottom == top)
    start = _Search(low, high, guess, trivial | exact, xp.zeros((), int))
    given = law, upper, target, sign, atoms, masses, variance, edge
    found = iterate(step, lambda s: ~s.done & (s.steps < _MAX_STEPS), given, start).point
    return where(trivial, edge, found)


def invert_cdf(law: Any, q: Array) -> Array:
    """The smallest θ whose cdf is at least `q`; the ends of the support at 0 and 1."""
    return (_search if is_eager() else _differentiable)(law, q)


_differentiable = jax.custom_jvp(_search)


@_differentiable.defjvp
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
