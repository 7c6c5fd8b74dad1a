"""What every fit of mixture weights does around its solver: options, start, status, warnings."""

import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_array, raise_first
from .._numerics.pytree import Array, Tree
from .._numerics.staging import branch, is_eager, is_traced, namespace
from .._numerics.units import Rows, map_units
from .._numerics.warning import warn
from .mixture import Compress, MixtureSolver, Problem
from .newton import Newton
from .status import Status

_UNIFORM_SHARE = 1e-3


class Outcome(NamedTuple):
    weights: Array
    log_likelihood: Array
    gap: Array
    converged: Array
    status: Array
    steps: Array
    lowest: Array  # the smallest log marginal likelihood of a unit


def checked_options(solver: Any, tol: Any) -> tuple[MixtureSolver, Array]:
    if not isinstance(solver, MixtureSolver | None):
        raise ValueError(f"solver must be solvers.EM() or solvers.Newton(), not {solver!r}")
    value = (
        as_array("tol", tol, boolean=False) if isinstance(tol, numbers.Real | jax.Array) else None
    )
    if value is None or value.ndim or not (is_traced(value) or 0 <= value < np.inf):
        raise ValueError(f"tol must be a finite number >= 0, not {tol!r}")
    return solver or Newton(), value


def _start(init: Array | None, width: int) -> tuple[Array, Array]:
    """Positive weights, since EM never revives a zero; and whether `init` is valid."""
    xp = namespace()
    uniform = xp.full(width, 1 / width)
    if init is None:
        return uniform, xp.asarray(True)
    if init.shape != (width,):
        raise ValueError(f"init has shape {init.shape}; it needs ({width},), one weight an atom")
    bad = ~xp.isfinite(init) | (init < 0)
    if is_eager():
        raise_first([Check(bad, "init", "is negative or not finite")], "entry")
        if not init.any():
            raise ValueError("init has no positive weight")
    start = (1 - _UNIFORM_SHARE) * init / init.sum() + _UNIFORM_SHARE * uniform
    return start, ~bad.any() & init.any()


def _impossible(shared: Tree, block: Rows) -> Array:
    counts, log_matrix = shared[0](shared[1], block)
    return (counts > 0) & ~jnp.isfinite(log_matrix.max(axis=1))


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
    """Run `solver` unless the input is invalid. An impossible row is blamed on `argument`."""
    xp = namespace()
    start, valid_start = _start(init, problem.width)
    valid = valid & valid_start & (tol >= 0)

    def failure(status: Status) -> Outcome:
        nan, no = xp.full((), xp.nan, float), xp.asarray(False)
        return Outcome(nan * start, nan, nan, no, xp.full((), status, int), xp.zeros((), int), nan)

    def run() -> Outcome:
        weights, at, steps = solver._solve(problem, compress, start, tol)
        converged = at.gap <= tol
        unfinished = xp.where(steps >= solver.max_steps, Status.STEP_LIMIT, Status.STALLED)
        status = xp.where(converged, Status.OK, unfinished).astype(int)
        value, gap = at.value * problem.total_weight, at.gap * problem.total_weight
        return branch(
            xp.isfinite(at.value),
            lambda: Outcome(weights, value, gap, converged, status, steps, at.lowest),
            lambda: failure(Status.IMPOSSIBLE_DATA),
        )

    outcome = branch(valid, run, lambda: failure(Status.INVALID_INPUT))
    if is_eager() and outcome.status == Status.IMPOSSIBLE_DATA:
        bad = map_units(_impossible, problem[:2], problem.rows, problem.width)
        cause = "has a likelihood that is NaN, infinite, or zero for every atom"
        raise_first([Check(np.asarray(bad), argument, cause)])
    return outcome


def announce(status: Array, gap: Array) -> Array:
    """A concrete status as a `Status`, with a warning unless it is OK."""
    if is_traced(status):
        return status
    named = Status(int(status))
    if named != Status.OK:
        warn(f"{named.message} (gap {float(gap):.3g})")
    return named


def not_differentiable(tree: Tree) -> Tree:
    """Refuse derivatives of a solve, which through its iterations would be plausible and wrong."""
    return tree if is_eager() else _refuse_derivatives(tree)


@jax.custom_jvp
def _refuse_derivatives(tree: Tree) -> Tree:
    return tree


@_refuse_derivatives.defjvp
def _refusal(primals: Tree, tangents: Tree) -> Tree:
    raise TypeError(
        "a fit cannot be differentiated; pass its inputs through jax.lax.stop_gradient "
        "to differentiate posteriors with the prior held fixed"
    )
