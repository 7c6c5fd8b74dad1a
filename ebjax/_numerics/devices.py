"""Where arrays lie: on the host, on one accelerator, or sharded over devices and hosts."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .pytree import Array, Tree


def is_sharded(array: Array) -> bool:
    """Whether a concrete array is split between devices."""
    concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return concrete and not array.is_fully_replicated


def on_host(array: Array) -> bool:
    if not isinstance(array, jax.Array):
        return True
    return not is_sharded(array) and all(d.platform == "cpu" for d in array.devices())


def to_host(array: Array) -> np.ndarray:
    """An array that other processes hold part of is gathered, so all of them must call this."""
    if is_sharded(array) and not array.is_fully_addressable:
        array = jax.jit(_same, out_shardings=replicated(array.sharding.mesh))(array)
    return np.asarray(array)


def _same(array: Array) -> Array:
    return array


def replicated(mesh: Any) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec())


def automatic(mesh: Any) -> Any:
    """The mesh with the axes for which XLA, and not the program, places each intermediate."""
    return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def with_automatic_axes(array: Array) -> Array:
    sharding = array.sharding
    if not (isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes):
        return array
    return jax.device_put(array, NamedSharding(automatic(sharding.mesh), sharding.spec))


def by_unit(tree: Tree) -> NamedSharding | None:
    """How to split units between the devices that hold `tree`, if there are several."""
    found = None
    for leaf in jax.tree.leaves(tree):
        if is_sharded(leaf) and isinstance(leaf.sharding, NamedSharding) and leaf.sharding.spec[0]:
            return NamedSharding(leaf.sharding.mesh, PartitionSpec(leaf.sharding.spec[0]))
        if isinstance(leaf, jax.core.Tracer) and leaf.ndim:
            sharding = jax.typeof(leaf).sharding
            mesh, axes = sharding.mesh, sharding.spec[0]
            if not mesh.empty and mesh.size > 1 and not mesh.manual_axes:
                # A tracer's type tells its mesh, and tells its axes only if they are explicit.
                if axes:
                    return NamedSharding(mesh, PartitionSpec(axes))
                found = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return found


def kept_whole(tree: Tree) -> Tree:
    """Keeps a later pass's sharding from spreading back to the few rows that it reads.

    A sharded running sum costs the square of its length.
    """
    sharding = by_unit(tree)
    return (
        tree
        if sharding is None
        else jax.lax.with_sharding_constraint(tree, replicated(sharding.mesh))
    )


def shard_count(sharding: NamedSharding) -> int:
    return int(
        np.prod([sharding.mesh.shape[axis] for axis in jax.tree.leaves(tuple(sharding.spec))])
    )


def result_sharding(shape: tuple[int, ...], sharding: NamedSharding, units: int) -> NamedSharding:
    """A result with one entry a unit is sharded as the units are, and any other is replicated."""
    return sharding if shape[:1] == (units,) else replicated(sharding.mesh)


def units_in(tree: Tree) -> int:
    """The length of the first array that `by_unit` would follow."""
    return next(len(leaf) for leaf in jax.tree.leaves(tree) if by_unit(leaf) == by_unit(tree))


def without_explicit_axes(
    call: Callable[..., list[Array]], leaves: list[Array], like: Tree
) -> list[Array]:
    """`call(*leaves)`, where reshaping and sorting need no word on how to shard their results."""
    sharding = by_unit(like) or by_unit(leaves)
    if sharding is None or not sharding.mesh.explicit_axes:
        return call(*leaves)
    units, mesh = units_in(like if by_unit(like) else leaves), sharding.mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(automatic(mesh)):
        shapes = jax.eval_shape(
            call, *(jax.ShapeDtypeStruct(np.shape(a), jax.typeof(a).dtype) for a in leaves)
        )
    specs = [result_sharding(result.shape, sharding, units).spec for result in shapes]
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(call, out_sharding=specs)(*leaves)
