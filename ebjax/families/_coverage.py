"""Whether a grid that the user gave reaches every unit."""

import operator

from .._numerics import progress
from .._numerics.backend import xp
from .._numerics.broadcasting import over_units
from .._numerics.executor import portable
from .._numerics.pytree import Array, Tree
from .._numerics.status import Status
from .._passes.units import Rows, fold_units
from ..data.base import FAR_LOG_KERNEL, Data, ScaledData
from ..data.maximum_likelihood import lies_beyond


@portable
def _add_missed(shared: Tree, count: Array, block: Rows) -> tuple[Array, None]:
    model, grid, reach = shared
    columns, weights = model._screened(block)

    def missed(grid: Array, *row: Array) -> Array:
        if isinstance(model, ScaledData):
            return model._log_kernels(grid, *row).max(axis=0) < FAR_LOG_KERNEL
        return lies_beyond(model, grid, xp.ones(len(grid), bool), reach, *row)

    return count + (over_units(missed, grid, *columns) & (weights > 0)).sum(), None


def misses(model: Data, rows: Rows, grid: Array, reach: Array = 0.0) -> Array:
    """Whether a unit is about 10 standard errors or more from every point, in one pass.

    A custom model's unit must also be further than `reach`.
    """
    progress.begin("checking the grid", rows.size)
    shared, width = (model, grid, xp.asarray(reach, float)), max(len(grid), 32)
    options: Tree = {"merge": operator.add, "width": width, "keep": False, "in_cache": True}
    return fold_units(_add_missed, shared, xp.zeros(()), rows, **options)[0] > 0


def grid_status(coarse: Array, missed: Array, otherwise: Array) -> Array:
    status = xp.where(missed, Status.GRID_MISSES_DATA, otherwise)
    return xp.where(coarse, Status.GRID_TOO_COARSE, status)
