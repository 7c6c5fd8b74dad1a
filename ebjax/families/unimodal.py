"""Adaptive shrinkage: a spike and a grid of ever wider components, all with one mode."""

import math
from typing import Any, ClassVar

import numpy as np

from .._numerics.arrays import Check, as_array, as_number, passes, raise_first
from .._numerics.backend import is_eager, is_traced, xp
from .._numerics.pytree import Array, Record, Tree
from .._numerics.status import Status
from .._passes.units import MANY_ROWS, Rows, resident
from .._reduction.estimates import unit_estimates
from .._reduction.subsample import compressed_rows
from .._reduction.summary import summarise_data
from ..data.base import Data
from ..dist import Distribution, Mixture, Normal, Uniform
from ..solvers import Newton
from ..solvers.mixture import driver, profile
from ..solvers.mixture.problem import MixtureSolver
from ..solvers.mixture.weight_terms import WeightTerms
from ._base import Fitted
from ._coverage import grid_status
from ._grid import moved_to
from ._links import Location, Scale
from ._scale_grid import MAX_SCALES, Extent, NormalScales, ScaleGrid, UniformScales
from ._weights import MixtureFamily, WeightsProblem

_MODE_LEVELS = 1e-9, 0.02, 0.07, 0.15, 0.25, 0.34, 0.42, 0.5, 0.58, 0.66, 0.75, 0.85, 0.93, 0.98, 1


