"""The NumPy executor, which runs the passes of a small problem and compiles nothing.

The choice is a static rule on sizes and types, so a result never depends on earlier calls.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from . import progress
from .backend import is_eager
from .pytree import Record, Tree
from .rows import Rows, Step

F = TypeVar("F", bound=Callable[..., Any])

# Compiled passes are several times faster, and take seconds to compile. Up to these many rows, and
# rows times components in one pass, one analysis is over before they would start.
MOST_ROWS, MOST_ELEMENTS = 2**15, 2**25
# A block's intermediates stay in cache, and an operation on them outlasts its call from Python.
_BLOCK_ELEMENTS = 2**16

_SMALL = contextvars.ContextVar("small", default=False)


def portable(function: F) -> F:
    """Marks a step, kernel or summary that is written for both executors."""
    function.portable = True  # type: ignore[attr-defined]
    return function


def sized_by(inputs: Tree) -> contextlib.AbstractContextManager[None]:
    """Scopes one call. A large problem compiles even its passes over compressed rows."""
    leaves = jax.tree.leaves(inputs)
    return small_if(all(type(a) is np.ndarray and a.shape[:1] <= (MOST_ROWS,) for a in leaves))


@contextlib.contextmanager
def small_if(condition: bool) -> Iterator[None]:
    token = _SMALL.set(condition)
    try:
        yield
    finally:
        _SMALL.reset(token)


def is_small() -> bool:
    return is_eager() and _SMALL.get()


def runs_on_host(*trees: Tree) -> bool:
    """Whether the problem is small, and all the objects in `trees` are portable."""

    def foreign(node: Any) -> bool:
        return isinstance(node, jax.Array) or (isinstance(node, Record) and not node._portable)

    return is_small() and not any(map(foreign, jax.tree.leaves(trees, is_leaf=foreign)))


def suits(step: Step, shared: Tree, rows: Rows, width: int) -> bool:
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
