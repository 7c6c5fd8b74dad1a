"""The one sum and the one map over units. Blocks, padding and devices live here alone.

A kernel sees a block small enough that its rows-by-`width` intermediates stay in cache. Eagerly,
host arrays go through in chunks of a few fixed sizes, so a new N compiles nothing.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import progress
from .pytree import Array, Tree
from .staging import compiled, fetch, is_eager


class Rows(NamedTuple):
    """Arrays with one entry a unit. A block without a positive weight is skipped."""

    columns: Tree
    weights: Array

    @property
    def size(self) -> int:
        return self.weights.shape[0]


class _Sizes(NamedTuple):
    block_elements: int
    block_rows: int
    chunk_rows: tuple[int, ...]


_CPU = _Sizes(2**19, 2**13, (2**8, 2**12, 2**14))
_ACCELERATOR = _Sizes(2**27, 2**22, (2**12, 2**16, 2**20, 2**22))
_CHUNK_BYTES = 2**28

# step(shared, carry, block) -> (carry, values for each row)
Step = Callable[[Tree, Tree, Rows], tuple[Tree, Tree]]


def _sizes() -> _Sizes:
    device = jax.config.jax_default_device
    platform = getattr(device, "platform", device) or jax.default_backend()
    return _CPU if platform == "cpu" else _ACCELERATOR


def chunk_size(rows: Rows) -> int:
    row_bytes = sum(leaf[:1].size for leaf in jax.tree.leaves(rows.columns)) * 8
    smallest, *larger = _sizes().chunk_rows
    allowed = [smallest, *(size for size in larger if size * row_bytes <= _CHUNK_BYTES)]
    return next((size for size in allowed if size >= rows.size), allowed[-1])


def pad(rows: Rows, multiple: int) -> Rows:
    """Extend to a multiple of `multiple` rows with weightless rows of zeros."""
    extra = -rows.size % multiple if rows.size else multiple

    def extend(leaf: Array) -> Array:
        xp = np if is_eager() and isinstance(leaf, np.ndarray) else jnp
        return xp.concatenate([leaf, xp.zeros((extra, *leaf.shape[1:]), leaf.dtype)])

    return jax.tree.map(extend, rows) if extra else rows


def resident(rows: Rows) -> Rows:
    """Put rows that will be read many times on the accelerator, if there is one."""
    if not is_eager() or _sizes() is _CPU:
        return rows
    return jax.device_put(pad(rows, chunk_size(rows)) if _all_numpy(rows) else rows)


def _all_numpy(rows: Rows) -> bool:
    return all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(rows))


def _scan_blocks(
    shared: Tree, carry: Tree, rows: Rows, *, step: Step, block: int
) -> tuple[Tree, Tree]:
    count = max(1, -(-rows.size // block))
    block = max(1, -(-rows.size // count))
    blocks = jax.tree.map(lambda a: a.reshape(count, block, *a.shape[1:]), pad(rows, block))
    run = jax.jit(step)  # Traced once for both its shapes and its call.
    one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), blocks)
    blank = run.eval_shape(shared, carry, one)[1]

    def visit(carry: Tree, rows: Rows) -> tuple[Tree, Tree]:
        return jax.lax.cond(
            jnp.any(rows.weights != 0),
            lambda: run(shared, carry, rows),
            lambda: (carry, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), blank)),
        )

    # Recomputing each block keeps a backward pass from saving anything of size N by width.
    carry, values = jax.lax.scan(jax.checkpoint(visit, prevent_cse=False), carry, blocks)
    return carry, jax.tree.map(
        lambda a: a.reshape(count * block, *a.shape[2:])[: rows.size], values
    )


_scan = compiled(_scan_blocks, "step", "block")


def fold_units(
    step: Step, shared: Tree, carry: Tree, rows: Rows, *, width: int = 1, keep: bool = True
) -> tuple[Tree, Tree]:
    """Thread `carry` through blocks of `rows`; return it and, if `keep`, the values for each row.

    `step` must be hashable and close over no arrays, which go in `shared`.
    """
    sizes = _sizes()
    block = min(sizes.block_rows, 2 ** max(4, (sizes.block_elements // width).bit_length() - 1))
    if not (is_eager() and _all_numpy(rows)):
        carry, values = _scan(shared, carry, rows, step=step, block=block)
        return fetch(carry), values if keep else None

    size = chunk_size(rows)
    if sizes is _CPU:
        block = min(block, max(size // 8, 256))  # Padding is skipped by whole blocks.
    if rows.size > size:
        shared = jax.device_put(shared)
    collected: Any = None

    def launch() -> Iterator[tuple[slice, Tree]]:
        nonlocal carry
        for start in range(0, max(rows.size, 1), size):
            part = slice(start, min(start + size, rows.size))
            chunk = pad(jax.tree.map(lambda leaf, part=part: leaf[part], rows), size)
            carry, values = _scan(shared, carry, chunk, step=step, block=block)
            yield part, values

    for part, values in _one_behind(launch()):
        if keep:
            values = fetch(values)
            if collected is None:
                collected = jax.tree.map(
                    lambda a: np.empty((rows.size, *a.shape[1:]), a.dtype), values
                )
            for whole, piece in zip(*map(jax.tree.leaves, (collected, values)), strict=True):
                whole[part] = piece[: part.stop - part.start]
        progress.advance(part.stop - part.start)
    return fetch(carry), collected


def _one_behind(launched: Iterator[Any]) -> Iterator[Any]:
    """Hand over each chunk once the next is dispatched, so the device never waits for Python."""
    previous = next(launched)
    for current in launched:
        yield previous
        previous = current
    yield previous


@dataclass(frozen=True)
class _Mapped:
    kernel: Callable[[Tree, Rows], Tree]

    def __call__(self, shared: Tree, carry: None, block: Rows) -> tuple[None, Tree]:
        return None, self.kernel(shared, block)


def map_units(kernel: Callable[[Tree, Rows], Tree], shared: Tree, rows: Rows, width: int) -> Tree:
    """`kernel(shared, block)` for every block, joined in input order."""
    return fold_units(_Mapped(kernel), shared, None, rows, width=width)[1]
