"""Families with named parameters, each estimated, linear in covariates, or held fixed."""

import math
from typing import Any, ClassVar

from .._numerics.arrays import Check, as_array, raise_first
from .._numerics.backend import is_traced, xp
from .._numerics.labels import shared_labels
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import shapes_of
from .._numerics.status import Status
from .._passes.units import Rows
from .._reduction.estimates import UnitEstimates, unit_estimates
from .._reduction.subsample import compressed_rows, subsample, usable_weights
from .._reduction.summary import DataSummary
from ..bayes.update import QUADRATURE_WIDTH, has_closed_form
from ..data.base import Data
from ..data.normal import NormalData
from ..dist import Conditional, Distribution
from ..dist.law import Law
from ..solvers.base import Solver
from ..solvers.smooth.newton import FLAT_CURVATURE, Maximum, flat_coordinates
from ..solvers.smooth.objective import DENSE_COORDINATES, Objective, Terms
from ..solvers.smooth.search import Starts
from ._base import Flags
from ._information import ExpectedNormal
from ._links import Link
from ._regression import LinearRule, RegressionTerms
from ._smooth import Diagnostics, Setup, SmoothFamily
from ._terms import ParametricTerms, Restricted, Values, stacked
from .linear import Linear, Spread, design, used_covariates

# A predictor this large has run off toward a limit that no finite coefficients reach.
_RUNAWAY = 4.0
_MAX_COEFFICIENTS = 256


