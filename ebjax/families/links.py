"""How a parameter is searched: an unconstrained coordinate, scaled to the data.

A link maps the coordinate to the `inner` value that a component takes. That map is even or odd
about each boundary, so the likelihood is smooth through it.
"""

import math

from .._numerics.arrays import Check
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import namespace


class Link(Record):
    """`origin` and `unit` come from the data."""

    origin: Array
    unit: Array

    def __init__(self, origin: Array = 0.0, unit: Array = 1.0) -> None:
        xp = namespace()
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

    def on_boundary(self, coordinate: Array) -> Array:
        return coordinate == self.nearest_boundary(coordinate)


class Location(Link):
    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~(abs(value) < math.inf), name, "is not finite")

    def inner(self, coordinate: Array) -> Array:
        return self.origin + self.unit * coordinate

    def coordinate(self, value: Array) -> Array:
        return (value - self.origin) / self.unit


class Positive(Link):
    """An origin of 0, from counts that are all 0, pins the parameter there."""

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~((value > 0) & (value < math.inf)), name, "is not a finite number > 0")

    def inner(self, coordinate: Array) -> Array:
        return self.origin * namespace().exp(coordinate)

    def coordinate(self, value: Array) -> Array:
        xp = namespace()
        return xp.where(self.origin > 0, xp.log(value / self.origin), 0.0)

    def on_boundary(self, coordinate: Array) -> Array:
        return self.origin == 0


class Proportion(Link):
    """The inner value is p and 1 − p. An origin of 0 or 1 pins the parameter there."""

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~((value > 0) & (value < 1)), name, "is not strictly between 0 and 1")

    def inner(self, coordinate: Array) -> tuple[Array, Array]:
        raised, rest = self.origin * namespace().exp(coordinate), 1 - self.origin
        return raised / (raised + rest), rest / (raised + rest)

    def coordinate(self, value: Array) -> Array:
        xp = namespace()
        odds_ratio = value / (1 - value) * (1 - self.origin) / self.origin
        return xp.where(self.on_boundary(value), 0.0, xp.log(odds_ratio))

    def from_public(self, value: Array) -> tuple[Array, Array]:
        return value, 1 - value

    def to_public(self, inner: tuple[Array, Array]) -> Array:
        return inner[0]

    def on_boundary(self, coordinate: Array) -> Array:
        return (self.origin == 0) | (self.origin == 1)


class Share(Proportion):
    """A proportion that can reach both ends: 1 at even coordinates, 0 at odd ones."""

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~((value >= 0) & (value <= 1)), name, "is not in [0, 1]")

    def inner(self, coordinate: Array) -> tuple[Array, Array]:
        xp = namespace()
        end = self.nearest_boundary(coordinate)
        minor = xp.sin(math.pi / 2 * (coordinate - end)) ** 2
        return xp.where(end % 2 == 0, 1 - minor, minor), xp.where(end % 2 == 0, minor, 1 - minor)

    def coordinate(self, value: Array) -> Array:
        return namespace().arctan2((1 - value) ** 0.5, value**0.5) / (math.pi / 2)

    def nearest_boundary(self, coordinate: Array) -> Array:
        return namespace().round(coordinate)

    def on_boundary(self, coordinate: Array) -> Array:
        return Link.on_boundary(self, coordinate)


class Scale(Link):
    """Linear near 0 and logarithmic beyond `unit`. The inner value's sign must not matter."""

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~((value >= 0) & (value < math.inf)), name, "is not a finite number >= 0")

    def inner(self, coordinate: Array) -> Array:
        return self.unit * namespace().sinh(coordinate)

    def coordinate(self, value: Array) -> Array:
        return namespace().arcsinh(self.from_public(value) / self.unit)

    def to_public(self, inner: Array) -> Array:
        return abs(inner)

    def nearest_boundary(self, coordinate: Array) -> Array:
        return 0 * abs(coordinate)


class OneSidedScale(Scale):
    """For a component that a negative scale would turn around."""

    def inner(self, coordinate: Array) -> Array:
        return self.unit * namespace().sinh(coordinate) ** 2

    def coordinate(self, value: Array) -> Array:
        return namespace().arcsinh((value / self.unit) ** 0.5)

    def to_public(self, inner: Array) -> Array:
        return inner


class Concentration(Scale):
    """A parameter that is `factor` / spread², and so infinite where the prior is a point."""

    factor = 1.0

    @staticmethod
    def check(name: str, value: Array) -> Check:
        return Check(~(value > 0), name, "is not a number > 0")

    def from_public(self, value: Array) -> Array:
        return (value / self.factor) ** -0.5

    def to_public(self, inner: Array) -> Array:
        xp = namespace()
        return xp.where(inner == 0, math.inf, self.factor / xp.where(inner == 0, 1.0, inner) ** 2)


class DegreesOfFreedom(Concentration):
    factor = 2.0
