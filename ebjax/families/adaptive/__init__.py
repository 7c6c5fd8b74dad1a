"""The default family."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ..._numerics import progress
from ..._numerics.devices import kept_whole
from ..._numerics.precision import in_float64
from ..._numerics.pytree import Array, Tree
from ..._numerics.quadrature import frozen_unless
from ..._numerics.staging import branch, constant, each, fetch, is_eager, namespace
from ..._numerics.units import Rows, evenly_spread, resident
from ...data.base import Data, ScaledData
from ...dist import Conditional, Distribution, Mixture, Normal
from ...dist.adaptive import Trend, Trended
from ...dist.conditional import Filling
from ...dist.conjugate import CONJUGATES, Conjugate, published
from ...dist.predictive import TAIL_SHARES
from ...posterior.bayes import total_log_marginal
from ...solvers import EM, Newton
from ...solvers.base import checked_solver
from ...solvers.status import Status
from ..base import Estimate, Family, Report
from ..linear import column_names
from ..survey import Survey, survey
from .candidates import NAMES, Average, average
from .merging import MOST_COMPONENTS
from .regression import Units, regress, standardised
from .rows import MOST_DIRECT_ROWS, binned

# A sample stands in where cells cannot. Each coefficient then costs 1 / 16,384 of the error.
_SAMPLED_ROWS, _MOST_COVARIATES = 2**14, 256
_LARGEST = 1e140  # The widest components' variances must not overflow.
# Beyond one for each slope, what a trend must gain in log-likelihood: odds of about 7.
# A gain under 1e-4 a unit changes no answer, and can come from the cells.
_TREND_COST, _TREND_COST_BY_UNIT = 2.0, 1e-4


class Adaptive(Family):
    """One smooth prior with full support, whose shape the data choose. It is the default.

    Six candidates, from a plain conjugate prior to separate clusters, are averaged by how well each
    predicts a unit left out. Where the evidence favours it, the location and spread follow a unit's
    standard error and covariates. `parameters` holds the candidates' `shares`, the effective number
    of parameters `df`, and the slopes of `loc` and of log `scale`.
    docs/adaptive.md gives the method.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0.3, -0.8, 0.1, 1.1, -0.2, -1.4, 0.6, 6.0, 7.5, -0.5])
    >>> eb.fit(data).posterior(data).mean()[6:8].round()
    array([0., 6.])
    """

    _solvers = (Newton,)

    @staticmethod
    def _suits(data: Data) -> bool:
        return isinstance(data, ScaledData) and data._conjugate() is not None

    def _estimate(self, data: Data, init: Any, tol: Array, solver: Any) -> Estimate:
        conjugate: Any = self._suits(data) and data._conjugate()
        if not conjugate:
            raise ValueError(
                f"family: Adaptive needs one θ a unit on a known scale, which "
                f"{type(data).__name__} lacks; use families.NPMLE or a named family"
            )
        if not isinstance(init, Distribution | None):
            raise ValueError(
                "init: Adaptive takes no weights; pass families.NPMLE() to start there"
            )
        if isinstance(solver, EM):
            raise ValueError("solver: Adaptive has no EM; pass families.NPMLE() with it")
        steps = checked_solver(solver, self._solvers, "Adaptive").max_steps
        used = tuple(range(0 if data.covariates is None else data.covariates.shape[1]))
        if len(used) > _MOST_COVARIATES:
            raise ValueError(f"covariates: {len(used)} are past the limit of {_MOST_COVARIATES}")
        options: Any = {"conjugate": conjugate.name, "used": used, "max_steps": steps}
        *found, _ = in_float64(estimate, data, tol, like=data, **options)
        return Estimate._make([*found, _no_standard_errors])


def _no_standard_errors() -> Tree:
    raise ValueError("Adaptive estimates mixture weights, which have no standard errors")


class _Found(NamedTuple):
    average: Average
    trend: Trend


def sample(data: Data, rows: Rows, used: tuple[int, ...]) -> tuple[Rows, Array]:
    """Some rows and their covariates. A sample counts for no more units than it holds."""
    xp, size = namespace(), _SAMPLED_ROWS if isinstance(data, ScaledData) else MOST_DIRECT_ROWS
    both = rows._replace(columns=(rows.columns, data.covariates if used else None))
    (columns, covariates), weights = kept_whole(evenly_spread(both, size))
    if rows.size > size:
        held = xp.where(weights > 0, weights, 0.0) * (size / rows.size)
        weights = held * xp.minimum(held.sum() / (held @ held), 1.0)
    if not used:
        return Rows(columns, weights), xp.zeros((len(weights), 0))
    return Rows(columns, weights), xp.where(
        np.isin(np.arange(covariates.shape[1]), used), covariates, 0.0
    )


def _trend(units: Units, covariates: Array) -> tuple[Trend, Array]:
    """With slopes of 0 where the evidence is weak; and each row's features about their centre."""
    xp = namespace()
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
    offsets = z * sd
    trend = Trend(
        centre=centre + xp.log(units.errors[0]) * (xp.arange(len(sd)) == 0),
        below=offsets.min(axis=0),
        above=offsets.max(axis=0),
        spread=sd[0],
        loc=loc.kept() * loc.coefficients[1:] / sd,
        scale=scale.kept() * scale.coefficients[1:] / sd,
        covariance=loc.kept()
        * loc.covariance[1:, 1:]
        * xp.outer(z.any(axis=0) / sd, z.any(axis=0) / sd),
        origin=loc.coefficients[0],
    )
    return trend, offsets


