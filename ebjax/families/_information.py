"""Standard errors of a family's parameters, from the Hessian of its objective."""

from typing import Any

import jax
import jax.numpy as jnp

from .._numerics.backend import xp
from .._numerics.pytree import Array, Tree
from .._numerics.staging import compiled, fetch
from .._passes.units import Rows
from .._special.elementary import log
from ..data.base import Data
from ..dist import Coefficients
from ..solvers.smooth.objective import DENSE_COORDINATES, Objective, Terms
from ..solvers.smooth.sensitivity import Optimum
from ._base import Unavailable


class ExpectedNormal(Terms):
    """The log-likelihood of a normal prior and data, averaged over data drawn at `truth`.

    Its Hessian there is the expected information, which meta-analysis reports by convention.
    """

    _static = ("restricted",)
    finished = True
    inner: Any
    truth: Array
    restricted: bool

    @property
    def size(self) -> int:
        return self.inner.sizes().get("loc", 0)

    @property
    def count(self) -> int:  # type: ignore[override]
        return 1 + 2 * self.restricted * self.size**2

    def sums(self, coordinates: Array, block: Rows) -> Array:
        weights, precision, design = self.inner.precisions(coordinates, block)
        ratio, error = precision / self.inner.precisions(self.truth, block)[1], 0.0
        if self.size:
            unit = self.inner.links["loc"].unit / self.inner.links["scale"].unit
            error = unit * design @ (coordinates - self.truth)[: self.size]
        parts = [weights @ (log(ratio) - ratio - precision * error**2) / 2]
        if self.restricted:
            parts += [(design.T * (weights * precision * part)) @ design for part in (1.0, ratio)]
        return jnp.concatenate([part.ravel() for part in parts])

    def finish(self, coordinates: Array, sums: Array) -> Array:
        if not self.restricted:
            return sums[0]
        gram, spread = sums[1:].reshape(2, self.size, self.size)
        return (
            sums[0] + (jnp.trace(jnp.linalg.solve(gram, spread)) - jnp.linalg.slogdet(gram)[1]) / 2
        )


def _is_linear(node: Any) -> bool:
    return isinstance(node, Coefficients)


@compiled
def _jacobians(terms: Terms, coordinates: Array) -> Tree:
    def parameters(at: Array) -> Tree:
        found = terms.results(at)[1]
        return jax.tree.map(
            lambda p: dict(p.items()) if _is_linear(p) else p, found, is_leaf=_is_linear
        )

    return jax.jacfwd(parameters)(coordinates)


def standard_errors(family: Any, data: Data, coordinates: Array, optimum: Optimum) -> Tree:
    """Shaped like the estimated parameters. One that the optimum cannot move gets NaN."""
    family, coordinates, optimum = fetch((family, coordinates, optimum))
    terms, rows = family._objective(data, optimum.context)
    if not terms.has_hessian(len(coordinates)):
        raise Unavailable(
            f"standard errors take at most {DENSE_COORDINATES} parameters, not {len(coordinates)}"
        )
    free = optimum.free > 0
    hessian = Objective(family._informing(terms, coordinates), rows, 1.0).expansion(coordinates)[2]
    information = xp.where(free & free[:, None], -hessian, xp.eye(len(free)))
    scale = xp.abs(xp.diagonal(information)) ** -0.5
    scale = xp.where(xp.isfinite(scale), scale, 1.0)
    values, vectors = xp.linalg.eigh(xp.nan_to_num(information * scale * scale[:, None]))
    # A direction without curvature has a huge variance, in the parameters that it moves alone.
    factor = (free * scale)[:, None] * vectors / xp.sqrt(xp.maximum(values, 1e-16))

    def error(jacobian: Array) -> Array:
        size = xp.linalg.norm(xp.where(free, jacobian, 0.0) @ factor, axis=-1)
        return xp.where((size > 0) & (optimum.converged > 0), size, xp.nan)

    errors = jax.tree.map(error, fetch(_jacobians(terms, coordinates)))
    return {name: errors[name] for name in family._free()} if hasattr(family, "_free") else errors
