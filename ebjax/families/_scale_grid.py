"""A spike and a grid of ever wider components, at any mode."""

import math
import operator
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from .._numerics.backend import constant, is_eager, where, xp
from .._numerics.derivatives import with_slope
from .._numerics.executor import portable
from .._numerics.pytree import Array, Tree
from .._passes.units import Rows, fold_units, reduce_units
from .._reduction.estimates import Pooled, located
from .._special.elementary import exp
from ..data.base import FAR_SDS, Data, ScaledData
from ..dist import Mixture, Normal, Uniform
from ._weights import ComponentLikelihood, ModelComponents

MAX_SCALES = 255
_TRACED_SCALES = 31


class Extent(NamedTuple):
    """What sets the default scales: the finest unit, and the boldest one on each side."""

    finest: Array
    estimates: Array
    errors: Array

    @classmethod
    def of(cls, model: Data, rows: Rows, centre: Array) -> "Extent":
        units, slope = located(model, rows, model._domain), 1.0
        if isinstance(model, ScaledData) and model._domain[0] > -math.inf:
            pooled = Pooled.of(units)
            slope = model._slope(pooled.estimates / pooled.precision)
            slope = xp.where(slope > 0, slope, 1.0)
        finest, _, estimates, errors = reduce_units(_boldest, _bolder, units, centre, slope)
        return cls(finest, estimates, xp.minimum(errors, 1e100 * finest))


def _boldest(units: Tree, centre: Array, slope: Array) -> Tree:
    estimates, errors, weights = units
    errors, distance = errors * xp.where(weights > 0, slope, 1.0), estimates - centre
    size = xp.abs(distance)
    excess = xp.sqrt(xp.maximum(size - errors, 0.0)) * xp.sqrt(size + errors)
    signed = xp.sign(distance) * (excess + 1e-9 * size * (weights > 0))
    signed = signed if is_eager() else jax.lax.stop_gradient(signed)
    # Masks, since an index into sharded rows would gather them.
    masks = [xp.arange(len(signed)) == end for end in (signed.argmin(), signed.argmax())]
    picked = (
        xp.stack([xp.where(m, a, 0.0).sum() for m in masks]) for a in (signed, estimates, errors)
    )
    return errors.min(), *picked


def _bolder(a: Tree, b: Tree) -> Tree:
    second = np.array([-1, 1]) * (b[1] - a[1]) > 0
    return min(a[0], b[0]), *np.where(second, b[1:], a[1:])