def _best(units: Units, trend: Trend, offsets: Array, tol: Array, max_steps: int) -> _Found:
    """The best of no trend, a scale about 0, which leaves null effects there, and both."""
    xp, varying = namespace(), (trend.above > trend.below).sum()

    def under(switches: Array) -> _Found:
        loc, scale, origin, tried = switches
        own = trend._replace(
            loc=loc * trend.loc,
            covariance=loc * trend.covariance,
            scale=scale * trend.scale,
            origin=origin * trend.origin,
        )
        stretch = xp.exp(offsets @ own.scale)
        offset = own.origin * (1 - stretch) + offsets @ own.loc
        zero, size = xp.zeros(()), xp.zeros(MOST_COMPONENTS + len(TAIL_SHARES))
        nothing = Average(
            size,
            size,
            size,
            xp.zeros(len(NAMES)),
            zero - xp.inf,
            zero,
            zero,
            xp.zeros((), int),
            xp.zeros(2),
        )
        found = branch(
            tried > 0, lambda: average(units, offset, stretch, tol, max_steps), lambda: nothing
        )
        slopes = varying * (1.0 * own.loc.any() + own.scale.any())
        cost = slopes + (_TREND_COST + _TREND_COST_BY_UNIT * units.counts.sum()) * (slopes > 0)
        return _Found(found._replace(score=found.score - cost, df=found.df + slopes), own)

    about_zero = trend.scale.any() & (not units.conjugate.bounded)
    tried = xp.stack([xp.asarray(True), about_zero, trend.scale.any() | trend.loc.any()])
    found = each(
        under, xp.column_stack([np.array([[0.0, 0, 0], [0, 1, 0], [1, 1, 1]]), 1.0 * tried])
    )
    best = xp.nan_to_num(found.average.score, nan=-xp.inf).argmax()
    return jax.tree.map(lambda leaf: leaf[best], found)


def _found(
    data: Any, rows: Rows, seen: Survey, conjugate: Conjugate, used: tuple[int, ...], *options: Any
) -> _Found:
    xp, model = namespace(), data._model()
    binnable = isinstance(model, ScaledData) and not any(map(np.ndim, data.columns[2:]))
    binnable = binnable and rows.size > MOST_DIRECT_ROWS

    def from_cells() -> _Found:
        units = Units.of(model, conjugate, binned(model, rows, seen))
        width = data.covariates.shape[1] if used else 0
        return _best(units, *_trend(units, xp.zeros((len(units.counts), width))), *options)

    if binnable and not used:
        return from_cells()
    some, covariates = sample(data, rows, used)
    units = Units.of(model, conjugate, some)
    trend, offsets = _trend(units, covariates)
    if not binnable:
        return _best(units, trend, offsets, *options)
    return branch(
        trend.loc.any() | trend.scale.any(),
        lambda: _best(units, trend, offsets, *options),
        from_cells,
    )


def _prior(data: Data, conjugate: Conjugate, found: _Found, used: tuple[int, ...]) -> Distribution:
    (weights, *components), trend = found.average[:3], found.trend
    if is_eager() and not (trend.loc.any() or trend.scale.any()):
        return Mixture._unchecked(weights, published(conjugate, *components))
    base = Mixture._unchecked(weights, Normal._unchecked(*components))
    prior = Trended._unchecked(conjugate, base, trend, None, None)
    if not used:
        return prior
    rule = Filling._unchecked(prior)
    return Conditional._unchecked(rule, trend.centre[1:], data.covariate_names, used)


def _parameters(data: Data, conjugate: Conjugate, found: _Found, used: tuple[int, ...]) -> Tree:
    names = [NAMES[0], "skewed peak" if conjugate.bounded else NAMES[1], *NAMES[2:]]
    features = ("log se", *column_names(data)) if used else ("log se",)
    return {
        "shares": dict(zip(names, found.average.shares, strict=True)),
        "df": found.average.df,
        "loc": dict(zip(features, found.trend.loc, strict=True)),
        "scale": dict(zip(features, found.trend.scale, strict=True)),
    }


def estimate(
    data: Data, tol: Array, *, conjugate: str, used: tuple[int, ...], max_steps: int
) -> Tree:
    """The prior, parameters, log-likelihood, report and evidence. Only `used` covariates count."""
    xp, tol, kind = namespace(), fetch(tol), CONJUGATES[conjugate]
    seen = survey(constant(data), constant(resident(data._rows())), constants=False)
    sizes = xp.stack([-seen.low, seen.high, seen.widest, 1 / seen.finest])
    if is_eager() and sizes.max() > _LARGEST:
        raise ValueError(
            "data: an estimate or a standard error is beyond 1e±140, the limit of the adaptive "
            "prior; rescale the data, or use families.NPMLE() and its posterior"
        )
    valid = ~seen.invalid & (tol >= 0) & (sizes.max() <= _LARGEST)
    if not is_eager():  # The NaN of a failed fit must not reach inputs shared with other fits.
        data = frozen_unless(valid, data)
    rows, units = resident(data._rows()), seen.total_weight
    found = _found(data, rows, seen, kind, used, 1e-3 * tol * units, max_steps)
    prior, gap, steps = _prior(data, kind, found, used), found.average.gap, found.average.steps
    progress.begin("exact pass", rows.size)
    results = prior, _parameters(data, kind, found, used), total_log_marginal(prior, data)
    results = jax.tree.map(lambda leaf: xp.where(valid, leaf, xp.nan), results)
    converged, single = valid & (gap <= tol * units), xp.maximum(seen.units, units) <= 1
    status = xp.where(
        converged & single, Status.SINGLE_UNIT, Newton(max_steps)._status(converged, steps)
    )
    status = xp.where(valid, status, Status.INVALID_INPUT)
    report = Report(constant(gap), converged, status, steps, units=units, noise=seen.noise)
    return *results, report, found.average.evidence
