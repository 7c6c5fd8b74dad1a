"""Columns that stay on disk, or at their source, and are read a piece at a time."""

import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .pytree import Tree

PIECE = 2**19
CHANGED = "data changed between two passes of a fit"
_HASHED_AT_ONCE = 2**14


def pieces_of(size: int) -> list[slice]:
    return [slice(at, min(at + PIECE, size)) for at in range(0, max(size, 1), PIECE)]


def aligned(shape: tuple[int, ...]) -> np.ndarray:
    """Empty float64 on a 64-byte boundary, from which XLA reads without copying again."""
    size = math.prod(shape)
    buffer = np.empty(size + 7)
    start = -buffer.__array_interface__["data"][0] % 64 // 8
    return buffer[start : start + size].reshape(shape)


class Column:
    """A float64 array of which only one of `pieces_of(len(self))` is in memory at once."""

    dtype = np.dtype(np.float64)

    def __init__(self, shape: tuple[int, ...], read: Callable[[slice], np.ndarray]) -> None:
        self.shape, self.ndim, self.read = shape, len(shape), read

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<streamed float64{list(self.shape)}>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = aligned(self.shape)
        for piece in pieces_of(len(self)):
            whole[piece] = self.read(piece)
        return whole.astype(dtype or self.dtype, copy=False)


def piece_of(leaf: Any, piece: slice) -> np.ndarray:
    return leaf.read(piece) if isinstance(leaf, Column) else np.asarray(leaf[piece])


def stretches(arrays: Tree, size: int, rows: int) -> Iterator[tuple[int, Tree]]:
    """The first row and the values of each stretch of at most `rows`. Numbers serve every row."""
    streamed = any(isinstance(leaf, Column) for leaf in jax.tree.leaves(arrays))

    def cut(tree: Tree, part: slice, take: Callable[[Any, slice], Any]) -> Tree:
        return jax.tree.map(lambda leaf: take(leaf, part) if leaf.ndim else leaf, tree)

    for piece in pieces_of(size) if streamed else [slice(0, size)]:
        held = cut(arrays, piece, piece_of) if streamed else arrays
        for start in range(0, piece.stop - piece.start, rows):
            yield piece.start + start, cut(held, slice(start, start + rows), operator.getitem)


def derived(function: Callable[..., np.ndarray], shape: tuple[int, ...], *leaves: Any) -> Any:
    """`function(*leaves)`, which treats each row alone; a `Column` if any of them is."""
    if not any(isinstance(leaf, Column) for leaf in leaves):
        return function(*leaves)
    return Column(shape, lambda piece: function(*(piece_of(leaf, piece) for leaf in leaves)))


@functools.cache
def _multipliers() -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=_HASHED_AT_ONCE, dtype=np.uint64) | 1


def _fingerprint(values: np.ndarray) -> int:
    """Sensitive to every bit and to order. Several times faster than a CRC."""
    words, total = values.reshape(-1).view(np.uint64), 0
    for at in range(0, len(words), _HASHED_AT_ONCE):
        part = words[at : at + _HASHED_AT_ONCE]
        # Products lose their top bits, so those are first folded into the low ones.
        total = hash((total, int((part ^ (part >> 32)) @ _multipliers()[: len(part)])))
    return total


class _Watch:
    """Remembers what each piece held when it was first read."""

    def __init__(self) -> None:
        self._seen: dict[int, list[int]] = {}

    def check(self, start: int, arrays: list[np.ndarray]) -> None:
        found = [_fingerprint(array) for array in arrays]
        if self._seen.setdefault(start, found) != found:
            raise ValueError(
                f"{CHANGED}, among rows {start} to {start + len(arrays[0]) - 1}; "
                "every pass must give the same rows in the same order"
            )


def is_mapped(array: Any) -> bool:
    return isinstance(array, np.memmap) and array.filename is not None and array.ndim > 0


def mapped(array: np.ndarray) -> Column:
    watch = _Watch()

    def read(piece: slice) -> np.ndarray:
        values = aligned(array[piece].shape)
        values[...] = array[piece]
        watch.check(piece.start, [values])
        return values

    return Column(array.shape, read)


class _Cursor(threading.local):
    """How far one thread has read. An infinite `start` makes it begin again."""

    reader: Iterator[list[np.ndarray]]
    held: list[np.ndarray]
    start: float = math.inf


class Stream:
    """Columns that arrive together, in batches of any length. It reads them once to count."""

    def __init__(self, batches: Callable[[], Iterable[list[np.ndarray]]]) -> None:
        self._batches, self._watch, self.size, self._trailing = batches, _Watch(), 0, []
        for arrays in _regrouped(batches()):
            self._watch.check(self.size, arrays)
            self.size += len(arrays[0])
            self._trailing = [array.shape[1:] for array in arrays]
        self._cursor = _Cursor()

    def columns(self) -> list[Column]:
        return [
            Column((self.size, *trailing), functools.partial(self._read, index))
            for index, trailing in enumerate(self._trailing)
        ]

    def _read(self, index: int, piece: slice) -> np.ndarray:
        at = self._cursor
        if piece.start < at.start:
            at.reader, at.start = _regrouped(self._batches()), -PIECE
        while at.start < piece.start:
            # Any failure leaves the stream to start again.
            start, at.start = int(at.start) + PIECE, math.inf
            at.held = next(at.reader, [])
            end = start + (len(at.held[0]) if at.held else 0)
            if end == 0:
                raise ValueError(
                    "data is used up: it gave no rows on a later pass. A fit reads it several "
                    "times, so pass a list, or a function that starts a new iterator"
                )
            if end != min(start + PIECE, self.size) or (end == self.size and next(at.reader, [])):
                raise ValueError(f"{CHANGED}: it no longer has {self.size} rows")
            self._watch.check(start, at.held)
            at.start = start
        return at.held[index]


def _regrouped(batches: Iterable[list[np.ndarray]]) -> Iterator[list[np.ndarray]]:
    piece: list[np.ndarray] = []
    filled = 0
    for arrays in batches:
        at, size = 0, len(arrays[0])
        while at < size:
            piece = piece if filled else [aligned((PIECE, *a.shape[1:])) for a in arrays]
            count = min(size - at, PIECE - filled)
            for target, array in zip(piece, arrays, strict=True):
                target[filled : filled + count] = array[at : at + count]
            at, filled = at + count, (filled + count) % PIECE
            if not filled:
                yield piece
    if filled:
        yield [target[:filled] for target in piece]
