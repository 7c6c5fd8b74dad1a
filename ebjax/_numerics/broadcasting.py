"""How a kernel written for one unit runs on a block of them.

JAX maps it with `vmap`. NumPy broadcasts it: every array but a shared number gets a last axis for
the units, of length 1 if they share it. So a kernel keeps components on the first axis, names that
axis in each reduction, and uses these helpers wherever else a shape matters.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .backend import is_eager, where
from .pytree import Array, Tree
from .taylor import Taylor, bilinear

T = TypeVar("T")


def over_units(function: Callable[..., T], shared: Tree, *own: Tree, axis: int = 0) -> T:
    """`function(shared, *own)` for each unit along the first axis of `own`, stacked on `axis`."""
    if not is_eager():
        return jax.vmap(functools.partial(function, shared), out_axes=axis)(*own)
    size = len(jax.tree.leaves(own)[0])

    def inward(array: Array) -> Array:
        repeated = type(array) is np.ndarray and array.strides[0] == 0
        array = array[:1] if repeated else array
        return np.moveaxis(array, 0, -1) if array.ndim > 1 else array

    def outward(array: Array) -> Array:
        if (shape := np.shape(array))[-1:] != (size,):
            array = np.broadcast_to(array, (*shape[:-1], size))
        return np.moveaxis(array, -1, axis) if array.ndim > 1 and axis != -1 else array

    shared = jax.tree.map(lambda a: a[..., None] if np.ndim(a) else a, shared)
    return jax.tree.map(outward, function(shared, *jax.tree.map(inward, own)))


def over_components(function: Callable[..., T], *args: Tree, **options: Any) -> T:
    """`vmap` over the first axis. On NumPy, a result that does not vary along it may lack it."""
    return (function if is_eager() else jax.vmap(function, **options))(*args)


def over_points(function: Callable[..., Array], given: Tree, *points: Array) -> Array:
    """`function(given, *point)` for each entry of shared vectors, along a new first axis.

    On NumPy, each unit at each point becomes a unit.
    """
    if not is_eager():
        return jax.vmap(functools.partial(function, given))(*points)
    count, size = len(points[0]), _units_in(given)
    tiled = jax.tree.map(lambda a: np.tile(a, count) if _units_in(a) > 1 else a, given)
    result = function(tiled, *(np.repeat(values, size) for values in points))
    own = np.shape(result)[:-1]
    result = np.broadcast_to(result, (*own, count * size)).reshape(*own, count, size)
    return np.moveaxis(result, -2, 0)


def _units_in(tree: Tree) -> int:
    return max((np.shape(leaf)[-1] for leaf in jax.tree.leaves(tree) if np.ndim(leaf)), default=1)


def for_each(function: Callable[..., T], *sequences: Sequence[Array]) -> list[T]:
    """`map` over a few numbers. `function` is traced once."""
    if is_eager():
        return list(map(function, *sequences))
    results = jax.vmap(function)(*map(jnp.stack, sequences))
    return [jax.tree.map(operator.itemgetter(i), results) for i in range(len(sequences[0]))]


def unit_first(tree: T) -> T:
    """Arrays as they are outside a kernel: on NumPy, with the axis of units first."""
    if not is_eager():
        return tree
    return jax.tree.map(lambda a: np.moveaxis(a, -1, 0) if np.ndim(a) > 1 else a, tree)


def any_in_unit(mask: Array) -> Array:
    """For a `mask` that was computed from `unit_first` arrays."""
    return np.any(mask, tuple(range(1, np.ndim(mask)))) if is_eager() else jnp.any(mask)


def vector(values: Array) -> Array:
    """A constant vector that all units share."""
    return np.asarray(values)[:, None] if is_eager() else jnp.asarray(values)


def joined(parts: Sequence[Array], lengths: Sequence[int] | None = None) -> Array:
    """One vector from numbers and vectors, each of which is broadcast to its length if given."""
    module, lift = (np, np.atleast_2d) if is_eager() else (jnp, jnp.atleast_1d)
    parts = list(map(lift, parts))
    units = np.broadcast_shapes(*(part.shape[1:] for part in parts))
    pairs = zip(parts, lengths or map(len, parts), strict=True)
    return module.concatenate([module.broadcast_to(a, (n, *units)) for a, n in pairs])


def dot(weights: Array, values: Array) -> Array:
    """The sum of the products of a vector and an array, along the first axis of both."""
    return bilinear(_dot, weights, values) if is_eager() else jnp.tensordot(weights, values, 1)


def _dot(a: Array, b: Array) -> Array:
    if a.shape[1:] == (1,) and b.ndim == 2:
        return a[:, 0] @ b
    return np.einsum("k...,k...->...", a, b)


def total(values: Array) -> Array:
    """The sum along the first axis. On a CPU, XLA's products are faster than its sums."""
    return values.sum(axis=0) if is_eager() else dot(jnp.ones(len(values)), values)


