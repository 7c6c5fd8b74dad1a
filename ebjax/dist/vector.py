"""What every distribution of a vector θ offers."""

from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import as_count
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Tree
from .._numerics.staging import compiled
from .base import Distribution, LawSummary, checked_key
from .law import Law


class VectorDistribution(Distribution):
    """A distribution of θ in d dimensions, shared by all units.

    `mean`, `sd`, `cdf`, `sf` and `quantile` describe each coordinate, on the last axis.
    """

    _portable = False

    def sample(self, key: Array, n: int = 1) -> Array:
        """`n` draws from a JAX random `key`, of shape (n, d)."""
        key, n = checked_key(key), as_count("n", n, 0)
        return in_float64(_summarised, self, None, key, like=self, summary=_Draws(n))

    @property
    def _dimension(self) -> int:
        raise NotImplementedError

    def _coordinates(self, *, ordered: bool) -> Law:
        """The law of each coordinate, stacked on a first axis. Only quantiles need it `ordered`."""
        raise NotImplementedError

    def _covariance(self) -> Array:
        raise NotImplementedError

    def _units(self) -> None:
        return None

    def _ranks(self) -> NoReturn:
        raise ValueError(f"{type(self).__name__} has a vector θ, where one number is needed")

    def _evaluate(self, summary: LawSummary, argument: Array = None, key: Array = None) -> Array:
        if argument is not None and argument.shape[-1:] not in ((), (1,), (self._dimension,)):
            raise ValueError(
                f"the argument has shape {argument.shape}; it needs () or (..., {self._dimension})"
            )
        each = ByCoordinate(summary, ordered=True)
        return in_float64(_summarised, self, argument, None, like=(self, argument), summary=each)


@dataclass(frozen=True)
class ByCoordinate:
    """A summary of one number's law, for each coordinate of a vector's."""

    summary: LawSummary
    ordered: bool = False

    def __call__(self, law: Any, argument: Array | None, shared: Tree) -> Tree:
        if argument is not None:
            if argument.ndim > 1:
                return jax.vmap(lambda own: self(law, own, shared))(argument)
            argument = jnp.broadcast_to(argument, law._dimension)
        coordinates = law._coordinates(ordered=self.ordered)
        return jax.vmap(self.summary, (0, 0, None))(coordinates, argument, shared)


@dataclass(frozen=True)
class _Draws:
    n: int

    def __call__(self, law: Any, _: None, key: Array) -> Array:
        return law._sample(key, self.n)


def _summary_unless_invalid(law: Any, argument: Array, key: Array, *, summary: Any) -> Array:
    return jnp.where(law._is_invalid(), np.nan, summary(law, argument, key))


_summarised = compiled(_summary_unless_invalid)
