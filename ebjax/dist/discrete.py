"""Distributions on finitely many values."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_array
from .._numerics.backend import constant, where, xp
from .._numerics.broadcasting import dot, take, total, vector
from .._numerics.pytree import Array, Record
from .._numerics.staging import repeat
from .._numerics.triangular import symmetrised
from .._special.trapezoid import FixedRules
from .base import Distribution, finite, weight_checks
from .law import Atom, Law
from .mixture_law import Group
from .vector import VectorDistribution


class Discrete(Distribution, Law):
    """Mass `weights[j]` at `atoms[j]`. Each has shape (M,), or (N, M) to vary by unit.

    Atoms may repeat and come in any order. Weights must sum to 1. For a vector θ, `atoms` has
    shape (M, d) and `weights` (M,); where M equals d, the kind of data decides which is meant.

    >>> import ebjax as eb
    >>> print(eb.dist.Discrete([0, 4], [0.75, 0.25]).mean())
    1.0
    """

    _rank = 1
    atoms: Array
    weights: Array

    def __new__(cls, atoms: Any = None, weights: Any = None) -> "Discrete":
        shape = as_array("atoms", atoms, copy=False).shape
        vectors = len(shape) == 2 and shape[0] != shape[1] and shape[1] > 0
        vectors = vectors and as_array("weights", weights, copy=False).shape == shape[:1]
        return object.__new__(VectorDiscrete if vectors else cls)

    def __init__(self, atoms: Any, weights: Any) -> None:
        super().__init__(atoms=atoms, weights=weights)

    def _checks(self) -> Iterator[Check]:
        yield finite("atoms", self.atoms)
        yield from weight_checks(self.weights)

    def _law(self) -> "Discrete":
        order = xp.argsort(self.atoms, axis=0, stable=True)
        return Discrete._unchecked(take(self.atoms, order), take(self.weights, order))

    @property
    def groups(self) -> tuple[Group, ...]:
        return (Group(self.weights / self._total(), Atom._unchecked(self.atoms)),)

    # The methods below take weights of any total, which spares a posterior one pass to normalise.

    def _total(self) -> Array:
        return total(self.weights)

    def _mass_in_all(self) -> Array:
        """What a marginal is divided by. As a constant, it leaves EM's gradient in the weights."""
        return constant(self._total())

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        atoms, held = self.atoms, self.weights > 0
        if not isinstance(function, FixedRules):  # It may be undefined where there is no mass.
            atoms = where(held, atoms, constant(atoms[xp.argmax(held)]))
        return xp.tensordot(self.weights, jax.vmap(function)(atoms), 1) / self._total()

    def _moments(self) -> tuple[Array, Array]:
        mass = self._total()
        mean = dot(self.atoms, self.weights) / mass
        return mean, total(self.weights * (self.atoms - mean) * (self.atoms - mean)) / mass

    def _mass(self, inside: Array) -> Array:
        """Each tail is summed on its own, since 1 less the other would lose a small one."""
        mass = dot(1.0 * inside, self.weights) / self._total()
        return where(mass > 1, 1.0, mass)

    def _tails(self, t: Array) -> tuple[Array, Array]:
        return self._mass(self.atoms <= t), self._mass(self.atoms > t)

    def _support(self) -> tuple[Array, Array]:
        held = self.weights > 0
        low, high = (where(held, self.atoms, end) for end in (xp.inf, -xp.inf))
        return low.min(axis=0), high.max(axis=0)

    def _mass_at(self, t: Array) -> Array:
        return self._mass(self.atoms == t)

    def _quantile(self, q: Array) -> Array:
        """The smallest atom with mass whose cdf is at least `q`. The atoms must be sorted."""
        index = vector(np.arange(len(self.atoms)))
        upper = q > 0.5

        def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bracket
            middle = (low + high) // 2
            tail = self._mass((index > middle) == upper)
            # Within rounding of a step of the cdf counts as on it.
            reached = where(
                upper, tail <= (1 - q) * (1 + 1e-14), (tail >= q * (1 - 1e-14)) & (tail > 0)
            )
            return where(reached, low, middle + 1), where(reached, middle, high)

        bracket = index[0], index[-1]
        return take(self.atoms, repeat((index.size - 1).bit_length(), halve, bracket)[1])

    def _sample(self, key: Array, n: int) -> Array:
        return jax.random.choice(key, self.atoms, (n,), p=self.weights / self._total())


class VectorDiscrete(VectorDistribution, Discrete):
    """The `Discrete` with `atoms` of shape (M, d) and `weights` of shape (M,)."""

    atoms: Array
    weights: Array

    def __init__(self, atoms: Any, weights: Any) -> None:
        Record.__init__(self, atoms=as_array("atoms", atoms), weights=as_array("weights", weights))
        self._raise_if_invalid()

    @property
    def _dimension(self) -> int:
        return self.atoms.shape[-1]

    def _coordinates(self, *, ordered: bool) -> Discrete:
        atoms = self.atoms.T
        if not ordered:
            return Discrete._unchecked(atoms, jnp.broadcast_to(self.weights, atoms.shape))
        order = jnp.argsort(atoms)
        return Discrete._unchecked(jnp.take_along_axis(atoms, order, 1), self.weights[order])

    def _covariance(self) -> Array:
        shares = self.weights / self._total()
        offsets = self.atoms - shares @ self.atoms
        return symmetrised((offsets.T * shares) @ offsets)

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        index = Discrete._unchecked(jnp.arange(len(self.weights)), self.weights)
        return index._expect(lambda j: function(self.atoms[j]))


class PointMass(Distribution):
    """All mass at `loc`, a number or of shape (N,).

    >>> import ebjax as eb
    >>> print(eb.dist.PointMass(2).cdf([1, 2]))
    [0. 1.]
    """

    loc: Array

    def __init__(self, loc: Any) -> None:
        super().__init__(loc=loc)

    def _checks(self) -> Iterator[Check]:
        yield finite("loc", self.loc)

    def _law(self) -> Law:
        return Atom._unchecked(self.loc)
