"""The problem of mixture weights as a smooth objective, for its derivative."""

import jax
import jax.numpy as jnp

from ..._numerics.backend import xp
from ..._numerics.pytree import Array, Record, Tree
from ..._passes.units import Rows
from ..._special.elementary import exp
from ..smooth.objective import Terms
from ..smooth.sensitivity import Optimum
from .problem import Likelihood

# EM leaves weights that are on their way to 0, where the gradient is at least this far below 1.
_LEAVING = 1e-6


class ComponentSet(Record):
    """The components of a mixture. They may depend on one estimated number, their place."""

    movable = False

    def at(self, place: Array) -> tuple[Likelihood, Tree, int]:
        """The likelihood, the components, and the index of the one that a penalty favours."""
        raise NotImplementedError

    def constants(self, block: Rows) -> Array:
        """What the likelihood leaves out of each row's log density."""
        return 0.0

    def results(self, place: Array, weights: Array) -> Tree:
        raise NotImplementedError


def weight_optimum(
    weights: Array,
    converged: Array,
    context: Tree = None,
    place: Array | None = None,
    movable: Array = True,
) -> tuple[Array, Optimum]:
    free = xp.append((place is not None) & xp.asarray(movable), weights > 0)
    coordinates = xp.append(0.0 if place is None else place, weights)
    return coordinates, Optimum(free, context, converged, sparse=True)


class WeightTerms(Terms):
    """Coordinates are the place, then weights, which sum to 1 by themselves at the optimum."""

    count, finished, generic = 2, True, False
    component_set: ComponentSet
    extra_nulls: Array | None
    index: Array  # of the components that the coordinates weigh, once narrowed

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self.index)

    def narrowed(self, index: Array) -> "WeightTerms":
        return self._replace(index=index[1:] - 1)

    def _matrix(self, coordinates: Array, block: Rows) -> tuple[Array, Array, Array]:
        likelihood, components, _ = self.component_set.at(
            coordinates[0] if self.component_set.movable else 0.0
        )
        # Spare places repeat a component with weight, since others may be undefined.
        held = coordinates[1:] > 0
        index = jnp.where(held, self.index, self.index[0])
        counts, logs = likelihood(jax.tree.map(lambda array: array[index], components), block)
        logs = jnp.where(counts[:, None] > 0, logs, 0.0)
        shift = jax.lax.stop_gradient(logs).max(axis=1)
        return counts, exp(logs - shift[:, None]), shift

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        counts, matrix, shift = self._matrix(coordinates, block)
        density = jnp.log(matrix @ coordinates[1:]) + shift + self.component_set.constants(block)
        return counts, jnp.stack([density, jnp.ones_like(density)])

    def derivatives(self, coordinates: Array, block: Rows, order: int) -> Tree:
        lower = super().derivatives(coordinates, block, 1)
        return lower if order == 1 else (*lower, self._hessian(coordinates, block))

    def _hessian(self, coordinates: Array, block: Rows) -> Array:
        counts, matrix, _ = self._matrix(coordinates, block)
        scores = matrix / (matrix @ coordinates[1:])[:, None]
        hessian = jnp.pad(-(scores.T * counts) @ scores, (1, 0))
        if self.component_set.movable:
            slope = jax.grad(lambda at: self.sums(at, block)[0])
            first = jax.jvp(slope, (coordinates,), (jnp.zeros_like(coordinates).at[0].set(1),))[1]
            hessian = hessian.at[0].set(first).at[:, 0].set(first)
        return jnp.stack([hessian, jnp.zeros_like(hessian)])

    def finish(self, coordinates: Array, sums: Array) -> Array:
        weights = coordinates[1:]
        if self.extra_nulls is None:
            return sums[0] - sums[1] * weights.sum()
        null = jnp.where(self.index == self.component_set.at(coordinates[0])[2], weights, 0.0).sum()
        penalty = self.extra_nulls * jnp.log(jnp.where(null > 0, null, 1.0))
        return sums[0] + penalty - (sums[1] + self.extra_nulls) * weights.sum()

    def stiffness(self, coordinates: Array, gradient: Array) -> Array:
        leaving = (gradient < -_LEAVING) & (coordinates > 0) & (jnp.arange(len(gradient)) > 0)
        return jnp.where(leaving, -gradient / jnp.maximum(coordinates, 1e-100), 0.0)

    def results(self, coordinates: Array) -> Tree:
        return self.component_set.results(coordinates[0], coordinates[1:])
