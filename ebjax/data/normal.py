"""The normal sampling model."""

import math
from collections.abc import Iterator
from typing import Any

from .._numerics.arrays import Check
from .._numerics.backend import where, xp
from .._numerics.pytree import Array
from .._special.elementary import LOG_2PI, log
from .base import LEAVE_OUT, Display, Missing, ScaledData


class NormalData(ScaledData):
    """x ~ N(θ, se²), with `x` of shape (N,) and `se` a number or (N,).

    A unit with infinite `se` says nothing about θ and gets the prior. One with `se` 0 cannot be
    fitted. See `Data` for the other arguments.

    >>> import ebjax as eb
    >>> eb.posterior(eb.dist.Normal(0, 1), eb.NormalData([2, 5], se=[1, 2])).mean()
    array([1., 1.])
    """

    _null = 0.0
    _display = Display("x", lambda x, *_: x, lambda rng, theta, se: rng.normal(theta, se))
    x = property(lambda self: self.columns[0])
    se = property(lambda self: self.columns[1])

    def __init__(
        self,
        x: Any,
        se: Any = 1.0,
        *,
        weights: Any = None,
        covariates: Any = None,
        missing: Missing = "raise",
    ) -> None:
        super().__init__({"x": x, "se": se}, weights, covariates, missing)

    def _checks(self, *row: Array) -> Iterator[Check]:
        x, se = row
        yield Check(abs(x) == math.inf, "x", "is infinite")
        yield Check(se < 0, "se", "is negative")

    def _fit_checks(self, *row: Array) -> Iterator[Check]:
        yield Check(row[1] == 0, "se", f"is 0, which makes the likelihood unbounded; {LEAVE_OUT}")

    def _informative(self, *row: Array) -> Array:
        return row[1] < math.inf

    def _exact(self, *row: Array) -> Array:
        return row[1] == 0

    def _errors(self, *row: Array) -> Array:
        return row[1]

    def _spread(self, *row: Array) -> tuple[Array, Array]:
        # The float64 rounding of values up to 10,000 standard errors from 0.
        return row[1], 1e-12

    def _log_kernel(self, theta: Array, *row: Array) -> Array:
        x, se = row
        return -0.5 * ((x - theta) * (1 / _positive(se))) ** 2

    def _log_peak(self, *row: Array) -> Array:
        return -0.5 * LOG_2PI - log(_positive(row[1]))

    def _log_kernel_parts(self, theta: Array, hull: Array, *row: Array) -> tuple[Array, Array]:
        x, se = row[0], _positive(row[1])
        nearest = where(x < hull[0], hull[0], where(x > hull[1], hull[1], x))
        beyond = xp.clip((x - nearest) / se, -1e150, 1e150)
        within = (nearest - theta) * (1 / se)
        return -within * (0.5 * within + beyond), -0.5 * beyond**2

    def _standardised(self, loc: Array, scale: Array, *row: Array) -> tuple[Array, Array, Array]:
        return (row[0] - loc) / scale, row[1] / scale, -xp.log(scale)

    def _locate(self, *row: Array) -> tuple[Array, Array]:
        return row[0], row[1]


def _positive(se: Array) -> Array:
    """An exact observation is the limit of precise ones."""
    return where(se == 0, 1e-100, se)
