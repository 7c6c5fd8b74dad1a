"""The first pass of a fit: validity, total weight, constants and the extent of the data."""

from typing import NamedTuple

import jax.numpy as jnp

from .._numerics import progress
from .._numerics.pytree import Array
from .._numerics.staging import is_eager, namespace
from .._numerics.units import Rows, fold_units
from ..data.base import Data, ScaledData
from ..solvers.compression import Frame


class Survey(NamedTuple):
    invalid: Array
    total_weight: Array  # of the informative rows
    log_peak: Array  # the part of the log-likelihood that no prior changes
    # The extreme estimates and the smallest standard error, on the model's scale.
    low: Array
    high: Array
    finest: Array

    @property
    def frame(self) -> Frame:
        xp = namespace()
        span = self.high - self.low
        # Measured from an origin too far off, the bulk of the data would lose its digits.
        anchored = span < 1e11 * self.finest
        unit = xp.where(span > 0, span, self.finest)
        return Frame(xp.where(anchored, self.low, 0.0), xp.where(anchored, unit, 1.0))


def locate(model: ScaledData, block: Rows) -> tuple[Rows, Array, Array]:
    block = model._screened(block)
    return block, *model._locate(*block.columns)


def _accumulate(model: Data, seen: Survey, block: Rows) -> tuple[Survey, None]:
    columns, weights = model._screened(block)
    seen = seen._replace(
        total_weight=seen.total_weight + weights.sum(),
        log_peak=seen.log_peak
        + jnp.where(weights > 0, weights * model._log_peak(*columns), 0).sum(),
    )
    if isinstance(model, ScaledData):
        position, width = model._locate(*columns)
        seen = seen._replace(
            low=position.min(where=weights > 0, initial=seen.low),
            high=position.max(where=weights > 0, initial=seen.high),
            finest=width.min(where=weights > 0, initial=seen.finest),
        )
    return seen, None


def survey(data: Data, rows: Rows) -> Survey:
    """Raises for invalid data when eager; otherwise `invalid` says so."""
    xp = namespace()
    if is_eager():
        data._raise_for_bad_rows(fitting=True)
    invalid = xp.asarray(False) if is_eager() else data._invalid(rows, fitting=True).any()
    progress.begin("checking", rows.size)
    nothing = Survey(invalid, *(xp.full((), v, float) for v in (0, 0, xp.inf, -xp.inf, xp.inf)))
    seen, _ = fold_units(_accumulate, data._model(), nothing, rows, keep=False)
    if is_eager() and not seen.total_weight > 0:
        raise ValueError(
            "data has no observations to fit: every row is missing, uninformative "
            "or has no positive weight"
        )
    return seen._replace(invalid=seen.invalid | ~(seen.total_weight > 0))
