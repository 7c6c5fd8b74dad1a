"""What every family of mixture weights does around its solver."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

from .._numerics.arrays import as_array
from .._numerics.backend import where, xp
from .._numerics.broadcasting import over_components, over_units
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import shapes_of
from .._passes.units import Rows
from .._reduction import compression
from .._reduction.summary import DataSummary, locate
from ..bayes.update import component_marginal, is_portable
from ..data.base import FAR_LOG_KERNEL, Data, ScaledData
from ..dist import Distribution
from ..dist.law import Component
from ..solvers import EM, Newton
from ..solvers.mixture import driver
from ..solvers.mixture.problem import Likelihood, MixtureSolver, Problem
from ..solvers.mixture.representatives import by_members
from ..solvers.mixture.weight_terms import ComponentSet, weight_optimum
from ..solvers.smooth.sensitivity import Solved
from ._base import Family, Fitted, Report
from ._coverage import misses


class ComponentLikelihood(Record):
    """Components that differ in one number. They come as those numbers, and which are in use."""

    costly = True
    kind: ClassVar[type[Component]]
    model: Data

    _portable = property(lambda self: is_portable(self.model, self.kind))

    def component(self, value: Array) -> Component:
        raise NotImplementedError

    def __call__(self, components: Tree, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(block)

        def log_kernels(components: Tree, *row: Array) -> Array:
            values, live = components
            each = over_components(
                lambda value: component_marginal(self.component(value), self.model, *row), values
            )
            return where(live, each - self.model._log_peak(*row), -xp.inf)

        return weights, over_units(log_kernels, components, *columns)


class WeightsProblem(NamedTuple):
    """A fit of weights, before its components are chosen."""

    model: Data
    rows: Rows
    summary: DataSummary
    solver: MixtureSolver
    tol: Array
    valid: Array

    def solve(
        self,
        likelihood: Likelihood,
        components: Tree,
        init: Array | None,
        null: int = 0,
        extra_nulls: Array | None = None,
    ) -> driver.Outcome:
        """The log-likelihood returned includes the penalty, and lacks `summary.log_peak`."""
        model, rows, summary, solver, tol, valid = self
        scaled = isinstance(model, ScaledData)
        problem = Problem(likelihood, components, rows, summary.total_weight, not scaled)
        if scaled:
            compress = partial(
                compression.by_moments, rows, locate, model, summary.frame, banded=True
            )
        else:
            compress = partial(by_members, problem)
        if extra_nulls is not None:
            total = summary.total_weight + extra_nulls
            penalty = xp.arange(problem.width) == null, extra_nulls
            problem, tol = (
                problem._replace(total_weight=total, penalty=penalty),
                tol * summary.total_weight / total,
            )
        return driver.solve(problem, compress, solver, init, tol, valid=valid, argument="data")

    def missed(self, outcome: driver.Outcome, points: Array, reach: Array = 0.0) -> Array:
        """Whether a unit lies far from all components, which are within `reach` of `points`."""
        if isinstance(self.model, ScaledData):
            return outcome.lowest < FAR_LOG_KERNEL
        return misses(self.model, self.rows, points, reach)

    def fitted(
        self,
        outcome: driver.Outcome,
        component_set: ComponentSet,
        fault: Array,
        context: Tree,
        **place: Array,
    ) -> Fitted:
        """`fault` is the status if the solver has converged."""
        status = xp.where(outcome.converged, fault, outcome.status)
        coordinates, optimum = weight_optimum(outcome.weights, outcome.converged, context, **place)
        results = component_set.results(coordinates[0], outcome.weights)
        solved = Solved(coordinates, outcome.log_likelihood + self.summary.log_peak, results)
        report = Report(outcome.gap, outcome.converged, status, outcome.steps)
        return solved, (
            optimum,
            report._replace(units=self.summary.total_weight, noise=self.summary.noise),
        )


class ModelComponents(ComponentSet):
    model: Data

    def constants(self, block: Rows) -> Array:
        return self.model._log_peak(*self.model._screened(block).columns)


class MixtureFamily(Family):
    _solvers = (Newton, EM)

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        """The number that tells each component apart, and the weights; None for another family."""
        raise NotImplementedError

    def _initial(self, init: Any) -> Tree:
        if not isinstance(init, Distribution):
            return None if init is None else as_array("init", init)
        if init._units() is not None:
            raise ValueError("init must be one prior, not one for each unit")
        if shapes_of(self._masses, init) is None:
            raise ValueError(f"init must be a prior of {type(self).__name__}, not {init!r}")
        return init
