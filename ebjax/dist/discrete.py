"""Distributions on finitely many values."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from .._numerics.arrays import Check
from .._numerics.pytree import Array
from .base import Distribution


class Discrete(Distribution):
    """Mass `weights[j]` at `atoms[j]`. Each has shape (M,), or (N, M) to vary by unit.

    Atoms may repeat and come in any order. Weights must sum to 1.
    """

    _rank = 1
    atoms: Array
    weights: Array

    def __init__(self, atoms: Any, weights: Any) -> None:
        super().__init__(atoms=atoms, weights=weights)
        shapes = self.atoms.shape, self.weights.shape
        if any(a != b for a, b in zip(shapes[0][::-1], shapes[1][::-1], strict=False)):
            raise ValueError(f"atoms has shape {shapes[0]} and weights has shape {shapes[1]}")

    def _checks(self) -> Iterator[Check]:
        yield Check(~(abs(self.atoms) < math.inf), "atoms", "is not finite")
        yield Check(~(self.weights >= 0), "weights", "is negative or missing")
        # Loose enough for float32 weights and for finite differences in one weight.
        off = abs(self.weights.sum(axis=-1) - 1) > 1e-3
        yield Check(off, "weights", "begins weights that do not sum to 1")

    # The methods below take weights of any total, which spares a posterior one pass to normalise.

    def _total(self) -> Array:
        return _sum(self.weights)

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        held = self.weights > 0
        # `function` may be undefined where there is no mass.
        atoms = jnp.where(held, self.atoms, jax.lax.stop_gradient(self.atoms[jnp.argmax(held)]))
        return jnp.tensordot(self.weights, jax.vmap(function)(atoms), 1) / self._total()

    def _moments(self) -> tuple[Array, Array]:
        mean = self.weights @ self.atoms / self._total()
        variance = _sum(self.weights * (self.atoms - mean) * (self.atoms - mean)) / self._total()
        return mean, jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1.0)), 0.0)

    def _mass(self, where: Array) -> Array:
        """Each tail is summed on its own, since 1 less the other would lose a small one."""
        total = _sum(jnp.where(where, self.weights, 0.0)) / self._total()
        return jnp.where(total > 1, 1.0, total)

    def _cdf(self, t: Array) -> Array:
        return self._mass(self.atoms <= t)

    def _sf(self, t: Array) -> Array:
        return self._mass(self.atoms > t)

    def _mass_at(self, t: Array) -> Array:
        return self._mass(self.atoms == t)

    def _quantile(self, q: Array) -> Array:
        """The smallest atom with mass whose cdf is at least `q`. The atoms must be sorted."""
        index = jnp.arange(self.atoms.shape[0])
        upper = q > 0.5

        def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low + high) // 2
            tail = self._mass((index > middle) == upper)
            # Within rounding of a step of the cdf counts as on it.
            reached = jnp.where(
                upper, tail <= (1 - q) * (1 + 1e-14), (tail >= q * (1 - 1e-14)) & (tail > 0)
            )
            return jnp.where(reached, low, middle + 1), jnp.where(reached, middle, high)

        bracket = index[0], index[-1]
        return self.atoms[jax.lax.fori_loop(0, (index.size - 1).bit_length(), halve, bracket)[1]]

    def _sample(self, key: Array, n: int) -> Array:
        return jax.random.choice(key, self.atoms, (n,), p=self.weights / self._total())


class PointMass(Distribution):
    """All mass at `loc`, a number or of shape (N,)."""

    loc: Array

    def __init__(self, loc: Any) -> None:
        super().__init__(loc=loc)

    def _checks(self) -> Iterator[Check]:
        yield Check(~(abs(self.loc) < math.inf), "loc", "is not finite")


def _sum(values: Array) -> Array:
    """A sum, as a product: XLA's CPU reductions over a short axis are several times slower."""
    return values @ jnp.ones_like(values)
