"""Adaptive shrinkage: a spike and a ladder of ever wider components, all with one mode."""

import math
import operator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_array, as_number, passes, raise_first
from .._numerics.pytree import Array, Record, Tree
from .._numerics.special import exp
from .._numerics.staging import fetch, is_eager, is_traced, namespace
from .._numerics.units import MANY_ROWS, Rows, fold_units, resident
from ..data.base import Data
from ..dist import Distribution, Mixture, Normal, Uniform
from ..solvers import Newton, driver, profile
from ..solvers.mixture import MixtureSolver
from ..solvers.status import Status
from .base import Estimate
from .grid import moved_to
from .links import Location, Scale
from .pilot import Pilot, pilot, stand_ins
from .survey import survey
from .weights import ComponentLikelihood, MixtureFamily, Weighing

_TRACED_RUNGS, _MAX_RUNGS = 31, 255
_MODE_LEVELS = 1e-9, 0.02, 0.07, 0.15, 0.25, 0.34, 0.42, 0.5, 0.58, 0.66, 0.75, 0.85, 0.93, 0.98, 1


class _Extent(NamedTuple):
    """What sets the default scales: the finest unit, and the boldest one on each side."""

    finest: Array
    estimates: Array
    errors: Array

    @classmethod
    def of(cls, units: Pilot, loc: Array) -> "_Extent":
        xp = namespace()
        distance = units.estimates - loc
        size = xp.abs(distance)
        excess = xp.sqrt(xp.maximum(size - units.errors, 0.0)) * xp.sqrt(size + units.errors)
        signed = xp.sign(distance) * (excess + 1e-9 * size * (units.shares > 0))
        chosen = xp.stack([signed.argmin(), signed.argmax()])
        return cls(units.finest, units.estimates[chosen], units.errors[chosen])

    def octaves(self, loc: Array) -> Array:
        """From a tenth of the finest error to twice the largest effect: ashr's range."""
        xp = namespace()
        excess = ((self.estimates - loc) / self.finest) ** 2 - (self.errors / self.finest) ** 2
        return xp.log2(400 * xp.where(excess > 0.16, excess, 0.16).max()) / 2


class _Centred(ComponentLikelihood):
    loc: Array

    def published(self, values: Array) -> Any:
        return self.component(values)


class _Normals(_Centred):
    def component(self, value: Array) -> Normal:
        return Normal._unchecked(self.loc, value)


class _Uniforms(_Centred):
    def component(self, value: Array) -> Uniform:
        """The ends are left unordered, so that what depends on the shared one is computed once."""
        xp, (low, high), end = namespace(), self.model._domain, self.loc + value
        return Uniform._unchecked(
            self.loc, xp.where(end < low, low, xp.where(end > high, high, end))
        )

    def published(self, values: Array) -> Uniform:
        xp, end = namespace(), self.component(values).high
        return Uniform._unchecked(
            xp.where(values < 0, end, self.loc), xp.where(values < 0, self.loc, end)
        )


