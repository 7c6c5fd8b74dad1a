"""How a parameter is searched: an unconstrained coordinate, scaled to the data.

A link maps the coordinate to the `inner` value that a component takes. That map is even or odd
about each boundary, so the likelihood is smooth through it.
"""

import math

from .._numerics.arrays import Check
from .._numerics.backend import xp
from .._numerics.pytree import Array, Record, Tree


class Link(Record):
    """`origin` and `unit` come from the data."""

    origin: Array
    unit: Array

    def __init__(self, origin: Array = 0.0, unit: Array = 1.0) -> None:
        super().__init__(origin=xp.asarray(origin, float), unit=xp.asarray(unit, float))

    @staticmethod
    def check(name: str, value: Array) -> Check:
        raise NotImplementedError

    def inner(self, coordinate: Array) -> Tree:
        raise NotImplementedError

    def coordinate(self, value: Array) -> Array:
        """From the parameter as users give it."""
        raise NotImplementedError

    def from_public(self, value: Array) -> Tree:
        return value

    def to_public(self, inner: Tree) -> Array:
        return inner

    def nearest_boundary(self, coordinate: Array) -> Array:
        return math.nan * coordinate

    @property
    def pinned(self) -> Array:
        """Whether the data leave the parameter one value, at the end of its range."""
        return xp.asarray(False)

    # With covariates, the parameter's natural link is linear in a predictor.

    @property
    def stretch(self) -> Array:
        return 1.0

    def natural(self, predictor: Array) -> Array:
        raise NotImplementedError

    def from_natural(self, natural: Array) -> Tree:
        return self.from_public(xp.exp(natural))

    def predictor(self, value: Array) -> Array:
        """From the parameter as users give it, and near a boundary in place of on it."""
        return self.coordinate(value)


class Location(Link):
    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~(abs(value) < math.inf), name, "is not finite")

    def inner(self, coordinate: Array) -> Array:
        return self.origin + self.unit * coordinate

    def coordinate(self, value: Array) -> Array:
        return (value - self.origin) / self.unit

    stretch = property(lambda self: self.unit)

    def natural(self, predictor: Array) -> Array:
        return self.inner(predictor)

    def from_natural(self, natural: Array) -> Array:
        return natural


class Positive(Link):
    """An origin of 0, from counts that are all 0, pins the parameter there."""

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~((value > 0) & (value < math.inf)), name, "is not a finite number > 0")

    def inner(self, coordinate: Array) -> Array:
        return self.origin * xp.exp(coordinate)

    def coordinate(self, value: Array) -> Array:
        return xp.where(self.origin > 0, xp.log(value / self.origin), 0.0)

    pinned = property(lambda self: self.origin == 0)

    def natural(self, predictor: Array) -> Array:
        return xp.log(self.origin) + predictor


class Proportion(Link):
    """The inner value is p and 1 − p. An origin of 0 or 1 pins the parameter there."""

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~((value > 0) & (value < 1)), name, "is not strictly between 0 and 1")

    def inner(self, coordinate: Array) -> tuple[Array, Array]:
        raised, rest = self.origin * xp.exp(coordinate), 1 - self.origin
        return raised / (raised + rest), rest / (raised + rest)

    def coordinate(self, value: Array) -> Array:
        odds_ratio = value / (1 - value) * (1 - self.origin) / self.origin
        return xp.where(self.pinned, 0.0, xp.log(odds_ratio))

    def from_public(self, value: Array) -> tuple[Array, Array]:
        return value, 1 - value

    def to_public(self, inner: tuple[Array, Array]) -> Array:
        return inner[0]

    pinned = property(lambda self: (self.origin == 0) | (self.origin == 1))

    def natural(self, predictor: Array) -> Array:
        return xp.log(self.origin / (1 - self.origin)) + predictor

    def from_natural(self, natural: Array) -> tuple[Array, Array]:
        odds = xp.exp(xp.where(natural < 0, natural, -natural))
        minor, major = odds / (1 + odds), 1 / (1 + odds)
        return xp.where(natural < 0, minor, major), xp.where(natural < 0, major, minor)


class Share(Proportion):
    """A proportion that can reach both ends: 1 at even coordinates, 0 at odd ones.

    Its origin is 1/2.
    """

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~((value >= 0) & (value <= 1)), name, "is not in [0, 1]")

    def inner(self, coordinate: Array) -> tuple[Array, Array]:
        end = self.nearest_boundary(coordinate)
        minor = xp.sin(math.pi / 2 * (coordinate - end)) ** 2
        return xp.where(end % 2 == 0, 1 - minor, minor), xp.where(end % 2 == 0, minor, 1 - minor)

    def coordinate(self, value: Array) -> Array:
        return xp.arctan2((1 - value) ** 0.5, value**0.5) / (math.pi / 2)

    def nearest_boundary(self, coordinate: Array) -> Array:
        return xp.round(coordinate)

    def predictor(self, value: Array) -> Array:
        return xp.clip(xp.log(value / (1 - value)), -5.0, 5.0)


class Scale(Link):
    """Linear near 0 and logarithmic beyond `unit`. The inner value's sign must not matter."""

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~((value >= 0) & (value < math.inf)), name, "is not a finite number >= 0")

    def inner(self, coordinate: Array) -> Array:
        return self.unit * xp.sinh(coordinate)

    def coordinate(self, value: Array) -> Array:
        return xp.arcsinh(self.from_public(value) / self.unit)

    def to_public(self, inner: Array) -> Array:
        return abs(inner)

    def nearest_boundary(self, coordinate: Array) -> Array:
        return 0 * abs(coordinate)

    def natural(self, predictor: Array) -> Array:
        return xp.log(self.to_public(self.unit)) + self.stretch * predictor

    def predictor(self, value: Array) -> Array:
        return xp.log(xp.maximum(self.from_public(value) / self.unit, 0.1))


class OneSidedScale(Scale):
    """For a component that a negative scale would turn around."""

    def inner(self, coordinate: Array) -> Array:
        return self.unit * xp.sinh(coordinate) ** 2

    def coordinate(self, value: Array) -> Array:
        return xp.arcsinh((value / self.unit) ** 0.5)

    def to_public(self, inner: Array) -> Array:
        return inner


class Concentration(Scale):
    """A parameter that is `factor` / spread², and so infinite where the prior is a point."""

    factor = 1.0
    stretch = -2.0

    def from_natural(self, natural: Array) -> Array:
        return self.factor**0.5 * xp.exp(-natural / 2)

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~(value > 0), name, "is not a number > 0")

    def from_public(self, value: Array) -> Array:
        return (value / self.factor) ** -0.5

    def to_public(self, inner: Array) -> Array:
        return xp.where(inner == 0, math.inf, self.factor / xp.where(inner == 0, 1.0, inner) ** 2)


class DegreesOfFreedom(Concentration):
    factor = 2.0
