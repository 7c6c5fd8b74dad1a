"""Each sampling model's conjugate distributions, by a centre and an sd on a link scale.

The centre is the link of the mean. The sd is θ's own times the link's slope there, so for a
positive θ it is the coefficient of variation. Any centre and sd give a distribution.
"""

import math
from typing import Any, ClassVar

from .._numerics.backend import xp
from .._numerics.pytree import Array, Record
from .beta import BetaByMean
from .gamma import GammaByMean
from .inverse_chi2 import InverseChi2BySpread
from .normal import Normal


class Conjugate(Record):
    """Normal distributions, with the identity link. Subclasses give the others."""

    name: ClassVar[str] = "normal"
    domain: ClassVar[tuple[float, float]] = -math.inf, math.inf
    # The coefficient of θ² in the model's variance function (Morris's v₂).
    curvature: ClassVar[float] = 0.0

    @property
    def bounded(self) -> bool:
        return self.domain[0] == 0

    def link(self, mean: Array) -> Array:
        return mean

    def mean(self, centre: Array) -> Array:
        return centre

    def slope(self, mean: Array) -> Array:
        """The derivative of the mean by the centre."""
        return 1.0

    def skew(self, centre: Array) -> Array:
        """The derivative of the log of `slope` by the centre."""
        return self.bounded * (1 + 2 * min(self.curvature, 0.0) * self.mean(centre))

    def stretch(self, mean: Array) -> Array:
        """The derivative of the centre along the model's variance-stabilised scale."""
        return 1.0

    def inside(self, mean: Array, error: Array) -> Array:
        """No nearer to an end than half an event is, in counts of this stabilised `error`."""
        return mean

    def at(self, centre: Array, sd: Array) -> Any:
        return Normal._unchecked(centre, sd)


class _Gamma(Conjugate):
    name, domain = "gamma", (0.0, math.inf)

    def link(self, mean: Array) -> Array:
        return xp.log(mean)

    def mean(self, centre: Array) -> Array:
        return xp.exp(xp.clip(centre, -600.0, 600.0))

    def slope(self, mean: Array) -> Array:
        return mean

    def stretch(self, mean: Array) -> Array:
        return self.slope(mean) ** -0.5

    def inside(self, mean: Array, error: Array) -> Array:
        return xp.maximum(mean, error * error / 2)

    def at(self, centre: Array, sd: Array) -> Any:
        return GammaByMean._unchecked(self.mean(centre), sd)


class _Beta(_Gamma):
    name, domain, curvature = "beta", (0.0, 1.0), -1.0

    def link(self, mean: Array) -> Array:
        return xp.log(mean / (1 - mean))

    def mean(self, centre: Array) -> Array:
        """It never rounds to 1."""
        return 1 / (1 + _Gamma().mean(-xp.minimum(centre, 36.0)))

    def slope(self, mean: Array) -> Array:
        return mean * (1 - mean)

    def inside(self, mean: Array, error: Array) -> Array:
        least = 0.5 / (1 + error**-2)
        return xp.clip(mean, least, 1 - least)

    def at(self, centre: Array, sd: Array) -> Any:
        mean, complement = self.mean(centre), self.mean(-centre)
        # The variance is a share of mean · complement, which a beta can only approach.
        share = sd * xp.sqrt(mean * complement)
        spread = share / xp.sqrt(xp.maximum(1 - share * share, 0.1))
        return BetaByMean._unchecked(mean, complement, spread)


class _InverseChi2(_Gamma):
    name, curvature = "scaled_inv_chi2", 1.0
    stretch, inside = Conjugate.stretch, Conjugate.inside

    def at(self, centre: Array, sd: Array) -> Any:
        """df = 4 + 2 / sd², so every posterior has a variance. Rounding must not reach 4."""
        spread = sd / xp.sqrt(1 + 2.001 * sd * sd)
        return InverseChi2BySpread._unchecked(self.mean(centre) * (1 - spread * spread), spread)


CONJUGATES = {kind.name: kind() for kind in (Conjugate, _Gamma, _Beta, _InverseChi2)}


def published(conjugate: Conjugate, centres: Array, sds: Array) -> Any:
    """Public components, stacked on the last axis."""
    components = conjugate.at(centres, sds)
    return components if isinstance(components, Normal) else components._published()
