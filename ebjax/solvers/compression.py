"""Fewer rows with nearly the same marginal likelihood, for Newton steps to run on."""

from typing import NamedTuple

import jax
import numpy as np

from .._numerics import progress
from .._numerics.backend import is_eager, where, xp
from .._numerics.cells import Cells, Lattice, Locate, group, moment_matched_rows, nonzero
from .._numerics.devices import kept_whole
from .._numerics.host import portable
from .._numerics.pytree import Array, Tree
from .._numerics.special import shifted_exp
from .._numerics.staging import bincount, fetch
from .._numerics.units import MANY_ROWS, Rows, map_units, overview, pad_like, take_units
from .mixture import Problem

# The axis is stretched where fewer rows than this lie within one likelihood's width.
_CROWD, _MAX_STRETCH = 5000, 200.0
_BAND = 3.0  # two octaves of width
SLOTS, _LOCATED_ROWS = 2**13, 2**20
LARGE_SLOTS, _MAX_SLOTS = 2**16, 2**19


class Frame(NamedTuple):
    """The origin and unit of a lattice. Taken from the data, they make cells equivariant."""

    origin: Array
    unit: Array


def _group(
    units: Rows,
    rows: Rows,
    locate: Locate,
    shared: Tree,
    frame: Frame,
    step: float,
    slots: int,
    max_slots: int = _MAX_SLOTS,
) -> Cells:
    """Cells of `rows`, `step` widths long and about `step / 2` wide in log width."""
    lattice = Lattice(*map(xp.asarray, (*frame, step, 1.5 / step)))
    if not is_eager():  # A traced table cannot grow, and needs no more than a cell for each row.
        slots = min(max(slots, LARGE_SLOTS), 2 ** (2 * rows.size).bit_length())
    elif rows.size < units.size:
        rows = pad_like(rows, units)
    progress.begin("compressing", rows.size)
    cells = group(locate, shared, rows, lattice, slots, max_slots)
    return cells._replace(weight=xp.where(cells.overflowed, 0.0, cells.weight))


def by_moments(
    units: Rows,
    locate: Locate,
    model: Tree,
    frame: Frame,
    rows: Rows,
    coarseness: float,
    max_slots: int = _MAX_SLOTS,
    *,
    banded: bool = False,
) -> Rows:
    """For a likelihood smooth in two columns: rows that match each cell's first two moments.

    They are in order of position; if `banded`, within bands of similar width. A block of precise
    rows then touches few atoms.
    """
    # Finer cells save exact passes, which grow in cost with N while the cells do not. At this
    # step the second exact pass of a mixture usually certifies the default tolerance.
    step = 0.26 * coarseness / min(max(units.size / 1e5, 0.03), 10.0) ** (1 / 6)
    slots = SLOTS if units.size < MANY_ROWS * coarseness**8 else LARGE_SLOTS
    cells = _group(units, rows, locate, model, frame, step, slots, max_slots)
    if banded and is_eager():
        order = np.argsort(cells.level * step // _BAND, stable=True)
        cells = jax.tree.map(lambda array: array[order] if array.ndim else array, cells)
    return kept_whole(moment_matched_rows(cells))


def thinned(rows: Rows, size: int) -> Rows:
    """At most `size` of the rows, evenly spread and reweighted. Cells at both ends are all kept."""
    rows = kept_whole(rows)
    weights = xp.where(rows.weights > 0, fetch(rows.weights), 0.0)
    rank = xp.cumsum(weights > 0)
    ends = (weights > 0) & ((rank <= size // 64) | (rank > rank[-1] - size // 64))
    score = xp.sqrt(weights)
    chance = xp.zeros_like(score)
    for _ in range(3):
        certain = ends | (chance == 1)
        rate = (size - 1 - certain.sum()) / xp.maximum((score * ~certain).sum(), 1e-300)
        chance = xp.where(certain, 1.0, xp.minimum(rate * score, 1.0))
    chance = xp.where(rank[-1] <= size, weights > 0, chance)
    taken = xp.diff(xp.floor(xp.cumsum(chance) + 0.5), prepend=0.0) > 0
    kept = nonzero(taken, size)
    share = xp.where(xp.arange(len(kept)) < taken.sum(), weights[kept] / chance[kept], 0.0)
    columns = take_units(rows.columns, kept)
    return kept_whole(Rows(columns, share * (weights.sum() / share.sum())))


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
    rows = overview(rows, _LOCATED_ROWS)
    progress.begin("locating", rows.size)
    (centre, width), counts = fetch(map_units(_centre_and_spread, shared, rows, problem.width))
    column, present = centre.astype(int), counts > 0
    crowd = bincount(column, present * width, problem.width)
    stretch = xp.clip(_CROWD / coarseness**4 / (crowd + 1), 1.0, _MAX_STRETCH)
    located = Rows((centre, width, xp.arange(rows.size)), counts)
    units = problem.rows.size
    step = 0.1 * coarseness / min(units / 1e5, 100.0) ** 0.27
    slots = min(max(SLOTS, 2 ** (units // 4).bit_length()), _MAX_SLOTS)
    cells = _group(problem.rows, located, _locate_stretched, stretch, Frame(0.0, 1.0), step, slots)
    return Rows(take_units(rows.columns, cells.member[2]), cells.weight)
