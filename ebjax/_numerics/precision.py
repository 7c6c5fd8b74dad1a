"""Run library code in float64 whatever `jax_enable_x64` says, under any transformation.

`jax.enable_x64` covers tracing alone: JAX transposes, batches and lowers later, outside the scope.
So a traced call is one primitive, whose every rule re-enters the scope. No float64 value reaches
the caller's program, and a backward pass recomputes what it needs in place of saving it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .backend import is_traced, running
from .blas import one_thread
from .columns import Column, is_mapped, mapped
from .devices import (
    by_unit,
    is_sharded,
    on_host,
    replicated,
    result_sharding,
    to_host,
    units_in,
    with_automatic_axes,
    without_explicit_axes,
)
from .executor import sized_by
from .pytree import Array, Tree
from .staging import FEW_ROWS, FOR_FEW_ROWS, KEPT_PROGRAMS, default_device, float64_scope

T = TypeVar("T")
Flat = Callable[..., list[Array]]

_cached = functools.lru_cache(maxsize=KEPT_PROGRAMS)


def in_float64(
    function: Callable[..., T],
    *args: Tree,
    like: Tree,
    staged: bool = False,
    wide: bool = False,
    **static: Any,
) -> T:
    """Return `function(*args, **static)`, computed in float64.

    Results are NumPy float64 unless `like` holds a JAX array or `args` a tracer; then they are
    JAX arrays of its float type, on its device. `function` and `static` must be hashable.
    A `staged` function is traced even for concrete `args`. Concrete results that are `wide` are
    never rounded to float32: they become NumPy arrays, unless split between devices.
    """
    arrays = [leaf for leaf in jax.tree.leaves(like) if isinstance(leaf, jax.Array)]
    if staged or is_traced(args):
        leaves, structure = jax.tree.flatten(args)
        if any(isinstance(leaf, Column) for leaf in leaves):
            raise ValueError("data in batches cannot be traced; fit it outside jit, vmap and grad")
        leaves = [np.asarray(leaf, float) if is_mapped(leaf) else leaf for leaf in leaves]
        dtype = _float_type(arrays or [leaf for leaf in leaves if is_traced(leaf)])
        packed = tuple(_would_be_narrowed(leaf) for leaf in leaves)
        shapes = tuple(map(np.shape, leaves))
        flat = _flattened(shapes, function, tuple(static.items()), structure, packed, dtype)
        leaves = [_pack(leaf) if p else leaf for leaf, p in zip(leaves, packed, strict=True)]
        results = without_explicit_axes(functools.partial(_bind, flat), leaves, arrays)
        return jax.tree.unflatten(flat.structure, results)

    dtype = _float_type(arrays) if arrays else np.dtype(np.float64)
    device, sharding = _local_device(arrays), by_unit(arrays)
    if wide and dtype != np.float64:
        dtype, sharding, arrays = np.dtype(np.float64), None, []
    with jax.core.eval_context(), float64_scope(), running(eagerly=True), one_thread():
        with jax.set_mesh(None), jax.default_device(device), np.errstate(all="ignore"):
            with sized_by(args := jax.tree.map(_widen_concrete, args)):
                result = function(*args, **static)
            result = jax.tree.map(lambda leaf: _narrow(leaf, dtype), result)
        if sharding is not None:
            units = units_in(arrays)
            return jax.tree.map(
                lambda leaf: _placed(leaf, result_sharding(leaf.shape, sharding, units)), result
            )
        if not arrays:
            return jax.tree.map(lambda a: a if wide and is_sharded(a) else _to_numpy(a), result)
        return jax.tree.map(lambda leaf: _placed(leaf, device), result)


def _placed(leaf: Array, where: Any) -> Array:
    if isinstance(leaf, Column):
        return leaf
    if isinstance(leaf, jax.Array) or not isinstance(where, jax.NamedSharding):
        return jax.device_put(leaf, where)
    # Unlike `device_put`, this sends nothing between processes.
    return jax.make_array_from_callback(leaf.shape, where, lambda index: leaf[index])


def _bind(function: Flat, *leaves: Array) -> list[Array]:
    """Inside `jax.shard_map`, all inputs and results vary over each axis that any input does."""
    own = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    axes = frozenset().union(*own)
    alike = (
        jax.lax.pcast(leaf, tuple(axes - varying), to="varying") if varying != axes else leaf
        for leaf, varying in zip(leaves, own, strict=True)
    )
    return list(_call.bind(*alike, function=function))


def _local_device(arrays: Sequence[Array]) -> Any:
    if not arrays:
        return default_device()
    return min(arrays[0].sharding.addressable_devices, key=lambda device: device.id)


def _to_numpy(array: Array) -> Array:
    if isinstance(array, Column):
        return array
    return np.array(to_host(array))[()] if isinstance(array, jax.Array) else np.asarray(array)[()]


def _float_type(arrays: Sequence[Array]) -> np.dtype:
    floats = [a.dtype for a in arrays if jnp.issubdtype(a.dtype, jnp.floating)]
    if not floats:
        return jnp.result_type(float)
    return np.dtype(np.float64 if np.float64 in floats else np.float32)


def _is_key(leaf: Array) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _widen_concrete(leaf: Array) -> Array:
    if _is_key(leaf) or isinstance(leaf, Column):
        return leaf
    if is_mapped(leaf):
        return mapped(leaf)
    if on_host(leaf):
        return np.asarray(leaf, np.float64)
    return with_automatic_axes(leaf).astype(jnp.float64)


def _narrow(leaf: Array, dtype: np.dtype) -> Array:
    if isinstance(leaf, Column):
        return leaf
    leaf = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    target = {"f": dtype, "i": np.dtype(np.int32)}.get(leaf.dtype.kind, leaf.dtype)
    return leaf if leaf.dtype == target else leaf.astype(target)


def _would_be_narrowed(leaf: Array) -> bool:
    wide = not is_traced(leaf) and getattr(leaf, "dtype", np.dtype(float)).itemsize == 8
    return wide and not _is_key(leaf) and jnp.result_type(float) == jnp.float32


def _pack(leaf: Array) -> Array:
    """Float64 as pairs of uint32, which a 32-bit program passes on unrounded."""
    return np.array(leaf, np.float64)[..., None].view(np.uint32)


class _Flattened:
    """`function` from flat leaves of any type to flat leaves of `dtype`."""

    def __init__(
        self, function: Callable, static: tuple, inputs: Any, packed: tuple, dtype: np.dtype
    ) -> None:
        self._function = functools.partial(function, **dict(static))
        self._inputs, self._packed, self._dtype = inputs, packed, dtype
        self.__name__ = function.__name__

    def __call__(self, *leaves: Array) -> list[Array]:
        def widen(leaf: Array, packed: bool) -> Array:
            if packed:
                return jax.lax.bitcast_convert_type(leaf, jnp.float64)
            return leaf if _is_key(leaf) else leaf.astype(jnp.float64)

        args = jax.tree.unflatten(self._inputs, map(widen, leaves, self._packed))
        with running(eagerly=False):
            results, self.structure = jax.tree.flatten(self._function(*args))
        return [_narrow(jnp.asarray(leaf), self._dtype) for leaf in results]


@_cached
def _flattened(shapes: tuple, *arguments: Any) -> _Flattened:
    """One for each set of `shapes`, on which the structure of the results may depend."""
    return _Flattened(*arguments)


_jitted = _cached(jax.jit)


def _evaluate(*args: Array, function: Flat) -> list[Array]:
    with float64_scope():
        return _jitted(function)(*args)


@_cached
def _jitted_for_few_rows(function: Flat) -> Flat:
    return jax.jit(function, compiler_options=FOR_FEW_ROWS)


def _execute(*args: Array, function: Flat) -> list[Array]:
    """Outside `jit`, as under a plain `grad`."""
    few = all(on_host(arg) and max(np.shape(arg), default=0) <= FEW_ROWS for arg in args)
    with float64_scope():
        return (_jitted_for_few_rows if few else _jitted)(function)(*args)


def _shapes(*args: Any, function: Flat) -> list[jax.core.ShapedArray]:
    specs = [jax.ShapeDtypeStruct(arg.shape, arg.dtype) for arg in args]
    with float64_scope():
        results = _jitted(function).eval_shape(*specs)
    if not args or not args[0].manual_axis_type.varying:
        return [jax.core.ShapedArray(result.shape, result.dtype) for result in results]
    mesh, axes = args[0].sharding.mesh, args[0].manual_axis_type
    options: Any = {"sharding": replicated(mesh), "manual_axis_type": axes}
    return [jax.core.ShapedArray(result.shape, result.dtype, **options) for result in results]


def _plain(aval: Any) -> jax.core.ShapedArray:
    """The type on one device. The function runs there alone, and need not track what varies."""
    varying = aval.manual_axis_type.varying
    return jax.core.ShapedArray(aval.shape, aval.dtype) if varying else aval


def _lower(context: Any, *args: Any, function: Flat) -> Any:
    context = context.replace(avals_in=list(map(_plain, context.avals_in)))
    with float64_scope():
        return mlir.lower_fun(_evaluate, multiple_results=True)(context, *args, function=function)


def _of_marked(function: Flat, marked: tuple[bool, ...], others: Sequence[Array]) -> Flat:
    """`function` of its marked arguments alone, returning its float results."""

    def restricted(*values: Array) -> list[Array]:
        chosen, rest = iter(values), iter(others)
        results = _jitted(function)(*(next(chosen if mark else rest) for mark in marked))
        return [result for result in results if result.dtype.kind == "f"]

    return restricted


def _partition(values: Sequence[T], marked: Sequence[bool]) -> tuple[list[T], list[T]]:
    pairs = list(zip(values, marked, strict=True))
    return [v for v, mark in pairs if mark], [v for v, mark in pairs if not mark]


@_cached
def _tangent_function(function: Flat, marked: tuple[bool, ...]) -> Flat:
    def tangents(*args: Array) -> list[Array]:
        moving, fixed = _partition(args[: len(marked)], marked)
        return jax.jvp(_of_marked(function, marked, fixed), moving, list(args[len(marked) :]))[1]

    return tangents


@dataclass(frozen=True)
class _Transposed:
    """The transpose of `function` in its `marked` arguments: from the others, then cotangents.

    JAX drops custom derivative rules when it transposes a loop. So every later transformation is
    applied to `function` instead, and the transposition always comes last.
    """

    function: Flat
    marked: tuple[bool, ...]
    linear: tuple[Any, ...]  # the types of the marked arguments

    def parts(self, values: Sequence[T]) -> tuple[Sequence[T], Sequence[T]]:
        known = self.marked.count(False)
        return values[:known], values[known:]

    def merged(self, known: Sequence[Any], linear: Sequence[Any]) -> list[Any]:
        chosen, rest = iter(linear), iter(known)
        return [next(chosen if mark else rest) for mark in self.marked]

    def __call__(self, *args: Array) -> list[Array]:
        known, cotangents = self.parts(args)
        origin = [jnp.zeros(aval.shape, aval.dtype) for aval in self.linear]
        pull_back = jax.vjp(_of_marked(self.function, self.marked, known), *origin)[1]
        return list(pull_back(list(cotangents)))


def _is_moving(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero)


def _transposed_tangents(
    primals: Sequence[Array], tangents: Sequence[Any], call: _Transposed
) -> Any:
    (known, cotangents), (known_moves, cotangent_moves) = call.parts(primals), call.parts(tangents)
    terms = []
    if any(map(_is_moving, cotangent_moves)):
        terms.append(_call.bind(*known, *map(ad.instantiate_zeros, cotangent_moves), function=call))
    if moving := list(filter(_is_moving, known_moves)):
        marked = call.merged(list(map(_is_moving, known_moves)), [False] * len(call.linear))
        tangent = _tangent_function(call.function, tuple(marked))
        moved = _Transposed(tangent, call.marked + (False,) * len(moving), call.linear)
        terms.append(_call.bind(*known, *moving, *cotangents, function=moved))
    return [functools.reduce(operator.add, parts) for parts in zip(*terms, strict=True)]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, function: Flat) -> tuple[Any, Any]:
    results = _call.bind(*primals, function=function)
    if isinstance(function, _Transposed):
        return results, _transposed_tangents(primals, tangents, function)
    marked = tuple(map(_is_moving, tangents))
    moving = _partition(tangents, marked)[0]
    moved = iter(_call.bind(*primals, *moving, function=_tangent_function(function, marked)))
    return results, [next(moved) if r.dtype.kind == "f" else _zero_tangent(r) for r in results]


def _zero_tangent(value: Array) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _transpose(cotangents: Sequence[Any], *args: Any, function: Flat) -> list[Any]:
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    if isinstance(function, _Transposed):
        known, earlier = function.parts(args)
        args, function = tuple(function.merged(known, cotangents)), (call := function).function
        if any(map(ad.is_undefined_primal, earlier)):
            results = [r for r in _call.bind(*args, function=function) if r.dtype.kind == "f"]
            pairs = zip(results, earlier, strict=True)
            return [None] * len(known) + [
                r if ad.is_undefined_primal(e) else None for r, e in pairs
            ]
        results = _partition(_transpose(earlier, *args, function=function), call.marked)[1]
        return results + [None] * len(earlier)
    marked = tuple(map(ad.is_undefined_primal, args))
    linear, known = _partition(args, marked)
    transposed = _Transposed(function, marked, tuple(arg.aval for arg in linear))
    found = iter(_call.bind(*known, *cotangents, function=transposed))
    return [next(found) if mark else None for mark in marked]


@_cached
def _batched_function(function: Flat, axes: tuple[int | None, ...]) -> Flat:
    def batched(*args: Array) -> list[Array]:
        if jax.default_backend() != "cpu":
            return jax.vmap(_jitted(function), axes)(*args)
        # A CPU gains nothing from lockstep, in which every loop waits for the slowest problem.
        mapped = {i: jnp.moveaxis(args[i], a, 0) for i, a in enumerate(axes) if a is not None}

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def run(one: dict[int, Array]) -> list[Array]:
            return _jitted(function)(*(one.get(i, arg) for i, arg in enumerate(args)))

        return jax.lax.map(run, mapped)

    return batched


def _batch(args: Sequence[Array], axes: Sequence[Any], *, function: Flat) -> tuple[Any, Any]:
    if isinstance(function, _Transposed):
        size = next(a.shape[axis] for a, axis in zip(args, axes, strict=True) if axis is not None)
        (known, cotangents), (known_axes, others) = function.parts(args), function.parts(axes)
        args = [
            *known,
            *(
                jnp.broadcast_to(c, (size, *c.shape)) if axis is None else jnp.moveaxis(c, axis, 0)
                for c, axis in zip(cotangents, others, strict=True)
            ),
        ]
        inner_axes = tuple(function.merged(known_axes, [0] * len(function.linear)))
        linear = tuple(jax.core.ShapedArray((size, *a.shape), a.dtype) for a in function.linear)
        function = _Transposed(
            _batched_function(function.function, inner_axes), function.marked, linear
        )
    else:
        function = _batched_function(function, tuple(axes))
    results = _call.bind(*args, function=function)
    return results, [0] * len(results)


_call = Primitive("in_float64")
_call.multiple_results = True
_call.def_impl(_execute)
_call.def_abstract_eval(_shapes)
mlir.register_lowering(_call, _lower)
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
batching.primitive_batchers[_call] = _batch
