"""The exponential and Laplace distributions."""

from collections.abc import Callable

import numpy as np

from .._numerics.backend import where, xp
from .._numerics.pytree import Array
from .._special.elementary import exp, log, log1p
from .._special.gaussian import magnitude
from .law import Component, Law
from .mixture_law import mixed
from .normal import LocatedAndScaled
from .uniform import clamp, step_outside


class HalfLine(Component):
    """θ = loc + scale · Exp(1). A negative scale points left."""

    _standard_range = (0.0, np.inf)
    loc: Array
    scale: Array

    def _moments(self) -> tuple[Array, Array]:
        return self.loc + self.scale, self.scale * self.scale

    def _tails(self, t: Array) -> tuple[Array, Array]:
        def split(t: Array) -> tuple[Array, Array]:
            u = (t - self.loc) / where(self.scale == 0, 1.0, self.scale)
            outer = exp(-u)
            # The derivative of expm1 cancels far out.
            return where(u < 1, -xp.expm1(-u), 1 - outer), outer

        return self._tails_from(split, t, 750 * magnitude(self.scale))

    def _tails_from(
        self, split: Callable[[Array], tuple[Array, Array]], t: Array, reach: Array
    ) -> tuple[Array, Array]:
        """The tails of a law on this support whose mass lies within `reach` of `loc`.

        `split` gives the mass between `loc` and a point in that range, and the mass beyond. Only
        the right-hand half owns `loc`, so that two halves give the density there once.
        """
        left, under = self.scale < 0, t < self.loc
        inside = (left == under) & (xp.abs(t - self.loc) < reach)
        inner, outer = split(where(inside, t, self.loc))
        below, above = where(left, outer, inner), where(left, inner, outer)
        return step_outside(inside, under, below, above)

    def _support(self) -> tuple[Array, Array]:
        low = where(self.scale < 0, -xp.inf, self.loc)
        return low, where(self.scale > 0, xp.inf, self.loc)

    def _quantile(self, q: Array) -> Array:
        left = self.scale < 0
        bounded = q != where(left, 0.0, 1.0)
        from_left = log(where(bounded & left, q, 1.0))
        from_right = log1p(-where(bounded & (self.scale >= 0), q, 0.0))
        end = where(left, *self._support())
        return where(bounded, self.loc - self.scale * (from_left + from_right), end)

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        return self.loc + self.scale * u, -u

    def _to_standard(self, theta: Array) -> Array:
        return clamp((theta - self.loc) / where(self.scale == 0, 1.0, self.scale), 0.0, xp.inf)


class Exponential(LocatedAndScaled):
    """θ = `loc` + `scale` · Exp(1), with each parameter a number or of shape (N,).

    Scale 0 puts all mass at `loc`.

    >>> import ebjax as eb
    >>> print(eb.dist.Exponential(1, 2).mean())
    3.0
    """

    def _law(self) -> Law:
        return HalfLine._unchecked(self.loc, self.scale)


class Laplace(LocatedAndScaled):
    """Density exp(−|θ − `loc`| / `scale`) / (2 · `scale`); parameters are numbers or of shape (N,).

    Scale 0 puts all mass at `loc`.

    >>> import ebjax as eb
    >>> print(eb.dist.Laplace(0, 1).sf(1).round(3))
    0.184
    """

    def _law(self) -> Law:
        halves = [HalfLine._unchecked(self.loc, scale) for scale in (self.scale, -self.scale)]
        return mixed([0.5, 0.5], halves)
