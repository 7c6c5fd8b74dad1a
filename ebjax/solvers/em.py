"""Expectation-maximisation for mixture weights."""

import dataclasses

from .._numerics import progress
from .._numerics.pytree import Array
from .._numerics.staging import branch, namespace, while_loop
from .mixture import Compress, MixtureSolver, Problem, Solution, evaluate

# Densities above exp(-200) stay far from underflow whatever weights a solver tries.
_SAFE_LOG_DENSITY = -200.0


@dataclasses.dataclass(frozen=True)
class EM(MixtureSolver):
    """EM alone, on all the data: each step is `w * jax.grad(ℓ)(w)` and costs one pass.

    Every step raises the likelihood, but the gap falls slowly and no weight reaches exactly 0,
    so this solver needs a looser `tol` than the default, such as 1e-4.
    """

    max_steps: int = 10_000

    def _solve(self, problem: Problem, compress: Compress, start: Array, tol: Array) -> Solution:
        return iterate_em(*open_at(problem, start), tol, self.max_steps)


def open_at(problem: Problem, start: Array, *, by_row: bool = False) -> tuple[Problem, Solution]:
    """Evaluate `start`, and settle whether rows need shifting against underflow."""
    xp = namespace()
    first = evaluate(problem, start, by_row=by_row)
    underflows = ~xp.asarray(problem.needs_shift) & ~(first.lowest > _SAFE_LOG_DENSITY)
    problem = problem._replace(needs_shift=problem.needs_shift | underflows)
    first = branch(underflows, lambda: evaluate(problem, start, by_row=by_row), lambda: first)
    return problem, Solution(start, first, xp.zeros((), int))


def iterate_em(problem: Problem, start: Solution, tol: Array, max_steps: Array) -> Solution:
    def step(state: Solution) -> Solution:
        weights = state.weights * state.evaluation.gradient
        weights = weights / weights.sum()
        progress.begin("EM", problem.rows.size)
        evaluation = evaluate(problem, weights, by_row=state.evaluation.density is not None)
        progress.report_gap(evaluation.gap)
        return Solution(weights, evaluation, state.steps + 1)

    def proceed(state: Solution) -> Array:
        possible = namespace().isfinite(state.evaluation.value)
        return possible & (state.evaluation.gap > tol) & (state.steps < max_steps)

    return while_loop(proceed, step, start)