def take(values: Array, index: Array) -> Array:
    """The entries of a vector at `index`, which is a number or a vector."""
    if not is_eager():
        return values[index]
    taken = np.take_along_axis(values, np.atleast_2d(index), 0)
    return taken if np.ndim(index) == 2 else taken[0]


def iterate(
    step: Callable[[Tree, T], T], proceed: Callable[[T], Array], given: Tree, state: T
) -> T:
    """Each unit's `step(given, state)` until it need not `proceed`. A state holds numbers.

    On NumPy, units that have finished leave the arrays.
    """
    if not is_eager():
        return jax.lax.while_loop(proceed, functools.partial(step, given), state)
    size = _units_in((given, state))
    state = jax.tree.map(lambda leaf: np.broadcast_to(leaf, size), state)
    rows, finished = np.arange(size), []
    while (going := proceed(state)).any():
        if not going.all():
            finished.append(_of_units(~going, (rows, state)))
            rows, given, state = _of_units(going, (rows, given, state))
        state = step(given, state)
    if not finished:
        return state
    rows, state = jax.tree.map(lambda *parts: np.concatenate(parts), *finished, (rows, state))
    return jax.tree.map(operator.itemgetter(rows.argsort()), state)


def _of_units(mask: Array, tree: T) -> T:
    kept = np.flatnonzero(mask)
    return jax.tree.map(
        lambda a: np.take(a, kept, -1) if np.shape(a)[-1:] == mask.shape else a, tree
    )


def elementwise(function: Callable[..., T], *args: Tree) -> T:
    """`function` of numbers, which may use vectors of its own. On NumPy, each element is a unit."""
    if not is_eager():
        return function(*args)
    shape = np.broadcast_shapes(*map(np.shape, jax.tree.leaves(args)))
    result = function(*jax.tree.map(lambda array: np.broadcast_to(array, shape).ravel(), args))
    return jax.tree.map(lambda array: np.reshape(array, shape), result)


def may_hold(mask: Array) -> bool:
    """False only if no unit needs a branch, which NumPy can then skip."""
    return not is_eager() or bool(np.any(mask))


def replaced(mask: Array, values: Array, function: Callable[..., Array], *args: Array) -> Array:
    """`values`, with the elementwise `function(*args)` in their place under `mask`.

    NumPy computes it there alone. JAX does so everywhere, with a first argument of 0 elsewhere.
    """
    if not may_hold(mask):
        return values
    if not is_eager() or Taylor in map(type, (values, *args)):
        return where(mask, function(where(mask, args[0], 0.0), *args[1:]), values)
    mask, values, *others = np.broadcast_arrays(mask, values, *args)
    values = values.copy()
    values[mask] = function(*(array[mask] for array in others))
    return values


def by_cases(mask: Array, if_true: Callable[..., T], if_false: Callable[..., T], *args: Array) -> T:
    """One of two elementwise functions. JAX computes both, and NumPy each where it is needed."""
    if not is_eager():
        return jax.tree.map(functools.partial(jnp.where, mask), if_true(*args), if_false(*args))
    if not np.any(mask):
        return if_false(*args)
    mask, *whole = np.broadcast_arrays(mask, *args)

    def merged(inside: Array, outside: Array) -> Array:
        result = np.empty(mask.shape, inside.dtype)
        result[mask], result[~mask] = inside, outside
        return result

    cases = (if_true, mask), (if_false, ~mask)
    return jax.tree.map(merged, *(f(*(array[rows] for array in whole)) for f, rows in cases))
