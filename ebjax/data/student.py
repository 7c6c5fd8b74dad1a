"""The Student t sampling model."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._numerics.arrays import Check
from .._numerics.backend import where, xp
from .._numerics.broadcasting import for_each
from .._numerics.pytree import Array
from .._special.elementary import log1p, polynomial
from .._special.log_gamma import stirling_remainder
from .base import Display, Missing, ScaledData
from .normal import NormalData

_NORMAL = NormalData([0.0])._model()
# log Γ(a + 1/2) - log Γ(a) - log(a) / 2, in odd powers of 1 / a.
_GAMMA_RATIO = [-1 / 8, 1 / 192, -1 / 640, 17 / 14336, -31 / 18432]


class StudentData(ScaledData):
    """(x - θ) / se ~ t(df), with `x` of shape (N,), and `se` and `df` numbers or (N,).

    Infinite `df` gives the normal model. A unit with infinite `se` says nothing about θ and gets
    the prior. One with `se` 0 cannot be fitted. See `Data` for the other arguments.

    >>> import ebjax as eb
    >>> prior = eb.dist.Discrete([0, 2], [0.5, 0.5])
    >>> eb.posterior(prior, eb.StudentData([0, 1], se=1, df=1)).mean().round(3)
    array([0.333, 1.   ])
    """

    _null, _standardised = 0.0, NormalData._standardised
    _display = Display(
        "x",
        lambda x, *_: x,
        lambda rng, theta, se, df: theta + se * rng.standard_t(np.minimum(df, 1e12)),
    )
    x = property(lambda self: self.columns[0])
    se = property(lambda self: self.columns[1])
    df = property(lambda self: self.columns[2])
    _exact, _errors, _spread = NormalData._exact, NormalData._errors, NormalData._spread

    def __init__(
        self,
        x: Any,
        se: Any = 1.0,
        df: Any = None,
        *,
        weights: Any = None,
        covariates: Any = None,
        missing: Missing = "raise",
    ) -> None:
        if df is None:
            raise ValueError("df is required: the degrees of freedom, a number or of shape (N,)")
        super().__init__({"x": x, "se": se, "df": df}, weights, covariates, missing)

    def _checks(self, *row: Array) -> Iterator[Check]:
        yield from _NORMAL._checks(*row[:2])
        yield Check(row[2] <= 0, "df", "is not positive")

    def _fit_checks(self, *row: Array) -> Iterator[Check]:
        return _NORMAL._fit_checks(*row[:2])

    def _informative(self, *row: Array) -> Array:
        return _NORMAL._informative(*row[:2])

    def _log_kernel(self, theta: Array, *row: Array) -> Array:
        return _heavy_tailed(_NORMAL._log_kernel(theta, *row[:2]), 0.0, row[2])

    def _log_peak(self, *row: Array) -> Array:
        half = row[2] / 2
        large = half >= 15
        inverse, small = 1 / where(large, half, 15.0), where(large, 1.0, half)
        remainders = for_each(stirling_remainder, [1 / (small + 0.5), 1 / small])
        direct = small * log1p(0.5 / small) - 0.5 + remainders[0] - remainders[1]
        series = inverse * polynomial(inverse * inverse, _GAMMA_RATIO)
        return _NORMAL._log_peak(*row[:2]) + where(large, series, direct)

    def _log_kernel_parts(self, theta: Array, hull: Array, *row: Array) -> tuple[Array, Array]:
        within, beyond = _NORMAL._log_kernel_parts(theta, hull, *row[:2])
        return _heavy_tailed(within, beyond, row[2]), _heavy_tailed(beyond, 0.0, row[2])

    def _locate(self, *row: Array) -> tuple[Array, Array]:
        return row[0], row[1]

    def _kind(self, *row: Array) -> Array:
        return xp.minimum(xp.round(40 * log1p(4 / row[2])), 255.0)


def _heavy_tailed(change: Array, start: Array, df: Array) -> Array:
    """The change in the t's log kernel, as the normal's goes from `start` to `start + change`."""
    normal = df == math.inf
    df = where(normal, 1.0, df)
    return where(normal, change, -0.5 * (df + 1) * log1p(change * (1 / (start - df / 2))))
