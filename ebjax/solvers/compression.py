"""Fewer rows with nearly the same marginal likelihood, for Newton steps to run on."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._numerics import progress
from .._numerics.cells import Cells, Lattice, Locate, group, moment_matched_rows
from .._numerics.pytree import Array, Tree
from .._numerics.special import shifted_exp
from .._numerics.staging import bincount, fetch, is_eager, namespace
from .._numerics.units import MANY_ROWS, Rows, map_units, pad_like
from .mixture import Problem

# Problems this small are solved as they are.
_MAX_DIRECT_ROWS, _MAX_DIRECT_ELEMENTS = 4096, 2**21
# The axis is stretched where fewer rows than this lie within one likelihood's width.
_CROWD, _MAX_STRETCH = 5000, 200.0
SLOTS = 2**13
_LARGE_SLOTS, _MAX_SLOTS = 2**16, 2**19


class Frame(NamedTuple):
    """The origin and unit of a lattice. Taken from the data, they make cells equivariant."""

    origin: Array
    unit: Array


def _is_small(problem: Problem) -> bool:
    rows = problem.rows.size
    return rows <= _MAX_DIRECT_ROWS and (
        rows <= 256 or rows * problem.width <= _MAX_DIRECT_ELEMENTS
    )


def _group(
    units: Rows, rows: Rows, locate: Locate, shared: Tree, frame: Frame, step: float, slots: int
) -> Cells:
    """Cells of `rows`, `step` widths long and about `step / 2` wide in log width."""
    xp = namespace()
    lattice = Lattice(*map(xp.asarray, (*frame, step, 1.5 / step)))
    if not is_eager():  # A traced table cannot grow, and needs no more than a cell for each row.
        slots = min(max(slots, _LARGE_SLOTS), 2 ** (2 * rows.size).bit_length())
    elif rows.size < units.size:
        rows = pad_like(rows, units)
    while True:
        progress.begin("compressing", rows.size)
        cells = group(locate, shared, rows, lattice, slots)
        if not (is_eager() and cells.overflowed and slots < _MAX_SLOTS):
            return cells._replace(weight=xp.where(cells.overflowed, 0.0, cells.weight))
        slots *= 8


def by_moments(
    problem: Problem, locate: Locate, model: Tree, frame: Frame, rows: Rows, coarseness: float
) -> Rows | None:
    """For a likelihood smooth in two columns: rows that match each cell's first two moments."""
    if _is_small(problem):
        return None
    units = problem.rows.size
    # Finer cells save exact passes, which grow in cost with N while the cells do not. At this
    # step the second exact pass usually certifies the default tolerance.
    step = 0.26 * coarseness / min(max(units / 1e5, 0.03), 10.0) ** (1 / 6)
    slots = SLOTS if units < MANY_ROWS else _LARGE_SLOTS
    return moment_matched_rows(_group(problem.rows, rows, locate, model, frame, step, slots))


def _centre_and_spread(shared: Tree, block: Rows) -> Rows:
    likelihood, components, powers = shared
    counts, log_matrix = likelihood(components, block)
    shift = log_matrix.max(axis=1)
    matrix = shifted_exp(log_matrix, shift[:, None])
    mass, first, second = (matrix @ power for power in powers)
    possible = jnp.isfinite(shift)
    mean = jnp.where(possible, first / mass, 0.0)
    variance = jnp.where(possible, second / mass - mean**2, 0.0)
    return Rows((mean, jnp.sqrt(jnp.maximum(variance, 0.0) + 0.1)), counts)


def _locate_stretched(stretch: Array, block: Rows) -> tuple[Rows, Array, Array]:
    centre, width, _ = block.columns
    column = centre.astype(int)
    return (
        block,
        (jnp.cumsum(stretch) - stretch)[column] + (centre - column) * stretch[column],
        width,
    )


def by_members(problem: Problem, rows: Rows, coarseness: float) -> Rows | None:
    """For any likelihood: one actual row for each cell, with the cell's weight.

    Rows are placed by the centre and spread of their likelihood across the components. Where rows
    are few, each one sways an atom, so the axis is stretched until most have a cell to themselves.
    """
    if _is_small(problem):
        return None
    xp = namespace()
    shared = *problem[:2], [xp.arange(problem.width, dtype=float) ** power for power in range(3)]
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
    return Rows(fetch(jax.tree.map(lambda a: a[cells.member[2]], rows.columns)), cells.weight)
