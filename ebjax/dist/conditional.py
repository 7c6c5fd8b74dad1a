"""Priors that depend on covariates."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_table, raise_first
from .._numerics.backend import is_eager, xp
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Record
from .._numerics.staging import fetch
from .base import Distribution


class Coefficients(Record):
    """A linear predictor on a parameter's link scale. It reads as a mapping, intercept first.

    Covariates are named by their data frame's columns, or else "z0", "z1" and so on. `np.asarray`
    gives the values in that order.
    """

    _static = ("names", "columns")
    names: tuple[str, ...]
    columns: tuple[int, ...]
    # The predictor is kept about the covariates' means, where an intercept cannot cancel.
    level: Array
    slopes: Array
    centre: Array

    @property
    def intercept(self) -> Array:
        return self.level - (self.slopes * self.centre).sum(axis=-1)

    def keys(self) -> tuple[str, ...]:
        return "intercept", *self.names

    def items(self) -> list[tuple[str, Array]]:
        return list(zip(self.keys(), self.values(), strict=True))

    def values(self) -> list[Array]:
        return [self.intercept, *(self.slopes[..., i][()] for i in range(len(self.names)))]

    def __getitem__(self, name: str) -> Array:
        return dict(self.items())[name]

    def get(self, name: str, default: Any = None) -> Any:
        return dict(self.items()).get(name, default)

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return 1 + len(self.names)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.stack(self.values(), axis=-1, dtype=dtype)

    def _shown(self) -> dict[str, Any]:
        return dict(self.items())

    def _at(self, covariates: Array) -> Array:
        return self.level + (covariates[..., list(self.columns)] - self.centre) @ self.slopes


Mapping.register(Coefficients)


class Rule(Record):
    """A unit's distribution from its covariates."""

    def __call__(self, covariates: Array) -> Distribution:
        """For one unit, or for a table of them."""
        raise NotImplementedError

    def _with_core(self, change: Callable[[Any], Any]) -> "Rule":
        return self


class Filling(Rule):
    """A distribution that has a place for the covariates, and allows for missing ones itself."""

    template: Any

    def __call__(self, covariates: Array) -> Distribution:
        return self.template._with_covariates(covariates)

    def _with_core(self, change: Callable[[Any], Any]) -> Rule:
        return self._replace(template=self.template._with_core(change))

    def _shown(self) -> dict[str, Any]:
        return {"prior": self.template}


class Conditional(Distribution):
    """A fitted prior for each value of the covariates. Posteriors take those from their data.

    Columns are matched by name if both tables have names, and otherwise by position. A missing
    value counts as that covariate's mean in the fit.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 2, 3, 5], se=1, covariates=[[0], [0], [1], [1]])
    >>> prior = eb.fit(data, eb.families.Normal(loc=eb.Linear(), scale=1)).prior
    >>> prior.given([[0], [2]]).mean().round(3)
    array([1., 7.])
    """

    _static = ("names", "used")
    rule: Rule
    centre: Array
    names: tuple[str, ...] | None
    used: tuple[int, ...]

    def given(self, covariates: Any) -> Distribution:
        """The ordinary distribution of each unit with these covariates, an N by p table."""
        table, names = as_table("covariates", covariates)
        return in_float64(
            _given, self, table, like=(self, table), columns=self._matched(table, names)
        )

    def _matched(self, table: Array | None, names: tuple[str, ...] | None) -> tuple[int, ...]:
        """For each covariate of the fit, its column in `table`; any column if it is not used."""
        if table is None:
            raise ValueError("data has no covariates, and the prior depends on them")
        count = self.centre.shape[-1]
        if names is None or self.names is None:
            if table.shape[1] != count:
                raise ValueError(
                    f"covariates has {table.shape[1]} columns; the prior needs {count}"
                )
            return tuple(range(count))
        for index in self.used:
            if self.names[index] not in names:
                raise ValueError(
                    f"covariates has no column {self.names[index]!r}, which the prior needs"
                )
        return tuple(names.index(name) if name in names else 0 for name in self.names)

    def _given(self, covariates: Array) -> Distribution:
        if not isinstance(self.rule, Filling):
            covariates = xp.where(covariates == covariates, covariates, self.centre)
        return self.rule(covariates)

    def _with_core(self, change: Callable[[Any], Any]) -> Distribution:
        return self._replace(rule=self.rule._with_core(change))

    def _checks(self) -> Iterator[Check]:
        yield from ()

    def _ranks(self) -> list[tuple[str, int]]:
        return [("rule", jnp.ndim(leaf)) for leaf in jax.tree.leaves(self)]

    def _evaluate(self, *args: Any, **options: Any) -> Array:
        raise ValueError("this prior depends on covariates; call prior.given(covariates) first")

    def _shown(self) -> dict[str, Any]:
        return self.rule._shown()


def _given(prior: Conditional, table: Array, *, columns: tuple[int, ...]) -> Distribution:
    prior, table = fetch((prior, table))
    table = table[:, list(columns)]
    if is_eager():
        used = np.isin(np.arange(len(columns)), prior.used)
        raise_first([Check(~np.isfinite(table) & used, "covariates", "is missing or infinite")])
    return prior._given(table)