class _AroundMode(MixtureFamily):
    loc: Array | None
    scales: Array | None  # positive ones, if they were concrete
    extra_nulls: Array | None

    _scale_grid: ClassVar[type[ScaleGrid]]

    def __init__(self, *, loc: Any, scales: Any = None, null_weight: Any = 1) -> None:
        loc = None if loc is None else as_number("loc", loc)
        weight = as_number("null_weight", null_weight)
        if scales is not None:
            scales = as_array("scales", scales, boolean=False)
            if scales.ndim != 1 or not 1 <= len(scales) <= MAX_SCALES:
                raise ValueError(
                    f"scales has shape {scales.shape}; it needs from 1 to {MAX_SCALES} values"
                )
        plain = not is_traced(weight) and weight == 1
        Record.__init__(self, loc=loc, scales=scales, extra_nulls=None if plain else weight - 1)
        if not is_traced(self):
            raise_first(self._checks(), "entry")
        if scales is not None and not is_traced(scales):
            self.__dict__["scales"] = np.asarray(scales, np.float64)[np.asarray(scales) != 0]

    @property
    def null_weight(self) -> Array:
        return 1.0 if self.extra_nulls is None else self.extra_nulls + 1

    def _shown(self) -> dict[str, Any]:
        return {"loc": self.loc, "scales": self.scales, "null_weight": self.null_weight}

    def _checks(self) -> list[Check]:
        given = [(Location, "loc", self.loc), (Scale, "scales", self.scales)]
        checks = [link.check(name, value) for link, name, value in given if value is not None]
        if (extra := self.extra_nulls) is not None:
            usable = (extra >= 0) & (extra < math.inf)
            checks.append(Check(~usable, "null_weight", "is not a finite number >= 1"))
        return checks

    def _model_checks(self, model: Data) -> list[Check]:
        return [] if self.loc is None else [model._unsuitable(self.loc, "loc")]

    def _component_set(self, model: Data, rows: Rows, centre: Array) -> ScaleGrid:
        extent = Extent.of(model, rows, centre) if self.scales is None else None
        return self._scale_grid._unchecked(model, self.loc, self.scales, extent, 0, None)

    def _objective(self, data: Data, context: Tree) -> tuple[WeightTerms, Rows]:
        (centre, sized), rows = context, data._rows()
        scale_grid = self._component_set(data._model(), rows, centre)._replace(
            count=sized.count, shown=sized.shown
        )
        return WeightTerms._unchecked(scale_grid, self.extra_nulls, None), rows

    def _solve(
        self, problem: WeightsProblem, scale_grid: ScaleGrid, loc: Array, init: Tree
    ) -> driver.Outcome:
        likelihood, (values, live), null = scale_grid.at(loc)
        if isinstance(init, Distribution):
            init = moved_to(values, *self._masses(init))  # type: ignore[misc]
        elif init is not None and is_eager() and init.shape == (live.sum(),):
            init = moved_to(values, values[live], init)
        return problem.solve(likelihood, (values, live), init, null, self.extra_nulls)

    def _find_mode(
        self,
        problem: WeightsProblem,
        scale_grid: ScaleGrid,
        sample: Rows,
        places: Array,
        init: Tree,
    ) -> tuple[Array, driver.Outcome]:
        tol, total = problem.tol, problem.summary.total_weight

        def at(problem: WeightsProblem, loc: Array, init: Tree = None) -> Tree:
            outcome = self._solve(problem, scale_grid, loc, init)
            slope = scale_grid.slope(problem.rows, loc, outcome.weights)
            return outcome.log_likelihood / total, slope / total, outcome

        search = problem._replace(rows=sample, solver=Newton(), tol=xp.asarray(1e-9))
        loc, bend = profile.scan(lambda loc: at(search, loc)[:2], places)
        aim = tol / 2 if problem.rows.size >= MANY_ROWS else xp.minimum(tol / 2, 1e-16)
        blank = driver.failure(Status.INVALID_INPUT, len(scale_grid.at(loc)[1][0]))
        exact, ends = problem._replace(tol=tol / 2), problem.model._domain
        loc, gap, outcome = profile.polish(
            lambda loc: at(exact, loc, init), loc, bend, ends, aim, blank
        )
        stalled = outcome.converged & ~(gap <= tol / 2)
        status = xp.where(stalled, Status.STALLED, outcome.status)
        return loc, outcome._replace(converged=outcome.converged & ~stalled, status=status)

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: MixtureSolver) -> Fitted:
        model, rows = data._model(), resident(data._rows())
        checks = self._checks() + self._model_checks(model)
        summary = summarise_data(data, rows)
        problem = WeightsProblem(
            model, rows, summary, solver, tol, ~summary.invalid & passes(checks)
        )
        if self.loc is None:
            sample = compressed_rows(model, rows, summary).sample.rows
            places = unit_estimates(model, sample, model._domain).quantiles(
                xp.asarray(_MODE_LEVELS)
            )
        else:
            places = self.loc[None]
        centre = places[len(places) // 2]
        scale_grid, coarse = self._component_set(model, rows, centre).sized_for(places)
        if self.loc is None:
            loc, outcome = self._find_mode(problem, scale_grid, sample, places, init)
        else:
            loc, outcome = self.loc, self._solve(problem, scale_grid, self.loc, init)

        _, (_, live), null = scale_grid.at(loc)
        if self.extra_nulls is not None:
            penalty = self.extra_nulls * xp.log(outcome.weights[null])
            total = outcome.log_likelihood - xp.where(self.extra_nulls > 0, penalty, 0.0)
            outcome = outcome._replace(log_likelihood=total)
        missed = False  # Default scales reach every unit, however low its density.
        if self.scales is not None:
            reach = scale_grid.widths * self.scales.max(initial=0.0)
            missed = problem.missed(outcome, xp.asarray(loc)[None], reach)
        fault = grid_status(
            coarse, missed, summary.shortfall(model) if self.loc is None else Status.OK
        )
        scale_grid = scale_grid._replace(shown=np.flatnonzero(live) if is_eager() else None)
        context = centre, scale_grid._replace(model=None, loc=None, scales=None, extent=None)
        movable = (self.loc is None) & (loc > model._domain[0]) & (loc < model._domain[1])
        return problem.fitted(outcome, scale_grid, fault, context, place=loc, movable=movable)


class ScaleMixture(_AroundMode):
    """A spike at `loc` plus normals around it, of sds `scales` (adaptive shrinkage).

    `loc` has no default: pass `loc=0` for effects, or `loc=None` to estimate it. The default scales
    run in equal ratios from a tenth of the smallest standard error to twice the largest effect. A
    `null_weight` above 1 adds (null_weight − 1) · log(the spike's weight) to the objective; ashr
    uses 10. The fitted prior is a `Mixture` of normals, the first of which is the spike.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30], se=0.01)
    >>> fit = eb.fit(data, eb.families.ScaleMixture(loc=0, scales=[30]))
    >>> print(fit.prior.weights.round(2))
    [0.75 0.25]
    """

    _scale_grid = NormalScales

    def _model_checks(self, model: Data) -> list[Check]:
        model._check_support(self)
        return []

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        if isinstance(prior, Mixture) and isinstance(prior.components, Normal):
            return prior.components.scale + 0 * prior.weights, prior.weights
        return None


class Unimodal(_AroundMode):
    """A spike at `loc` plus uniforms from it to either side: nearly any prior with that mode.

    The arguments are those of `ScaleMixture`, with `scales` as the uniforms' widths. For counts and
    variances they are cut at the ends of θ's range. The fitted prior is a `Mixture` of uniforms,
    from the widest on the left, through the spike, to the widest on the right.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30], se=0.01)
    >>> fit = eb.fit(data, eb.families.Unimodal(loc=0, scales=[40]))
    >>> print(fit.prior.weights.round(2))
    [0.   0.75 0.25]
    """

    _scale_grid = UniformScales

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        if isinstance(prior, Mixture) and isinstance(parts := prior.components, Uniform):
            return parts.low + parts.high - 2 * parts.low.max() + 0 * prior.weights, prior.weights
        return None
