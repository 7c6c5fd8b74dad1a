"""The Poisson sampling model."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._numerics.arrays import Check
from .._numerics.backend import xp
from .._numerics.pytree import Array
from .._special.elementary import floored_log, log_likelihood_ratio, relative_to, root
from .._special.log_gamma import log_poisson_peak
from .base import Display, Missing, ScaledData, count_checks


class PoissonData(ScaledData):
    """counts ~ Poisson(θ · exposure), with `counts` of shape (N,) and `exposure` a number or (N,).

    A unit with no exposure gets the prior. See `Data` for the other arguments.

    >>> import ebjax as eb
    >>> eb.posterior(eb.dist.Gamma(2, 1), eb.PoissonData([0, 10], exposure=3)).mean()
    array([0.5, 3. ])
    """

    _domain = (0.0, math.inf)
    _counts = ("counts",)
    _display = Display(
        "counts / exposure",
        np.divide,
        lambda rng, theta, exposure: rng.poisson(np.minimum(theta * exposure, 1e18)),
        counts=True,
    )
    counts = property(lambda self: self.columns[0])
    exposure = property(lambda self: self.columns[1])

    def __init__(
        self,
        counts: Any,
        exposure: Any = 1.0,
        *,
        weights: Any = None,
        covariates: Any = None,
        missing: Missing = "raise",
    ) -> None:
        super().__init__({"counts": counts, "exposure": exposure}, weights, covariates, missing)

    def _checks(self, *row: Array) -> Iterator[Check]:
        counts, exposure = row
        yield from count_checks(counts, "counts")
        yield Check((exposure < 0) | (exposure == math.inf), "exposure", "is negative or infinite")
        yield Check((counts > 0) & (exposure == 0), "counts", "is positive at zero exposure")

    def _informative(self, *row: Array) -> Array:
        return row[1] > 0

    def _log_kernel(self, theta: Array, *row: Array) -> Array:
        counts, exposure = row
        excess = theta * exposure - counts
        direct = counts * (floored_log(theta) - floored_log(counts / exposure)) - excess
        return log_likelihood_ratio(direct, relative_to(counts, excess), [(counts, 1.0)])

    def _log_peak(self, *row: Array) -> Array:
        return log_poisson_peak(row[0])

    def _standardised(self, loc: Array, scale: Array, *row: Array) -> tuple[Array, Array, Array]:
        return row[0], row[1] * scale, 0.0

    def _locate(self, *row: Array) -> tuple[Array, Array]:
        counts, exposure = row
        return 2 * root(counts / exposure), 1 / xp.sqrt(exposure)

    def _from_scale(self, position: Array) -> Array:
        return (position / 2) ** 2

    def _to_scale(self, theta: Array) -> Array:
        return 2 * root(theta)

    def _slope(self, theta: Array) -> Array:
        return root(theta)