class ScaleGrid(ModelComponents):
    """Scales are given, or fall from twice the largest effect to a tenth of the finest error.

    That is ashr's rule. Their `count` is static: spare ones are out of use, and too few
    stretch their ratio of √2.
    """

    _static = ("count",)
    loc: Array | None  # None if it is estimated
    scales: Array | None
    extent: Extent | None
    count: int
    shown: Array | None  # the components that the prior lists

    _likelihood: ClassVar[type["_Centred"]]
    widths: ClassVar[float]  # how many of its scales a component reaches
    movable = property(lambda self: self.loc is None)
    _portable = property(lambda self: self._likelihood._unchecked(self.model, None)._portable)

    def octaves(self, loc: Array) -> tuple[Array, Array]:
        """The number that the scales span, and the smallest."""
        finest, estimates, errors = self.extent  # type: ignore[misc]
        if not isinstance(self.model, ScaledData):
            finest = 2 ** xp.round(xp.log2(finest))
        excess = ((estimates - loc) / finest) ** 2 - (errors / finest) ** 2
        octaves = xp.log2(400 * xp.where(excess > 0.16, excess, 0.16).max()) / 2
        # A custom likelihood's peaks have no derivative, so its scales move only in jumps.
        return octaves if isinstance(self.model, ScaledData) else xp.ceil(octaves), finest / 10

    def sized_for(self, ends: Array) -> tuple["ScaleGrid", Array]:
        """With enough scales for any mode between `ends`, and whether they are too few."""
        if self.scales is not None:
            return self, xp.asarray(False)
        octaves = xp.maximum(self.octaves(ends[0])[0], self.octaves(ends[-1])[0])
        # With the spike, an eager grid has a multiple of 8, so that few sizes are compiled.
        count = min(math.ceil(2 * octaves + 1) | 7, MAX_SCALES) if is_eager() else _TRACED_SCALES
        return self._replace(count=count), octaves > 2 * count

    def _arranged(self, scales: Array, live: Array, loc: Array) -> tuple[Tree, int]:
        """The components from increasing positive `scales`, and the index of the spike."""
        raise NotImplementedError

    def at(self, place: Array) -> tuple["_Centred", Tree, int]:
        loc = xp.ones(()) * (place if self.loc is None else self.loc)
        if self.scales is not None:
            scales, live = xp.sort(self.scales), xp.ones(len(self.scales), bool)
        else:
            (octaves, smallest), below = self.octaves(loc), xp.arange(self.count - 1, -1, -1)
            step = xp.maximum(0.5, octaves / (self.count - 1))
            scales, live = (
                smallest * 2 ** (octaves - step * below),
                step * (below - 1) < octaves - 1e-9,
            )
        return self._likelihood._unchecked(self.model, loc), *self._arranged(scales, live, loc)

    def results(self, place: Array, weights: Array) -> Tree:
        likelihood, (values, _), null = self.at(place)
        shown = slice(None) if self.shown is None else self.shown.astype(int)
        prior = Mixture._unchecked(weights[shown], likelihood.published(values[shown]))
        return prior, {"loc": likelihood.loc, "pi0": weights[null]}

    def slope(self, rows: Rows, loc: Array, weights: Array) -> Array:
        """Of the log-likelihood in `loc`. At optimal weights it is that of its profile too."""
        shared, width = (self, xp.asarray(loc), weights), 2 * len(weights)
        options: Any = {"merge": operator.add, "width": width, "keep": False, "in_cache": True}
        return fold_units(_add_slope, shared, xp.zeros(()), rows, **options)[0]


@portable
def _add_slope(shared: Tree, total: Array, block: Rows) -> tuple[Array, None]:
    scale_grid, loc, weights = shared

    def log_likelihood(loc: Array) -> Array:
        likelihood, (values, _), _ = scale_grid.at(loc)
        counts, logs = likelihood((values, weights > 0), block)
        density = exp(logs - constant(logs).max(axis=1)[:, None]) @ weights
        return counts @ where(counts > 0, xp.log(density), 0.0)

    return total + with_slope(log_likelihood, loc)[1], None


class _Centred(ComponentLikelihood):
    loc: Array

    def published(self, values: Array) -> Any:
        return self.component(values)


class _Normals(_Centred):
    kind = Normal

    def component(self, value: Array) -> Normal:
        return Normal._unchecked(self.loc, value)


class _Uniforms(_Centred):
    kind = Uniform

    def component(self, value: Array) -> Uniform:
        """The ends are left unordered, so that what depends on the shared one is computed once."""
        (low, high), end = self.model._domain, self.loc + value
        end = xp.where(end < low, low, xp.where(end > high, high, end))
        return Uniform._unchecked(self.loc, end)

    def published(self, values: Array) -> Uniform:
        end, left = self.component(values).high, values < 0
        return Uniform._unchecked(xp.where(left, end, self.loc), xp.where(left, self.loc, end))


class NormalScales(ScaleGrid):
    _likelihood, widths = _Normals, FAR_SDS

    def _arranged(self, scales: Array, live: Array, loc: Array) -> tuple[Tree, int]:
        return (xp.append(0.0, scales), xp.append(True, live)), 0


class UniformScales(ScaleGrid):
    _likelihood, widths = _Uniforms, 1.0

    def _arranged(self, scales: Array, live: Array, loc: Array) -> tuple[Tree, int]:
        # Once a uniform reaches the end of the range, wider ones would repeat it.
        previous = xp.append(0.0, scales * live)[:-1]
        left, right = (live & (previous < abs(end - loc)) for end in self.model._domain)
        values = xp.concatenate([-scales[::-1], xp.zeros(1), scales])
        return (values, xp.concatenate([left[::-1], xp.ones(1, bool), right])), len(scales)
