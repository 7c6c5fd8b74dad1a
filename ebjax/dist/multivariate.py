"""The multivariate normal distribution."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_array
from .._numerics.labels import check_coordinates
from .._numerics.pytree import Array, Record
from .._numerics.triangular import diagonal, is_asymmetric, module_of, pivots, symmetrised
from .._special.elementary import root
from .base import finite, weight_checks
from .mixture_law import Group, MixtureLaw
from .normal import Normal
from .vector import VectorDistribution

CUBATURE_POINTS = 4096
_MAX_TENSOR_DIMENSION = 5
# A correlation matrix may be this far from semidefinite, as a singular one in float32 is.
_INDEFINITE = 1e-5


class MultivariateNormal(VectorDistribution):
    """Mean `loc`, of shape (d,), and covariance `cov`, of shape (d, d), which may be singular.

    Methods work under `jit`, `vmap` and `grad`.

    >>> import ebjax as eb
    >>> eb.dist.MultivariateNormal([0, 1], [[4, 1], [1, 1]]).sd()
    array([2., 1.])
    """

    loc: Array
    cov: Array

    def __init__(self, loc: Any, cov: Any) -> None:
        check_coordinates({"loc": loc, "cov": cov}, square="cov")
        loc, cov = as_array("loc", loc), as_array("cov", cov)
        size = len(cov) if cov.ndim else 0
        if not size or cov.shape != (size, size) or loc.shape not in ((), (size,)):
            raise ValueError(
                f"loc has shape {loc.shape} and cov has shape {cov.shape}; "
                "they need (d,) and (d, d)"
            )
        Record.__init__(self, loc=module_of(loc).broadcast_to(loc, (size,)), cov=cov)
        self._raise_if_invalid()

    @property
    def _dimension(self) -> int:
        return self.loc.shape[-1]

    def _checks(self) -> Iterator[Check]:
        yield finite("loc", self.loc)
        yield from covariance_checks(self.cov)

    def _coordinates(self, *, ordered: bool) -> Normal:
        return Normal._unchecked(self.loc, _deviations(self.cov))

    def _covariance(self) -> Array:
        return self.cov

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        nodes, weights = _cubature(self._dimension)
        return jnp.tensordot(weights, jax.vmap(function)(self._from_standard(nodes)), 1)

    def _sample(self, key: Array, n: int) -> Array:
        return self._from_standard(jax.random.normal(key, (n, self._dimension)))

    def _from_standard(self, z: Array) -> Array:
        """By Cholesky's factor, with a column of zeros wherever no variance is left."""
        variances = diagonal(self.cov)

        def peel(rest: Array, k: Array) -> tuple[Array, Array]:
            left = rest[k, k] > 1e-13 * variances[k]
            column = jnp.where(left, rest[k], 0.0) / jnp.sqrt(jnp.where(left, rest[k, k], 1.0))
            return rest - column[:, None] * column, column

        columns = jax.lax.scan(peel, symmetrised(self.cov), jnp.arange(self._dimension))[1]
        return self.loc + z @ columns


class NormalMixture(VectorDistribution):
    """`fit.predictive` of a vector θ: multivariate normals with `weights`, `locs` and `covs`."""

    weights: Array
    locs: Array
    covs: Array

    @property
    def _dimension(self) -> int:
        return self.locs.shape[-1]

    def _each(self, function: Callable[..., Any], *own: Array) -> Any:
        return jax.vmap(function)(MultivariateNormal._unchecked(self.locs, self.covs), *own)

    def _checks(self) -> Iterator[Check]:
        yield from weight_checks(self.weights)
        yield finite("locs", self.locs)
        yield from covariance_checks(self.covs)

    def _coordinates(self, *, ordered: bool) -> MixtureLaw:
        parts = Normal._unchecked(self.locs.T, _deviations(self.covs).T)
        return MixtureLaw._unchecked(
            (Group(jnp.broadcast_to(self.weights, parts.loc.shape), parts),)
        )

    def _covariance(self) -> Array:
        offsets = self.locs - self.weights @ self.locs
        return jnp.tensordot(self.weights, self.covs + offsets[:, None] * offsets[..., None], 1)

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        return jnp.tensordot(self.weights, self._each(lambda part: part._expect(function)), 1)

    def _sample(self, key: Array, n: int) -> Array:
        keys = jax.random.split(key, len(self.weights) + 1)
        chosen = jax.random.choice(keys[0], len(self.weights), (n,), p=self.weights)
        return self._each(lambda part, key: part._sample(key, n), keys[1:])[chosen, jnp.arange(n)]


def covariance_checks(cov: Array) -> Iterator[Check]:
    xp, variances = module_of(cov), diagonal(cov)
    yield finite("cov", cov)
    yield Check(is_asymmetric(cov), "cov", "begins a matrix that is not symmetric")
    lifted = (
        cov
        + xp.eye(cov.shape[-1])
        * xp.where(variances == 0, 1e-300, _INDEFINITE * variances)[..., None]
    )
    yield Check(pivots(lifted) <= 0, "cov", "keeps the matrix from being positive semidefinite")


def _deviations(cov: Array) -> Array:
    variances = diagonal(cov)
    return root(jnp.where(variances < 0, 0.0, variances))


@functools.cache
def _cubature(dimension: int) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal nodes and weights: Gauss–Hermite, or fixed draws exact for cubics."""
    if dimension <= _MAX_TENSOR_DIMENSION:
        order = min(int(CUBATURE_POINTS ** (1 / dimension) + 1e-9), 64)
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
        index = np.array(list(itertools.product(range(order), repeat=dimension)))
        return nodes[index], (weights / weights.sum())[index].prod(axis=1)
    half = np.random.default_rng(0).normal(size=(CUBATURE_POINTS // 2, dimension))
    half = np.linalg.qr(half)[0] * np.sqrt(len(half))
    return np.concatenate([half, -half]), np.full(CUBATURE_POINTS, 1 / CUBATURE_POINTS)
