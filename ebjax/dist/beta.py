"""The beta distribution."""

from collections.abc import Iterator
from typing import Any

import jax

from .._numerics.arrays import Check
from .._numerics.backend import where, xp
from .._numerics.pytree import Array
from .._special.elementary import exp
from .._special.incomplete import beta_tails, relative_log_odds
from .._special.log_gamma import log_beta_kernel, log_beta_peak
from .gamma import Collapsible, log_unit_gamma_draws, magnitude, shape_of, spread_of
from .law import Component


class Beta(Collapsible):
    """Density proportional to θ^(a - 1) (1 - θ)^(b - 1). Each is a number or has shape (N,).

    A fitted one may have collapsed: where `a` is infinite, all mass is at `point`.

    >>> import ebjax as eb
    >>> print(eb.dist.Beta(2, 1).cdf(0.5).round(3))
    0.25
    """

    a: Array
    b: Array
    point: Array | None

    def __init__(self, a: Any, b: Any) -> None:
        super().__init__(a=a, b=b)

    def _checks(self) -> Iterator[Check]:
        return self._parameter_checks(1)

    def _law(self) -> "BetaByMean":
        collapsed, point = self._collapsed(), 0.0 if self.point is None else self.point
        a, b = where(collapsed, point, self.a), where(collapsed, 1 - point, self.b)
        total = where(collapsed, 1.0, a + b)
        return BetaByMean._unchecked(a / total, b / total, spread_of(self.a + self.b))


class BetaByMean(Component):
    """The beta law with a + b = 1 / spread²: a point if any field is 0.

    `complement` is 1 - `mean` to full precision.
    """

    mean: Array
    complement: Array
    spread: Array

    def _published(self) -> Beta:
        collapsed = self._at_end() | (self.spread**2 == 0)
        total = xp.where(collapsed, 1.0, self.spread) ** -2
        a, b = (xp.where(collapsed, xp.inf, total * part) for part in (self.mean, self.complement))
        return Beta._unchecked(a, b, self.mean)

    def _at_end(self) -> Array:
        return (self.mean == 0) | (self.complement == 0)

    def _moments(self) -> tuple[Array, Array]:
        return self.mean, self.mean * self.complement * (self.spread**2 / (1 + self.spread**2))

    def _tails(self, t: Array) -> tuple[Array, Array]:
        return beta_tails(shape_of(self.spread), self.mean, self.complement, t)

    def _support(self) -> tuple[Array, Array]:
        collapsed = self._at_end() | (self.spread == 0)
        return where(collapsed, self.mean, 0.0), where(collapsed, self.mean, 1.0)

    def _logit_scale(self) -> tuple[Array, Array, Array]:
        """sqrt(1/a + 1/b), the mean and its complement; a point at an end counts as one at 1/2."""
        mean, complement = (where(self._at_end(), 0.5, a) for a in (self.mean, self.complement))
        spread = where(self._at_end(), 0.0, magnitude(self.spread))
        return spread / xp.sqrt(mean * complement), mean, complement

    def _at_log_odds(self, w: Array) -> Array:
        """θ whose log odds exceed those of the mean by w: the mean itself at 0."""
        up, down = exp(where(w < 0, w, 0.0)), exp(where(w < 0, 0.0, -w))
        total = self.mean + self.complement
        theta = self.mean * up * (total / (self.mean * up + self.complement * down))
        return where(theta > 1, 1.0, theta)

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        scale = self._logit_scale()
        return self._at_log_odds(scale[0] * u), log_beta_kernel(u, *scale) + log_beta_peak(*scale)

    def _to_standard(self, theta: Array) -> Array:
        width, mean, complement = self._logit_scale()
        smooth = (width > 0) & (theta > 0) & (theta < 1)
        w = relative_log_odds(mean, complement, where(smooth, theta, 0.5))
        end = where(width > 0, where(theta > 0, xp.inf, -xp.inf), 0.0)
        return where(smooth, w / where(smooth, width, 1.0), end)

    def _sample(self, key: Array, n: int) -> Array:
        width, mean, complement = self._logit_scale()
        spreads = width * xp.sqrt(xp.stack([complement, mean]))
        of_a, of_b = jax.vmap(log_unit_gamma_draws, (0, 0, None))(jax.random.split(key), spreads, n)
        return self._at_log_odds(of_a - of_b)
