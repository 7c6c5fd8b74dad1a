"""The one sum and the one map over units. Blocks, padding, devices and disk live behind them.

A kernel sees a block small enough that its rows-by-`width` intermediates stay in cache. A small
problem runs on NumPy. Other host arrays go through XLA in blocks of a few fixed sizes, so a new N
compiles nothing.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics import columns as stored
from .._numerics import progress
from .._numerics.backend import is_eager
from .._numerics.columns import Column, piece_of, pieces_of, stretches
from .._numerics.devices import by_unit, replicated, shard_count
from .._numerics.executor import is_small
from .._numerics.pytree import Array, Tree
from .._numerics.staging import (
    FEW_ROWS,
    FOR_FEW_ROWS,
    FOR_SHORT_FORMULAS,
    compiled,
    default_device,
    fetch,
)
from .host import fold_on_host, suits
from .rows import InParts, Merge, Rows, Step, pad, scan_blocks
from .shards import fold_on_devices
from .threads import fold_from_host, is_repeated, is_streamed


class _Sizes(NamedTuple):
    elements: int  # rows times width, in a block
    rows: dict[int, int]  # the sizes of eager blocks, and how many of each beat a larger one


_CPU = _Sizes(2**19, {2**8: 2, 2**10: 2, 2**12: 6, 2**14: 2})
_CACHED_ELEMENTS, _CACHED_ROWS, _NARROW_ROWS = 2**15, 16, 2**12
_TRACED_ELEMENTS, _REDUCED_ROWS = 2**15, 2**14
# From this many rows, a pass repays compiling a shape of its own.
MANY_ROWS = 2**18
_ACCELERATOR = _Sizes(2**28, dict.fromkeys([2**12, 2**14, 2**16, 2**20, 2**23], 2))


def _sizes() -> _Sizes:
    device = default_device()
    platform = getattr(device, "platform", device) or jax.default_backend()
    return _CPU if platform == "cpu" else _ACCELERATOR


def _largest_block(width: int) -> int:
    sizes = _sizes()
    return min(max(sizes.rows), 2 ** max(4, (sizes.elements // width).bit_length() - 1))


def _block_size(rows: Rows, width: int) -> int:
    """The number of rows in each block of an eager pass."""
    sizes = _sizes().rows
    fitting = (size for size, count in sizes.items() if count * size >= rows.size)
    # Rows padded to one block keep it.
    size = rows.size if rows.size in sizes else next(fitting, rows.size)
    return min(size, _largest_block(width))


def pad_like(rows: Rows, other: Rows, width: int = 1) -> Rows:
    """Pad `rows` so that passes over them reuse the code compiled for `other`."""
    return pad(rows, _block_size(other, width)) if _from_host(other) and not is_small() else rows


def resident(rows: Rows) -> Rows:
    """Put rows that will be read many times on the accelerator, if there is one."""
    if not _from_host(rows) or _sizes() is _CPU or is_streamed(rows) or rows.size < MANY_ROWS:
        return rows
    return jax.tree.map(lambda leaf: leaf if is_repeated(leaf) else jax.device_put(leaf), rows)


def _from_host(rows: Tree) -> bool:
    return is_eager() and not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(rows))


def is_remote(rows: Tree) -> bool:
    """Whether eager rows lie on disk or on devices, so that only passes should read them all."""
    return is_eager() and (is_streamed(rows) or not _from_host(rows))


_scan_chunk = {
    name: compiled(scan_blocks, donate_argnums=1, compiler_options=options or None)
    for name, options in [("usual", {}), ("short", FOR_SHORT_FORMULAS), ("few", FOR_FEW_ROWS)]
}


def fold_units(
    step: Step,
    shared: Tree,
    carry: Tree,
    rows: Rows,
    *,
    merge: Merge | None = None,
    width: int = 1,
    keep: bool = True,
    in_cache: bool = False,
    plain: bool = False,
    usual_rows: int | None = None,
) -> tuple[Tree, Tree]:
    """Thread `carry` through blocks of `rows`; return it and, if `keep`, the values for each row.

    `step` must be hashable and close over no arrays, which go in `shared`. If `merge` can join two
    carries, with the initial one as its identity, stretches of rows run side by side. `in_cache`
    asks for still smaller blocks, which suits a step that reads its matrix several times. A
    `plain` step has only short formulas. One that is slow to compile keeps to blocks of at most
    `usual_rows`, short of `MANY_ROWS`.
    """
    if suits(step, shared, rows, width):
        return fold_on_host(step, shared, carry, rows, width, keep)
    cpu = _sizes() is _CPU
    if not _from_host(rows):
        block = _largest_block(width)
        if in_cache and cpu and rows.size > block:
            step = InParts(step, min(_NARROW_ROWS, max(_CACHED_ROWS, _TRACED_ELEMENTS // width)))
        rows = jax.tree.map(
            lambda leaf: np.asarray(leaf) if isinstance(leaf, Column) else leaf, rows
        )
        carry, values = fold_on_devices(step, shared, carry, rows, block, merge)
        progress.advance(rows.size)
        return carry, values if keep else None

    size = inner = min(_block_size(rows, width), stored.PIECE if is_streamed(rows) else 2**62)
    if usual_rows and cpu and rows.size < MANY_ROWS:
        size = inner = min(size, usual_rows)
    if in_cache and cpu:
        inner = min(size, max(_CACHED_ROWS, 2 ** (_CACHED_ELEMENTS // width).bit_length()))
    if rows.size >= MANY_ROWS and cpu and (inner < size or width == 1):
        size, inner = 8 * size, min(inner, _NARROW_ROWS)  # Fewer dispatches from Python.
    few = cpu and rows.size <= FEW_ROWS and not usual_rows
    scan = _scan_chunk["short" if plain else "few" if few else "usual"]
    run_block = functools.partial(scan, step=step, block=inner, traced=False)
    # Waking a second thread costs as much as a narrow block.
    threaded = cpu and (width > 1 or rows.size > 3 * size)
    return fold_from_host(run_block, shared, carry, rows, size, merge if threaded else None, keep)


@dataclass(frozen=True)
class _Mapped:
    kernel: Callable[[Tree, Rows], Tree]

    portable = property(lambda self: getattr(self.kernel, "portable", False))

    def __call__(self, shared: Tree, carry: None, block: Rows) -> tuple[None, Tree]:
        return None, self.kernel(shared, block)


def map_units(
    kernel: Callable[[Tree, Rows], Tree],
    shared: Tree,
    rows: Rows,
    width: int,
    *,
    plain: bool = False,
) -> Tree:
    """`kernel(shared, block)` for every block, joined in input order."""
    return fold_units(
        _Mapped(kernel),
        shared,
        None,
        rows,
        merge=lambda *_: None,
        width=width,
        in_cache=True,
        plain=plain,
    )[1]


def map_lazily(
    kernel: Callable[[Tree, Rows], Tree], shared: Tree, rows: Rows, width: int = 1
) -> Tree:
    """`map_units`, except that streamed rows give columns that are computed when read."""
    if not is_streamed(rows):
        return map_units(kernel, shared, rows, width, plain=width == 1)
    held = threading.local()

    def on(piece: slice) -> Tree:
        block = jax.tree.map(lambda leaf: piece_of(leaf, piece), rows)
        return map_units(kernel, shared, block, width, plain=width == 1)

    def read(index: int, piece: slice) -> Array:
        if getattr(held, "piece", None) != piece:
            held.leaves, held.piece = jax.tree.leaves(on(piece)), piece
        return held.leaves[index]

    leaves, structure = jax.tree.flatten(on(pieces_of(rows.size)[0]))
    columns = [
        Column((rows.size, *leaf.shape[1:]), functools.partial(read, index))
        for index, leaf in enumerate(leaves)
    ]
    return jax.tree.unflatten(structure, columns)


_compiled_once = functools.cache(compiled)


def reduce_units(function: Callable[..., Tree], merge: Merge, arrays: Tree, *shared: Tree) -> Tree:
    """`function(arrays, *shared)`, a cheap reduction over rows in `xp`, where they lie.

    Unlike a fold, it compiles nothing for host arrays. `merge` joins its results for two pieces.
    """
    leaves = jax.tree.leaves(arrays)
    if _from_host(arrays):
        parts = stretches(arrays, max(len(leaves[0]), 1), _REDUCED_ROWS)
        return functools.reduce(merge, (function(part, *shared) for _, part in parts))
    return fetch((_compiled_once(function) if is_eager() else function)(arrays, *shared))


def evenly_spread(rows: Rows, size: int) -> Rows:
    """At most `size` of the rows, with their weights scaled up; on the host when eager."""
    if rows.size <= size:
        return take_units(rows, np.arange(rows.size)) if is_streamed(rows) else fetch(rows)
    # An irrational step follows no period in the order of the rows.
    offsets = np.arange(size) * (5**0.5 - 1) / 2 % 1
    columns, weights = take_units(
        rows, ((np.arange(size) + offsets) * rows.size / size).astype(int)
    )
    return Rows(columns, weights * (rows.size / size))


def local_sample(rows: Rows, size: int) -> Rows:
    """Remote rows `evenly_spread`, and any others as they are."""
    return evenly_spread(rows, size) if is_remote(rows) or by_unit(rows) else rows


def _take_sharded(leaf: Array, index: Array, *, sharding: jax.NamedSharding) -> Array:
    def own(part: Array, index: Array) -> Array:
        local = index - jax.lax.axis_index(sharding.spec[0]) * len(part)
        here = ((local >= 0) & (local < len(part))).reshape(-1, *[1] * (part.ndim - 1))
        return jax.lax.psum(jnp.where(here, part[local % len(part)], 0), sharding.spec[0])

    whole, leaf = replicated(sharding.mesh).spec, pad(Rows((), leaf), shard_count(sharding)).weights
    take = jax.shard_map(own, mesh=sharding.mesh, in_specs=(sharding.spec, whole), out_specs=whole)
    return take(leaf, index).astype(leaf.dtype)


_taken = compiled(_take_sharded)


def take_units(rows: Tree, index: Array) -> Tree:
    """The rows at `index`, in one pass; on the host when eager."""
    if is_streamed(rows):
        leaves, structure = jax.tree.flatten(rows)
        taken = [np.empty((len(index), *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
        for piece in pieces_of(len(leaves[0])):
            inside = np.flatnonzero((index >= piece.start) & (index < piece.stop))
            for target, leaf in zip(taken, leaves, strict=True):
                target[inside] = piece_of(leaf, piece)[index[inside] - piece.start]
        return jax.tree.unflatten(structure, taken)

    def take(leaf: Array) -> Array:
        sharding = by_unit(leaf)
        return leaf[index] if sharding is None else _taken(leaf, index, sharding=sharding)

    return fetch(jax.tree.map(take, rows))
