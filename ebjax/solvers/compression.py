"""Fewer rows with nearly the same marginal likelihood, for Newton steps to run on."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from .._numerics import progress
from .._numerics.cells import Cells, Lattice, Locate, group, moment_matched_rows
from .._numerics.pytree import Array, Tree
from .._numerics.special import shifted_exp
from .._numerics.staging import is_eager, namespace
from .._numerics.units import Rows, block_size, pad
from .mixture import Problem

# Problems this small are solved as they are.
_MAX_DIRECT_ROWS, _MAX_DIRECT_ELEMENTS = 4096, 2**21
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
    problem: Problem,
    rows: Rows,
    locate: Locate,
    shared: Tree,
    frame: Frame,
    step: float,
    **options: Any,
) -> Cells:
    """Cells about `step` widths long and `step / 2` wide in log width, for 100,000 units."""
    xp, units = namespace(), problem.rows.size
    # Finer cells save exact passes, which grow in cost with N while the cells do not.
    step /= min(max(units / 1e5, 0.03), 10.0) ** (1 / 6)
    lattice = Lattice(*map(xp.asarray, (*frame, step, 1.5 / step)))
    slots = min(_LARGE_SLOTS, 2 ** (2 * units).bit_length())
    if is_eager():
        slots = SLOTS if units < 2**18 else _LARGE_SLOTS
        if rows is not problem.rows:  # Blocks of the data's own size share its compiled pass.
            rows = pad(rows, block_size(problem.rows, options.get("width", 1)))
    while True:
        progress.begin("compressing", rows.size)
        cells = group(locate, shared, rows, lattice, slots=slots, **options)
        if not (is_eager() and cells.overflowed and slots < _MAX_SLOTS):
            return cells._replace(weight=xp.where(cells.overflowed, 0.0, cells.weight))
        slots *= 8


def by_moments(
    problem: Problem, locate: Locate, model: Tree, frame: Frame, rows: Rows, coarseness: float
) -> Rows | None:
    """For a likelihood smooth in two columns: rows that match each cell's first two moments."""
    if _is_small(problem):
        return None
    cells = _group(problem, rows, locate, model, frame, 0.26 * coarseness, with_moments=True)
    return moment_matched_rows(cells)


def _locate_by_likelihood(shared: Tree, block: Rows) -> tuple[Rows, Array, Array]:
    likelihood, components = shared
    counts, log_matrix = likelihood(components, block)
    matrix = shifted_exp(log_matrix, log_matrix.max(axis=1, keepdims=True))
    index = jnp.arange(matrix.shape[1], dtype=float)
    mass = matrix @ jnp.ones_like(index)
    mean, square = matrix @ index / mass, matrix @ index**2 / mass
    width = jnp.sqrt(jnp.maximum(square - mean**2, 0.0) + 0.1)
    return Rows(block.columns, counts), jnp.nan_to_num(mean), jnp.nan_to_num(width, nan=1.0)


def by_members(problem: Problem, rows: Rows, coarseness: float) -> Rows | None:
    """For any likelihood: one actual row for each cell, with the cell's weight.

    Rows are placed by the centre and spread of their likelihood across the components. A rare row
    has a cell to itself, so none of the rows that a random subsample would miss is lost.
    """
    if _is_small(problem):
        return None
    cells = _group(
        problem,
        rows,
        _locate_by_likelihood,
        (problem.likelihood, problem.components),
        Frame(0.0, 1.0),
        0.12 * coarseness,
        with_moments=False,
        width=problem.width,
    )
    return Rows(cells.member, cells.weight)
