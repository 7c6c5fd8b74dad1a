"""The maximum of a function of one number, each value of which costs a fit."""

from collections.abc import Callable
from typing import NamedTuple

from ..._numerics.backend import xp
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import branch, while_loop

_MAX_REFINEMENTS, _MAX_CORRECTIONS = 24, 24
_SEARCH_GAP, _VALUE_ERROR = 1e-10, 2e-9

# profile(place) -> (value, slope), for each unit of weight
Profile = Callable[[Array], tuple[Array, Array]]


class _Known(NamedTuple):
    places: Array  # infinite where not yet used
    values: Array
    slopes: Array
    count: Array
    following: Array
    promise: Array  # by how much `following` should beat the best value


def _most_promising(places: Array, values: Array, slopes: Array) -> tuple[Array, Array]:
    """The highest point of the cubics that join neighbouring values and slopes."""
    order = xp.argsort(places)
    places, values, slopes = places[order], values[order] - values.max(), slopes[order]
    length, rise = xp.diff(places), xp.diff(values)
    start, end = slopes[:-1] * length, slopes[1:] * length
    square, cube = 3 * rise - 2 * start - end, start + end - 2 * rise
    root = xp.sqrt(square * square - 3 * cube * start)
    at = xp.where(square < 0, start / (root - square), -(square + root) / (3 * cube))
    peak = values[:-1] + at * (start + at * (square + at * cube))
    peak = xp.where((at > 0) & (at < 1) & (length > 0) & xp.isfinite(peak), peak, -xp.inf)
    best = peak.argmax()
    return places[best] + at[best] * length[best], peak[best]


def scan(profile: Profile, candidates: Array) -> tuple[Array, Array]:
    """The best place between the extreme `candidates`, and the curvature there, as a size."""
    given = len(candidates)
    slots = xp.arange(given + _MAX_REFINEMENTS)

    def visit(known: _Known) -> _Known:
        place = xp.where(known.count < given, candidates[known.count % given], known.following)
        value, slope = branch(
            (known.places == place).any(),
            lambda: (xp.full((), -xp.inf, float), xp.zeros(())),
            lambda: profile(place),
        )
        new = (slots == known.count) & xp.isfinite(value)
        pairs = zip((place, value, slope), known[:3], strict=True)
        places, values, slopes = (xp.where(new, a, b) for a, b in pairs)
        following = _most_promising(places, values, slopes)
        return _Known(places, values, slopes, known.count + 1, *following)

    def proceed(known: _Known) -> Array:
        return (known.count < given) | ((known.promise > _SEARCH_GAP) & (known.count < len(slots)))

    unused, zero = xp.full(len(slots), xp.inf, float), xp.zeros(())
    first = _Known(unused, -unused, xp.zeros(len(slots)), xp.zeros((), int), zero, zero)
    places, values, slopes, *_ = while_loop(proceed, visit, first)
    best = values.argmax()
    bends = (slopes[best] - slopes) / (places - places[best])
    nearest = xp.where(bends > 0, xp.abs(places - places[best]), xp.inf).argmin()
    place = xp.where(xp.isfinite(places[best]), places[best], candidates[0])
    return place, xp.where(bends[nearest] > 0, bends[nearest], xp.inf)


class _Round(NamedTuple):
    place: Array
    value: Array
    slope: Array
    result: Tree
    bend: Array
    beyond: Array  # a place past the maximum, or NaN
    count: Array


def polish(
    exact: Callable[[Array], tuple[Array, Array, Tree]],
    place: Array,
    bend: Array,
    ends: tuple[Array, Array],
    aim: Array,
    blank: Tree,
) -> tuple[Array, Array, Tree]:
    """Secant steps on the slope of `exact`, which also gives a result shaped like `blank`.

    Returns the best place, the gain still predicted there, and its result.
    """

    def following(best: _Round) -> Array:
        step, room = best.slope / best.bend, best.beyond - best.place
        inside = (step / room > 0) & (step / room < 0.9)
        return xp.clip(best.place + xp.where(inside | xp.isnan(room), step, room / 2), *ends)

    def visit(best: _Round) -> _Round:
        place, first = following(best), best.count == 0
        value, slope, result = exact(place)
        secant = (best.slope - slope) / (place - best.place)
        # Near the top, the values' own error hides gains that the slopes still show.
        level = (value > best.value - _VALUE_ERROR) & (xp.abs(slope) < xp.abs(best.slope) / 2)
        bend = xp.where(first, best.bend, xp.where(secant > best.bend / 4, secant, best.bend / 4))
        beyond = xp.where(slope * best.slope < 0, best.place, best.beyond)
        return branch(
            first | (value > best.value) | level,
            lambda: _Round(place, value, slope, result, bend, beyond, best.count + 1),
            lambda: best._replace(
                bend=xp.maximum(bend, 2 * best.bend), beyond=place, count=best.count + 1
            ),
        )

    def gap(best: _Round) -> Array:
        return best.slope * (following(best) - best.place) / 2

    def proceed(best: _Round) -> Array:
        # Steps past the value's own error only sharpen the place, and get fewer tries.
        tries = xp.where(gap(best) > _VALUE_ERROR, _MAX_CORRECTIONS, _MAX_CORRECTIONS // 4)
        return (best.count == 0) | ((gap(best) > aim) & (best.count < tries))

    zero = xp.zeros(())
    first = _Round(place, zero, zero, blank, bend, zero + xp.nan, xp.zeros((), int))
    best = while_loop(proceed, visit, first)
    return best.place, gap(best), best.result
