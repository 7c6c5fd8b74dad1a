"""The scaled inverse chi-squared distribution, whose reciprocal is gamma."""

from collections.abc import Iterator
from typing import Any

from .._numerics.arrays import Check
from .._numerics.backend import where, xp
from .._numerics.pytree import Array
from .._special.elementary import exp
from .._special.incomplete import gamma_tails
from .._special.log_gamma import capped
from .base import Distribution
from .gamma import (
    log_coordinate,
    log_unit_gamma_draws,
    magnitude,
    positive,
    positive_support,
    shape_of,
    spread_of,
    unit_gamma,
)
from .law import Component


class ScaledInvChi2(Distribution):
    """θ = df · scale / χ²(df). Each is a number or has shape (N,).

    An infinite `df` puts all mass at `scale`. The mean is infinite up to df = 2, the sd up to 4.

    >>> import ebjax as eb
    >>> print(eb.dist.ScaledInvChi2([2, 4], scale=3).mean().round(3))
    [inf  6.]
    """

    df: Array
    scale: Array

    def __init__(self, df: Any, scale: Any) -> None:
        super().__init__(df=df, scale=scale)

    def _checks(self) -> Iterator[Check]:
        yield Check(~(self.df > 0), "df", "is not positive")
        yield positive("scale", self.scale)

    def _law(self) -> "InverseChi2BySpread":
        return InverseChi2BySpread._unchecked(self.scale, spread_of(self.df / 2))


class InverseChi2BySpread(Component):
    """`scale` over a gamma variable of mean 1 and shape df / 2 = 1 / spread²."""

    scale: Array
    spread: Array

    def _published(self) -> ScaledInvChi2:
        collapsed = self.spread**2 == 0
        df = xp.where(collapsed, xp.inf, 2 / xp.where(collapsed, 1.0, self.spread) ** 2)
        return ScaledInvChi2._unchecked(df, self.scale)

    def _moments(self) -> tuple[Array, Array]:
        dispersion = self.spread**2
        # The rounding of a square root must not make a moment finite at df = 2 or 4.
        has_mean, has_variance = dispersion < 1 - 1e-15, 2 * dispersion < 1 - 1e-15
        mean = self.scale / where(has_mean, 1 - dispersion, 1.0)
        variance = mean**2 * dispersion / where(has_variance, 1 - 2 * dispersion, 1.0)
        return where(has_mean, mean, xp.inf), where(has_variance, variance, xp.inf)

    def _tails(self, t: Array) -> tuple[Array, Array]:
        # θ > t when a gamma variable of mean t is below the scale.
        above, below = gamma_tails(shape_of(self.spread), t, self.scale)
        on_point = (self.spread == 0) & (t == self.scale)
        return where(on_point, 1.0, below), where(on_point, 0.0, above)

    def _support(self) -> tuple[Array, Array]:
        return positive_support(self.scale, self.spread)

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        return self.scale * exp(capped(magnitude(self.spread) * u)), unit_gamma(-u, self.spread)[1]

    def _to_standard(self, theta: Array) -> Array:
        return log_coordinate(theta, self.scale, self.spread)

    def _sample(self, key: Array, n: int) -> Array:
        return self.scale * xp.exp(-log_unit_gamma_draws(key, self.spread, n))
