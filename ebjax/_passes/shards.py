"""A pass over rows that lie on devices. Each device reads its own, and only carries cross."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from .._numerics.backend import is_eager
from .._numerics.devices import by_unit, replicated, shard_count
from .._numerics.pytree import Tree
from .._numerics.staging import compiled, fetch
from .rows import Merge, Rows, Step, pad, scan_blocks
from .threads import is_repeated


@compiled
def _scan(
    shared: Tree,
    carry: Tree,
    rows: Rows,
    *,
    step: Step,
    block: int,
    size: int,
    sharding: NamedSharding | None,
) -> tuple[Tree, Tree]:
    """With a `sharding`, there is one carry for each shard. A leaf of one row serves all."""
    rows = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (size, *leaf.shape[1:])), rows)
    if sharding is None:
        return scan_blocks(shared, carry, rows, step=step, block=block, traced=True)

    def on_one_device(shared: Tree, carry: Tree, rows: Rows) -> tuple[Tree, Tree]:
        carry, values = scan_blocks(shared, carry, rows, step=step, block=block, traced=True)
        return jax.tree.map(lambda leaf: leaf[None], carry), values

    mesh, spec, whole = sharding.mesh, sharding.spec, PartitionSpec()
    options: Any = {"in_specs": (whole, whole, spec), "out_specs": spec, "check_vma": False}
    carries, values = jax.shard_map(on_one_device, mesh=mesh, **options)(
        shared, carry, pad(rows, shard_count(sharding))
    )
    carries = jax.lax.with_sharding_constraint(carries, replicated(mesh))
    return carries, jax.tree.map(lambda leaf: leaf[:size], values)


def fold_on_devices(
    step: Step, shared: Tree, carry: Tree, rows: Rows, block: int, merge: Merge | None
) -> tuple[Tree, Tree]:
    size, sharding = rows.size, by_unit(rows) if merge and rows.size else None
    rows = jax.tree.map(lambda leaf: leaf[:1] if is_repeated(leaf) else leaf, rows)
    carry, values = _scan(shared, carry, rows, step=step, block=block, size=size, sharding=sharding)
    carry = fetch(carry)
    if sharding is None or merge is None or carry is None:
        return carry, values

    def part(index: Any) -> Tree:
        return jax.tree.map(lambda leaf: leaf[index], carry)

    if is_eager():
        return functools.reduce(merge, map(part, range(shard_count(sharding)))), values
    return jax.lax.scan(lambda a, b: (merge(a, b), None), part(0), part(slice(1, None)))[0], values
