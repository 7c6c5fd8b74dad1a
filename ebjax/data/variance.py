"""The scaled chi-squared sampling model of sample variances."""

import math
from collections.abc import Iterator
from typing import Any

from .._numerics.arrays import Check
from .._numerics.backend import where, xp
from .._numerics.pytree import Array
from .._special.elementary import floored_log, log, log_likelihood_ratio
from .._special.log_gamma import log_poisson_peak
from ..dist.conjugate import CONJUGATES, Conjugate
from .base import LEAVE_OUT, Display, Missing, ScaledData


class VarianceData(ScaledData):
    """s2 ~ θ · χ²(df) / df, with `s2` of shape (N,) and `df` a number or (N,).

    A unit with `df` 0 gets the prior. One with `s2` 0 cannot be fitted. See `Data` for the other
    arguments.

    >>> import ebjax as eb
    >>> eb.posterior(eb.dist.ScaledInvChi2(4, 1), eb.VarianceData([0.5, 4], df=2)).mean()
    array([1.25, 3.  ])
    """

    _domain = (0.0, math.inf)
    _display = Display(
        "s2", lambda s2, _: s2, lambda rng, theta, df: theta * rng.chisquare(df) / df, log=True
    )
    s2 = property(lambda self: self.columns[0])
    df = property(lambda self: self.columns[1])

    def __init__(
        self,
        s2: Any,
        df: Any,
        *,
        weights: Any = None,
        covariates: Any = None,
        missing: Missing = "raise",
    ) -> None:
        super().__init__({"s2": s2, "df": df}, weights, covariates, missing)

    def _checks(self, *row: Array) -> Iterator[Check]:
        for name, column in zip(self.names, row, strict=True):
            yield Check((column < 0) | (column == math.inf), name, "is negative or infinite")

    def _fit_checks(self, *row: Array) -> Iterator[Check]:
        s2, df = row
        cause = f"is 0, which has zero or unbounded density under every prior; {LEAVE_OUT}"
        yield Check((s2 == 0) & (df > 0), "s2", cause)

    def _informative(self, *row: Array) -> Array:
        return row[1] > 0

    def _spread(self, *row: Array) -> tuple[Array, Array]:
        # The float32 rounding of values up to 100 sds from 0. With 1 df or more, a real variance is
        # that small with a chance under 1e-5, and the power keeps it so with fewer.
        return row[0], 1e-10 ** (1 / row[1].clip(1e-3, 1.0))

    def _log_kernel(self, theta: Array, *row: Array) -> Array:
        s2, df = row
        # With s2 = 0 the peak is at infinity; any finite reference gives the same posterior.
        reference = where(s2 > 0, s2, 1.0)
        positive = where(theta > 0, theta, 1.0)
        excess = s2 * (1 / positive) - 1
        direct = 0.5 * df * (xp.log(reference) - xp.log(positive) - excess)
        return where(theta > 0, log_likelihood_ratio(direct, excess, [(df / 2, 1.0)]), -xp.inf)

    def _log_peak(self, *row: Array) -> Array:
        s2, df = row
        at_zero = where(df > 2, -xp.inf, where(df < 2, xp.inf, 0.0))
        scale = where(s2 > 0, -floored_log(s2), at_zero)
        return log_poisson_peak(df / 2) + xp.log(df / 2) + scale

    def _standardised(self, loc: Array, scale: Array, *row: Array) -> tuple[Array, Array, Array]:
        return row[0] / scale, row[1], -xp.log(scale)

    def _locate(self, *row: Array) -> tuple[Array, Array]:
        s2, df = row
        return log(s2), xp.sqrt(2 / df)

    def _from_scale(self, position: Array) -> Array:
        return xp.exp(position)

    def _to_scale(self, theta: Array) -> Array:
        return xp.log(theta)

    def _conjugate(self) -> Conjugate:
        return CONJUGATES["scaled_inv_chi2"]

    def _slope(self, theta: Array) -> Array:
        return theta
