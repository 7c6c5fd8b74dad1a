"""Mixture weights on many points: solve on some active columns, which exact passes renew."""

from collections.abc import Callable

import numpy as np

from ..._numerics import progress
from ..._numerics.pytree import Array
from ..._numerics.staging import round_up
from .em import iterate_em
from .neighbours import outranked
from .problem import Problem, Solution, Start

ACTIVE_COLUMNS = 1024
# Keeps the gradient finite at points near a unit that the active columns missed.
_FLOOR = 1e-100
_UNIFORM_SHARE = 1e-3
# The share of the last gap that a round aims for, since its columns are soon out of date.
_CONTRACTION = 0.1

# solve(problem, start, steps so far, tol)
Solve = Callable[[Problem, Start, Array, Array], Solution]


def _shortlist(problem: Problem, weights: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """The support, the gradient's peaks, and then the points that come nearest to being peaks."""
    rank = outranked(gradient, problem.positions)
    needed = (weights > 0) | ((rank == 0) & (gradient > 1))
    size = round_up(3 * int(needed.sum()), ACTIVE_COLUMNS)
    return np.sort(np.lexsort((-gradient, rank + 4 * (gradient < 1), ~needed))[:size])


def generate_columns(
    solve: Solve, problem: Problem, start: Start, steps: Array, tol: Array, max_steps: int
) -> Solution:
    """Eager only. The evaluation returned is of all points, so it is the certificate."""
    weights = np.zeros(problem.width) if start.earlier is None else start.earlier
    problem, (_, at, _) = iterate_em(problem, start.weights, 0.0, 0)
    best, setbacks = Solution(start.weights, at, steps), 0
    while np.isfinite(at.value) and steps < max_steps and setbacks < 3:
        index = _shortlist(problem, weights, at.gradient)
        if 2 * len(index) > problem.width:  # Too many points stand alone for a subset to help.
            return solve(problem, start, steps, tol)
        held, positions = weights[index], np.asarray(problem.positions)[index]
        few = problem._replace(components=problem.components[index], positions=positions)
        opening = Start(np.full(len(index), 1 / len(index)))
        if held.any():
            opening = Start((1 - _UNIFORM_SHARE) * held + _UNIFORM_SHARE * opening.weights, held)
        found = solve(few, opening, steps, max(tol, _CONTRACTION * min(at.gap, 0.1)))
        weights, steps = np.bincount(index, found.weights, problem.width), found.steps
        progress.begin("exact pass", problem.rows.size)
        problem, (_, at, _) = iterate_em(problem, weights + _FLOOR, 0.0, 0)
        progress.report_gap(at.gap)
        better = at.value > best.evaluation.value or at.gap < best.evaluation.gap
        best, setbacks = Solution(weights, at, steps), 0 if better else setbacks + 1
        if at.gap <= tol:
            break
    return best
