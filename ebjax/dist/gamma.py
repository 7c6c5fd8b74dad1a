"""The gamma distribution."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import Check
from .._numerics.backend import is_traced, where, xp
from .._numerics.pytree import Array
from .._special.elementary import LOG_2PI, exp
from .._special.gaussian import magnitude
from .._special.incomplete import LARGEST_SHAPE, gamma_tails
from .._special.log_gamma import capped, log_gamma_kernel, log_ratio, stirling_remainder
from .base import Distribution
from .law import Component


class Collapsible(Distribution):
    """Two positive parameters, and a `point` with all the mass where the first is infinite."""

    def _collapsed(self) -> Array:
        return getattr(self, self._fields[0]) == math.inf

    def _parameter_checks(self, top: float) -> Iterator[Check]:
        *names, point = self._fields
        place = getattr(self, point)
        excused = self._collapsed() & (place is not None)
        for name in names:
            yield Check(positive(name, getattr(self, name)).failed & ~excused, name, _NOT_POSITIVE)
        if place is not None:
            inside = (place >= 0) & (place <= top) & (place < math.inf)
            yield Check(excused & ~inside, point, f"is not a finite value in [0, {top}]")

    def _shown(self) -> dict[str, Any]:
        shown = super()._shown()
        first = shown[self._fields[0]]
        if is_traced(first) or not np.any(np.asarray(first) == math.inf):
            del shown["point"]
        return shown


class Gamma(Collapsible):
    """Density proportional to θ^(shape - 1) exp(-rate · θ). Each is a number or has shape (N,).

    A fitted one may have collapsed: where `shape` is infinite, all mass is at `point`.

    >>> import ebjax as eb
    >>> print(eb.dist.Gamma([4, 9], rate=2).sd())
    [1.  1.5]
    """

    shape: Array
    rate: Array
    point: Array | None

    def __init__(self, shape: Any, rate: Any) -> None:
        super().__init__(shape=shape, rate=rate)

    def _checks(self) -> Iterator[Check]:
        return self._parameter_checks(math.inf)

    def _law(self) -> "GammaByMean":
        collapsed, point = self._collapsed(), 0.0 if self.point is None else self.point
        mean = where(collapsed, point, self.shape) / where(collapsed, 1.0, self.rate)
        return GammaByMean._unchecked(mean, spread_of(self.shape))


class GammaByMean(Component):
    """The gamma law of shape 1 / spread²: a point if `mean` or `spread` is 0."""

    mean: Array
    spread: Array

    def _published(self) -> Gamma:
        collapsed = (self.mean == 0) | (self.spread**2 == 0)
        mean, spread = (xp.where(collapsed, 1.0, a) for a in (self.mean, self.spread))
        shape, rate = (xp.where(collapsed, xp.inf, a / spread**2) for a in (1.0, 1 / mean))
        return Gamma._unchecked(shape, rate, self.mean)

    def _moments(self) -> tuple[Array, Array]:
        return self.mean, (self.mean * self.spread) ** 2

    def _tails(self, t: Array) -> tuple[Array, Array]:
        return gamma_tails(shape_of(self.spread), self.mean, t)

    def _support(self) -> tuple[Array, Array]:
        return positive_support(self.mean, self.spread)

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        ratio, log_density = unit_gamma(u, self.spread)
        return self.mean * ratio, log_density

    def _to_standard(self, theta: Array) -> Array:
        return log_coordinate(theta, self.mean, self.spread)

    def _sample(self, key: Array, n: int) -> Array:
        return self.mean * xp.exp(log_unit_gamma_draws(key, self.spread, n))


_NOT_POSITIVE = "is not positive and finite"


def positive(name: str, values: Array) -> Check:
    return Check(~((values > 0) & (values < math.inf)), name, _NOT_POSITIVE)


def shape_of(spread: Array) -> Array:
    """1 / spread², held at a size that no tail can tell from a larger one, but infinite at 0."""
    tiny = xp.abs(spread) < LARGEST_SHAPE**-0.5
    held = where(spread == 0, xp.inf, LARGEST_SHAPE)
    return where(tiny, held, 1 / where(tiny, 1.0, spread) ** 2)


def spread_of(shape: Array) -> Array:
    collapsed = shape == xp.inf
    return where(collapsed, 0.0, 1 / xp.sqrt(where(collapsed, 1.0, shape)))


def positive_support(centre: Array, spread: Array) -> tuple[Array, Array]:
    collapsed = (centre == 0) | (spread == 0)
    return where(collapsed, centre, 0.0), where(collapsed, centre, xp.inf)


def unit_gamma(u: Array, spread: Array) -> tuple[Array, Array]:
    """A gamma variable of mean 1 whose log is |spread| · u, and the log density of u."""
    width, peak = magnitude(spread), -stirling_remainder(spread * spread) - LOG_2PI / 2
    return exp(capped(width * u)), log_gamma_kernel(u, width) + peak


def log_coordinate(theta: Array, centre: Array, spread: Array) -> Array:
    """log(theta / centre) / |spread|."""
    collapsed = (centre == 0) | (spread == 0)
    smooth = ~collapsed & (theta > 0) & (theta < xp.inf)
    top, bottom, spread = (where(smooth, a, 1.0) for a in (theta, centre, spread))
    end = where(collapsed, 0.0, where(theta > 0, xp.inf, -xp.inf))
    return where(smooth, log_ratio(top, bottom, top - bottom) / magnitude(spread), end)


def log_unit_gamma_draws(key: Array, spread: Array, n: int) -> Array:
    """Logs of gamma draws of mean 1."""
    # Rejection sampling loses its digits where the cube root is normal to within 1e-10.
    narrow = xp.abs(spread) < 1e-5
    shape, small = where(narrow, 1.0, spread) ** -2, where(narrow, magnitude(spread), 0.0)
    cube_root = small * (jax.random.normal(key, (n,)) - small / 3) / 3
    exact = jax.random.loggamma(key, shape, (n,)) - xp.log(shape)
    return where(narrow, 3 * xp.log1p(cube_root), exact)
