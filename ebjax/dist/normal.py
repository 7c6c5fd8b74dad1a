"""The normal distribution."""

from collections.abc import Iterator
from typing import Any

from .._numerics.arrays import Check
from .._numerics.backend import where, xp
from .._numerics.pytree import Array
from .._special.elementary import LOG_2PI, normal_quantile
from .._special.gaussian import UNDERFLOW, magnitude, normal_tails
from .base import Distribution, finite
from .law import Component


class LocatedAndScaled(Distribution):
    loc: Array
    scale: Array  # as a component, of either sign

    def __init__(self, loc: Any, scale: Any) -> None:
        super().__init__(loc=loc, scale=scale)

    def _checks(self) -> Iterator[Check]:
        yield finite("loc", self.loc)
        yield finite("scale", self.scale)
        yield Check(self.scale < 0, "scale", "is negative")


class Normal(LocatedAndScaled, Component):
    """Mean `loc` and standard deviation `scale`, each a number or of shape (N,).

    Scale 0 puts all mass at `loc`.

    >>> import ebjax as eb
    >>> print(eb.dist.Normal(1, 2).quantile(0.975).round(2))
    4.92
    """

    _is_normal = True

    def _moments(self) -> tuple[Array, Array]:
        return self.loc, self.scale * self.scale

    def _tails(self, t: Array) -> tuple[Array, Array]:
        offset, sd = t - self.loc, magnitude(self.scale)
        near = xp.abs(offset) < UNDERFLOW * sd
        z = where(near, offset, 0.0) * (1 / where(sd == 0, 1.0, sd))
        return normal_tails(where(near, z, where(offset < 0, -UNDERFLOW, UNDERFLOW)))

    def _support(self) -> tuple[Array, Array]:
        point = self.scale == 0
        return where(point, self.loc, -xp.inf), where(point, self.loc, xp.inf)

    def _quantile(self, q: Array) -> Array:
        inside = (q > 0) & (q < 1)
        z = normal_quantile(where(inside, q, 0.5))
        end = where(q > 0, *self._support()[::-1])
        return where(inside, self.loc + magnitude(self.scale) * z, end)

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        return self.loc + self.scale * u, -0.5 * (u * u + LOG_2PI)

    def _to_standard(self, theta: Array) -> Array:
        return (theta - self.loc) / where(self.scale == 0, 1.0, self.scale)
