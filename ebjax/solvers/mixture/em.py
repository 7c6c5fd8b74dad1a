"""Expectation-maximisation for mixture weights."""

import dataclasses
from typing import NamedTuple

from ..._numerics import progress
from ..._numerics.backend import xp
from ..._numerics.pytree import Array
from ..._numerics.staging import while_loop
from .problem import Compress, MixtureSolver, Problem, Solution, Start, evaluate, unevaluated

# Densities above exp(-200) stay far from underflow whatever weights a solver tries.
_SAFE_LOG_DENSITY = -200.0


@dataclasses.dataclass(frozen=True)
class EM(MixtureSolver):
    """EM alone, on all the data: each step is `w * jax.grad(ℓ)(w)` and costs one pass.

    Every step raises the likelihood, but the gap falls slowly and no weight reaches exactly 0,
    so this solver needs a looser `tol` than the default, such as 1e-4.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30])
    >>> eb.fit(data, eb.families.NPMLE([0, 30]), solver=eb.solvers.EM()).prior.weights
    array([0.75, 0.25])
    """

    max_steps: int = 10_000

    def _solve(self, problem: Problem, compress: Compress, start: Start, tol: Array) -> Solution:
        return iterate_em(problem, start.weights, tol, self.max_steps)[1]


def iterate_em(
    problem: Problem,
    start: Array,
    tol: Array,
    max_steps: Array,
    *,
    floor: float = 0.0,
    by_row: bool = False,
) -> tuple[Problem, Solution]:
    """EM steps that add `floor` to each weight. The problem returned knows if it needs a shift."""

    def shifting(state: _State) -> Problem:
        always = problem.needs_shift is True
        return problem if always else problem._replace(needs_shift=state.needs_shift)

    # The first visit evaluates the start, and is repeated with a shift if densities underflow.
    def visit(state: _State) -> _State:
        weights = state.solution.weights
        stepped = weights * state.solution.evaluation.gradient + floor
        weights = xp.where(state.begun, stepped / stepped.sum(), weights)
        progress.begin("EM", problem.rows.size)
        at = evaluate(shifting(state), weights, by_row=by_row)
        progress.report_gap(at.gap)
        begun = state.begun | state.needs_shift | (at.lowest > _SAFE_LOG_DENSITY)
        solution = Solution(weights, at, state.solution.steps + state.begun)
        return _State(solution, state.needs_shift | ~begun, begun)

    def proceed(state: _State) -> Array:
        _, at, steps = state.solution
        return ~state.begun | (xp.isfinite(at.value) & (at.gap > tol) & (steps < max_steps))

    opening = Solution(start, unevaluated(problem, by_row=by_row), xp.zeros((), int))
    end = while_loop(
        proceed, visit, _State(opening, xp.asarray(problem.needs_shift), xp.asarray(False))
    )
    return shifting(end), end.solution


class _State(NamedTuple):
    solution: Solution
    needs_shift: Array
    begun: Array
