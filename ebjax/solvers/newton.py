"""The default solver: EM, then Newton steps on compressed rows, corrected by exact passes."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from .._numerics import progress
from .._numerics.pytree import Array
from .._numerics.staging import branch, is_eager, namespace, while_loop
from .._numerics.units import Rows, block_size, pad
from .em import iterate_em, open_at
from .mixture import MixtureSolver, Problem, Solution, evaluate
from .working_set import Background, Iterate, ascend, begin

_EM_STEPS = 3
# Newton steps converge quadratically, so solving well past `tol` is nearly free. It leaves the
# whole of `tol` to the compression error, and settles the support.
_INNER_TOL, _SMALLEST_TOL = 1e-2, 1e-14


@dataclasses.dataclass(frozen=True)
class Newton(MixtureSolver):
    """A few EM steps, then constrained Newton steps on a working set of atoms.

    Large data is first compressed into cells. Each exact pass over all units then corrects the
    compressed gradient, and the last one is the certificate, so compression costs no accuracy.
    `max_steps` bounds the EM and Newton steps together.
    """

    max_steps: int = 500

    def _solve(
        self, problem: Problem, compress: Callable[[], Rows | None], start: Array, tol: Array
    ) -> Solution:
        xp = namespace()
        no_steps = xp.zeros((), int)
        rows = compress()
        if rows is None:
            return self._solve_directly(problem, start, no_steps, tol)
        if is_eager():
            rows = pad(rows, block_size(problem.rows, problem.width))  # One shape, one compilation.
        first = self._solve_corrected(problem, problem._replace(rows=rows), start, tol)
        # Where the cells overflowed or stand in poorly for the data, all of it takes their place.
        restart = xp.where(xp.isfinite(first.evaluation.value), (first.weights + start) / 2, start)
        return branch(
            (first.evaluation.gap <= tol) | (first.steps >= self.max_steps),
            lambda: first,
            lambda: self._solve_directly(problem, restart, first.steps, tol),
        )

    def _warm_up(
        self, problem: Problem, start: Array, steps: Array
    ) -> tuple[Problem, Background, Iterate]:
        xp = namespace()
        problem, opening = open_at(problem, start, by_row=True)
        em_steps = xp.minimum(_EM_STEPS, self.max_steps - steps)
        weights, evaluation, taken = iterate_em(problem, opening, 0.0, em_steps)
        return problem, *begin(weights, evaluation, steps + taken)

    def _ascend(
        self, problem: Problem, background: Background, state: Iterate, tilt: Array, tol: Array
    ) -> Iterate:
        """`ascend`, then scale the weights to sum to 1."""
        xp = namespace()
        progress.begin("Newton steps")
        tol = xp.maximum(_INNER_TOL * tol, _SMALLEST_TOL)
        tol = xp.where(xp.isfinite(state.evaluation.value), tol, xp.inf)
        state = ascend(problem, background, state, tilt, tol, self.max_steps)
        total, at = state.coordinates.sum(), state.evaluation
        at = at._replace(
            value=at.value - xp.log(total), gradient=at.gradient * total, density=at.density / total
        )
        return state._replace(coordinates=state.coordinates / total, evaluation=at)

    def _solve_directly(self, problem: Problem, start: Array, steps: Array, tol: Array) -> Solution:
        problem, background, state = self._warm_up(problem, start, steps)
        state = self._ascend(problem, background, state, 0.0, tol)
        return Solution(state.weights(background), state.evaluation.without_rows(), state.steps)

    def _solve_corrected(
        self, problem: Problem, compressed: Problem, start: Array, tol: Array
    ) -> Solution:
        xp = namespace()
        compressed, background, state = self._warm_up(compressed, start, xp.zeros((), int))
        problem = problem._replace(needs_shift=compressed.needs_shift)

        def correct(last: _Round) -> _Round:
            state = self._ascend(compressed, background, last.state, last.tilt, tol)
            progress.begin("exact pass", problem.rows.size)
            exact = evaluate(problem, state.weights(background))
            progress.report_gap(exact.gap)
            # A tilt of 1 or more would make the compressed problem unbounded.
            tilt = xp.minimum(exact.gradient - state.evaluation.gradient, 0.5)
            solution = Solution(state.weights(background), exact, state.steps)
            slow = ~(exact.gap < last.solution.evaluation.gap / 2)
            return _Round(state, tilt, solution, last.setbacks + slow)

        def proceed(last: _Round) -> Array:
            unfinished = (last.solution.evaluation.gap > tol) & (last.setbacks < 2)
            return unfinished & (last.solution.steps < self.max_steps)

        unknown = state.evaluation.without_rows()._replace(gradient=xp.full_like(start, xp.inf))
        opening = Solution(start, unknown, xp.full((), -1, int))
        usable = (compressed.rows.weights > 0).any() & xp.isfinite(unknown.value)
        first = _Round(state, xp.zeros_like(start), opening, xp.where(usable, 0, 2))
        solution = while_loop(proceed, correct, first).solution
        return solution._replace(steps=xp.maximum(solution.steps, 0))


class _Round(NamedTuple):
    state: Iterate
    tilt: Array  # the exact gradient less the compressed one, at the last exact pass
    solution: Solution
    setbacks: Array  # rounds that failed to halve the gap
