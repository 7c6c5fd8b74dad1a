"""Control flow that runs in Python on concrete values and is staged on traced ones.

Solvers are written once against these helpers. Eagerly, their bookkeeping runs in NumPy, which
compiles nothing and allows sizes that follow the data.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .backend import is_eager, is_traced, running
from .devices import to_host
from .pytree import Array, Tree

T = TypeVar("T")

# A program holds from 40 to a few hundred of the 65,530 memory maps that Linux allows a process.
# A fit with its summary uses 5 to 20 programs.
KEPT_PROGRAMS = 128
_LOOKUP = threading.RLock()

# Compiler options. JAX 0.10 still has XLA's older CPU code generator, which compiles faster, and
# runs short formulas as fast.
FOR_SHORT_FORMULAS = (
    {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
)
# With LLVM's first level too, long formulas compile in half the time. On this few rows that saves
# seconds, and costs milliseconds.
FEW_ROWS, FOR_FEW_ROWS = 2**11, FOR_SHORT_FORMULAS | {"xla_backend_optimization_level": 1}


@contextlib.contextmanager
def float64_scope() -> Iterator[None]:
    """The JAX settings that library code is written for, in this thread alone.

    Its intermediates hold NaN and infinities on purpose.
    """
    rank, dtype = jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard")
    with jax.enable_x64(True), rank, dtype, jax.debug_nans(False), jax.debug_infs(False):
        yield


def default_device() -> Any:
    """The device or platform chosen with `jax.default_device`, or None."""
    return jax.default_device.value


def either(condition: Array, if_true: Array, if_false: Array) -> Array:
    """`where` for results, outside `in_float64`. Concrete ones stay so, even inside `jit`."""
    values = condition, if_true, if_false
    return (jnp if is_traced(values) else np).where(*values)


def fetch(tree: T) -> T:
    """Bring results to the host when running eagerly."""
    return jax.tree.map(to_host, tree) if is_eager() else tree


class compiled:
    """`jax.jit` for functions that use this module. Keyword arguments are static.

    Code is kept for the most recent combinations of those and of the other arguments' structure.
    """

    def __init__(self, function: Callable[..., Tree], **options: Any) -> None:
        self._function, self._options, self.__name__ = function, options, function.__name__

    def __call__(self, *args: Tree, **static: Any) -> Tree:
        with running(eagerly=False):  # JAX may call derivative rules after the function returns.
            return self._for(args, static)(*args)

    def eval_shape(self, *args: Tree) -> Tree:
        with running(eagerly=False):
            return self._for(args, {}).eval_shape(*args)

    def _for(self, args: Tree, static: dict[str, Any]) -> Any:
        with _LOOKUP:  # Two threads that missed together would each compile a copy.
            return _jitted(self, jax.tree.structure(args), **static)


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _jitted(owner: compiled, structure: Any, /, **static: Any) -> Any:
    """JAX frees a function's code along with the function, so each entry has its own."""

    def staged(*args: Tree) -> Tree:
        with running(eagerly=False):
            return owner._function(*args, **static)

    staged.__name__ = owner.__name__
    return jax.jit(staged, **owner._options)


def shapes_of(function: Callable[..., Tree], *args: Tree) -> Tree:
    """`jax.eval_shape` for functions that use this module."""
    with running(eagerly=False):
        return jax.eval_shape(function, *args)


def while_loop(proceed: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
    if not is_eager():
        return jax.lax.while_loop(proceed, step, state)
    while proceed(state):
        state = step(state)
    return state


def repeat(count: int, step: Callable[[T], T], state: T) -> T:
    """A loop of fixed length, which has derivatives."""
    if not is_eager():
        return jax.lax.fori_loop(0, count, lambda _, state: step(state), state)
    return functools.reduce(lambda state, _: step(state), range(count), state)


def each(function: Callable[[Array], T], rows: Array) -> T:
    """`function` of each row in turn, stacked. It is traced once."""
    if not is_eager():
        return jax.lax.map(function, rows)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(function, rows))


def branch(condition: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    if is_eager():
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)


def round_up(size: int, smallest: int = 8) -> int:
    """The next of `smallest` times 1, 1.5, 2, 3, 4, 6, ..., so that few shapes are compiled."""
    while smallest * 3 // 2 < size:
        smallest *= 2
    return smallest if size <= smallest else smallest * 3 // 2


def with_capacity(needed: Array, smallest: int, largest: int, run: Callable[[int], T]) -> T:
    """Call `run` with a static size of at least `needed` and at most `largest`."""
    if is_eager():
        return run(min(round_up(int(needed), smallest), largest))
    # Every traced size is compiled whether it runs or not, so sizes go up in wide steps.
    if largest <= 2 * smallest:
        return run(largest)
    return jax.lax.cond(
        needed <= smallest,
        lambda: run(smallest),
        lambda: with_capacity(needed, 4 * smallest, largest, run),
    )


def scatter_max(target: Array, place: tuple[Array, ...], values: Array) -> Array:
    """`target.at[place].max(values)`; an eager `target` is overwritten."""
    if not is_eager():
        return target.at[place].max(values)
    np.maximum.at(target, place, values)
    return target


def bincount(index: Array, weights: Array, length: int) -> Array:
    if is_eager():
        return np.bincount(index, weights, minlength=length)
    return jnp.bincount(index, weights, length=length)


def placed(order: Array, values: Array) -> Array:
    """The array whose entries at the permutation `order` are `values`."""
    if not is_eager():
        return jnp.zeros_like(values).at[order].set(values)
    result = np.empty_like(values)
    result[order] = values
    return result
