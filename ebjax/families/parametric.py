"""Families with named parameters, each estimated or held fixed."""

import math
from typing import Any, ClassVar

import jax

from .._numerics.arrays import Check, as_number, raise_first
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import is_traced, namespace
from .._numerics.units import Rows
from ..data.base import Data
from ..dist import Distribution
from ..dist.law import Law
from ..posterior.update import QUADRATURE_WIDTH, has_closed_form
from ..solvers.base import Solver
from ..solvers.objective import Objective
from ..solvers.search import Starts
from ..solvers.status import Status
from .base import Flags
from .links import Link
from .pilot import Pilot, pilot, stand_ins
from .smooth import Marginal, Plan, Reading, SmoothFamily
from .survey import Survey

Values = dict[str, Tree]


class ParametricTerms(Marginal):
    family: "Parametric"
    links: dict[str, Link]

    def inner(self, coordinates: Array) -> Values:
        given = self.family._given()
        values = {name: self.links[name].from_public(value) for name, value in given.items()}
        free = zip(self.family._free(), coordinates, strict=True)
        return values | {name: self.links[name].inner(coordinate) for name, coordinate in free}

    def law(self, coordinates: Array) -> Law:
        return self.family._law(**self.inner(coordinates))

    def coordinates(self, values: Values) -> Array:
        """From parameters as users give them, along a new last axis."""
        xp = namespace()
        shape = xp.broadcast_shapes(*map(xp.shape, values.values()))
        own = [
            self.links[name].coordinate(xp.asarray(values[name])) for name in self.family._free()
        ]
        return _stacked([xp.broadcast_to(coordinate, shape) for coordinate in own], shape)

    def nearest_boundary(self, coordinates: Array) -> Array:
        free = zip(self.family._free(), coordinates, strict=True)
        return _stacked([self.links[name].nearest_boundary(at) for name, at in free])


def _stacked(arrays: list[Array], shape: tuple[int, ...] = ()) -> Array:
    xp = namespace()
    return xp.stack(arrays, axis=-1) if arrays else xp.zeros((*shape, 0))


class Parametric(SmoothFamily):
    """A parameter that is None is estimated; a number is held fixed."""

    _links: ClassVar[dict[str, type[Link]]]
    _centre: ClassVar[str]
    _spread: ClassVar[str]  # the parameter that one unit cannot show
    _component: ClassVar[type]
    _peaks: ClassVar[int] = 3

    def __init__(self, **parameters: Any) -> None:
        for name in self._links:
            if parameters[name] is not None:
                parameters[name] = as_number(name, parameters[name])
        Record.__init__(self, **parameters)
        if not is_traced(self):
            raise_first(self._checks(), "entry")

    def _given(self) -> Values:
        return {n: getattr(self, n) for n in self._links if getattr(self, n) is not None}

    def _free(self) -> tuple[str, ...]:
        return tuple(name for name in self._links if getattr(self, name) is None)

    def _checks(self) -> list[Check]:
        return [self._links[name].check(name, value) for name, value in self._given().items()]

    # What a family defines. `_law` and `_prior` take each parameter's inner value.

    def _support(self) -> tuple[float, float]:
        return -math.inf, math.inf

    def _scaled_links(self, guide: Pilot) -> dict[str, Link]:
        raise NotImplementedError

    def _candidates(self, guide: Pilot) -> Values:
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

    # The fit.

    def _initial(self, init: Any) -> Tree:
        if init is None:
            return None
        if not isinstance(init, Distribution) or init._units() is not None:
            raise ValueError(f"init must be an earlier fit or one prior, not {init!r}")
        if jax.eval_shape(self._parameters_of, init) is None:
            raise ValueError(f"init must be a prior of {type(self).__name__}, not {init!r}")
        return init

    def _model_checks(self, model: Data) -> list[Check]:
        low, high = self._support()
        if low < model._domain[0] or high > model._domain[1]:
            raise ValueError(f"family: {model._outside_domain(type(self).__name__)}")
        return []

    def _terms(self, model: Data, links: dict[str, Link]) -> ParametricTerms:
        width = 1 if has_closed_form(model, self._component) else QUADRATURE_WIDTH
        return ParametricTerms._unchecked(model, width, self, links)

    def _plan(self, data: Data, rows: Rows, seen: Survey, init: Tree, solver: Solver) -> Plan:
        model = data._model()
        checks = self._checks() + self._model_checks(model)
        sample, cells = stand_ins(model, rows, seen, cheap=has_closed_form(model, self._component))
        guide = pilot(model, sample, self._support())
        terms = self._terms(model, self._scaled_links(guide))
        starts = Starts(terms.coordinates(self._candidates(guide)), self._peaks)
        start = None if init is None else terms.coordinates(self._parameters_of(init) or {})
        return Plan(
            terms, Objective(terms, rows, seen.total_weight, cells), sample, starts, start, checks
        )

    def _reading(
        self, terms: ParametricTerms, coordinates: Array, flat: Array, seen: Survey
    ) -> Reading:
        xp, free, links = namespace(), self._free(), terms.links
        at, flats = self._settled(*(dict(zip(free, a, strict=True)) for a in (coordinates, flat)))
        ends = {name: links[name].on_boundary(at[name]) for name in free}
        for name in free:
            # A pinned parameter has no say through its coordinate, yet is identified.
            flats[name] &= ~(ends[name] & xp.isnan(links[name].nearest_boundary(at[name])))
            ends[name] &= ~flats[name]
        boundary, unidentified = (
            Flags(names=free, mask=_stacked([flags[name] for name in free]).astype(bool))
            for flags in (ends, flats)
        )
        # Beside a parameter on its boundary, an unidentified one does not change the prior.
        moot = boundary.mask.any()
        if self._spread in free:
            spread = at[self._spread]
            at[self._spread] = xp.where(moot & flats[self._spread], 0.0, spread)
        inner = terms.inner(_stacked([at[name] for name in free]))
        status = xp.where(unidentified.mask.any() & ~moot, Status.UNIDENTIFIED, Status.OK)
        centred = self._spread in free and self._centre in free
        status = xp.where(
            centred & (seen.units == 1) & (seen.total_weight <= 1), Status.SINGLE_UNIT, status
        )
        parameters = {name: links[name].to_public(inner[name]) for name in self._links}
        return Reading(
            self._prior(**inner), parameters | self._given(), boundary, unidentified, status
        )
