"""Whether θ follows the standard error and the covariates, and the average under that trend."""

from typing import NamedTuple

import jax
import numpy as np

from ..._numerics.backend import xp
from ..._numerics.pytree import Array
from ..._numerics.staging import branch, each
from ...data.base import ScaledData
from ...dist.adaptive import Trend
from ...dist.predictive import TAIL_SHARES
from .candidates import NAMES, Average, average
from .merging import MOST_COMPONENTS
from .regression import Units, regress, standardised

# Beyond one for each slope, what a trend must gain in log-likelihood: odds of about 7.
# A gain under 1e-4 a unit changes no answer, and can come from the cells.
_TREND_COST, _TREND_COST_BY_UNIT = 2.0, 1e-4


class Found(NamedTuple):
    average: Average
    trend: Trend


def trend_of(units: Units, covariates: Array) -> tuple[Trend, Array]:
    """With slopes of 0 where the evidence is weak; and each row's features about their centre."""
    # A custom likelihood's width follows its observation, and so is no covariate.
    errors = xp.log(units.errors / units.errors[0]) * isinstance(units.model, ScaledData)
    errors = xp.where(xp.abs(errors).max() > 1e-6, errors, 0.0)
    centre, sd, z = standardised(xp.column_stack([errors, covariates]), units.counts)
    design, (median, reach) = xp.column_stack([xp.ones(len(z)), z]), units.start(0.0, 1.0)
    common = regress(units, 0.0, 1.0, design[:, :1], (median, reach, reach), 7)
    start = common[0].coefficients[0], xp.exp(common[1].coefficients[0]), reach
    # One step from slopes of 0 is the score test.
    tested = regress(units, 0.0, 1.0, design, start, 0)
    loc, scale = branch(
        tested[0].kept() + tested[1].kept() > 0,
        lambda: regress(units, 0.0, 1.0, design, start, 15),
        lambda: tested,
    )
    offsets, per_unit = z * sd, z.any(axis=0) / sd
    trend = Trend(
        centre=centre + xp.log(units.errors[0]) * (xp.arange(len(sd)) == 0),
        below=offsets.min(axis=0),
        above=offsets.max(axis=0),
        spread=sd * z.any(axis=0),
        loc=loc.kept() * loc.coefficients[1:] / sd,
        scale=scale.kept() * scale.coefficients[1:] / sd,
        covariance=loc.kept() * loc.covariance[1:, 1:] * xp.outer(per_unit, per_unit),
        origin=loc.coefficients[0],
    )
    return trend, offsets


def best(units: Units, trend: Trend, offsets: Array, tol: Array, max_steps: int) -> Found:
    """The best of no trend, a scale about 0, which leaves null effects there, and both."""
    varying = (trend.above > trend.below).sum()
    zero, size = xp.zeros(()), xp.zeros(MOST_COMPONENTS + len(TAIL_SHARES))
    rest = xp.zeros(len(NAMES)), zero - xp.inf, zero, zero, xp.zeros((), int), xp.zeros(2)
    nothing = Average(size, size, size, *rest)

    def under(switches: Array) -> Found:
        loc, scale, origin, tried = switches
        own = trend._replace(
            loc=loc * trend.loc,
            covariance=loc * trend.covariance,
            scale=scale * trend.scale,
            origin=origin * trend.origin,
        )
        stretch = xp.exp(offsets @ own.scale)
        offset = own.origin * (1 - stretch) + offsets @ own.loc
        found = branch(
            tried > 0, lambda: average(units, offset, stretch, tol, max_steps), lambda: nothing
        )
        slopes = varying * (1.0 * own.loc.any() + own.scale.any())
        cost = slopes + (_TREND_COST + _TREND_COST_BY_UNIT * units.counts.sum()) * (slopes > 0)
        return Found(found._replace(score=found.score - cost, df=found.df + slopes), own)

    about_zero = trend.scale.any() & (not units.conjugate.bounded)
    tried = xp.stack([xp.asarray(True), about_zero, trend.scale.any() | trend.loc.any()])
    found = each(
        under, xp.column_stack([np.array([[0.0, 0, 0], [0, 1, 0], [1, 1, 1]]), 1.0 * tried])
    )
    chosen = xp.nan_to_num(found.average.score, nan=-xp.inf).argmax()
    return jax.tree.map(lambda leaf: leaf[chosen], found)
