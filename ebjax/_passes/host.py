"""The NumPy executor, which runs the passes of a small problem."""

import functools

import jax
import numpy as np

from .._numerics import progress
from .._numerics.executor import MOST_ELEMENTS, MOST_ROWS, runs_on_host
from .._numerics.pytree import Tree
from .rows import Rows, Step

# A block's intermediates stay in cache, and an operation on them outlasts its call from Python.
_BLOCK_ELEMENTS = 2**16


def suits(step: Step, shared: Tree, rows: Rows, width: int) -> bool:
    # Cells can make four rows of each unit.
    few = rows.size * width <= MOST_ELEMENTS and 0 < rows.size <= 4 * MOST_ROWS
    return few and getattr(step, "portable", False) and runs_on_host(shared, rows)


def fold_on_host(
    step: Step, shared: Tree, carry: Tree, rows: Rows, width: int, keep: bool
) -> tuple[Tree, Tree]:
    _keep_freed_memory()
    count = -(-rows.size * width // _BLOCK_ELEMENTS)
    size, parts = -(-rows.size // count), []
    for start in range(0, rows.size, size):
        part = functools.partial(_sliced, slice(start, start + size))
        carry, values = step(shared, carry, rows if count == 1 else jax.tree.map(part, rows))
        parts.append(values if keep else None)
    progress.advance(rows.size)
    return carry, jax.tree.map(lambda *blocks: np.concatenate(blocks), *parts)


@functools.cache
def _keep_freed_memory() -> None:
    """glibc keeps freed memory up to twice the largest block that it has freed, if under 32 MB.

    Otherwise it returns a block's intermediates to the system, and page faults double the time.
    """
    np.empty(31 * 2**20, np.uint8)


def _sliced(rows: slice, array: np.ndarray) -> np.ndarray:
    return array[rows]
