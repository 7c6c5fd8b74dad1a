"""The mixture solver on a matrix of log-likelihoods."""

import functools
from typing import Any

from .._numerics import progress as progress_bar
from .._numerics.arrays import Check, as_array, raise_first
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Record
from .._numerics.staging import fetch, is_eager, namespace
from .._numerics.units import Rows, resident
from . import driver
from .base import announce, checked_solver, checked_tol
from .compression import by_members
from .em import EM
from .mixture import Lookup, MixtureSolver, Problem
from .newton import Newton


class MixtureFit(Record):
    """Mixture `weights` of shape (M,), with the diagnostics that `Fit` has."""

    weights: Array
    log_likelihood: Array
    gap: Array
    converged: Array
    status: Array
    steps: Array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.weights.__array__(dtype, copy=copy)


def _solve(
    matrix: Array, weights: Array, init: Array, tol: Array, *, solver: MixtureSolver
) -> driver.Outcome:
    xp = namespace()
    matrix, weights, init = driver.not_differentiable((matrix, weights, init))
    weights = xp.broadcast_to(fetch(weights), matrix.shape[:1])
    bad = ~xp.isfinite(weights) | (weights < 0)
    if is_eager():
        raise_first([Check(bad, "weights", "is negative or not finite")])
        if not weights.any():
            raise ValueError("weights: no row has a positive weight")
    rows = resident(Rows(matrix, weights))
    problem = Problem(Lookup(), xp.arange(matrix.shape[1]), rows, weights.sum(), True)
    return driver.solve(
        problem,
        functools.partial(by_members, problem),
        solver,
        fetch(init),
        fetch(tol),
        valid=~bad.any() & weights.any(),
        argument="log_likelihoods",
    )


def mixture_weights(
    log_likelihoods: Any,
    weights: Any = None,
    *,
    init: Any = None,
    solver: MixtureSolver | None = None,
    tol: float = 1e-8,
    progress: bool | None = None,
) -> MixtureFit:
    """Maximise Σ_i weights_i · log Σ_j w_j · exp(log_likelihoods_ij) over the simplex.

    `log_likelihoods` is N by M, with -inf where a component is impossible; `weights` are the rows'
    frequencies. The other arguments are those of `fit`. Traces under `jit` and `vmap`.

    >>> import numpy as np, ebjax as eb
    >>> eb.mixture_weights([[0, -np.inf], [-np.inf, 0]], weights=[3, 1]).weights.round(6)
    array([0.75, 0.25])
    """
    matrix = as_array("log_likelihoods", log_likelihoods, boolean=False, copy=False)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"log_likelihoods has shape {matrix.shape}; it needs (N, M), not empty")
    counts = as_array("weights", 1.0 if weights is None else weights)
    if counts.shape not in ((), matrix.shape[:1]):
        raise ValueError(
            f"weights has shape {counts.shape} and log_likelihoods has shape {matrix.shape}; "
            "each row needs one weight"
        )
    solver, tolerance = checked_solver(solver, (Newton, EM), "mixture weights"), checked_tol(tol)
    start = None if init is None else as_array("init", init)
    with progress_bar.shown(progress):
        outcome = in_float64(_solve, matrix, counts, start, tolerance, like=matrix, solver=solver)
    fields = {name: getattr(outcome, name) for name in MixtureFit._fields}
    return MixtureFit(**fields | {"status": announce(outcome.status, outcome.gap)})
