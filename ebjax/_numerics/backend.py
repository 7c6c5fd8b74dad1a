"""One array namespace, `xp`: NumPy on concrete values, and `jax.numpy` on traced ones.

Code written against it must not use an operator such as `+=` on an array that it did not make,
since NumPy would change that array in place.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .pytree import Array, Tree
from .taylor import Taylor, value_of

T = TypeVar("T")

_EAGER = contextvars.ContextVar("eager", default=False)
is_eager: Callable[[], bool] = _EAGER.get


@contextlib.contextmanager
def running(*, eagerly: bool) -> Iterator[None]:
    """Declare whether the enclosed code sees values or is being traced."""
    token = _EAGER.set(eagerly)
    try:
        yield
    finally:
        _EAGER.reset(token)


def is_traced(*trees: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


class _Namespace:
    def __getattribute__(self, name: str) -> Any:
        return getattr(np if is_eager() else jnp, name)


xp: Any = _Namespace()


def where(condition: Array, if_true: Array, if_false: Array) -> Array:
    """`xp.where` for guards, which most rows pass. The result may be one of the arguments."""
    if not is_eager():
        return jnp.where(condition, if_true, if_false)
    if type(condition) is np.ndarray:
        count = np.count_nonzero(condition)
        if count == 0 or count == condition.size:
            chosen, other = (if_true, if_false) if count else (if_false, if_true)
            if type(chosen) is Taylor or (type(chosen) is np.ndarray and chosen.dtype == float):
                shapes = condition.shape, getattr(other, "shape", ())
                if all(shape == chosen.shape or _fits(shape, chosen.shape) for shape in shapes):
                    return chosen
    return np.where(condition, if_true, if_false)


@functools.lru_cache(maxsize=256)
def _fits(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    return np.broadcast_shapes(shape, whole) == whole


def constant(tree: T) -> T:
    """Without derivatives."""
    return jax.tree.map(value_of, tree) if is_eager() else jax.lax.stop_gradient(tree)


def traced_once(function: Callable[..., T], **options: Any) -> Callable[..., T]:
    """For a long formula: JAX traces it once for all its uses, and NumPy just runs it."""
    staged = jax.jit(function, **options)
    return functools.wraps(function)(lambda *args: (function if is_eager() else staged)(*args))
