"""Which executor runs a pass: NumPy, which compiles nothing, or XLA.

The choice is a static rule on sizes and types, so a result never depends on earlier calls.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from .backend import is_eager
from .pytree import Record, Tree

F = TypeVar("F", bound=Callable[..., Any])

# Compiled passes are several times faster, and take seconds to compile. Up to this many rows, and
# rows times components in a pass, NumPy finishes one analysis in about that time or less.
MOST_ROWS, MOST_ELEMENTS = 2**15, 2**25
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
