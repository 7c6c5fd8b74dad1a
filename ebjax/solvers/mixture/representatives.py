"""Compression for any likelihood: one actual row for each cell of similar rows."""

from ..._numerics import progress
from ..._numerics.backend import where, xp
from ..._numerics.executor import portable
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import bincount, fetch
from ..._passes.units import Rows, local_sample, map_units, take_units
from ..._reduction.compression import MAX_SLOTS, SLOTS, Frame, cells_of
from ..._special.elementary import shifted_exp
from .problem import Problem

# The axis is stretched where fewer rows than this lie within one likelihood's width.
_CROWD, _MAX_STRETCH = 5000, 200.0
_LOCATED_ROWS = 2**20


@portable
def _centre_and_spread(shared: Tree, block: Rows) -> Rows:
    likelihood, components, powers = shared
    counts, log_matrix = likelihood(components, block)
    shift = log_matrix.max(axis=1)
    matrix = shifted_exp(log_matrix, shift[:, None])
    mass, first, second = (matrix @ power for power in powers)
    possible = xp.isfinite(shift)
    mean = where(possible, first / mass, 0.0)
    variance = where(possible, second / mass - mean**2, 0.0)
    return Rows((mean, xp.sqrt(xp.maximum(variance, 0.0) + 0.1)), counts)


def _locate_stretched(stretch: Array, block: Rows) -> tuple[Rows, Array, Array, Array]:
    centre, width, _ = block.columns
    column = centre.astype(int)
    return (
        block,
        (xp.cumsum(stretch) - stretch)[column] + (centre - column) * stretch[column],
        width,
        0,
    )


def by_members(problem: Problem, rows: Rows, coarseness: float) -> Rows:
    """For any likelihood: one actual row for each cell, with the cell's weight.

    Rows are placed by the centre and spread of their likelihood across the components. Where rows
    are few, each one sways an atom, so the axis is stretched until most have a cell to themselves.
    """
    shared = *problem[:2], [xp.arange(problem.width, dtype=float) ** power for power in range(3)]
    rows = local_sample(rows, _LOCATED_ROWS)
    progress.begin("locating", rows.size)
    (centre, width), counts = fetch(map_units(_centre_and_spread, shared, rows, problem.width))
    column, present = centre.astype(int), counts > 0
    crowd = bincount(column, present * width, problem.width)
    stretch = xp.clip(_CROWD / coarseness**4 / (crowd + 1), 1.0, _MAX_STRETCH)
    located = Rows((centre, width, xp.arange(rows.size)), counts)
    units = problem.rows.size
    step = 0.1 * coarseness / min(units / 1e5, 100.0) ** 0.27
    slots = min(max(SLOTS, 2 ** (units // 4).bit_length()), MAX_SLOTS)
    cells = cells_of(
        problem.rows, located, _locate_stretched, stretch, Frame(0.0, 1.0), step, slots
    )
    return Rows(take_units(rows.columns, cells.member[2]), cells.weight)
