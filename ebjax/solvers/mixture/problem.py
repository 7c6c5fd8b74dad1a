"""The problem of mixture weights, and the pass over units that gives its value and gradient.

With ℓ(w) the mean log marginal likelihood, concavity and w · ∇ℓ = 1 give
max ℓ − ℓ(w) <= log max_j ∂ℓ/∂w_j. That bound, times N, is the gap.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ..._numerics.backend import is_eager, is_traced, where, xp
from ..._numerics.executor import portable
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import fetch
from ..._passes.units import Rows, fold_units, map_units
from ..._special.elementary import exp, shifted_exp
from ..base import Solver

# likelihood(components, block) -> (row weights, log-likelihoods of shape (rows, components))
# It is a pytree, and gives finite values for weightless rows. It has `costly = True` if its
# formula is long.
Likelihood = Callable[[Tree, Rows], tuple[Array, Array]]
# compress(rows, coarseness) -> fewer rows with about the same ℓ. They are weightless if it fails.
Compress = Callable[[Rows, float], Rows]


class Problem(NamedTuple):
    likelihood: Any  # a `Likelihood` or a `Table`
    components: Tree  # arrays of leading size M
    rows: Rows
    total_weight: Array
    # False promises log-likelihoods of at most 0, so a pass may skip finding each row's largest.
    needs_shift: Array
    # Where components are points in several dimensions, those points in standard errors.
    # Otherwise, those next to each other in order are alike.
    positions: Array | None = None
    # A mask of one component, and the multiple of its log weight that is added to the objective.
    # `total_weight` includes that multiple.
    penalty: tuple[Array, Array] | None = None

    @property
    def width(self) -> int:
        return jax.tree.leaves(self.components)[0].shape[0]

    @property
    def costly(self) -> bool:
        return getattr(self.likelihood, "costly", False)


class Table(NamedTuple):
    """In place of the likelihood of a small problem: its values, each row over exp(shift).

    Eagerly it stays on the host, so that steps on it neither compile nor wait for a device.
    """

    matrix: Array
    shift: Array


@portable
def _table_rows(shared: Tree, block: Rows) -> tuple[Table, Array]:
    counts, log_matrix = shared[0](shared[1], block)
    log_matrix = where(counts[:, None] > 0, log_matrix, 0.0)
    shift = log_matrix.max(axis=1)
    # Products of smaller numbers would be subnormal, which are slow on the host.
    matrix = shifted_exp(log_matrix, shift[:, None])
    return Table(where(matrix < 1e-140, 0.0, matrix), shift), counts


def tabulated(problem: Problem, size: int) -> Problem:
    """The same problem with its likelihoods stored. Rows after the first `size` are padding."""
    found = map_units(
        _table_rows, problem[:2], problem.rows, problem.width, plain=not problem.costly
    )
    table, counts = jax.tree.map(lambda array: array[:size], fetch(found))
    return problem._replace(likelihood=table, rows=Rows((), counts))


class Evaluation(NamedTuple):
    value: Array  # ℓ(w)
    gradient: Array
    lowest: Array  # the smallest log marginal likelihood of a unit
    density: Array  # each row's marginal likelihood over exp(shift), or None
    shift: Array

    @property
    def gap(self) -> Array:
        """The certificate, for each unit of weight."""
        return xp.maximum(xp.log(self.gradient.max()), 0.0)

    def without_rows(self) -> "Evaluation":
        return self._replace(density=None, shift=None)


class Start(NamedTuple):
    weights: Array  # all positive
    earlier: Array | None = None  # weights from `init`, with their zeros


class Solution(NamedTuple):
    weights: Array
    evaluation: Evaluation  # on all the data
    steps: Array


class MixtureSolver(Solver):
    def _solve(self, problem: Problem, compress: Compress, start: Start, tol: Array) -> Solution:
        """Improve `start` until the gap for each unit is at most `tol`."""
        raise NotImplementedError


def unevaluated(problem: Problem, *, by_row: bool = False) -> Evaluation:
    """The state of a loop before its first pass, so that the pass is traced in one place."""
    rows = xp.zeros(problem.rows.size) if by_row else None
    return Evaluation(xp.zeros(()), xp.full(problem.width, xp.inf, float), xp.zeros(()), rows, rows)


def _merge(a: Tree, b: Tree) -> Tree:
    return a[0] + b[0], a[1] + b[1], xp.minimum(a[2], b[2])


def _accumulate(
    shared: Tree, totals: Tree, block: Rows, *, shifted: bool | None = None
) -> tuple[Tree, Tree]:
    likelihood, components, weights, total_weight, needs_shift = shared
    counts, log_matrix = likelihood(components, block)
    if shifted is None:
        # Computing its own matrix keeps this branch from forcing the other into memory.
        shift = jax.lax.cond(
            needs_shift,
            lambda: likelihood(components, block)[1].max(axis=1),
            lambda: xp.zeros_like(counts),
        )
    else:
        shift = log_matrix.max(axis=1) if shifted else xp.zeros_like(counts)
    matrix = exp(log_matrix) if shifted is False else shifted_exp(log_matrix, shift[:, None])
    present = counts > 0

    def log_likelihood(weights: Array) -> tuple[Array, Tree]:
        density = where(present, matrix @ weights, 1.0)
        # An impossible row has shift -inf or NaN, and carries that into the total.
        log_density = where(present, xp.log(density) + shift, 0.0)
        lowest = where(present, log_density, xp.inf).min()
        return (counts / total_weight * log_density).sum(), (lowest, density)

    if is_eager():
        value, (lowest, density) = log_likelihood(weights)
        gradient = (counts / total_weight / density) @ matrix
    else:
        (value, (lowest, density)), gradient = jax.value_and_grad(log_likelihood, has_aux=True)(
            weights
        )
    return _merge(totals, (value, gradient, lowest)), (where(present, density, 0.0), shift)


_KNOWN_SHIFT = {
    known: portable(functools.partial(_accumulate, shifted=known)) for known in (False, True)
}


def evaluate(problem: Problem, weights: Array, *, by_row: bool = False) -> Evaluation:
    """One pass over the problem's rows."""
    if isinstance(table := problem.likelihood, Table):
        shares, present = problem.rows.weights / problem.total_weight, problem.rows.weights > 0
        density = xp.where(present, table.matrix @ weights, 1.0)
        logs = xp.log(density) + table.shift
        totals = (
            shares @ logs,
            (shares / density) @ table.matrix,
            xp.where(present, logs, xp.inf).min(),
        )
        return Evaluation(*totals, *((density * present, table.shift) if by_row else (None, None)))
    total_weight, needs_shift = xp.asarray(problem.total_weight), xp.asarray(problem.needs_shift)
    totals, rows = fold_units(
        _accumulate if is_traced(problem.needs_shift) else _KNOWN_SHIFT[bool(problem.needs_shift)],
        (problem.likelihood, problem.components, weights, total_weight, needs_shift),
        (xp.zeros(()), xp.zeros(problem.width), xp.full((), xp.inf, float)),
        problem.rows,
        merge=_merge,
        width=problem.width,
        keep=by_row,
        in_cache=True,
        plain=not problem.costly,
    )
    if problem.penalty is not None:
        is_null, share = problem.penalty[0], problem.penalty[1] / total_weight
        null = xp.where(share > 0, weights @ is_null, 1.0)
        totals = totals[0] + share * xp.log(null), totals[1] + is_null * share / null, totals[2]
    return Evaluation(*totals, *(fetch(rows) if by_row else (None, None)))
