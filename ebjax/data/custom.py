"""A sampling model given as a function."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_column, raise_first
from .._numerics.backend import is_traced
from .._numerics.closure import Closure
from .._numerics.columns import is_mapped
from .._numerics.labels import shared_labels
from .._numerics.pytree import Array
from .._special.quadrature import change
from .base import Data, Missing, _is_nan

# Float64 holds every integer up to this. A larger one keeps its low bits in a column of their own.
_EXACT, _LOW_BITS, _LOW = 2**53, 2**11 - 1, " low bits"
# Stands in for an infinite bound. Its tenth power is finite, so derivatives do not overflow.
_REMOTE = 1e30


class CustomData(Data):
    """Units with the log-likelihood `log_likelihood(theta, *row)`.

    `log_likelihood` is any JAX function of one θ and one row that returns one number, -inf where
    θ is impossible. Each column has N entries along its first axis; after the first, a single
    number serves every unit. Boolean columns arrive as booleans, integer ones as int64, so that
    they can index, and all others as float64. The NPMLE needs an explicit grid for this model. See
    `Data` for the other arguments.

    >>> import ebjax as eb
    >>> data = eb.CustomData(lambda theta, x: -abs(x - theta), [0.5, 9.0])
    >>> eb.posterior(eb.dist.Discrete([0, 1], [0.5, 0.5]), data).mean().round(3)
    array([0.5  , 0.731])
    """

    _portable = False
    _static = (*Data._static, "unbounded")

    log_likelihood: Closure
    unbounded: bool  # whether a column may hold an infinity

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
        given = {f"columns[{index}]": column for index, column in enumerate(columns)}
        labels = shared_labels(given | {"weights": weights, "covariates": covariates})
        arrays, low_bits, row = {}, {}, []
        for name, column in given.items():
            arrays[name] = as_column(name, column)
            typed, complete = _typed(column, arrays[name])
            kind = {"b": np.bool_, "i": np.int64, "u": np.int64}.get(typed.dtype.kind, np.float64)
            row.append(jax.ShapeDtypeStruct(arrays[name].shape[1:], kind))
            if kind is np.int64 and _may_be_rounded(typed):
                arrays[name], low_bits[name + _LOW] = _split(name, typed, complete)
        theta = jax.ShapeDtypeStruct((), np.float64)
        closure = Closure("log_likelihood", log_likelihood, theta, *row)
        if closure.shape != ():
            raise ValueError(f"log_likelihood must return one number, not shape {closure.shape}")
        unbounded = any(map(_may_be_infinite, arrays.values()))
        fields = {"log_likelihood": closure, "unbounded": unbounded}
        super().__init__(arrays | low_bits, weights, covariates, missing, **fields)
        self.__dict__["_labels"] = labels

    def _converted(self, columns: dict[str, Any]) -> dict[str, Array]:
        return columns

    def _joined_with(self, other: Self) -> Self | None:
        same = self.log_likelihood == other.log_likelihood
        return self._replace(unbounded=self.unbounded or other.unbounded) if same else None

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
        named = dict(zip(self.names, row, strict=True))
        for name in [name for name in named if name + _LOW in named]:
            named[name] = named[name].astype(int) + named.pop(name + _LOW).astype(int)
        row = tuple(named.values())
        if not self.unbounded:
            return self.log_likelihood(theta, *row)

        # At an infinite bound, or the log of a bound of 0, a derivative is 0 · ∞. It is taken at
        # finite bounds instead, where those give the very same value.
        function, at = jax.lax.stop_gradient((self.log_likelihood, theta))
        value, chosen = function(at, *jax.lax.stop_gradient(row)), row
        for least in 0.0, 1 / _REMOTE:
            finite = tuple(_finite(column, least) for column in row)
            same = function(at, *jax.lax.stop_gradient(finite)) == value
            chosen = jax.tree.map(lambda a, b, same=same: jnp.where(same, a, b), finite, chosen)
        return value + change(self.log_likelihood(theta, *chosen))


def _finite(column: Array, least: float) -> Array:
    if not jnp.issubdtype(column.dtype, jnp.floating):
        return column
    lifted = column + jnp.where(column == 0, least, 0.0)
    return jnp.where(jnp.isinf(column), jnp.where(column > 0, _REMOTE, -_REMOTE), lifted)


def _may_be_infinite(column: Array) -> bool:
    if not jnp.issubdtype(column.dtype, jnp.floating) or not column.size:
        return False
    if is_traced(column):
        return True
    with jax.core.eval_context():
        if isinstance(column, jax.Array):
            return bool(jnp.isinf(column).any())
    return any(np.isinf(extreme.reduce(column, axis=None)) for extreme in (np.fmin, np.fmax))


def _typed(column: Any, floats: Array) -> tuple[Array, Array | None]:
    """The column in its own type. If a null would make that a float, its complete rows alone."""
    declared = getattr(getattr(column, "dtype", None), "kind", None)
    if isinstance(floats, jax.Array) or is_mapped(floats):
        return floats, None
    if not floats.ndim:
        return np.asarray(column), None
    if declared == "f" or not floats.size:
        return (floats if declared in ("f", None) else np.asarray(column)), None
    complete = ~_is_nan(floats)
    if complete.all() and (array := np.asarray(column)).dtype != object:
        return array, None
    if hasattr(column, "columns"):
        column = np.asarray(column)
    listing = next((n for n in ("to_pylist", "to_list", "tolist") if hasattr(column, n)), None)
    rows = getattr(column, listing)() if listing else column
    return np.array([rows[index] for index in np.flatnonzero(complete)]), complete


def _may_be_rounded(integers: Array) -> bool:
    if integers.dtype.itemsize < 8 or not integers.size:
        return False
    with jax.core.eval_context():
        return is_traced(integers) or max(int(integers.max()), -int(integers.min())) > _EXACT


def _split(name: str, integers: Array, complete: Array | None) -> tuple[Array, Array]:
    """Two float columns whose sum is exact. Rows that are not `complete` are NaN."""
    xp = jnp if isinstance(integers, jax.Array) else np
    if complete is not None:
        integers, given = np.zeros((len(complete), *integers.shape[1:]), integers.dtype), integers
        integers[complete] = given
    if integers.dtype.kind == "u" and not is_traced(integers):
        raise_first([Check(np.asarray(integers) >= 2**63, name, "is too large for int64")])
    low = xp.where(abs(integers.astype(float)) >= _EXACT, integers & _LOW_BITS, 0)
    high = (integers - low).astype(float)
    if complete is not None:
        high[~complete] = np.nan
    return as_column(name, high), as_column(name, low.astype(float))
