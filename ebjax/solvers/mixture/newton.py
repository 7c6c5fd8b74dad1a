"""The default solver: EM, then Newton steps on compressed rows, corrected by exact passes."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..._numerics import progress
from ..._numerics.backend import is_eager, xp
from ..._numerics.pytree import Array
from ..._numerics.staging import branch, while_loop
from ..._passes.units import MANY_ROWS, Rows, pad_like
from .column_generation import ACTIVE_COLUMNS, generate_columns
from .em import iterate_em
from .penalty import with_penalty_row
from .problem import (
    Compress,
    MixtureSolver,
    Problem,
    Solution,
    Start,
    evaluate,
    tabulated,
    unevaluated,
)
from .working_set import DenseStart, Iterate, ascend, begin

# Problems this small are solved as they are.
_MAX_DIRECT_ROWS, _MAX_SMALL_ELEMENTS = 4096, 2**21
_EM_STEPS = 5
_SPARSE_COLUMNS, _WARM_GAP = 64, 1.0
# Keeps the dense start measurably short of optimal, so that Newton steps replace it by exact zeros.
_EM_FLOOR = 1e-12
# The share of `tol` that Newton steps aim for. On all the data they converge quadratically, so
# going well past it is nearly free and settles the support. Compressed rows leave room for error.
_DIRECT_SHARE, _COMPRESSED_SHARE = 1e-2, 0.3
# A round cannot cut the gap by more than compression allows, so it need not aim to.
_BEST_CONTRACTION = 1e-6
_SMALLEST_TOL = 1e-14
_COARSEN_ABOVE, _COARSENESS, _COARSE_TOL = 3000, 3.0, 1e-5
_SAMPLE_ABOVE, _ROUGH = 30_000, 1e-2


def _is_small(problem: Problem) -> bool:
    size = problem.rows.size
    return size <= 256 or (size <= _MAX_DIRECT_ROWS and size * problem.width <= _MAX_SMALL_ELEMENTS)


@dataclasses.dataclass(frozen=True)
class Newton(MixtureSolver):
    """A few EM steps, then constrained Newton steps on a working set of atoms.

    Large data is first compressed into cells. Each exact pass over all units then corrects the
    compressed gradient, and the last one is the certificate, so compression costs no accuracy.
    `max_steps` bounds the EM and Newton steps together. For a family with a few smooth parameters,
    this is Newton's method alone, without optax.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30])
    >>> eb.fit(data, eb.families.NPMLE([0, 30]), solver=eb.solvers.Newton(50)).prior.weights
    array([0.75, 0.25])
    """

    max_steps: int = 500

    def _solve(self, problem: Problem, compress: Compress, start: Start, tol: Array) -> Solution:
        no_steps = xp.zeros((), int)
        if problem.positions is not None:
            return self._solve_for_vectors(problem, compress, start, tol)
        if _is_small(problem):
            return self._solve_as_it_is(problem, start, no_steps, tol)
        rows = compress(problem.rows, 1.0)
        first = self._solve_corrected(problem, *self._approach(problem, rows, compress, start), tol)
        # Where the cells overflowed or stand in poorly for the data, all of it takes their place.
        restart = 0.999 * first.weights + 0.001 * start.weights
        evaluated = xp.isfinite(first.evaluation.gap)
        again = Start(xp.where(evaluated, restart, start.weights))
        return branch(
            (first.evaluation.gap <= tol) | (evaluated & (first.steps >= self.max_steps)),
            lambda: first,
            lambda: self._solve_as_it_is(problem, again, first.steps, tol),
        )

    def _solve_as_it_is(self, problem: Problem, start: Start, steps: Array, tol: Array) -> Solution:
        small, problem = _is_small(problem), with_penalty_row(problem)
        problem = tabulated(problem, problem.rows.size) if small else problem
        return self._solve_directly(problem, start, steps, tol)

    def _solve_for_vectors(
        self, problem: Problem, compress: Compress, start: Start, tol: Array
    ) -> Solution:
        """For points in several dimensions, where a sample of rows is good only for a start."""

        def solve(problem: Problem, start: Start, steps: Array, tol: Array) -> Solution:
            if is_eager() and problem.width >= 2 * ACTIVE_COLUMNS:
                return generate_columns(
                    self._solve_as_it_is, problem, start, steps, tol, self.max_steps
                )
            return self._solve_as_it_is(problem, start, steps, tol)

        steps = xp.zeros((), int)
        if is_eager() and start.earlier is None and problem.rows.size > _SAMPLE_ABOVE:
            rough = solve(problem._replace(rows=compress(problem.rows, 1.0)), start, steps, _ROUGH)
            if np.isfinite(rough.evaluation.value):
                start = Start(0.999 * rough.weights + 0.001 * start.weights, rough.weights)
                steps = rough.steps
        return solve(problem, start, steps, tol)

    def _warm_up(
        self, problem: Problem, start: Start, steps: Array
    ) -> tuple[Problem, DenseStart, Iterate]:
        em_steps, earlier = xp.minimum(_EM_STEPS, self.max_steps - steps), start.earlier
        if earlier is not None:
            sparse = (earlier > 0).sum() <= max(problem.width // 2, _SPARSE_COLUMNS)
            em_steps *= ~sparse
        problem, (weights, evaluation, taken) = iterate_em(
            problem, start.weights, 0.0, em_steps, floor=_EM_FLOOR, by_row=True
        )
        dense, state = begin(weights, evaluation, steps + taken)
        if earlier is None:
            return problem, dense, state
        # An earlier support that still explains every row is where Newton steps resume.
        at, coordinates = evaluate(problem, earlier, by_row=True), xp.append(earlier, 0.0)
        resumed = state._replace(coordinates=coordinates, favoured=coordinates > 0, evaluation=at)
        usable = sparse & xp.isfinite(at.value) & (at.gap < _WARM_GAP)
        return problem, dense, branch(usable, lambda: resumed, lambda: state)

    def _ascend(
        self, problem: Problem, dense: DenseStart, state: Iterate, correction: Array, tol: Array
    ) -> Iterate:
        """`ascend`, then scale the weights to sum to 1."""
        progress.begin("Newton steps")
        tol = xp.maximum(tol, _SMALLEST_TOL)
        tol = xp.where(xp.isfinite(state.evaluation.value), tol, xp.inf)
        state = ascend(problem, dense, state, correction, tol, self.max_steps)
        total, at = state.coordinates.sum(), state.evaluation
        at = at._replace(
            value=at.value - xp.log(total), gradient=at.gradient * total, density=at.density / total
        )
        return state._replace(coordinates=state.coordinates / total, evaluation=at)

    def _solve_directly(self, problem: Problem, start: Start, steps: Array, tol: Array) -> Solution:
        problem, dense, state = self._warm_up(problem, start, steps)
        state = self._ascend(problem, dense, state, 0.0, _DIRECT_SHARE * tol)
        return Solution(state.weights(dense), state.evaluation.without_rows(), state.steps)

    def _approach(
        self, problem: Problem, rows: Rows, compress: Compress, start: Start
    ) -> tuple[Problem, DenseStart, Iterate]:
        """A start on the compressed `rows`. Eagerly, the first steps run on still fewer."""

        def on(rows: Rows) -> Problem:
            few = with_penalty_row(problem._replace(rows=rows))
            padded = few._replace(rows=pad_like(few.rows, problem.rows, problem.width))
            small = rows.size * problem.width <= _MAX_SMALL_ELEMENTS
            return tabulated(padded, few.rows.size) if small else padded

        no_steps = xp.zeros((), int)
        if not is_eager() or rows.size <= _COARSEN_ABOVE or start.earlier is not None:
            return self._warm_up(on(rows), start, no_steps)
        coarse, dense, state = self._warm_up(on(compress(rows, _COARSENESS)), start, no_steps)
        state = self._ascend(coarse, dense, state, 0.0, _COARSE_TOL)
        fine, opening = iterate_em(on(rows), dense.weights, 0.0, 0, by_row=True)
        dense = dense._replace(density=opening.evaluation.density)
        at = evaluate(fine, state.weights(dense), by_row=True)
        if not (at.gap < 1 and np.isfinite(at.value)):  # The coarse rows missed some units.
            return self._warm_up(fine, start, state.steps)
        return fine, dense, state._replace(evaluation=at)

    def _solve_corrected(
        self,
        problem: Problem,
        compressed: Problem,
        dense: DenseStart,
        state: Iterate,
        tol: Array,
    ) -> Solution:
        start = dense.weights
        problem = problem._replace(needs_shift=compressed.needs_shift)

        # Beside an exact pass over many rows, a few more Newton steps cost nothing.
        contraction = _BEST_CONTRACTION if problem.rows.size < MANY_ROWS else 0.0

        def correct(last: _Round) -> _Round:
            gap = xp.minimum(last.solution.evaluation.gap, 1.0)
            aim = xp.maximum(_COMPRESSED_SHARE * tol, contraction * gap)
            state = self._ascend(compressed, dense, last.state, last.correction, aim)
            progress.begin("exact pass", problem.rows.size)
            exact = evaluate(problem, state.weights(dense))
            progress.report_gap(exact.gap)
            # A correction of 1 or more would make the compressed problem unbounded.
            correction = xp.minimum(exact.gradient - state.evaluation.gradient, 0.5)
            solution = Solution(state.weights(dense), exact, state.steps)
            slow = ~(exact.gap < last.best_gap / 2)
            best_gap = xp.fmin(exact.gap, last.best_gap)
            return _Round(state, correction, solution, best_gap, (last.setbacks + 1) * slow)

        def proceed(last: _Round) -> Array:
            unfinished = (last.solution.evaluation.gap > tol) & (last.setbacks < 2)
            return unfinished & (last.solution.steps < self.max_steps)

        opening = Solution(start, unevaluated(problem), xp.full((), -1, int))
        usable = (compressed.rows.weights > 0).any() & xp.isfinite(state.evaluation.value)
        first = _Round(
            state, xp.zeros_like(start), opening, opening.evaluation.gap, xp.where(usable, 0, 2)
        )
        solution = while_loop(proceed, correct, first).solution
        return solution._replace(steps=xp.maximum(solution.steps, 0))


class _Round(NamedTuple):
    state: Iterate
    correction: Array  # the exact gradient less the compressed one, at the last exact pass
    solution: Solution
    best_gap: Array
    setbacks: Array  # rounds in a row that failed to halve the best gap
