"""What every fit of mixture weights does around its solver: options, start, status, warnings."""

from typing import NamedTuple

from ..._numerics.arrays import Check, raise_first
from ..._numerics.backend import is_eager, xp
from ..._numerics.executor import portable
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import branch, fetch
from ..._numerics.status import Status
from ..._passes.units import Rows, map_units
from .problem import Compress, MixtureSolver, Problem, Start

_UNIFORM_SHARE = 1e-3


class Outcome(NamedTuple):
    weights: Array
    log_likelihood: Array
    gap: Array
    converged: Array
    status: Array
    steps: Array
    lowest: Array  # the smallest log marginal likelihood of a unit


def _start(init: Array | None, width: int) -> tuple[Start, Array]:
    """With positive weights, since EM never revives a zero; and whether `init` is valid."""
    uniform = xp.full(width, 1 / width)
    if init is None:
        return Start(uniform), xp.asarray(True)
    if init.shape != (width,):
        raise ValueError(f"init has shape {init.shape}; it needs ({width},), one weight an atom")
    bad = ~xp.isfinite(init) | (init < 0)
    if is_eager():
        raise_first([Check(bad, "init", "is negative or not finite")], "entry")
        if not init.any():
            raise ValueError("init has no positive weight")
    start = (1 - _UNIFORM_SHARE) * init / init.sum() + _UNIFORM_SHARE * uniform
    return Start(start, init / init.sum()), ~bad.any() & init.any()


def failure(status: Status, width: int) -> Outcome:
    nan, no = xp.full((), xp.nan, float), xp.asarray(False)
    weights = xp.full(width, xp.nan, float)
    return Outcome(weights, nan, nan, no, xp.full((), status, int), xp.zeros((), int), nan)


@portable
def _impossible(shared: Tree, block: Rows) -> Array:
    counts, log_matrix = shared[0](shared[1], block)
    return (counts > 0) & ~xp.isfinite(log_matrix.max(axis=1))


def solve(
    problem: Problem,
    compress: Compress,
    solver: MixtureSolver,
    init: Array | None,
    tol: Array,
    *,
    valid: Array,
    argument: str,
) -> Outcome:
    """Run `solver` unless the input is invalid.

    An impossible row is blamed on `argument`.
    """
    start, valid_start = _start(init, problem.width)
    valid = valid & valid_start & (tol >= 0)

    def run() -> Outcome:
        weights, at, steps = solver._solve(problem, compress, start, tol)
        converged = at.gap <= tol
        status = solver._status(converged, steps)
        value, gap = at.value * problem.total_weight, at.gap * problem.total_weight
        return branch(
            xp.isfinite(at.value),
            lambda: Outcome(weights, value, gap, converged, status, steps, at.lowest),
            lambda: failure(Status.IMPOSSIBLE_DATA, problem.width),
        )

    outcome = branch(valid, run, lambda: failure(Status.INVALID_INPUT, problem.width))
    if is_eager() and outcome.status == Status.IMPOSSIBLE_DATA:
        bad = map_units(_impossible, problem[:2], problem.rows, problem.width)
        cause = "has a likelihood that is NaN, infinite, or zero for every atom"
        raise_first([Check(fetch(bad), argument, cause)])
    return outcome
