"""Expectation-maximisation for mixture weights."""

import dataclasses
from collections.abc import Callable

from .._numerics import progress
from .._numerics.pytree import Array
from .._numerics.staging import namespace, while_loop
from .._numerics.units import Rows
from .mixture import MixtureSolver, Problem, Solution, evaluate


@dataclasses.dataclass(frozen=True)
class EM(MixtureSolver):
    """EM alone, on all the data: each step is `w * jax.grad(ℓ)(w)` and costs one pass.

    Every step raises the likelihood, but the gap falls slowly and no weight reaches exactly 0,
    so this solver needs a looser `tol` than the default, such as 1e-4.
    """

    max_steps: int = 10_000

    def _solve(
        self, problem: Problem, compress: Callable[[], Rows | None], start: Array, tol: Array
    ) -> Solution:
        return iterate_em(problem._replace(needs_shift=True), start, tol, self.max_steps)


def iterate_em(
    problem: Problem, start: Array, tol: Array, max_steps: Array, *, by_row: bool = False
) -> Solution:
    def visit(weights: Array, steps: Array) -> Solution:
        progress.begin("EM", problem.rows.size)
        evaluation = evaluate(problem, weights, by_row=by_row)
        progress.report_gap(evaluation.gap)
        return Solution(weights, evaluation, steps)

    def step(state: Solution) -> Solution:
        weights = state.weights * state.evaluation.gradient
        return visit(weights / weights.sum(), state.steps + 1)

    def proceed(state: Solution) -> Array:
        possible = namespace().isfinite(state.evaluation.value)
        return possible & (state.evaluation.gap > tol) & (state.steps < max_steps)

    return while_loop(proceed, step, visit(start, namespace().zeros((), int)))
