"""Few rows with nearly the likelihood of all the data, to search on."""

import math
from typing import NamedTuple

from .._numerics.backend import is_eager
from .._numerics.executor import is_small, portable
from .._numerics.pytree import Array
from .._numerics.staging import branch, fetch
from .._passes.units import Rows, evenly_spread, is_remote, local_sample, map_lazily, pad
from ..data.base import Data, ScaledData
from . import compression
from .summary import DataSummary, locate

_SIZES = 256, 1024, 4096
_LOCAL_ROWS = 2**15
# A few parameters need far less detail than the weights of a grid do.
_COARSENESS = 3.0


class Reduced(NamedTuple):
    """Rows to search on. Padding makes their number no guide to whether they are all the data."""

    rows: Rows
    exact: bool  # whether they have exactly the data's objective


@portable
def _screened_weights(model: Data, block: Rows) -> Array:
    return model._screened(block).weights


def usable_weights(model: Data, rows: Rows) -> Array:
    """The rows' weights, with 0 for those that a fit leaves out. They lie where the rows do."""
    return map_lazily(_screened_weights, model, rows)


def _padded(rows: Rows) -> Rows:
    if not is_eager() or is_small() or rows.size > _SIZES[-1]:
        return rows
    return pad(rows, next(size for size in _SIZES if size >= rows.size))


def sample_limit(cheap: bool) -> int:
    return _SIZES[-1 if cheap else 0]


def _is_few(rows: Rows, cheap: bool) -> bool:
    """Halving the rows would not repay the passes that correct for it."""
    return rows.size <= 2 * sample_limit(cheap)


def thinned_units(rows: Rows, size: int) -> Rows:
    """At most `size` of the rows, whose weights are `usable_weights`."""
    local = is_eager() and not is_remote(rows)
    alike = local and rows.weights.max() <= 2 * rows.weights.mean()
    some = (evenly_spread if alike else local_sample)(rows, _LOCAL_ROWS)
    if is_eager() and some is not rows and not some.weights.any():  # Nearly every row is left out.
        some = fetch(rows)
    return fetch(some) if some.size <= size else compression.thinned(some, size)


def subsample(rows: Rows, *, cheap: bool = True) -> Reduced:
    """Few enough rows to search on. Fewer still unless the likelihood is `cheap`."""
    exact = _is_few(rows, cheap)
    return Reduced(
        _padded(fetch(rows) if exact else thinned_units(rows, sample_limit(cheap))), exact
    )


class CompressedRows(NamedTuple):
    """Rows with nearly the data's likelihood. Small data stands for itself."""

    sample: Reduced
    cells: Rows | None = None  # if they are known to be good, and are worth having


def compressed_rows(
    model: Data, rows: Rows, summary: DataSummary, *, cheap: bool = True
) -> CompressedRows:
    def sampled() -> Reduced:
        return subsample(rows._replace(weights=usable_weights(model, rows)), cheap=cheap)

    if _is_few(rows, cheap):
        return CompressedRows(subsample(rows))
    if not isinstance(model, ScaledData):
        return CompressedRows(sampled())
    # Counts have few cells, in which the likelihood is further from quadratic.
    coarseness = _COARSENESS if model._domain[0] == -math.inf else _COARSENESS / 2
    cells = compression.by_moments(
        rows, locate, model, summary.frame, rows, coarseness, compression.LARGE_SLOTS
    )
    filled = (cells.weights > 0).any()
    sample = branch(
        filled,
        lambda: _padded(compression.thinned(cells, sample_limit(cheap))),
        lambda: sampled().rows,
    )
    useful = is_eager() and filled and cells.size < rows.size / 8
    return CompressedRows(Reduced(sample, False), _padded(cells) if useful else None)
