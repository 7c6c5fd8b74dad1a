"""What every family with a few smooth parameters does around its solver."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, passes, raise_first
from .._numerics.backend import is_eager, xp
from .._numerics.broadcasting import over_units
from .._numerics.executor import portable
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Tree
from .._numerics.staging import branch
from .._numerics.status import Status
from .._passes.units import Rows, map_units, resident
from .._reduction.subsample import Reduced
from .._reduction.summary import DataSummary, summarise_data
from ..bayes.update import log_marginal
from ..data.base import Data
from ..data.normal import NormalData
from ..dist.law import Law
from ..solvers import Gradient, Newton
from ..solvers.base import Solver
from ..solvers.smooth.newton import Maximum
from ..solvers.smooth.objective import Objective, Terms
from ..solvers.smooth.search import Starts, maximise
from ..solvers.smooth.sensitivity import Optimum, Solved
from ._base import NO_FLAGS, Family, Fitted, Flags, Report
from ._information import standard_errors


class Marginal(Terms):
    """The marginal log-likelihood under the prior at some coordinates."""

    _static: ClassVar[tuple[str, ...]] = ("width",)
    model: Data
    width: int

    @property
    def plain(self) -> bool:  # type: ignore[override]
        return self.model._is(NormalData)

    def law(self, coordinates: Array) -> Law:
        raise NotImplementedError

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(block)

        def one(law: Law, *row: Array) -> Array:
            return log_marginal(law, self.model, *row)

        return weights, over_units(one, self.law(coordinates), *columns, axis=-1)[None]


class Setup(NamedTuple):
    """How to search: see `solvers.search.maximise`."""

    terms: Terms
    context: Tree  # for `Family._objective`
    objective: Objective  # on the data, or on a sufficient statistic
    sample: Reduced
    starts: Starts
    init: Array | None
    checks: list[Check]


class Diagnostics(NamedTuple):
    """What a maximum means to users."""

    coordinates: Array  # the plainest of those that give the same prior
    free: Array
    boundary: Flags = NO_FLAGS
    unidentified: Flags = NO_FLAGS
    status: Array = Status.OK  # a fault that convergence does not mend


class SmoothFamily(Family):
    _solvers = (Gradient, Newton)

    def _setup(
        self, data: Data, rows: Rows, summary: DataSummary, init: Tree, solver: Solver
    ) -> Setup:
        raise NotImplementedError

    def _diagnostics(self, setup: Setup, maximum: Maximum, summary: DataSummary) -> Diagnostics:
        raise NotImplementedError

    def _search(self, setup: Setup, tol: Array, solver: Solver) -> Maximum:
        return maximise(setup.objective, setup.sample, setup.starts, setup.init, tol, solver)

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: Solver) -> Fitted:
        rows = resident(data._rows())
        summary = summarise_data(data, rows, constants=False)
        setup = self._setup(data, rows, summary, init, solver)
        valid = ~summary.invalid & (tol >= 0) & passes(setup.checks)
        nowhere = Maximum.nowhere(setup.objective, setup.starts.candidates[0, 0])
        maximum = branch(valid, lambda: self._search(setup, tol, solver), lambda: nowhere)
        possible = xp.isfinite(maximum.at.value)
        if is_eager() and not possible:
            self._raise_for_impossible_row(setup.objective, maximum.coordinates)
        if is_eager() and maximum.gap == np.inf and not data._regular:
            self._raise_for_undefined_derivative(setup.objective, maximum.coordinates)
        maximum = maximum.or_else(possible, nowhere)
        coordinates, free, boundary, unidentified, fault = self._diagnostics(
            setup, maximum, summary
        )

        converged = maximum.gap <= tol
        status = xp.where(converged, fault, solver._status(converged, maximum.steps))
        status = xp.where(
            possible, status, xp.where(valid, Status.IMPOSSIBLE_DATA, Status.INVALID_INPUT)
        )
        results = jax.tree.map(
            lambda a: xp.where(possible, a, xp.nan), setup.terms.results(coordinates)
        )
        report = Report(
            maximum.gap * summary.total_weight,
            converged,
            status,
            maximum.steps,
            boundary,
            unidentified,
        )
        report = report._replace(units=summary.total_weight, noise=summary.noise)
        optimum = Optimum(free, setup.context, converged)
        return Solved(coordinates, maximum.at.log_likelihood, results), (optimum, report)

    def _informing(self, terms: Terms, coordinates: Array) -> Terms:
        """An objective whose Hessian is the information about the coordinates."""
        return terms

    def _standard_errors(self, data: Data, coordinates: Array, optimum: Optimum) -> Tree:
        return in_float64(standard_errors, self, data, coordinates, optimum, like=data, wide=True)

    def _raise_for_impossible_row(self, objective: Objective, coordinates: Array) -> None:
        terms = objective.terms
        bad = map_units(_impossible, (terms, coordinates), objective.rows, terms.width)
        raise_first([Check(np.asarray(bad), "data", self._impossible_cause())])

    def _raise_for_undefined_derivative(self, objective: Objective, coordinates: Array) -> None:
        terms = objective.terms
        bad = map_units(_undefined, (terms, coordinates), objective.rows, terms.width)
        cause = (
            "has a likelihood whose first or second derivative is NaN or infinite; keep infinities "
            "and logs of 0 out of both branches of each xp.where, or use families.NPMLE"
        )
        raise_first([Check(np.asarray(bad), "data", cause)])

    def _impossible_cause(self) -> str:
        return "has a likelihood that is NaN, infinite, or zero under every prior of this family"


@portable
def _impossible(shared: Tree, block: Rows) -> Array:
    weights, values = shared[0].by_unit(shared[1], block)
    return (weights > 0) & ~(abs(values[0]) < np.inf)


def _undefined(shared: Tree, block: Rows) -> Array:
    terms, at = shared

    def slope(at: Array) -> Array:
        return jax.jvp(lambda at: terms.by_unit(at, block)[1][0], (at,), (jnp.ones_like(at),))[1]

    first, second = jax.jvp(slope, (at,), (jnp.ones_like(at),))
    return (terms.by_unit(at, block)[0] > 0) & ~jnp.isfinite(first + second)
