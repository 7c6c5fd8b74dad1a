"""The mathematics of a distribution, for one unit, in float64.

Priors and posteriors are built from components. Summaries are written once against `Law`.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from .._numerics.backend import where, xp
from .._numerics.broadcasting import joined
from .._numerics.pytree import Array, Record
from .._special.quadrature import expectation
from .._special.trapezoid import FixedRules, fixed_rule_expectation
from .quantile import invert_cdf


class Law(Record):
    """What every summary needs. Methods are differentiable twice, and never give a NaN gradient."""

    def _moments(self) -> tuple[Array, Array]:
        """The mean and the variance, infinite where they diverge."""
        raise NotImplementedError

    def _tails(self, t: Array) -> tuple[Array, Array]:
        """P(θ <= t) and P(θ > t), each with its own relative accuracy, for any t up to ±inf."""
        raise NotImplementedError

    def _support(self) -> tuple[Array, Array]:
        """The ends of the support. They are equal exactly when all mass is at one point."""
        raise NotImplementedError

    def _atoms(self) -> tuple[Array, Array]:
        """Locations and masses, of shape (K,), that include every point with mass."""
        location, mass = self._atom()
        return joined([location]), joined([mass])

    def _atom(self) -> tuple[Array, Array]:
        """The location and mass of the only atom that a component can have."""
        low, high = self._support()
        return where(low == high, low, 0.0), where(low == high, 1.0, 0.0)

    def _mass_at(self, t: Array) -> Array:
        location, mass = self._atom()
        return where(location == t, mass, 0.0)

    def _quantile(self, q: Array) -> Array:
        return invert_cdf(self, q)

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        raise NotImplementedError

    def _sample(self, key: Array, n: int) -> Array:
        return jax.vmap(self._quantile)(jax.random.uniform(key, (n,), minval=2.0**-53))


class Component(Law):
    """A law with scalar fields that has a density, or has collapsed to a point.

    Quadrature works in a standardised coordinate u, of which θ is a monotone map. Its mass lies
    within a few units of 0 where the shape allows, and its density is smooth and bounded. As the
    component collapses, the map becomes constant and the density of u keeps a proper limit.
    """

    _standard_range: ClassVar[tuple[float, float]] = (-np.inf, np.inf)

    _is_normal: ClassVar[bool] = False  # A point is one, with sd 0.

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        """θ, and the log density of u."""
        raise NotImplementedError

    def _to_standard(self, theta: Array) -> Array:
        """The inverse map, clipped to `_standard_range`; any value there if collapsed."""
        raise NotImplementedError

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        if isinstance(function, FixedRules):
            return fixed_rule_expectation(self, function)
        return expectation(self, function)


def covers_the_line(kind: Any) -> bool:
    return kind is Atom or kind._standard_range is Component._standard_range


class Atom(Component):
    """All mass at `loc`."""

    _is_normal = True
    loc: Array

    def _moments(self) -> tuple[Array, Array]:
        return self.loc, xp.zeros(())

    def _tails(self, t: Array) -> tuple[Array, Array]:
        return where(self.loc <= t, 1.0, 0.0), where(self.loc > t, 1.0, 0.0)

    def _support(self) -> tuple[Array, Array]:
        return self.loc, self.loc

    def _quantile(self, q: Array) -> Array:
        return self.loc

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        return function(self.loc)
