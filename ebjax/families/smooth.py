"""What every family with a few smooth parameters does around its solver."""

from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from .._numerics.arrays import Check, passes, raise_first
from .._numerics.pytree import Array, Tree
from .._numerics.staging import branch, fetch, is_eager, namespace
from .._numerics.units import Rows, map_units, resident
from ..data.base import Data
from ..dist import Distribution
from ..dist.law import Law
from ..posterior.update import log_marginal
from ..solvers import Gradient, Newton
from ..solvers.ascent import Summit, flat_coordinates
from ..solvers.base import Solver
from ..solvers.objective import Objective, Terms
from ..solvers.search import Starts, maximise
from ..solvers.status import Status
from .base import Estimate, Family, Flags
from .survey import Survey, survey


class Marginal(Terms):
    """The marginal log-likelihood under the prior at some coordinates."""

    _static: ClassVar[tuple[str, ...]] = ("width",)
    model: Data
    width: int

    def law(self, coordinates: Array) -> Law:
        raise NotImplementedError

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(block)
        law = self.law(coordinates)
        return weights, jax.vmap(lambda *row: log_marginal(law, self.model, *row))(*columns)[None]


class Plan(NamedTuple):
    """How to search: see `solvers.search.maximise`."""

    terms: Marginal
    objective: Objective  # on the data, or on a sufficient statistic
    sample: Rows
    starts: Starts
    init: Array | None
    checks: list[Check]


class Reading(NamedTuple):
    """What coordinates mean to users."""

    prior: Distribution
    parameters: dict[str, Array]
    boundary: Flags
    unidentified: Flags
    status: Array  # a fault that convergence does not mend, or OK


class SmoothFamily(Family):
    _solvers = (Gradient, Newton)

    def _plan(self, data: Data, rows: Rows, seen: Survey, init: Tree, solver: Solver) -> Plan:
        raise NotImplementedError

    def _reading(self, terms: Any, coordinates: Array, flat: Array, seen: Survey) -> Reading:
        raise NotImplementedError

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: Solver) -> Estimate:
        xp = namespace()
        (family, init, tol), rows = fetch((self, init, tol)), resident(data._rows())
        seen = survey(data, rows, constants=False)
        plan = family._plan(data, rows, seen, init, solver)
        valid = ~seen.invalid & (tol >= 0) & passes(plan.checks)

        objective = plan.objective
        nowhere = Summit.nowhere(plan.starts.candidates[0, 0])
        summit = branch(
            valid,
            lambda: maximise(objective, plan.sample, plan.starts, plan.init, tol, solver),
            lambda: nowhere,
        )
        possible = xp.isfinite(summit.at.value)
        if is_eager() and not possible:
            _raise_for_impossible_row(objective, summit.coordinates)
        summit = summit.or_else(possible, nowhere)
        flat = flat_coordinates(objective._replace(rows=plan.sample, cells=None), summit)
        reading = family._reading(plan.terms, summit.coordinates, flat, seen)

        converged = summit.gap <= tol
        status = xp.where(converged, reading.status, solver._status(converged, summit.steps))
        failure = xp.where(valid, Status.IMPOSSIBLE_DATA, Status.INVALID_INPUT)
        prior, parameters = jax.tree.map(lambda a: xp.where(possible, a, xp.nan), reading[:2])
        return Estimate(
            prior=prior,
            parameters=parameters,
            log_likelihood=summit.at.log_likelihood,
            gap=summit.gap * seen.total_weight,
            converged=converged,
            status=xp.where(possible, status, failure),
            steps=summit.steps,
            boundary=reading.boundary,
            unidentified=reading.unidentified,
        )


def _impossible(shared: Tree, block: Rows) -> Array:
    weights, values = shared[0].by_unit(shared[1], block)
    return (weights > 0) & ~(abs(values[0]) < np.inf)


def _raise_for_impossible_row(objective: Objective, coordinates: Array) -> None:
    terms = objective.terms
    bad = map_units(_impossible, (terms, coordinates), objective.rows, terms.width)
    cause = "has a likelihood that is NaN, infinite, or zero under every prior of this family"
    raise_first([Check(np.asarray(bad), "data", cause)])
