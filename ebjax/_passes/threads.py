"""A pass over host arrays, in blocks of one size, on several threads."""

import contextvars
import functools
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from .._numerics import progress
from .._numerics.columns import Column, piece_of, pieces_of
from .._numerics.pytree import Tree
from .._numerics.staging import default_device, fetch, float64_scope
from .rows import Merge, Rows, Step, pad

# Past four threads, dispatch from Python is the limit.
THREADS = min(os.cpu_count() or 1, 4)


def is_streamed(rows: Tree) -> bool:
    return any(isinstance(leaf, Column) for leaf in jax.tree.leaves(rows))


def fold_from_host(
    step: Step, shared: Tree, carry: Tree, rows: Rows, size: int, merge: Merge | None, keep: bool
) -> tuple[Tree, Tree]:
    """Without `merge`, there is one thread."""
    count = max(1, -(-rows.size // size))
    if count > 8:
        shared = jax.device_put(shared)
    leaves, structure = jax.tree.flatten(rows)
    output = _Output(rows.size)
    # A column that repeats one number is laid out once for all whole blocks.
    repeated = [
        jax.device_put(leaf[:size]) if count > 4 and is_repeated(leaf) else None for leaf in leaves
    ]

    def run(job: tuple[Tree, list[np.ndarray], int, list[slice]]) -> Tree:
        state, arrays, offset, stretch = job
        pending = None
        for part in stretch:
            whole = part.stop - part.start == size
            pairs = zip(arrays, repeated, strict=True)
            parts = [same if whole and same is not None else array[part] for array, same in pairs]
            state, values = step(shared, state, pad(jax.tree.unflatten(structure, parts), size))
            # Each block is awaited once the next is dispatched, so the device never waits.
            if pending is not None:
                finish(*pending)
            pending = slice(offset + part.start, offset + part.stop), values
        if pending is not None:
            finish(*pending)
        # A stream must not be read faster than it is used, and each thread waits for its own work.
        return jax.block_until_ready(state) if streamed or len(states) > 1 else state

    def finish(part: slice, values: Tree) -> None:
        if keep:
            output.store(part, values)
        progress.advance(part.stop - part.start)

    streamed = is_streamed(leaves)
    states = [carry] * (min(count, THREADS) if merge else 1)
    for piece in pieces_of(rows.size) if streamed else [slice(0, rows.size)]:
        arrays, length = [piece_of(leaf, piece) for leaf in leaves], piece.stop - piece.start
        blocks = [slice(at, min(at + size, length)) for at in range(0, max(length, 1), size)]
        cuts = itertools.pairwise(len(blocks) * i // len(states) for i in range(len(states) + 1))
        jobs = zip(states, cuts, strict=True)
        states = _side_by_side(run, [(s, arrays, piece.start, blocks[a:b]) for s, (a, b) in jobs])
    return functools.reduce(merge, fetch(states)) if merge else fetch(states[0]), output.values


def is_repeated(leaf: Any) -> bool:
    """Whether a host array is one row, broadcast."""
    return isinstance(leaf, np.ndarray) and leaf.size > 0 and leaf.strides[0] == 0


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
    if len(jobs) == 1:
        return [run(jobs[0])]
    device = default_device()

    def in_scope(job: Any) -> Tree:
        # These are the caller's settings. Under any others, the step would be compiled again.
        with float64_scope(), jax.default_device(device), jax.set_mesh(None):
            return run(job)

    pool = _pool(os.getpid())
    others = [pool.submit(contextvars.copy_context().run, in_scope, job) for job in jobs[1:]]
    return [run(jobs[0]), *(future.result() for future in others)]


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(THREADS, "ebjax")
