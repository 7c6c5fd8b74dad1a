"""Each unit's own estimate of θ, and the rough summaries of those that starts are made from."""

import math
from typing import NamedTuple

import jax
import numpy as np

from .._numerics.backend import where, xp
from .._numerics.executor import portable
from .._numerics.pytree import Array, Tree
from .._numerics.staging import fetch
from .._passes.units import Rows, map_lazily, reduce_units
from ..data.base import Data, ScaledData
from ..data.maximum_likelihood import maximum_likelihood
from ..data.normal import NormalData

SPREADS = 24


class UnitEstimates(NamedTuple):
    """Each row's own estimate of θ, its standard error at the pooled estimate, and its share."""

    estimates: Array
    errors: Array
    shares: Array
    bounded: bool  # whether the model keeps estimates within its own domain
    normal: bool  # whether the estimates are normal, with these errors

    def centre(self, spread: Array = 0.0) -> Array:
        """The best linear estimate of the prior's mean, for each value of its sd."""
        spread = xp.asarray(spread)[..., None]
        precisions = (
            self.shares * (self.finest / self.errors) ** 2 / (1 + (spread / self.errors) ** 2)
        )
        # Measured from one of the estimates, equal estimates give their value exactly.
        origin = self.estimates[precisions.reshape(-1, len(self.shares))[0].argmax()]
        return origin + precisions @ (self.estimates - origin) / precisions.sum(axis=-1)

    def centres(self, spreads: Array) -> Array:
        """For each spread, the `centre`; and unless that is the best, the median too."""
        if self.normal:
            return self.centre(spreads)[:, None]
        return xp.stack(xp.broadcast_arrays(self.centre(spreads), self.quantiles(0.5)), axis=1)

    def quantiles(self, levels: Array) -> Array:
        order = xp.argsort(xp.where(self.shares > 0, self.estimates, xp.inf))
        reached = xp.cumsum(self.shares[order])
        return self.estimates[order[xp.searchsorted(reached, levels * reached[-1] * (1 - 1e-9))]]

    @property
    def finest(self) -> Array:
        return xp.where(self.shares > 0, self.errors, xp.inf).min()

    @property
    def noise(self) -> Array:
        """The common standard error that would tell as much about a small prior variance."""
        return self.finest * (self.shares @ ((self.finest / self.errors) ** 2) ** 2) ** -0.25

    def reach(self, origin: Array) -> Array:
        """The distance from `origin` to the furthest estimate, and at least the noise."""
        distances = xp.where(self.shares > 0, xp.abs(self.estimates - origin), 0.0)
        return xp.maximum(distances.max(), self.noise)

    def spreads(self, origin: Array, count: int) -> Array:
        """0, then values of the prior's sd from negligible to beyond the data, in equal ratios."""
        smallest = self.noise / 5
        scale_grid = smallest * (1.5 * self.reach(origin) / smallest) ** xp.linspace(
            0, 1, count - 1
        )
        return xp.concatenate([xp.zeros(1), scale_grid])


@portable
def _located(shared: Tree, block: Rows) -> tuple[Array, Array, Array]:
    model, support = shared
    columns, weights = model._screened(block)
    if isinstance(model, ScaledData):
        position, width = model._locate(*columns)
        estimates, errors = model._from_scale(position), width
    else:
        estimates, errors = jax.vmap(lambda *row: maximum_likelihood(model, support, *row))(
            *columns
        )
    usable = (weights > 0) & xp.isfinite(estimates) & (errors > 0) & (errors < xp.inf)
    return where(usable, estimates, 0.0), where(usable, errors, 1e300), weights * usable


def located(model: Data, rows: Rows, support: tuple[Array, Array]) -> tuple[Array, Array, Array]:
    """Each row's estimate of θ, its error on the model's scale, and its weight, where it lies."""
    ends = tuple(xp.asarray(end, float) for end in support)
    return map_lazily(_located, (model, ends), rows, 1 if isinstance(model, ScaledData) else 256)


def unit_estimates(model: Data, rows: Rows, support: tuple[Array, Array]) -> UnitEstimates:
    """For few rows."""
    estimates, errors, weights = fetch(located(model, rows, support))
    found = UnitEstimates(
        estimates,
        errors,
        weights / weights.sum(),
        model._domain[0] > -math.inf,
        model._is(NormalData),
    )
    if not isinstance(model, ScaledData):
        return found
    slope = model._slope(found.centre())
    return found._replace(errors=xp.where((weights > 0) & (slope > 0), errors * slope, errors))


class Pooled(NamedTuple):
    """Sums over all the `located` rows, with precisions r relative to that of the `finest`."""

    finest: Array
    weight: Array
    units: Array
    precision: Array  # Σ w r
    estimates: Array  # Σ w r θ
    squares: Array  # Σ w r²

    @classmethod
    def of(cls, rows: tuple[Array, Array, Array]) -> "Pooled":
        return reduce_units(_pooled, _both_pooled, rows)


def _pooled(rows: tuple[Array, Array, Array]) -> Pooled:
    estimates, errors, weights = rows
    finest = errors.min()
    relative = (finest / errors) ** 2
    terms = (
        weights,
        1.0 * (weights > 0),
        *(weights * relative * a for a in (1.0, estimates, relative)),
    )
    return Pooled(finest, *(term.sum() for term in terms))


def _both_pooled(*parts: Pooled) -> Pooled:
    finest = min(part.finest for part in parts)
    scaled = [(finest / part.finest) ** np.array([0, 0, 2, 2, 4]) * part[1:] for part in parts]
    return Pooled(finest, *np.sum(scaled, axis=0))
