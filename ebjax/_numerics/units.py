"""The one sum and the one map over units. Blocks, padding and devices live here alone.

A kernel sees a block small enough that its rows-by-`width` intermediates stay in cache. Eagerly,
host arrays go through in blocks of a few fixed sizes, so a new N compiles nothing.
"""

import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import progress
from .pytree import Array, Tree
from .staging import compiled, default_device, fetch, float64_scope, is_eager


class Rows(NamedTuple):
    """Arrays with one entry a unit. A block without any weight may be skipped."""

    columns: Tree
    weights: Array

    @property
    def size(self) -> int:
        return self.weights.shape[0]


class _Sizes(NamedTuple):
    elements: int  # rows times width, in a block
    rows: tuple[int, ...]  # the sizes of eager blocks


# Past four lanes, dispatch from Python is the limit.
_LANES = min(os.cpu_count() or 1, 4)
_CPU = _Sizes(2**19, (2**8, 2**10, 2**12, 2**14))
_CACHED_ELEMENTS, _CACHED_ROWS, _NARROW_ROWS = 2**15, 16, 2**12
_TRACED_ELEMENTS = 2**15
# From this many rows, a pass repays compiling a shape of its own.
MANY_ROWS = 2**18
_ACCELERATOR = _Sizes(2**28, (2**12, 2**14, 2**16, 2**20, 2**23))

# step(shared, carry, block) -> (carry, values for each row)
Step = Callable[[Tree, Tree, Rows], tuple[Tree, Tree]]


def _sizes() -> _Sizes:
    device = default_device()
    platform = getattr(device, "platform", device) or jax.default_backend()
    return _CPU if platform == "cpu" else _ACCELERATOR


