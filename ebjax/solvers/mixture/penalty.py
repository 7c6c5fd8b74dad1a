"""A problem's penalty as one more row, which only the null component explains."""

import jax

from ..._numerics.backend import where, xp
from ..._numerics.pytree import Array, Record, Tree
from ..._numerics.staging import fetch
from ..._passes.units import Rows
from .problem import Likelihood, Problem


class _WithNullRow(Record):
    inner: Likelihood

    @property
    def costly(self) -> bool:
        return getattr(self.inner, "costly", False)

    def __call__(self, components: Tree, block: Rows) -> tuple[Array, Array]:
        (inner, is_null), (columns, added) = components, block.columns
        counts, log_matrix = self.inner(inner, Rows(columns, where(added, 0.0, block.weights)))
        own = where(is_null, 0.0, -xp.inf)
        return where(added, block.weights, counts), where(added[:, None], own, log_matrix)


def with_penalty_row(problem: Problem) -> Problem:
    """Newton steps work row by row. This copies the rows, so it is for few of them."""
    if problem.penalty is None:
        return problem
    (is_null, extra), (columns, weights) = problem.penalty, fetch(problem.rows)

    def prepend(array: Array, first: Array) -> Array:
        return xp.concatenate([xp.full((1, *array.shape[1:]), first, array.dtype), array])

    columns = (
        jax.tree.map(lambda column: prepend(column, 0), columns),
        xp.arange(len(weights) + 1) == 0,
    )
    return problem._replace(
        likelihood=_WithNullRow._unchecked(problem.likelihood),
        components=(problem.components, is_null),
        # Cells that overflowed stay weightless.
        rows=Rows(columns, prepend(weights, extra * (weights > 0).any())),
        penalty=None,
    )
