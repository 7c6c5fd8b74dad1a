"""Newton steps on a smooth objective, which land exactly on a boundary and leave saddles."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..._numerics import progress
from ..._numerics.backend import xp
from ..._numerics.pytree import Array
from ..._numerics.staging import branch, while_loop
from .objective import Expansion, Objective

# These are in log-likelihood for each unit.
ROUNDING_GAP = 1e-14
FLAT_CURVATURE, _LEAST_CURVATURE = 1e-9, 1e-12
_NEGLIGIBLE, _SETTLED_GAP = 1e-12, 1e-4
_MAX_VISITS = 400
_LONGEST_STEP, _SHORTEST_LENGTH = 3.0, 1e-9
_ORDINARY_SIZE = 64.0
# A step that gains this many times what the model said was on a steep slope.
_STEEP = 1.15


class Model(NamedTuple):
    """What the quadratic model at a point advises."""

    step: Array
    gap: Array  # the gain that it predicts
    whitening: Array  # columns of unit curvature


def _units(coordinates: Array) -> Array:
    """What counts as a step of 1. A user's parameters are unscaled, and may be huge."""
    return xp.maximum(xp.abs(coordinates) / _ORDINARY_SIZE, 1.0)


def _length(move: Array, origin: Array) -> Array:
    return xp.abs(move / _units(origin)).max(initial=0.0)


def _model(coordinates: Array, at: Expansion) -> Model:
    units = _units(coordinates)
    finite = xp.isfinite(at.value) & xp.isfinite(at.gradient).all() & xp.isfinite(at.hessian).all()
    gradient = xp.where(finite, at.gradient * units, 0.0)
    hessian = xp.where(finite, at.hessian * units * units[:, None], 0.0)
    scale = xp.maximum(xp.abs(xp.diagonal(hessian)), _LEAST_CURVATURE) ** -0.5
    bends, axes = xp.linalg.eigh(-hessian * scale * scale[:, None])
    axes = axes * scale[:, None]
    squared_lengths = (axes * axes).sum(axis=0)
    curvature = xp.maximum(xp.abs(bends), xp.maximum(_LEAST_CURVATURE * squared_lengths, 1e-13))
    slopes = gradient @ axes
    moves = slopes / curvature
    # At a saddle the slope says nothing. If the quartic term is of order 1, a direction that bends
    # upward by c peaks about √c away, about c² higher.
    rising = xp.minimum(xp.maximum(-bends, 0.0) / squared_lengths, 1.0)
    rising = xp.where(rising * rising > ROUNDING_GAP, rising, 0.0)
    escape = xp.sqrt(rising / squared_lengths) / 2
    gain = (slopes * moves).sum() / 2
    escaping = (xp.abs(moves) < escape) & (gain < _SETTLED_GAP)
    step = axes @ xp.where(escaping, xp.where(slopes < 0, -escape, escape), moves)
    gap = gain + (rising * rising).sum() / 4
    whitening = axes / xp.sqrt(xp.maximum(curvature, squared_lengths / 100))
    return Model(
        step * units,
        xp.where(finite, gap, xp.inf),
        whitening * units[:, None],
    )


def _snapped(objective: Objective, coordinates: Array, at: Expansion) -> Array:
    """With each coordinate on its boundary if that is near and costs nothing."""
    boundary = objective.terms.nearest_boundary(coordinates)
    distance = xp.abs(coordinates - boundary)
    cost = xp.abs(xp.diagonal(at.hessian)) * distance * distance
    return xp.where((distance < 0.01) & (cost < _NEGLIGIBLE), boundary, coordinates)


class Maximum(NamedTuple):
    coordinates: Array
    at: Expansion
    gap: Array
    steps: Array

    @classmethod
    def nowhere(cls, objective: Objective, coordinates: Array) -> "Maximum":
        nan, vector = xp.full((), xp.nan, float), xp.nan * coordinates
        dense = vector[: len(vector) * objective.terms.has_hessian(len(vector))]
        at = Expansion(nan, vector, dense * dense[:, None], nan, vector)
        return cls(vector, at, nan, xp.zeros((), int))

    def or_else(self, condition: Array, other: "Maximum") -> "Maximum":
        return branch(condition, lambda: self, lambda: other)


# leap(coordinates, at, whitening) -> (better ones, steps taken, the gap above which to give up)
Leap = Callable[[Array, Expansion, Array], tuple[Array, Array, Array]]


class _State(NamedTuple):
    coordinates: Array
    at: Expansion
    model: Model
    step: Array
    length: Array  # of the next trial, as a share of `step`
    radius: Array  # the longest step, which grows while such steps succeed
    steps: Array
    visits: Array
    patience: Array  # the largest gap from which to go on


def _is_settled(
    incumbent: Maximum, coordinates: Array, at: Expansion, model: Model, before: Array
) -> Array:
    """Whether the model predicts the `incumbent` or a lower maximum. `before` is the last gap."""
    drop, miss = incumbent.at.value - at.value, coordinates + model.step - incumbent.coordinates
    merging = (model.gap > 0.8 * drop) & (model.gap < 1.03 * drop)
    merging &= (_length(miss, coordinates) < 0.2) & (
        abs(miss @ incumbent.at.hessian @ miss) < drop / 10
    )
    return merging | ((model.gap < before / 2) & (model.gap < 1e-5) & (1000 * model.gap < drop))