def _largest_block(width: int) -> int:
    sizes = _sizes()
    return min(sizes.rows[-1], 2 ** max(4, (sizes.elements // width).bit_length() - 1))


def _block_size(rows: Rows, width: int) -> int:
    """The number of rows in each block of an eager pass."""
    fitting = (size for size in _sizes().rows if 2 * size >= rows.size)
    return min(next(fitting, rows.size), _largest_block(width))


def pad(rows: Rows, multiple: int) -> Rows:
    """Extend to a multiple of `multiple` rows with weightless rows of zeros."""
    extra = -rows.size % multiple if rows.size else multiple

    def extend(leaf: Array) -> Array:
        xp = np if is_eager() and isinstance(leaf, np.ndarray) else jnp
        return xp.concatenate([leaf, xp.zeros((extra, *leaf.shape[1:]), leaf.dtype)])

    return jax.tree.map(extend, rows) if extra else rows


def pad_like(rows: Rows, other: Rows, width: int = 1) -> Rows:
    """Pad `rows` so that passes over them reuse the code compiled for `other`."""
    return pad(rows, _block_size(other, width)) if is_eager() and _all_numpy(other) else rows


def resident(rows: Rows) -> Rows:
    """Put rows that will be read many times on the accelerator, if there is one."""
    if not is_eager() or _sizes() is _CPU:
        return rows
    return jax.device_put(rows)


def _all_numpy(rows: Rows) -> bool:
    return all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(rows))


def _scan_blocks(
    shared: Tree, carry: Tree, rows: Rows, *, step: Step, block: int, traced: bool
) -> tuple[Tree, Tree]:
    if 0 < rows.size <= block:
        return step(shared, carry, rows)
    count = max(1, -(-rows.size // block))
    block = max(1, -(-rows.size // count))
    blocks = jax.tree.map(lambda a: a.reshape(count, block, *a.shape[1:]), pad(rows, block))

    def visit(carry: Tree, rows: Rows) -> tuple[Tree, Tree]:
        return step(shared, carry, rows)

    if traced:
        # Recomputing each block keeps a backward pass from saving anything of size N by width.
        visit = jax.checkpoint(_skipping_weightless(visit), prevent_cse=False)
    carry, values = jax.lax.scan(visit, carry, blocks)
    return carry, jax.tree.map(
        lambda a: a.reshape(count * block, *a.shape[2:])[: rows.size], values
    )


@dataclass(frozen=True)
class _InParts:
    """`step` on parts of a block that stay in cache, in a backward pass too."""

    step: Step
    size: int

    def __call__(self, shared: Tree, carry: Tree, block: Rows) -> tuple[Tree, Tree]:
        step = jax.checkpoint(self.step, prevent_cse=False)
        return _scan_blocks(shared, carry, block, step=step, block=self.size, traced=False)


def _skipping_weightless(visit: Callable[..., Tree]) -> Callable[..., Tree]:
    """Traced buffers have room for the worst case, and most of their blocks stay empty."""
    run = jax.jit(visit)  # Traced once for both its shapes and its call.

    def visit_if_weighted(carry: Tree, rows: Rows) -> tuple[Tree, Tree]:
        blank = run.eval_shape(carry, rows)[1]
        return jax.lax.cond(
            jnp.any(rows.weights != 0),
            lambda: run(carry, rows),
            lambda: (carry, jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), blank)),
        )

    return visit_if_weighted


_STATIC = "step", "block", "traced"
_scan = compiled(_scan_blocks, static_argnames=_STATIC)
# JAX 0.10 still has XLA's older CPU code generator, which compiles a fifth faster, and runs short
# formulas as fast.
_OPTIONS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None
_scan_chunk = {
    plain: compiled(
        _scan_blocks, static_argnames=_STATIC, donate_argnums=1, compiler_options=options
    )
    for plain, options in [(False, None), (True, _OPTIONS)]
}


def fold_units(
    step: Step,
    shared: Tree,
    carry: Tree,
    rows: Rows,
    *,
    merge: Callable[[Tree, Tree], Tree] | None = None,
    width: int = 1,
    keep: bool = True,
    in_cache: bool = False,
    plain: bool = False,
) -> tuple[Tree, Tree]:
    """Thread `carry` through blocks of `rows`; return it and, if `keep`, the values for each row.

    `step` must be hashable and close over no arrays, which go in `shared`. If `merge` can join two
    carries, with the initial one as its identity, stretches of rows run side by side. `in_cache`
    asks for still smaller blocks, which suits a step that reads its matrix several times. A
    `plain` step has only short formulas.
    """
    if not (is_eager() and _all_numpy(rows)):
        block = _largest_block(width)
        if in_cache and _sizes() is _CPU and rows.size > block:
            step = _InParts(step, min(_NARROW_ROWS, max(_CACHED_ROWS, _TRACED_ELEMENTS // width)))
        carry, values = _scan(shared, carry, rows, step=step, block=block, traced=True)
        carry = fetch(carry)
        progress.advance(rows.size)
        return carry, values if keep else None

    size = inner = _block_size(rows, width)
    if in_cache and _sizes() is _CPU:
        inner = min(size, max(_CACHED_ROWS, 2 ** (_CACHED_ELEMENTS // width).bit_length()))
    if rows.size >= MANY_ROWS and _sizes() is _CPU and (inner < size or width == 1):
        size, inner = 8 * size, min(inner, _NARROW_ROWS)  # Fewer dispatches from Python.
    run_block = functools.partial(_scan_chunk[plain], step=step, block=inner, traced=False)
    return _fold_from_host(run_block, shared, carry, rows, size, merge, keep)


def _fold_from_host(
    step: Step,
    shared: Tree,
    carry: Tree,
    rows: Rows,
    size: int,
    merge: Callable[[Tree, Tree], Tree] | None,
    keep: bool,
) -> tuple[Tree, Tree]:
    blocks = [slice(at, min(at + size, rows.size)) for at in range(0, max(rows.size, 1), size)]
    if len(blocks) > 8:
        shared = jax.device_put(shared)
    leaves, structure = jax.tree.flatten(rows)
    output = _Output(rows.size)
    # A column that repeats one number is laid out once for all whole blocks.
    repeated = [
        jax.device_put(leaf[:size]) if len(blocks) > 4 and not any(leaf.strides) else None
        for leaf in leaves
    ]

    def run(stretch: list[slice]) -> Tree:
        state, pending = carry, None
        for part in stretch:
            whole = part.stop - part.start == size
            pairs = zip(leaves, repeated, strict=True)
            parts = [same if whole and same is not None else leaf[part] for leaf, same in pairs]
            block = jax.tree.unflatten(structure, parts)
            state, values = step(shared, state, pad(block, size))
            # Each block is awaited once the next is dispatched, so the device never waits.
            if pending is not None:
                finish(*pending)
            pending = part, values
        finish(*pending or ())
        return fetch(state)

    def finish(part: slice, values: Tree) -> None:
        if keep:
            output.store(part, values)
        progress.advance(part.stop - part.start)

    lanes = min(len(blocks), _LANES) if merge and _sizes() is _CPU else 1
    cuts = [len(blocks) * lane // lanes for lane in range(lanes + 1)]
    carries = _side_by_side(run, [blocks[start:stop] for start, stop in itertools.pairwise(cuts)])
    return functools.reduce(merge, carries) if merge else carries[0], output.values


class _Output:
    """Host arrays for all rows, filled block by block from any thread."""

    def __init__(self, size: int) -> None:
        self.values: Tree = None
        self._size, self._lock = size, threading.Lock()

    def store(self, part: slice, values: Tree) -> None:
        with self._lock:
            if self.values is None:
                self.values = jax.tree.map(
                    lambda a: np.empty((self._size, *a.shape[1:]), a.dtype), values
                )
        for whole, piece in zip(*map(jax.tree.leaves, (self.values, values)), strict=True):
            whole[part] = np.asarray(piece)[: part.stop - part.start]


def _side_by_side(run: Callable[[Any], Tree], jobs: list[Any]) -> list[Tree]:
    """XLA leaves cores idle on cache-sized blocks, and releases the GIL while it works."""
    device = default_device()

    def in_scope(job: Any) -> Tree:
        with float64_scope(), jax.default_device(device):
            return run(job)

    pool = _pool(os.getpid())
    others = [pool.submit(contextvars.copy_context().run, in_scope, job) for job in jobs[1:]]
    return [run(jobs[0]), *(future.result() for future in others)]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(_LANES, "ebjax")


@dataclass(frozen=True)
class _Mapped:
    kernel: Callable[[Tree, Rows], Tree]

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
