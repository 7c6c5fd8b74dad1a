"""A sampling model given as a function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import as_column
from .._numerics.closure import Closure
from .._numerics.pytree import Array
from .base import Data, Missing


class CustomData(Data):
    """Units with the log-likelihood `log_likelihood(theta, *row)`.

    `log_likelihood` is any JAX function of one θ and one row that returns one number, -inf where
    θ is impossible. Each column has N entries along its first axis; after the first, a single
    number serves every unit. Boolean columns arrive as booleans, integer ones as int64, so that
    they can index, and all others as float64. The NPMLE needs an explicit grid for this model. See
    `Data` for the other arguments.
    """

    log_likelihood: Closure

    def __init__(
        self,
        log_likelihood: Callable[..., Array],
        *columns: Any,
        weights: Any = None,
        covariates: Any = None,
        missing: Missing = "raise",
    ) -> None:
        if not columns:
            raise ValueError("columns: CustomData needs at least one column of observations")
        arrays = {f"columns[{i}]": as_column(f"columns[{i}]", c) for i, c in enumerate(columns)}
        row = [
            jax.ShapeDtypeStruct(array.shape[1:], _row_type(given))
            for given, array in zip(columns, arrays.values(), strict=True)
        ]
        theta = jax.ShapeDtypeStruct((), np.float64)
        closure = Closure("log_likelihood", log_likelihood, theta, *row)
        if closure.shape != ():
            raise ValueError(f"log_likelihood must return one number, not shape {closure.shape}")
        super().__init__(arrays, weights, covariates, missing, log_likelihood=closure)

    def _check_shapes(self, arrays: dict[str, Array]) -> None:
        super()._check_shapes(
            {
                name: array if name == "weights" else np.broadcast_to(0, array.shape[:1])
                for name, array in arrays.items()
            }
        )

    def _shown(self) -> dict[str, Any]:
        return {"log_likelihood": self.log_likelihood} | super()._shown()

    def _log_kernel(self, theta: Array, *row: Array) -> Array:
        return self.log_likelihood(theta, *row)


def _row_type(column: Any) -> type:
    kind = (column if isinstance(column, jax.Array) else np.asarray(column)).dtype.kind
    return {"b": np.bool_, "i": np.int64, "u": np.int64}.get(kind, np.float64)