def newton_ascent(
    objective: Objective,
    start: Array,
    aim: Array,
    steps: Array,
    max_steps: Array,
    *,
    leap: Leap | None = None,
    patience: float = math.inf,
    incumbent: Maximum | None = None,
) -> Maximum:
    """Take steps until the model predicts a gain of at most `aim`, or cannot beat a `incumbent`.

    The first step may be one `leap`. The last, once it is that small, is taken
    on the model's word and costs no pass.
    """
    size = len(start)
    aim = xp.maximum(aim, ROUNDING_GAP)

    def visit(state: _State) -> _State:
        first, full = state.visits == 0, _length(state.step, state.coordinates)
        share = state.length * state.radius / xp.maximum(full, state.radius)
        trial = state.coordinates + share * state.step
        trial = branch(first, lambda: trial, lambda: _snapped(objective, trial, state.at))
        leaping, taken, patience = False, (~first).astype(int), state.patience
        if leap is not None:
            leaping = state.visits == 1
            trial, taken, patience = branch(
                leaping,
                lambda: leap(state.coordinates, state.at, state.model.whitening),
                lambda: (trial, taken, patience),
            )
        at = objective.expansion(trial)
        model = _model(trial, at)
        progress.report_gap(model.gap)
        gain, predicted = at.value - state.at.value, state.at.gradient @ (trial - state.coordinates)
        # Near the top, rounding in the value hides gains that the gradient still shows.
        level = (gain > -1e-9 * (1 + abs(at.value))) & (state.model.gap < 1e-8)
        better = (gain > 1e-4 * xp.maximum(predicted, 0.0)) | (
            level & (model.gap < state.model.gap / 2)
        )
        counts = state.steps + taken, state.visits + 1

        def accepted() -> _State:
            steep = ~first & (gain > _STEEP * state.model.gap)
            # Far below a spread's optimum the loss falls as exp(−2u), and Newton steps are 1/2.
            step = model.step * xp.log(xp.maximum(steep * model.gap, math.e))
            stretched = (state.length == 1) & (full > 0.99 * state.radius)
            radius, limit = xp.where(stretched, 2 * state.radius, _LONGEST_STEP), patience
            if incumbent is not None:
                limit = xp.where(
                    _is_settled(incumbent, trial, at, model, state.model.gap), 0.0, limit
                )
            return _State(trial, at, model, step, xp.ones(()), radius, *counts, limit)

        def refused() -> _State:
            # Any step other than Newton's gives way to that in full.
            shorten = (state.step == state.model.step).all() & ~xp.asarray(leaping)
            step = xp.where(shorten, state.step, state.model.step)
            length = xp.where(shorten, state.length / 4, 1.0)
            return _State(*state[:3], step, length, state.radius, *counts, patience)

        return branch(first | (better & (model.gap < xp.inf)), accepted, refused)

    def proceed(state: _State) -> Array:
        unfinished = (state.model.gap > aim) & (state.model.gap < state.patience)
        able = (
            (state.length > _SHORTEST_LENGTH)
            & (state.steps < max_steps)
            & (state.visits < _MAX_VISITS)
        )
        return (state.visits == 0) | (unfinished & able)

    zero, vector, matrix = xp.zeros(()), xp.zeros(size), xp.zeros((size, size))
    nothing = (
        Expansion(zero, vector, matrix, zero, vector),
        Model(vector, zero, matrix),
    )
    first = _State(
        start,
        *nothing,
        vector,
        zero,
        zero + _LONGEST_STEP,
        xp.asarray(steps, int),
        xp.zeros((), int),
        zero + patience,
    )
    coordinates, at, model, *_, steps, _, _ = while_loop(proceed, visit, first)

    trusted = (model.gap <= aim) & (_length(model.step, coordinates) < 0.01)
    last = _snapped(objective, coordinates + xp.where(trusted, model.step, 0.0), at)
    move = last - coordinates
    curving = xp.where(trusted, move @ at.hessian @ move / 2, 0.0)
    at = at._replace(
        value=at.value + xp.where(trusted, at.gradient @ move, 0.0) + curving,
        log_likelihood=at.log_likelihood
        + xp.where(trusted, at.score @ move, 0.0)
        + curving * objective.total_weight,
    )
    return Maximum(last, at, model.gap, steps)


def flat_coordinates(objective: Objective, maximum: Maximum) -> Array:
    """The coordinates that the objective does not depend on, each with the others held."""
    at = maximum.coordinates
    suspect = xp.abs(xp.diagonal(maximum.at.hessian)) < FLAT_CURVATURE

    def probe() -> Array:
        moved = at + xp.diag(xp.where(xp.abs(at) > 0.5, -at / 2, 1.0))
        values = objective.values(xp.concatenate([at[None], moved]))
        return suspect & (xp.abs(values[1:] - values[0]) < 1e-11 * (1 + xp.abs(values[0])))

    return branch(suspect.any(), probe, lambda: suspect)
