"""Arrays with one entry a unit, and the blocks in which kernels see them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.backend import is_eager
from .._numerics.pytree import Array, Tree


class Rows(NamedTuple):
    """Arrays with one entry a unit. A block without any weight may be skipped."""

    columns: Tree
    weights: Array

    @property
    def size(self) -> int:
        return self.weights.shape[0]


# step(shared, carry, block) -> (carry, values for each row)
Step = Callable[[Tree, Tree, Rows], tuple[Tree, Tree]]


Merge = Callable[[Tree, Tree], Tree]


def pad(rows: Rows, multiple: int) -> Rows:
    """Extend to a multiple of `multiple` rows with weightless rows of zeros."""
    extra = -rows.size % multiple if rows.size else multiple

    def extend(leaf: Array) -> Array:
        module = np if is_eager() and isinstance(leaf, np.ndarray) else jnp
        return module.concatenate([leaf, module.zeros((extra, *leaf.shape[1:]), leaf.dtype)])

    return jax.tree.map(extend, rows) if extra else rows


def scan_blocks(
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
class InParts:
    """`step` on parts of a block that stay in cache, in a backward pass too."""

    step: Step
    size: int

    def __call__(self, shared: Tree, carry: Tree, block: Rows) -> tuple[Tree, Tree]:
        step = jax.checkpoint(self.step, prevent_cse=False)
        return scan_blocks(shared, carry, block, step=step, block=self.size, traced=False)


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
