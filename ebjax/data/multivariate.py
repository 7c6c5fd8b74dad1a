"""The multivariate normal sampling model."""

import math
from collections.abc import Iterator
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_array
from .._numerics.labels import check_coordinates
from .._numerics.pytree import Array
from .._numerics.triangular import diagonal, is_asymmetric, module_of, pivots, whitener
from .._special.elementary import LOG_2PI, log
from .base import Data, Missing

MAX_DIMENSION = 16
# A variance given the other coordinates that is below this share of the whole is rounding error.
_SINGULAR = 1e-14
NEEDS_VECTORS = (
    "MultivariateNormalData has a vector θ, so it needs families.NPMLE() or "
    "families.MultivariateNormal()"
)


class MultivariateNormalData(Data):
    """x ~ N(θ, cov), with `x` of shape (N, d) and d at most 16.

    Give either `cov`, symmetric positive definite and of shape (d, d) or (N, d, d); or for
    independent errors `se`, a number, (d,) or (N, d). A coordinate with infinite `se` is not
    observed. The attribute `cov` has shape (N, d, d) either way. Under `jit`, an invalid row gives
    NaN in place of an error. See `Data` for the other arguments.

    >>> import ebjax as eb
    >>> eb.MultivariateNormalData([[0, 1], [2, 3]], se=[1, 2]).cov[0]
    array([[1., 0.],
           [0., 4.]])
    """

    _portable = False
    x = property(lambda self: self.columns[0])

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls._likelihood is not MultivariateNormalData:
            raise TypeError("a subclass of MultivariateNormalData cannot change its likelihood")

    def __init__(
        self,
        x: Any,
        cov: Any = None,
        *,
        se: Any = None,
        weights: Any = None,
        covariates: Any = None,
        missing: Missing = "raise",
    ) -> None:
        if (cov is None) == (se is None):
            raise ValueError("MultivariateNormalData needs either cov or se, and not both")
        name, noise = ("se", se) if cov is None else ("cov", cov)
        labels = check_coordinates({"x": x, name: noise}, square="cov")
        columns = {"x": x, name: noise}
        with np.errstate(all="ignore"):
            super().__init__(columns, weights, covariates, missing, _coordinate_labels=labels)

    def _by_unit(self, columns: dict[str, Any]) -> dict[str, Any]:
        return {n: c for n, c in columns.items() if n != "cov" and getattr(c, "ndim", 0) == 2}

    def _converted(self, columns: dict[str, Any]) -> dict[str, Array]:
        (_, x), (name, noise) = columns.items()
        x = as_array("x", x)
        if x.ndim != 2 or not 1 <= x.shape[1] <= MAX_DIMENSION:
            raise ValueError(
                f"x has shape {x.shape}; it needs (N, d), with d from 1 to the limit, "
                f"{MAX_DIMENSION}"
            )
        (n, d), noise = x.shape, as_array(name, noise, boolean=False)
        shapes = [(), (d,), (n, d)] if name == "se" else [(d, d), (n, d, d)]
        if noise.shape not in shapes:
            raise ValueError(
                f"x has shape {x.shape} and {name} has shape {noise.shape}; "
                f"{name} needs {' or '.join(map(str, shapes))}"
            )
        return {"x": x, name: module_of(noise).broadcast_to(noise, shapes[-1])}

    @property
    def cov(self) -> Array:
        noise = self.columns[1]
        if not self._independent:
            return noise
        xp = module_of(noise)
        return xp.where(xp.eye(noise.shape[-1], dtype=bool)[None], (noise * noise)[..., None], 0)

    @property
    def _independent(self) -> bool:
        return self.names[1] == "se"

    @property
    def _domain(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(f"family: {NEEDS_VECTORS}")

    def _check_shapes(self, arrays: dict[str, Array]) -> None:
        x, weights = arrays["x"], arrays.get("weights")
        if weights is not None and weights.shape not in ((), x.shape[:1]):
            raise ValueError(
                f"x has shape {x.shape} and weights has shape {weights.shape}; "
                f"weights needs () or ({len(x)},)"
            )

    def _checks(self, *row: Array) -> Iterator[Check]:
        x, noise = row
        yield Check((abs(x) == math.inf).any(axis=-1), "x", "is infinite")
        if self._independent:
            cause = "has an entry of 0 or less, so its covariance is not positive definite"
            yield Check((noise <= 0).any(axis=-1), "se", cause)
            return
        infinite = (abs(noise) == math.inf).any(axis=(-1, -2))
        yield Check(infinite, "cov", "is infinite, so it is not positive definite")
        yield Check(is_asymmetric(noise), "cov", "is not symmetric positive definite")
        singular = (pivots(noise) <= _SINGULAR * abs(diagonal(noise))).any(axis=-1)
        complete = (noise == noise).all(axis=(-1, -2))
        yield Check(singular & complete, "cov", "is not positive definite")

    # The methods below take one row or a block of them.

    def _informative(self, *row: Array) -> Array:
        return (row[1] < math.inf).any(axis=-1) if self._independent else True

    def _errors(self, *row: Array) -> Array:
        """The standard error of each coordinate."""
        return row[1] if self._independent else diagonal(row[1]) ** 0.5

    def _stand_in(self, column: Array) -> Array:
        return np.eye(column.shape[-1]) if column.ndim == 3 else 1.0

    def _whitener(self, *row: Array) -> Array:
        """The lower triangular W for which W(x − θ) is standard normal, or 0 where unobserved."""
        noise = row[1]
        return jnp.eye(noise.shape[-1]) / noise[..., None] if self._independent else whitener(noise)

    def _log_peak(self, *row: Array) -> Array:
        precisions = diagonal(self._whitener(*row))
        observed = precisions > 0
        logs = log(jnp.where(observed, precisions, 1.0)) - 0.5 * LOG_2PI
        return jnp.where(observed, logs, 0.0) @ jnp.ones(logs.shape[-1])

    def _log_kernel(self, theta: Array, *row: Array) -> NoReturn:
        raise ValueError(f"family: {NEEDS_VECTORS}")

    def _log_kernels(self, atoms: Array, *row: Array) -> Array:
        return -0.5 * self._distances(atoms, row[0], self._whitener(*row))

    def _distances(self, atoms: Array, x: Array, whitener: Array) -> Array:
        """|W(x − θ)|² for each of the (M, d) atoms, on the last axis.

        Expanded into a matrix product, this would cancel for any unit far from the origin.
        """
        size = x.shape[-1]
        offsets = [x[..., k, None] - coordinate for k, coordinate in enumerate(atoms.T)]
        terms = [[j] if self._independent else range(j + 1) for j in range(size)]
        errors = [
            sum(whitener[..., j, k, None] * offsets[k] for k in terms[j]) for j in range(size)
        ]
        return sum(error * error for error in errors)
