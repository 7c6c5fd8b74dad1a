"""The uniform distribution."""

from collections.abc import Iterator
from typing import Any

from .._numerics.arrays import Check
from .._numerics.backend import where, xp
from .._numerics.pytree import Array
from .base import Distribution, finite
from .law import Component


class Uniform(Distribution, Component):
    """Constant density from `low` to `high`, each a number or of shape (N,).

    Equal ends put all mass at that point.

    >>> import ebjax as eb
    >>> print(eb.dist.Uniform(1, 5).quantile(0.25))
    2.0
    """

    _standard_range = (0.0, 1.0)
    # As a component, it takes its ends in either order.
    low: Array
    high: Array

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__(low=low, high=high)

    def _checks(self) -> Iterator[Check]:
        yield finite("low", self.low)
        yield finite("high", self.high)
        yield Check(self.low > self.high, "low", "is above high")

    def _moments(self) -> tuple[Array, Array]:
        width = self.high - self.low
        return self.low + 0.5 * width, width * width / 12

    def _tails(self, t: Array) -> tuple[Array, Array]:
        low, high = self._support()
        inside, width = (low <= t) & (t < high), where(low == high, 1.0, high - low)
        cut = where(inside, t, low)
        return step_outside(inside, t < low, (cut - low) / width, (high - cut) / width)

    def _support(self) -> tuple[Array, Array]:
        ordered = self.low <= self.high
        return where(ordered, self.low, self.high), where(ordered, self.high, self.low)

    def _quantile(self, q: Array) -> Array:
        low, high = self._support()
        return where(q > 0.5, high - (1 - q) * (high - low), low + q * (high - low))

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        return self.low + (self.high - self.low) * u, xp.zeros_like(u)

    def _to_standard(self, theta: Array) -> Array:
        width = where(self.low == self.high, 1.0, self.high - self.low)
        return clamp((theta - self.low) / width, 0.0, 1.0)


def clamp(x: Array, low: Array, high: Array) -> Array:
    """`clip`, with the whole derivative of x at a tie."""
    return where(x < low, low, where(x > high, high, x))


def step_outside(inside: Array, under: Array, below: Array, above: Array) -> tuple[Array, Array]:
    """The tails `below` and `above` inside a support, and those of a step `under` or over it."""
    return (
        where(inside, below, where(under, 0.0, 1.0)),
        where(inside, above, where(under, 1.0, 0.0)),
    )
