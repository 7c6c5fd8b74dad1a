"""The mixture solver on a matrix of log-likelihoods."""

import functools
from typing import Any

from ..._numerics import progress as progress_bar
from ..._numerics.arrays import Check, as_array, passes
from ..._numerics.backend import is_eager, where, xp
from ..._numerics.implicit import solve_implicitly
from ..._numerics.labels import shared_labels
from ..._numerics.pytree import Array, Record, Tree
from ..._numerics.staging import fetch
from ..._passes.units import Rows, resident
from ..base import DEFAULT_TOL, announce, checked_solver, checked_tol
from ..smooth.objective import Objective
from ..smooth.sensitivity import Solved, tangents_of
from . import driver
from .em import EM
from .newton import Newton
from .problem import MixtureSolver, Problem
from .representatives import by_members
from .weight_terms import ComponentSet, WeightTerms, weight_optimum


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


class _Lookup(Record):
    def __call__(self, index: Array, block: Rows) -> tuple[Array, Array]:
        counts = block.weights
        return counts, where(counts[:, None] > 0, block.columns[:, index], 0.0)


class _Columns(ComponentSet):
    _static = ("width",)
    width: int

    def at(self, place: Array) -> tuple[_Lookup, Array, int]:
        return _Lookup(), xp.arange(self.width), 0

    def results(self, place: Array, weights: Array) -> Array:
        return weights


def _solve(
    matrix: Array, weights: Array, init: Array, tol: Array, *, solver: MixtureSolver
) -> Tree:
    weights = xp.broadcast_to(fetch(weights), matrix.shape[:1])
    bad = ~xp.isfinite(weights) | (weights < 0)
    valid = passes([Check(bad, "weights", "is negative or not finite")], "row") & weights.any()
    if is_eager() and not valid:
        raise ValueError("weights: no row has a positive weight")
    rows = resident(Rows(matrix, weights))
    problem = Problem(_Lookup(), xp.arange(matrix.shape[1]), rows, weights.sum(), True)
    compress = functools.partial(by_members, problem)
    outcome = driver.solve(
        problem, compress, solver, *fetch((init, tol)), valid=valid, argument="log_likelihoods"
    )
    coordinates, optimum = weight_optimum(outcome.weights, outcome.converged)
    report = {name: getattr(outcome, name) for name in ("gap", "converged", "status", "steps")}
    return Solved(coordinates, outcome.log_likelihood, outcome.weights), (optimum, report)


def _tangents(
    solved: Solved, diagnostics: Tree, inputs_at: Any, moving: Tree, tangents: Tree
) -> Solved:
    def objective_at(moving: Tree) -> Objective:
        matrix, weights, *_ = inputs_at(moving)
        rows = Rows(matrix, xp.broadcast_to(weights, len(matrix)))
        terms = WeightTerms._unchecked(_Columns(width=matrix.shape[1]), None, None)
        return Objective(terms, rows, rows.weights.sum())

    return tangents_of(objective_at, solved, diagnostics[0], moving, tangents)


def mixture_weights(
    log_likelihoods: Any,
    weights: Any = None,
    *,
    init: Any = None,
    solver: MixtureSolver | None = None,
    tol: float = DEFAULT_TOL,
    progress: bool | None = None,
) -> MixtureFit:
    """Maximise Σ_i weights_i · log Σ_j w_j · exp(log_likelihoods_ij) over the simplex.

    `log_likelihoods` is N by M, with -inf where a component is impossible; `weights` are the rows'
    frequencies. The other arguments are those of `fit`. Works under every transformation.

    >>> import numpy as np, ebjax as eb
    >>> eb.mixture_weights([[0, -np.inf], [-np.inf, 0]], weights=[3, 1]).weights.round(6)
    array([0.75, 0.25])
    """
    matrix = as_array("log_likelihoods", log_likelihoods, boolean=False, copy=False)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"log_likelihoods has shape {matrix.shape}; it needs (N, M), not empty")
    shared_labels({"log_likelihoods": log_likelihoods, "weights": weights})
    counts = as_array("weights", 1.0 if weights is None else weights)
    if counts.shape not in ((), matrix.shape[:1]):
        raise ValueError(
            f"weights has shape {counts.shape} and log_likelihoods has shape {matrix.shape}; "
            "each row needs one weight"
        )
    solver, tolerance = checked_solver(solver, (Newton, EM), "mixture weights"), checked_tol(tol)
    init = init.weights if isinstance(init, MixtureFit) else init
    start = None if init is None else as_array("init", init)
    with progress_bar.shown(progress):
        inputs = matrix, counts, start, tolerance
        solved, (_, report) = solve_implicitly(
            _solve, _tangents, *inputs, like=matrix, solver=solver
        )
    report["status"] = announce(report["status"], report["gap"])
    return MixtureFit(weights=solved.results, log_likelihood=solved.log_likelihood, **report)
