"""Parameters that are linear in covariates, and the whitened design in which they are searched."""

import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from .._numerics.backend import is_eager, xp
from .._numerics.pytree import Array, Record, Tree
from .._passes.units import reduce_units
from ..data.base import Data

# The least share of a column's variance that the columns before it must leave unexplained.
_LEAST_NOVELTY = 1e-11


class Linear(Record):
    """In place of a parameter: an intercept plus slopes on the data's covariates.

    The predictor is the parameter itself for `loc`, its logit for `pi0` and a beta's `mean`, and
    its log for any other. `columns` picks some covariates, by name or position.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 2, 3, 5], se=1, covariates=[[0], [0], [1], [1]])
    >>> fit = eb.fit(data, eb.families.Normal(loc=eb.Linear(), scale=1))
    >>> print(fit.parameters["loc"]["z0"].round(3))
    3.0
    """

    _static = ("columns",)
    columns: tuple[str | int, ...] | None

    def __init__(self, columns: Any = None) -> None:
        if columns is not None:
            columns = (
                tuple(columns)
                if isinstance(columns, Sequence) and not isinstance(columns, str)
                else (columns,)
            )
            named = [isinstance(c, str | numbers.Integral) and type(c) is not bool for c in columns]
            if not columns or not all(named):
                raise ValueError(
                    f"columns must be names or positions of covariates, not {columns!r}"
                )
        super().__init__(columns=columns)

    def _shown(self) -> dict[str, Any]:
        return {} if self.columns is None else {"columns": list(self.columns)}

    def _positions(self, data: Data, argument: str) -> tuple[int, ...]:
        if data.covariates is None:
            raise ValueError(f"{argument}=Linear() needs data with covariates=")
        names = column_names(data)

        def position(column: str | int) -> int:
            by_label = names.index(str(column)) if str(column) in names else None
            by_place = (
                None if isinstance(column, str) or column not in range(len(names)) else column
            )
            if by_label is None and by_place is None:
                raise ValueError(f"{argument}: covariates has no column {column!r}, only {names}")
            if None not in (by_label, by_place) and by_label != by_place:
                raise ValueError(
                    f"{argument}: {column} is the position of the column labelled "
                    f"{names[int(column)]}, and the label of another; name the one you mean as "
                    f"text, such as '{column}'"
                )
            return int(column) if by_label is None else by_label

        chosen = tuple(map(position, self.columns)) if self.columns else all_covariates(data)
        if any(names[index] == "intercept" for index in chosen):
            raise ValueError(
                f"covariates: column 'intercept' has the name of the intercept that {argument}="
                "Linear() adds; rename or drop it"
            )
        return chosen


def all_covariates(data: Data) -> tuple[int, ...]:
    return tuple(range(0 if data.covariates is None else data.covariates.shape[1]))


def used_covariates(parameters: dict[str, Any], data: Data) -> tuple[int, ...]:
    """The positions that any `Linear` among them takes."""
    lines = [(name, line) for name, line in parameters.items() if isinstance(line, Linear)]
    return tuple(sorted({index for name, line in lines for index in line._positions(data, name)}))


def column_names(data: Data) -> tuple[str, ...]:
    return data.covariate_names or tuple(f"z{index}" for index in all_covariates(data))


class Design(Record):
    """Some covariates, with the matrix that makes them uncorrelated and of variance 1."""

    _static = ("names", "columns")
    names: tuple[str, ...]
    columns: tuple[int, ...]
    centre: Array
    whitening: Array

    def matrix(self, covariates: Array) -> Array:
        """An intercept, then the whitened columns."""
        whitened = (covariates[:, list(self.columns)] - self.centre) @ self.whitening
        return xp.concatenate([xp.ones((len(covariates), 1)), whitened], axis=1)


class Spread(NamedTuple):
    """Of the fitted units' covariates. A column that no parameter uses may have gaps."""

    centre: Array
    size: Array  # the largest distance from it

    @classmethod
    def of(cls, covariates: Array, weights: Array) -> "Spread":
        weight, total, low, high = reduce_units(_ranges, _both_ranges, (covariates, weights))
        # So a constant column's centre is exactly its value.
        centre = xp.where(weight > 0, xp.clip(total / weight, low, high), 0.0)
        return cls(centre, xp.maximum(high - centre, centre - low))


def _by_column(covariates: Array) -> Array:
    """Transposed in memory too, since NumPy and XLA are slow along a short last axis."""
    return covariates.T.flatten().reshape(covariates.shape[::-1])


def _ranges(rows: Tree) -> Tree:
    columns, weights = _by_column(rows[0]), rows[1]
    counted = (weights > 0) & (columns == columns)
    zeroed, low, high = (xp.where(counted, columns, a) for a in (0, xp.inf, -xp.inf))
    return counted @ weights, zeroed @ weights, low.min(axis=1), high.max(axis=1)


def _both_ranges(a: Tree, b: Tree) -> Tree:
    return a[0] + b[0], a[1] + b[1], np.minimum(a[2], b[2]), np.maximum(a[3], b[3])


def _moments(rows: Tree, columns: Array, centre: Array, size: Array) -> Tree:
    chosen, weights = _by_column(rows[0])[columns], rows[1]
    scaled = xp.where(weights > 0, chosen - centre[:, None], 0.0) / size[:, None]
    return weights.sum(), scaled @ weights, (scaled * weights) @ scaled.T


def design(
    data: Data, columns: tuple[int, ...], spread: Spread, weights: Array
) -> tuple[Design, Array]:
    """The design, and whether it has full rank. When eager, a column that adds nothing raises."""
    names = tuple(column_names(data)[index] for index in columns)
    chosen = xp.asarray(columns)
    centre, size = spread.centre[chosen], spread.size[chosen]
    weight, first, second = reduce_units(
        _moments,
        partial(jax.tree.map, np.add),
        (data.covariates, weights),
        chosen,
        centre,
        xp.where(size > 0, size, 1.0),
    )
    gram = second / weight - xp.outer(first, first) / weight**2
    # Gram–Schmidt in the columns' order, so that blame falls on the first redundant one.
    count, basis, novelty = len(columns), xp.zeros((len(columns), 0)), []
    for index in range(count):
        own = 1.0 * (xp.arange(count) == index)
        for _ in range(2):
            own = own - basis @ (basis.T @ (gram @ own))
        left = own @ gram @ own
        novelty.append(left / gram[index, index])
        basis = xp.concatenate([basis, own[:, None] / xp.sqrt(left)], axis=1)
    constant = size <= 1e-14 * xp.abs(centre)
    redundant = constant | ~(xp.stack(novelty) > _LEAST_NOVELTY)
    if is_eager() and redundant.any():
        index = int(np.argmax(redundant))
        label = repr(names[index]) if data.covariate_names else columns[index]
        cause = "is constant" if constant[index] else "is collinear with the columns before it"
        raise ValueError(
            f"covariates: column {label} {cause} among the fitted units; drop it, "
            "since Linear() adds its own intercept"
        )
    found = Design._unchecked(names, columns, centre, basis / size[:, None])
    return found, redundant
