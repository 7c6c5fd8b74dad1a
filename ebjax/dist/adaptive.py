"""A mixture of conjugate distributions that moves with a unit's precision and covariates."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .._numerics.arrays import Check, as_array
from .._numerics.backend import where, xp
from .._numerics.broadcasting import dot, joined, total
from .._numerics.pytree import Array, Record, Tree
from .._special.elementary import log
from .base import Distribution, finite
from .conjugate import Conjugate
from .law import Law
from .mixture_law import Group, MixtureLaw


class Trend(Record):
    """A location and a log scale, linear in a unit's log standard error and then its covariates."""

    centre: Array  # of those features among the fitted units
    below: Array  # how far they reach from it
    above: Array
    spread: Array  # their sds
    loc: Array
    scale: Array
    covariance: Array  # of the estimate `loc`
    origin: Array  # the point about which the scale acts

    def moved(self, features: Array, centres: Array, sds: Array) -> tuple[Array, Array]:
        """Beyond the fitted range the trend stops, and what it might have added becomes doubt."""
        unknown = xp.isnan(features)
        offsets = where(unknown, self.centre, features) - self.centre
        inside, span = xp.clip(offsets, self.below, self.above), self.above - self.below
        skipped = self.loc * xp.clip(offsets - inside, -span, span)
        # An unknown feature is averaged over, as if it were normal.
        shift, growth = unknown * self.spread * self.loc, unknown * self.spread * self.scale
        doubt = total(inside * dot(inside, self.covariance) + skipped * skipped + shift * shift)
        scale = xp.exp(total(inside * self.scale + growth * growth))
        centres = self.origin + dot(self.loc, inside) + scale * (centres - self.origin)
        return centres, xp.sqrt((scale * sds) ** 2 + doubt)


class Trended(Distribution):
    """The prior of `families.Adaptive` where θ depends on a unit's precision or covariates.

    A posterior takes the standard error from its data. After `given_se`, the other methods
    describe the units of one standard error. Before, they give a rough average over all units.
    """

    conjugate: Conjugate
    base: Any  # a mixture of normals: the components' centres and sds on the link scale
    trend: Trend
    covariates: Array | None
    se: Array | None

    def given_se(self, se: Any) -> "Trended":
        """The prior of units with standard error `se`, a number or of shape (N,).

        That is 1 / √exposure or 1 / √trials for counts, and √(2 / df) for variances.
        """
        given = self._replace(se=as_array("se", se, boolean=False))
        given._units()
        given._raise_if_invalid()
        return given

    def _with_covariates(self, covariates: Array) -> "Trended":
        return self._replace(covariates=covariates)

    def _without_se_trend(self) -> "Trended":
        return self._replace(se=math.e ** self.trend.centre[0])

    def _with_core(self, change: Callable[[Any], Any]) -> Distribution:
        return self._replace(base=change(self.base))

    def _checks(self) -> Iterator[Check]:
        yield from self.base._checks()
        yield from (finite(name, getattr(self.trend, name)) for name in Trend._fields)
        if self.se is not None:
            yield Check(~(self.se >= 0), "se", "is negative or missing")

    def _ranks(self) -> list[tuple[str, int]]:
        shared = [("trend", xp.ndim(leaf)) for leaf in jax.tree.leaves(self.trend)]
        own = [("covariates", 1)] * (self.covariates is not None)
        return self.base._ranks() + shared + own + [("se", 0)] * (self.se is not None)

    def _law(self) -> Law:
        return self._law_at(xp.nan if self.se is None else self.se)

    def _law_for(self, model: Any, row: Tree, informative: Array) -> Law:
        if self.se is not None or not hasattr(model, "_locate"):
            return self._law()
        return self._law_at(where(informative, model._locate(*row)[1], xp.nan))

    def _law_at(self, se: Array) -> Law:
        covariates = [] if self.covariates is None else [self.covariates]
        known = log(xp.clip(where(xp.isnan(se), 1.0, se), 1e-300, 1e300))
        features = joined([where(xp.isnan(se), xp.nan, known), *covariates])
        parts, weights = self.base.components, self.base.weights
        components = self.conjugate.at(*self.trend.moved(features, parts.loc, parts.scale))
        return MixtureLaw._unchecked((Group(weights / weights.sum(axis=0), components),))

    def _shown(self) -> dict[str, Any]:
        return {"components": self.conjugate.name, "loc": self.trend.loc, "scale": self.trend.scale}
