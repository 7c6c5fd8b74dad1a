"""Fewer rows with nearly the same marginal likelihood, for Newton steps to run on."""

from typing import NamedTuple

import jax
import numpy as np

from .._numerics import progress
from .._numerics.backend import is_eager, xp
from .._numerics.devices import kept_whole
from .._numerics.pytree import Array, Tree
from .._numerics.staging import fetch
from .._passes.units import MANY_ROWS, Rows, pad_like, take_units
from .cells import Cells, Lattice, Locate, group, moment_matched_rows, nonzero

_BAND = 3.0  # two octaves of width
SLOTS, LARGE_SLOTS, MAX_SLOTS = 2**13, 2**16, 2**19


class Frame(NamedTuple):
    """The origin and unit of a lattice. Taken from the data, they make cells equivariant."""

    origin: Array
    unit: Array


def cells_of(
    units: Rows,
    rows: Rows,
    locate: Locate,
    shared: Tree,
    frame: Frame,
    step: float,
    slots: int,
    max_slots: int = MAX_SLOTS,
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
    max_slots: int = MAX_SLOTS,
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
    cells = cells_of(units, rows, locate, model, frame, step, slots, max_slots)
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
