"""The default family."""

from typing import Any

import jax
import numpy as np

from ..._numerics import progress
from ..._numerics.backend import constant, is_eager, xp
from ..._numerics.precision import in_float64
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import branch, fetch
from ..._numerics.status import Status
from ..._passes.units import Rows, resident
from ..._reduction.summary import DataSummary, summarise_data
from ..._special.quadrature import frozen_unless
from ...bayes.mapping import total_log_marginal
from ...data.base import Data, ScaledData
from ...dist import Conditional, Distribution, Mixture, Normal
from ...dist.adaptive import Trended
from ...dist.conditional import Filling
from ...dist.conjugate import CONJUGATES, Conjugate, published
from ...solvers import EM, Newton
from ...solvers.base import checked_solver
from .._base import Estimate, Family, Report, Unavailable
from ..linear import all_covariates, column_names
from .candidates import NAMES
from .regression import Units
from .rows import MOST_DIRECT_ROWS, binned, sample
from .trends import Found, best, trend_of

_MOST_COVARIATES = 256
_LARGEST = 1e140  # The widest components' variances must not overflow.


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
        used = all_covariates(data)
        if len(used) > _MOST_COVARIATES:
            raise ValueError(f"covariates: {len(used)} are past the limit of {_MOST_COVARIATES}")
        options: Any = {"conjugate": conjugate.name, "used": used, "max_steps": steps}
        *found, _ = in_float64(estimate, data, tol, like=data, wide=True, **options)
        return Estimate._make([*found, _no_standard_errors])


def _no_standard_errors() -> Tree:
    raise Unavailable("Adaptive estimates mixture weights, which have no standard errors")


def _found(
    data: Any,
    rows: Rows,
    summary: DataSummary,
    conjugate: Conjugate,
    used: tuple[int, ...],
    *options: Any,
) -> Found:
    model = data._model()
    binnable = isinstance(model, ScaledData) and not any(map(np.ndim, data.columns[2:]))
    binnable = binnable and rows.size > MOST_DIRECT_ROWS

    def from_cells() -> Found:
        units = Units.of(model, conjugate, binned(model, rows, summary))
        width = data.covariates.shape[1] if used else 0
        return best(units, *trend_of(units, xp.zeros((len(units.counts), width))), *options)

    if binnable and not used:
        return from_cells()
    some, covariates = sample(data, rows, used)
    units = Units.of(model, conjugate, some)
    trend, offsets = trend_of(units, covariates)
    if not binnable:
        return best(units, trend, offsets, *options)
    return branch(
        trend.loc.any() | trend.scale.any(),
        lambda: best(units, trend, offsets, *options),
        from_cells,
    )


def _prior(data: Data, conjugate: Conjugate, found: Found, used: tuple[int, ...]) -> Distribution:
    (weights, *components), trend = found.average[:3], found.trend
    if is_eager() and not (trend.loc.any() or trend.scale.any()):
        return Mixture._unchecked(weights, published(conjugate, *components))
    base = Mixture._unchecked(weights, Normal._unchecked(*components))
    prior = Trended._unchecked(conjugate, base, trend, None, None)
    if not used:
        return prior
    rule = Filling._unchecked(prior)
    return Conditional._unchecked(rule, trend.centre[1:], data.covariate_names, used)


def _parameters(data: Data, conjugate: Conjugate, found: Found, used: tuple[int, ...]) -> Tree:
    names = [NAMES[0], "skewed peak" if conjugate.bounded else NAMES[1], *NAMES[2:]]
    given = column_names(data) if used else ()
    features = "log se", *(name + " (covariate)" * (name == "log se") for name in given)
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
    tol, kind = fetch(tol), CONJUGATES[conjugate]
    summary = summarise_data(constant(data), constant(resident(data._rows())), constants=False)
    sizes = xp.stack([-summary.low, summary.high, summary.widest, 1 / summary.finest])
    if is_eager() and sizes.max() > _LARGEST:
        raise Unavailable(
            "data: an estimate or a standard error is beyond 1e±140, the limit of the adaptive "
            "prior; rescale the data, or use families.NPMLE() and its posterior"
        )
    valid = ~summary.invalid & (tol >= 0) & (sizes.max() <= _LARGEST)
    if not is_eager():  # The NaN of a failed fit must not reach inputs shared with other fits.
        data = frozen_unless(valid, data)
    rows, units = resident(data._rows()), summary.total_weight
    found = _found(data, rows, summary, kind, used, 1e-3 * tol * units, max_steps)
    prior, gap, steps = _prior(data, kind, found, used), found.average.gap, found.average.steps
    progress.begin("exact pass", rows.size)
    results = prior, _parameters(data, kind, found, used), total_log_marginal(prior, data)
    results = jax.tree.map(lambda leaf: xp.where(valid, leaf, xp.nan), results)
    converged = valid & (gap <= tol * units)
    status = xp.where(
        converged, summary.shortfall(data), Newton(max_steps)._status(converged, steps)
    )
    status = xp.where(valid, status, Status.INVALID_INPUT)
    report = Report(constant(gap), converged, status, steps, units=units, noise=summary.noise)
    return *results, report, found.average.evidence