class _AroundMode(MixtureFamily):
    loc: Array | None
    scales: Array | None  # positive ones, if they were concrete
    extra_nulls: Array | None

    _likelihood: ClassVar[type[_Centred]]
    _rungs_per_octave = 2

    def __init__(self, *, loc: Any, scales: Any = None, null_weight: Any = 1) -> None:
        loc = None if loc is None else as_number("loc", loc)
        weight = as_number("null_weight", null_weight)
        if scales is not None:
            scales = as_array("scales", scales, boolean=False)
            if scales.ndim != 1 or not 1 <= len(scales) <= _MAX_RUNGS:
                raise ValueError(
                    f"scales has shape {scales.shape}; it needs from 1 to {_MAX_RUNGS} values"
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

    def _arranged(self, scales: Array, live: Array, loc: Array, model: Data) -> tuple[Tree, int]:
        """The components from increasing positive `scales`, and the place of the spike."""
        raise NotImplementedError

    def _ladder(self, extent: Any, rungs: int, loc: Array) -> tuple[Array, Array]:
        """Increasing scales, and which are in use. Too few rungs stretch their ratio."""
        xp = namespace()
        if self.scales is not None:
            return xp.sort(self.scales), xp.ones(len(self.scales), bool)
        octaves, below = extent.octaves(loc), xp.arange(rungs - 1, -1, -1)
        step = xp.maximum(1 / self._rungs_per_octave, octaves / (rungs - 1))
        return extent.finest / 10 * 2 ** (octaves - step * below), step * (
            below - 1
        ) < octaves - 1e-9

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: MixtureSolver) -> Estimate:
        xp, (family, init, tol) = namespace(), fetch((self, init, tol))
        model, rows = data._model(), resident(data._rows())
        checks = family._checks() + family._model_checks(model)
        seen = survey(data, rows)
        weighing = Weighing(model, rows, seen, solver, tol, ~seen.invalid & passes(checks))
        loc, extent, rungs, coarse = family.loc, None, 0, xp.asarray(False)
        if loc is None:
            sample = stand_ins(model, rows, seen)[0]
            places = pilot(model, sample, model._domain).quantiles(xp.asarray(_MODE_LEVELS))
        else:
            places = loc[None]
        if family.scales is None:
            extent = _Extent.of(pilot(model, rows, model._domain), places[len(places) // 2])
            octaves = xp.maximum(extent.octaves(places[0]), extent.octaves(places[-1]))
            rungs = _TRACED_RUNGS * self._rungs_per_octave // 2
            if is_eager():  # With the spike, a multiple of 8.
                rungs = min(math.ceil(octaves * self._rungs_per_octave + 1) | 7, _MAX_RUNGS)
            coarse = octaves > 2 * rungs
        around = _Placing(family, extent, rungs, model)

        if loc is None:
            search = weighing._replace(rows=sample, solver=Newton(), tol=xp.asarray(1e-9))
            loc, bend = profile.scan(lambda at: around.profile(search, at, None)[:2], places)
            aim = tol / 2 if rows.size >= MANY_ROWS else xp.minimum(tol / 2, 1e-14)
            blank = driver.failure(Status.INVALID_INPUT, len(around.at(loc)[1][0]))
            exact = weighing._replace(tol=tol / 2)
            loc, gap, outcome = profile.polish(
                lambda at: around.profile(exact, at, init), loc, bend, aim, blank
            )
            settled = gap <= tol / 2
            outcome = outcome._replace(
                converged=outcome.converged & settled,
                status=xp.where(outcome.converged & ~settled, Status.STALLED, outcome.status),
            )
        else:
            outcome = around.solve(weighing, loc, init)

        likelihood, (values, live), null = around.at(loc)
        weights, pi0 = outcome.weights, outcome.weights[null]
        if family.extra_nulls is not None:
            penalty = xp.where(family.extra_nulls > 0, family.extra_nulls * xp.log(pi0), 0.0)
            outcome = outcome._replace(log_likelihood=outcome.log_likelihood - penalty)
        if is_eager():
            values, weights = values[live], weights[live]
        prior = Mixture._unchecked(weights, likelihood.published(values))
        # Wide components reach every unit, so a low density says nothing about the ladder.
        outcome = outcome._replace(lowest=outcome.lowest if family.scales is not None else 0.0)
        return weighing.estimate(outcome, prior, coarse, loc=loc, pi0=pi0)

    def _model_checks(self, model: Data) -> list[Check]:
        return [] if self.loc is None else [model._unsuitable(self.loc, "loc")]


class _Placing(Record):
    """A family's components at any mode."""

    _static = ("rungs",)
    family: _AroundMode
    extent: _Extent | None
    rungs: int
    model: Data

    def __init__(self, *fields: Any) -> None:
        super().__init__(**dict(zip(self._fields, fields, strict=True)))

    def at(self, loc: Array) -> tuple[_Centred, Tree, int]:
        family = self.family
        ladder = family._ladder(self.extent, self.rungs, loc)
        likelihood = family._likelihood._unchecked(self.model, namespace().asarray(loc))
        return likelihood, *family._arranged(*ladder, loc, self.model)

    def solve(self, weighing: Weighing, loc: Array, init: Tree) -> driver.Outcome:
        likelihood, (values, live), null = self.at(loc)
        if isinstance(init, Distribution):
            init = moved_to(values, *self.family._masses(init))  # type: ignore[misc]
        elif init is not None and is_eager() and init.shape == (live.sum(),):
            init = moved_to(values, values[live], init)
        return weighing.solve(likelihood, (values, live), init, null, self.family.extra_nulls)

    def profile(self, weighing: Weighing, loc: Array, init: Tree) -> tuple[Array, Array, Tree]:
        """At optimal weights, the slope in `loc` is that with the weights held."""
        xp, outcome = namespace(), self.solve(weighing, loc, init)
        shared, width = (self, xp.asarray(loc), outcome.weights), 2 * len(outcome.weights)
        slope, _ = fold_units(
            _add_slope,
            shared,
            xp.zeros(()),
            weighing.rows,
            merge=operator.add,
            width=width,
            keep=False,
            in_cache=True,
        )
        total = weighing.seen.total_weight
        return outcome.log_likelihood / total, slope / total, outcome


def _add_slope(shared: Tree, total: Array, block: Rows) -> tuple[Array, None]:
    around, loc, weights = shared

    def log_likelihood(loc: Array) -> Array:
        likelihood, (values, _), _ = around.at(loc)
        counts, logs = likelihood((values, weights > 0), block)
        shift = jax.lax.stop_gradient(logs).max(axis=1)
        density = exp(logs - shift[:, None]) @ weights
        return counts @ jnp.where(counts > 0, jnp.log(density), 0.0)

    return total + jax.jvp(log_likelihood, (loc,), (jnp.ones(()),))[1], None


class ScaleMixture(_AroundMode):
    """A spike at `loc` plus normals around it, of sds `scales` (adaptive shrinkage).

    `loc` has no default: pass `loc=0` for effects, or `loc=None` to estimate it. The default scales
    run in equal ratios from a tenth of the smallest standard error to twice the largest effect. A
    `null_weight` above 1 adds (null_weight − 1) · log(the spike's weight) to the objective; ashr
    uses 10. The fitted prior is a `Mixture` of normals, the first of which is the spike.
    """

    _likelihood = _Normals

    def _model_checks(self, model: Data) -> list[Check]:
        if model._domain != (-math.inf, math.inf):
            raise ValueError(f"family: {model._outside_domain('ScaleMixture')}")
        return []

    def _arranged(self, scales: Array, live: Array, loc: Array, model: Data) -> tuple[Tree, int]:
        xp = namespace()
        return (xp.append(0.0, scales), xp.append(True, live)), 0

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        if isinstance(prior, Mixture) and isinstance(prior.components, Normal):
            return prior.components.scale + 0 * prior.weights, prior.weights
        return None


class Unimodal(_AroundMode):
    """A spike at `loc` plus uniforms from it to either side: nearly any prior with that mode.

    The arguments are those of `ScaleMixture`, with `scales` as the uniforms' widths. For counts and
    variances they are cut at the ends of θ's range. The fitted prior is a `Mixture` of uniforms,
    from the widest on the left, through the spike, to the widest on the right.
    """

    _likelihood = _Uniforms

    def _arranged(self, scales: Array, live: Array, loc: Array, model: Data) -> tuple[Tree, int]:
        xp = namespace()
        # Once a uniform reaches the end of the range, wider ones would repeat it.
        previous = xp.append(0.0, scales * live)[:-1]
        left, right = (live & (previous < abs(end - loc)) for end in model._domain)
        values = xp.concatenate([-scales[::-1], xp.zeros(1), scales])
        return (values, xp.concatenate([left[::-1], xp.ones(1, bool), right])), len(scales)

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        if isinstance(prior, Mixture) and isinstance(parts := prior.components, Uniform):
            return parts.low + parts.high - 2 * parts.low.max() + 0 * prior.weights, prior.weights
        return None
