"""The first pass of a fit: validity, total weight, constants and the extent of the data."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from .._numerics import progress
from .._numerics.backend import is_eager, where, xp
from .._numerics.pytree import Array, Tree
from .._numerics.status import Status
from .._passes.units import Rows, fold_units
from .._special.elementary import log
from ..data.base import Data, ScaledData
from .compression import Frame


class DataSummary(NamedTuple):
    invalid: Array
    total_weight: Array  # of the informative rows
    units: Array  # their number
    log_peak: Array  # the part of the log-likelihood that no prior changes
    log_width: Array  # the weighted sum of log standard errors; NaN for a model without a scale
    # The extreme estimates and standard errors, on the model's scale.
    low: Array
    high: Array
    finest: Array
    widest: Array

    @property
    def noise(self) -> Array:
        """A typical standard error: their geometric mean, or 0 for a model without a scale."""
        return xp.nan_to_num(xp.exp(self.log_width / self.total_weight))

    @property
    def single(self) -> Array:
        return xp.maximum(self.units, self.total_weight) <= 1

    def shortfall(self, model: Data) -> Array:
        """The status of a family that is free to give the prior any centre and spread."""
        shown = model._shows_spread(self.finest) | (self.low == self.high)
        status = xp.where(shown, Status.OK, Status.UNIDENTIFIED)
        return xp.where(self.single, Status.SINGLE_UNIT, status)

    @property
    def anchored(self) -> Array:
        """Measured from an origin too far off, the bulk of the data would lose its digits."""
        return self.high - self.low < 1e11 * self.finest

    @property
    def frame(self) -> Frame:
        span = self.high - self.low
        anchored = self.anchored
        unit = xp.where(span > 0, span, self.finest)
        return Frame(xp.where(anchored, self.low, 0.0), xp.where(anchored, unit, 1.0))


def locate(model: ScaledData, block: Rows) -> tuple[Rows, Array, Array, Array]:
    block = model._screened(block)
    return block, *model._locate(*block.columns), model._kind(*block.columns)


def _joins() -> Tree:
    return xp.logical_or, *[xp.add] * 4, *[xp.minimum, xp.maximum] * 2


def _merge(a: DataSummary, b: DataSummary) -> DataSummary:
    return DataSummary(*(join(x, y) for join, x, y in zip(_joins(), a, b, strict=True)))


def _reduced(each: Tree) -> Tree:
    """XLA reads the rows once for all the columns."""
    if is_eager():
        return [join.reduce(column) for join, column in zip(_joins(), each, strict=True)]
    return jax.lax.reduce(each, tuple(_nothing()), lambda *both: tuple(_merge(*both)), (0,))


@dataclass(frozen=True)
class _Accumulate:
    constants: bool
    portable = True

    def __call__(self, model: Data, summary: DataSummary, block: Rows) -> tuple[DataSummary, None]:
        block, real = Rows(block.columns[0], block.weights), block.columns[1]
        invalid = model._invalid(block, fitting=True) & real  # Padding need not be valid.
        columns, weights = model._screened(block)
        counted = weights > 0
        peaks = where(counted, weights * model._log_peak(*columns), 0.0)
        scaled = isinstance(model, ScaledData)
        position, width = model._locate(*columns) if isinstance(model, ScaledData) else (0.0, 1.0)
        extremes = [
            where(counted, values, nothing)
            for values in (position, width)
            for nothing in (xp.inf, -xp.inf)
        ]
        each = (
            invalid,
            weights,
            1.0 * counted,
            peaks if self.constants else xp.zeros_like(weights),
            where(counted, weights * log(width), 0.0) if scaled else xp.nan * weights,
            *extremes,
        )
        return _merge(summary, DataSummary(*_reduced(each))), None


def _nothing() -> DataSummary:
    values = 0.0, 0.0, 0.0, 0.0, np.inf, -np.inf, np.inf, -np.inf
    return DataSummary(np.asarray(False), *map(np.asarray, values))


def summarise_data(data: Data, rows: Rows, *, constants: bool = True) -> DataSummary:
    """Raises for invalid data when eager; otherwise `invalid` says so.

    Without `constants`, `log_peak` is left at 0.
    """
    progress.begin("checking", rows.size)
    step = _Accumulate(constants)
    rows = rows._replace(columns=(rows.columns, xp.broadcast_to(True, rows.size)))
    summary, _ = fold_units(
        step, data._model(), _nothing(), rows, merge=_merge, keep=False, plain=True
    )
    if is_eager() and summary.invalid:
        data._raise_for_bad_rows(fitting=True)
    if is_eager() and not summary.total_weight > 0:
        raise ValueError(
            "data has no observations to fit: every row is missing, uninformative "
            "or has no positive weight"
        )
    return summary._replace(invalid=summary.invalid | ~(summary.total_weight > 0))
