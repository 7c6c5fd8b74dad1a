"""A penalty `extra` · log w_null on mixture weights: one more row that only the null explains."""

import jax
import jax.numpy as jnp

from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import fetch, namespace
from .._numerics.units import Rows
from .mixture import Compress, Likelihood, Problem


class _WithNullRow(Record):
    inner: Likelihood

    @property
    def costly(self) -> bool:
        return getattr(self.inner, "costly", False)

    def __call__(self, components: Tree, block: Rows) -> tuple[Array, Array]:
        (inner, is_null), (columns, added) = components, block.columns
        counts, log_matrix = self.inner(inner, Rows(columns, jnp.where(added, 0.0, block.weights)))
        own = jnp.where(is_null, 0.0, -jnp.inf)
        return jnp.where(added, block.weights, counts), jnp.where(added[:, None], own, log_matrix)


def penalised(
    problem: Problem, compress: Compress, null: int, extra: Array
) -> tuple[Problem, Compress]:
    xp = namespace()

    def extended(rows: Rows) -> Rows:
        def prepend(array: Array, first: Array) -> Array:
            join = jnp if isinstance(array, jax.Array) else xp
            return join.concatenate([join.full((1, *array.shape[1:]), first, array.dtype), array])

        columns = jax.tree.map(lambda column: prepend(column, 0), rows.columns)
        # Cells that overflowed stay weightless.
        weight = extra * fetch((rows.weights > 0).any())
        return Rows((columns, xp.arange(rows.size + 1) == 0), prepend(rows.weights, weight))

    def compress_units(rows: Rows, coarseness: float) -> Rows:
        units = jax.tree.map(lambda array: array[1:], Rows(rows.columns[0], rows.weights))
        return extended(compress(units, coarseness))

    return Problem(
        _WithNullRow._unchecked(problem.likelihood),
        (problem.components, xp.arange(problem.width) == null),
        extended(problem.rows),
        problem.total_weight + extra,
        problem.needs_shift,
    ), compress_units
