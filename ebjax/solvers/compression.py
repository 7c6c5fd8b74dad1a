"""Fewer rows with nearly the same marginal likelihood, for Newton steps to run on."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from .._numerics import progress
from .._numerics.cells import Cells, Lattice, Locate, group, moment_matched_rows
from .._numerics.pytree import Array, Tree
from .._numerics.special import shifted_exp
from .._numerics.staging import is_eager, namespace
from .._numerics.units import Rows
from .mixture import Problem

# Problems this small are solved as they are.
_MAX_DIRECT_ROWS, _MAX_DIRECT_ELEMENTS = 4096, 2**21
SLOTS = 2**13
_TRACED_SLOTS, _MAX_SLOTS = 2**16, 2**19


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
    locate: Locate, shared: Tree, rows: Rows, frame: Frame, step: float, **options: Any
) -> Cells:
    """Cells `step` widths long and about `step / 2` wide in log width."""
    xp = namespace()
    lattice = Lattice(*map(xp.asarray, (*frame, step, 1.5 / step)))
    slots = SLOTS if is_eager() else min(_TRACED_SLOTS, 2 ** (2 * rows.size).bit_length())
    while True:
        progress.begin("compressing", rows.size)
        cells = group(locate, shared, rows, lattice, slots=slots, **options)
        if not (is_eager() and cells.overflowed and slots < _MAX_SLOTS):
            return cells._replace(weight=xp.where(cells.overflowed, 0.0, cells.weight))
        slots *= 8


def _refinement(rows: Rows) -> float:
    """Finer cells save exact passes, which grow in cost with N while the cells do not."""
    return min(max(rows.size / 1e5, 1.0), 100.0) ** (1 / 6)


def by_moments(problem: Problem, locate: Locate, model: Tree, frame: Frame) -> Rows | None:
    """For a likelihood smooth in two columns: rows that match each cell's first two moments."""
    if _is_small(problem):
        return None
    step = 0.5 / _refinement(problem.rows)
    return moment_matched_rows(_group(locate, model, problem.rows, frame, step, with_moments=True))


def _locate_by_likelihood(shared: Tree, block: Rows) -> tuple[Rows, Array, Array]:
    likelihood, components = shared
    counts, log_matrix = likelihood(components, block)
    matrix = shifted_exp(log_matrix, log_matrix.max(axis=1, keepdims=True))
    index = jnp.arange(matrix.shape[1], dtype=float)
    mass = matrix @ jnp.ones_like(index)
    mean, square = matrix @ index / mass, matrix @ index**2 / mass
    width = jnp.sqrt(jnp.maximum(square - mean**2, 0.0) + 0.1)
    return Rows(block.columns, counts), jnp.nan_to_num(mean), jnp.nan_to_num(width, nan=1.0)


def by_members(problem: Problem) -> Rows | None:
    """For any likelihood: one actual row for each cell, with the cell's weight.

    Rows are placed by the centre and spread of their likelihood across the components. A rare row
    has a cell to itself, so none of the rows that a random subsample would miss is lost.
    """
    if _is_small(problem):
        return None
    cells = _group(
        _locate_by_likelihood,
        (problem.likelihood, problem.components),
        problem.rows,
        Frame(0.0, 1.0),
        0.2 / _refinement(problem.rows),
        with_moments=False,
        width=problem.width,
    )
    return Rows(cells.member, cells.weight)