class Parametric(SmoothFamily):
    """A parameter is None to estimate it, `Linear()`, or held at a number or an array of N."""

    _links: ClassVar[dict[str, type[Link]]]
    _centre: ClassVar[str]
    _spread: ClassVar[str]  # the parameter that one unit cannot show
    _component: ClassVar[type]
    _peaks: ClassVar[int] = 3

    def __init__(self, **parameters: Any) -> None:
        parameters["_labels"] = shared_labels(parameters)
        for name in self._links:
            parameters[name] = checked_parameter(name, parameters[name])
        Record.__init__(self, **parameters)
        if not is_traced(self):
            raise_first(self._checks(), "entry")

    def _given(self) -> Values:
        return {name: getattr(self, name) for name in self._links if name not in self._free()}

    def _free(self) -> tuple[str, ...]:
        return tuple(n for n in self._links if isinstance(getattr(self, n), Linear | None))

    def _linear(self) -> dict[str, Linear]:
        return {n: getattr(self, n) for n in self._links if isinstance(getattr(self, n), Linear)}

    def _covariates(self, data: Data) -> tuple[int, ...]:
        return used_covariates(self._linear(), data)

    def _varying(self) -> Values:
        return {name: value for name, value in self._given().items() if value.ndim}

    def _checks(self) -> list[Check]:
        return [self._links[name].check(name, value) for name, value in self._given().items()]

    # What a family defines. `_law` and `_prior` take each parameter's inner value.

    def _support(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def _scaled_links(self, rough: UnitEstimates) -> dict[str, Link]:
        raise NotImplementedError

    def _candidates(self, rough: UnitEstimates) -> Values:
        """Parameters that broadcast to the places and variants of `Starts`."""
        raise NotImplementedError

    def _law(self, *args: Any, **inner: Any) -> Law:
        raise NotImplementedError

    def _prior(self, *args: Any, **inner: Any) -> Distribution:
        raise NotImplementedError

    def _parameters_of(self, prior: Any) -> Values | None:
        """None if `prior` is not of this family."""
        raise NotImplementedError

    def _settled(self, coordinates: Values, flat: Values) -> tuple[Values, Values]:
        """Where several coordinates give one prior: the plainest, and those unidentified."""
        return coordinates, flat

    def _maximand(self, terms: ParametricTerms) -> Terms:
        return terms

    # The fit.

    def _start_values(self, init: Any) -> Values | None:
        if not isinstance(init, Conditional):
            return self._parameters_of(init)
        ours = isinstance(init.rule, LinearRule) and type(init.rule.family) is type(self)
        return init.rule.values if ours and self._linear() else None  # type: ignore[attr-defined]

    def _initial(self, init: Any) -> Tree:
        if init is None:
            return None
        if not isinstance(init, Distribution) or (
            init._units() is not None and not self._varying()
        ):
            raise ValueError(f"init must be an earlier fit or one prior, not {init!r}")
        if shapes_of(self._start_values, init) is None:
            raise ValueError(f"init must be a prior of {type(self).__name__}, not {init!r}")
        return init

    def _model_checks(self, model: Data) -> list[Check]:
        model._check_support(self, *self._support())
        return []

    def _terms(self, model: Data, context: Tree) -> ParametricTerms:
        width = 1 if has_closed_form(model, self._component) else QUADRATURE_WIDTH
        links, designs, frame = context
        if not (self._linear() or self._varying()):
            return ParametricTerms._unchecked(model, width, self, links)
        return RegressionTerms._unchecked(
            model, width, self, links, designs, frame, self._varying()
        )

    def _informing(self, terms: Any, coordinates: Array) -> Terms:
        inner = terms.inner if isinstance(terms, Restricted) else terms
        if tuple(self._links) != ("loc", "scale") or not inner.model._is(NormalData):
            return terms
        return ExpectedNormal._unchecked(inner, coordinates, inner is not terms)

    def _rows(self, data: Data, rows: Rows) -> Rows:
        if not (self._linear() or self._varying()):
            return rows
        covariates = data.covariates if self._linear() else None
        return rows._replace(columns=(rows.columns, covariates, self._varying()))

    def _objective(self, data: Data, context: Tree) -> tuple[Terms, Rows]:
        return self._maximand(self._terms(data._model(), context)), self._rows(data, data._rows())

    def _setup(
        self, data: Data, rows: Rows, summary: DataSummary, init: Tree, solver: Solver
    ) -> Setup:
        if self._linear() or self._varying():
            return self._regression_setup(data, rows, summary, init)
        model = data._model()
        checks = self._checks() + self._model_checks(model)
        sample, cells = compressed_rows(
            model, rows, summary, cheap=has_closed_form(model, self._component)
        )
        rough = unit_estimates(model, sample.rows, self._support())
        context: Tree = self._scaled_links(rough), {}, None
        terms = self._terms(model, context)
        starts = Starts(terms.coordinates(self._candidates(rough)), self._peaks)
        start = None if init is None else terms.coordinates(self._start_values(init) or {})
        objective = Objective(self._maximand(terms), rows, summary.total_weight, cells)
        return Setup(terms, context, objective, sample, starts, start, checks)

    def _regression_setup(self, data: Data, rows: Rows, summary: DataSummary, init: Tree) -> Setup:
        model = data._model()
        check_lengths(self._varying(), bool(self._linear()), data)
        checks = self._checks() + self._model_checks(model)
        weights, designs, frame = usable_weights(model, rows), {}, None
        if columns := {name: line._positions(data, name) for name, line in self._linear().items()}:
            limit = DENSE_COORDINATES if getattr(self, "reml", False) else _MAX_COEFFICIENTS
            if (size := sum(map(len, columns.values())) + len(self._free())) > limit:
                raise ValueError(f"covariates: {size} coefficients are past the limit of {limit}")
            spread = Spread.of(data.covariates, weights)
            for name, chosen in columns.items():
                designs[name], redundant = design(data, chosen, spread, weights)
                checks.append(Check(redundant, "covariates", "is redundant"))
            used = self._covariates(data)
            frame = Conditional._unchecked(None, spread.centre, data.covariate_names, used)
        rows = self._rows(data, rows)
        sample = subsample(
            rows._replace(weights=weights), cheap=has_closed_form(model, self._component)
        )
        (own, covariates, varying), counts = sample.rows
        rough, slopes = unit_estimates(model, Rows(own, counts), self._support()), None

        # Starts are those of a common prior, for what a linear fit of the location leaves.
        if "loc" in varying:
            rough = rough._replace(estimates=rough.estimates - varying["loc"])
        elif "loc" in designs:
            matrix = xp.where(counts[:, None] > 0, designs["loc"].matrix(covariates), 0.0)
            precisions = rough.shares / (1 + (rough.errors / rough.noise) ** 2)
            gram = (matrix.T * precisions) @ matrix
            gram += 1e-12 * gram[0, 0] * xp.eye(len(gram))
            slopes = xp.linalg.solve(
                gram, (matrix.T * precisions) @ (rough.estimates - rough.centre())
            )[1:]
            rough = rough._replace(estimates=rough.estimates - matrix[:, 1:] @ slopes)
        common = self._replace(**dict.fromkeys([*designs, *varying]))
        context = common._scaled_links(rough), designs, frame
        terms = self._terms(model, context)
        candidates = terms.coordinates(common._candidates(rough))
        if slopes is not None:
            shift = xp.concatenate([xp.zeros(1), slopes / terms.links["loc"].unit])
            candidates += xp.append(shift, xp.zeros(candidates.shape[-1] - len(shift)))
        start = None if init is None else terms.coordinates(self._start_values(init) or {})
        objective = Objective(
            self._maximand(terms._replace(varying={})), rows, summary.total_weight
        )
        # The scan cannot foresee what the slopes will explain, so some places are always tried.
        starts = Starts(candidates, self._peaks - 1, always=(0, 3, 10), open_ended=bool(designs))
        return Setup(terms, context, objective, sample, starts, start, checks)

    def _diagnostics(self, setup: Setup, maximum: Maximum, summary: DataSummary) -> Diagnostics:
        free, linear = self._free(), self._linear()
        terms: Any = setup.terms
        flat = flat_coordinates(
            setup.objective._replace(rows=setup.sample.rows, cells=None), maximum
        )
        slight = terms.parts(xp.abs(xp.diagonal(maximum.at.hessian)) < FLAT_CURVATURE)
        at, flats = self._settled(terms.parts(maximum.coordinates), terms.parts(flat))
        ends = {}
        for name in free:
            link, runaway = terms.links[name], slight[name] & (xp.abs(at[name]).max() > _RUNAWAY)
            # A parameter that the data pin has no say through its coordinate, yet is identified.
            if name in linear:
                ends[name] = link.pinned | runaway
                flats[name] = slight[name] & ~ends[name]
            else:
                flats[name] = flats[name] & ~link.pinned
                reached = (at[name] == link.nearest_boundary(at[name])) | runaway
                ends[name] = (link.pinned | reached) & ~flats[name]
        boundary, unidentified = (
            Flags(names=free, mask=stacked([flags[name].any() for name in free]).astype(bool))
            for flags in (ends, flats)
        )
        # Beside a parameter on its boundary, an unidentified one does not change the prior.
        moot = boundary.mask.any()
        if self._spread in free and self._spread not in linear:
            at[self._spread] = xp.where(moot & flats[self._spread], 0.0, at[self._spread])
        status = xp.where(unidentified.mask.any() & ~moot, Status.UNIDENTIFIED, Status.OK)
        if self._spread in free and self._centre in free:
            few = xp.maximum(summary.units, summary.total_weight) <= terms.sizes()[self._centre]
            status = xp.where(few, Status.SINGLE_UNIT, status)
        coordinates = xp.concatenate([xp.zeros(0), *(at[name] for name in free)])
        movable = xp.concatenate([xp.zeros(0, bool), *(~(ends[n] | flats[n]) for n in free)])
        return Diagnostics(coordinates, movable, boundary, unidentified, status)


def checked_parameter(name: str, value: Any) -> Any:
    if isinstance(value, Linear | None):
        return value
    array = as_array(name, value, boolean=False)
    if array.ndim > 1:
        raise ValueError(f"{name} has shape {array.shape}; it needs (), (N,), None or Linear()")
    return array


def check_lengths(varying: Values, linear: bool, data: Data) -> None:
    for name, value in varying.items():
        if len(value) != len(data):
            raise ValueError(f"{name} has shape {value.shape}, for {len(data)} units")
        if linear:
            raise ValueError(
                f"{name} varies by unit, which cannot go with Linear(); make it a covariate"
            )
