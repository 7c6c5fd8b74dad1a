"""Constrained Newton steps for mixture weights, on the support and the gradient's peaks.

The objective is ℓ(w) + (correction − 1)·w over w >= 0. With no correction its maximum sums to 1.
Weights are `sparse + share * dense`: the dense start is one more column, which keeps every
row's density positive until the working set has found the columns that replace it.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._numerics.backend import is_eager, xp
from ..._numerics.executor import is_small, portable, small_if
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import bincount, branch, fetch, while_loop, with_capacity
from ..._passes.units import Rows, fold_units
from ..._special.elementary import shifted_exp
from .neighbours import outranked
from .problem import Evaluation, Problem, Table, evaluate
from .quadratic import local_peaks, maximise

_SMALLEST_SET = 64
_TILE = 128
# Among points in several dimensions, which can be far more than a Hessian has room for.
_LARGEST_SET, _LARGEST_TRACED_SET = 8192 + _TILE, 4096
# The quadratic model of log(m) is poor near m = 0, and a density regains only a doubling a step.
_DENSITY_FLOOR = 0.05
_SHORTEST_STEP = 1e-6
_ROUNDING_GAIN = 1e-30


class DenseStart(NamedTuple):
    weights: Array
    density: Array


class Iterate(NamedTuple):
    coordinates: Array  # the sparse weights, then the dense start's share
    favoured: Array  # where the last quadratic model had its optimum positive
    evaluation: Evaluation
    steps: Array
    stalled: Array

    def weights(self, dense: DenseStart) -> Array:
        return _combine(self.coordinates, dense)


def _combine(coordinates: Array, dense: DenseStart) -> Array:
    return coordinates[:-1] + coordinates[-1] * dense.weights


def begin(weights: Array, evaluation: Evaluation, steps: Array) -> tuple[DenseStart, Iterate]:
    """Start from dense weights, which have been evaluated by row."""
    coordinates = xp.append(xp.zeros_like(weights), 1.0)
    iterate = Iterate(coordinates, coordinates > 0, evaluation, steps, xp.asarray(False))
    return DenseStart(weights, evaluation.density), iterate


def _add_gram(total: Array, scores: Array) -> Array:
    """total + scoresᵀ scores. Rows in order of position touch few tiles of a wide matrix."""
    rows, width = scores.shape
    if is_eager() or width <= 2 * _TILE or width % _TILE:
        return total + scores.T @ scores
    tiles = width // _TILE
    touched = (scores > 1e-14).any(axis=0).reshape(tiles, _TILE).any(axis=1)
    starts, count = jnp.nonzero(touched, size=tiles)[0] * _TILE, touched.sum()

    def add_tile(pair: Array, total: Array) -> Array:
        corner = starts[pair // count], starts[pair % count]
        left, right = (jax.lax.dynamic_slice(scores, (0, c), (rows, _TILE)) for c in corner)
        tile = jax.lax.dynamic_slice(total, corner, (_TILE, _TILE)) + left.T @ right
        return jax.lax.dynamic_update_slice(total, tile, corner)

    return jax.lax.fori_loop(0, count * count, add_tile, total)


def _scores(matrix: Array, is_dense: Array, dense: Array, shares: Array, density: Array) -> Array:
    factor = xp.where(shares > 0, xp.sqrt(shares) / density, 0.0)
    return xp.where(is_dense, dense[:, None], matrix) * factor[:, None]


@portable
def _accumulate_curvature(shared: Tree, total: Array, block: Rows) -> tuple[Array, None]:
    likelihood, components, is_dense, total_weight = shared
    columns, density, shift, dense = block.columns
    counts, log_matrix = likelihood(components, Rows(columns, block.weights))
    matrix = shifted_exp(log_matrix, shift[:, None])
    return _add_gram(total, _scores(matrix, is_dense, dense, counts / total_weight, density)), None


def _curvature(problem: Problem, dense: DenseStart, at: Evaluation, index: Array) -> Array:
    """The negative Hessian in the columns `index`. One past the last is the dense start."""
    width, counts = problem.width, problem.rows.weights
    columns, is_dense = xp.minimum(index, width - 1), index == width
    if isinstance(table := problem.likelihood, Table):
        scores = _scores(
            table.matrix[:, columns],
            is_dense,
            dense.density,
            counts / problem.total_weight,
            at.density,
        )
        return scores.T @ scores
    components = jax.tree.map(lambda array: array[columns], problem.components)
    # A wide Hessian costs far more than its kernel values, unless XLA skips its empty tiles.
    with small_if(is_small() and len(index) <= 2 * _TILE):
        return fold_units(
            _accumulate_curvature,
            (problem.likelihood, components, is_dense, xp.asarray(problem.total_weight)),
            xp.zeros((len(index), len(index))),
            Rows((problem.rows.columns, at.density, at.shift, dense.density), counts),
            merge=operator.add,
            # The rows were padded for blocks of the whole grid; larger blocks would pad them again.
            width=max(len(index), min(width, 512)),
            keep=False,
            plain=not problem.costly,
        )[0]


def _newton_target(
    problem: Problem, dense: DenseStart, state: Iterate, slope: Array, tol: Array
) -> Array:
    """The optimum of the quadratic model on the working set."""
    width = problem.width
    support = state.coordinates > 0
    ordered = problem.positions is None
    tops = local_peaks(slope[:-1]) if ordered else outranked(slope[:-1], problem.positions) == 0
    peaks = xp.append(tops & (slope[:-1] > tol), False)
    # Spare places go to the steepest other columns. A dense start that has left stays out.
    priority = xp.where(support, xp.inf, xp.where(peaks, 2 + slope, xp.minimum(slope, 1.0)))
    eligible = xp.append(xp.ones(width, bool), support[-1])
    order = xp.argsort(xp.where(eligible, -priority, xp.inf))

    def solve(capacity: int) -> Array:
        index = xp.sort(order[:capacity])[xp.minimum(xp.arange(capacity), width)]
        real = (xp.arange(capacity) <= width) & eligible[index]
        curvature = _curvature(problem, dense, state.evaluation, index)
        origin, guess = state.coordinates[index] * real, (state.favoured | peaks)[index] & real
        target = maximise(curvature, slope[index], origin, guess, real, tol, ordered=ordered)
        return bincount(index, target * real, width + 1)

    largest = -(-(width + 1) // _SMALLEST_SET) * _SMALLEST_SET
    if largest > 3 * _TILE:
        largest += -largest % _TILE
    if not ordered:
        largest = min(largest, _LARGEST_SET if is_eager() else _LARGEST_TRACED_SET)
    smallest = _SMALLEST_SET // 2 if width < 2 * _SMALLEST_SET else _SMALLEST_SET
    return with_capacity((support | peaks).sum(), smallest, largest, solve)


def _step_length(problem: Problem, before: Array, after: Array, predicted: Array) -> Array:
    """How far to go from densities `before` to `after`, or 0. They are linear in the weights."""
    change = (after - before) / xp.where(before > 0, before, 1.0)
    counts = xp.where(before > 0, fetch(problem.rows.weights), 0.0) / problem.total_weight

    def too_long(length: Array) -> Array:
        moved = length * change
        gain = length * predicted + (counts * (xp.log1p(moved) - moved)).sum()
        return ~(gain >= 0.01 * length * predicted) & (length > _SHORTEST_STEP)

    longest = (1 - _DENSITY_FLOOR) / xp.maximum(-change.min(), 1 - _DENSITY_FLOOR)
    length = while_loop(too_long, lambda length: length / 2, longest)
    return xp.where((length > _SHORTEST_STEP) & (predicted > 0), length, 0.0)


def _line_search(
    problem: Problem, dense: DenseStart, state: Iterate, target: Array, slope: Array
) -> Iterate:
    predicted = slope @ (target - state.coordinates)

    def towards(length: Array) -> Array:
        return (1 - length) * state.coordinates + length * target

    # The full step is tried first. If it is too long, it shows which length to evaluate instead.
    def attempt(trial: tuple[Array, Evaluation, Array]) -> tuple[Array, Evaluation, Array]:
        length = trial[0]
        after = evaluate(problem, _combine(towards(length), dense), by_row=True)
        chosen = branch(
            length == 1,
            lambda: _step_length(problem, state.evaluation.density, after.density, predicted),
            lambda: length,
        )
        return chosen, after, chosen != length

    first = xp.ones(()), state.evaluation, xp.asarray(True)
    length, evaluation, _ = while_loop(lambda trial: trial[2], attempt, first)
    stalled = length * predicted < _ROUNDING_GAIN
    return Iterate(towards(length), target > 0, evaluation, state.steps + 1, stalled)


def ascend(
    problem: Problem,
    dense: DenseStart,
    state: Iterate,
    correction: Array,
    tol: Array,
    max_steps: int,
) -> Iterate:
    """Take Newton steps until the slope is within `tol` of 0 on the support and below it off."""

    def slope_at(state: Iterate) -> Array:
        slope = state.evaluation.gradient + correction - 1
        return xp.append(slope, slope @ dense.weights)

    def proceed(state: Iterate) -> Array:
        slope = slope_at(state)
        held = xp.append(state.weights(dense) > 0, False)
        violation = xp.where(held, xp.abs(slope), slope).max()
        return (violation > tol) & ~state.stalled & (state.steps < max_steps)

    def step(state: Iterate) -> Iterate:
        slope = slope_at(state)
        # The dense start leaves only for better columns, however slightly better they are.
        entry = xp.where(state.coordinates[-1] > 0, 0.0, tol / 2)
        target = _newton_target(problem, dense, state, slope, entry)
        return _line_search(problem, dense, state, target, slope)

    return while_loop(proceed, step, state._replace(stalled=xp.asarray(False)))
