"""The law of a mixture, written once over any components."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.backend import constant, is_eager, where, xp
from .._numerics.broadcasting import joined, over_components, total
from .._numerics.pytree import Array, Tree
from .law import Component, Law


class Group(NamedTuple):
    """K components of one kind with their weights. A field of theirs has shape () or (K,)."""

    weights: Array
    components: Component

    @property
    def size(self) -> int:
        return self.weights.shape[0]

    def each(self, function: Callable[..., Tree], *own: Array) -> Tree:
        """`function(component, *own)` for each component."""
        # Shared fields stay scalar, so that what depends on them alone is computed once.
        axes = jax.tree.map(lambda field: 0 if np.ndim(field) else None, self.components)
        options = {"in_axes": (axes, *[0] * len(own)), "axis_size": self.size}
        return over_components(function, self.components, *own, **options)

    def terms(self, values: Array) -> Array:
        """Weights times values. A component without weight may have an infinite value."""
        extra = max(np.ndim(values) - np.ndim(self.weights), 0) * (not is_eager())
        weights = xp.reshape(self.weights, np.shape(self.weights) + (1,) * extra)
        if is_eager() and weights.all():
            return weights * values
        return weights * where((weights == 0) & ~xp.isfinite(values), 0.0, values)

    def sum(self, values: Array) -> Array:
        return total(values)

    def max(self, values: Array) -> Array:
        return values.max(axis=0)

    def total(self, values: Array) -> Array:
        return self.sum(self.terms(values))


class Single(Group):
    """One component, with a number for its weight."""

    size = 1

    def each(self, function: Callable[..., Tree], *own: Array) -> Tree:
        return function(self.components, *own)

    def sum(self, values: Array) -> Array:
        return values

    max = sum


class MixtureLaw(Law):
    """Groups of components, whose weights together sum to 1."""

    groups: tuple[Group, ...]

    def _average(self, function: Callable[[Any], Tree]) -> Tree:
        parts = [jax.tree.map(group.total, group.each(function)) for group in self.groups]
        return jax.tree.map(lambda *terms: functools.reduce(operator.add, terms), *parts)

    def _joined(self, function: Callable[[Any], Tree]) -> tuple[Array, Tree]:
        """The weights and `function` of all components, along one axis."""
        parts = [(group.weights, group.each(function)) for group in self.groups]
        sizes = [group.size for group in self.groups]
        return jax.tree.map(lambda *arrays: joined(arrays, sizes), *parts)

    def _moments(self) -> tuple[Array, Array]:
        parts: list[Any] = [(group, *group.each(lambda c: c._moments())) for group in self.groups]
        # Measured from one component's mean, equal means give exactly no variance between them.
        # One that is far from the whole's would cancel its digits.
        first, rough = joined([parts[0][1]])[0], sum(group.total(mean) for group, mean, _ in parts)
        origin = constant(where(abs(first - rough) <= abs(rough), first, rough))
        origin = where(xp.isfinite(origin), origin, 0.0)
        shift = sum(group.total(mean - origin) for group, mean, _ in parts)
        variance = sum(
            group.total(own + (mean - origin - shift) ** 2) for group, mean, own in parts
        )
        return origin + shift, where(xp.isinf(shift), xp.inf, variance)

    def _tails(self, t: Array) -> tuple[Array, Array]:
        below, above = self._average(lambda component: component._tails(t))
        return where(below > 1, 1.0, below), where(above > 1, 1.0, above)

    def _support(self) -> tuple[Array, Array]:
        weights, (low, high) = self._joined(lambda component: component._support())
        held = weights > 0
        return where(held, low, xp.inf).min(axis=0), where(held, high, -xp.inf).max(axis=0)

    def _atoms(self) -> tuple[Array, Array]:
        weights, (locations, masses) = self._joined(lambda component: component._atom())
        return locations, weights * masses

    def _mass_at(self, t: Array) -> Array:
        mass = self._average(lambda component: component._mass_at(t))
        return where(mass > 1, 1.0, mass)

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        return self._average(lambda component: component._expect(function))

    def _sample(self, key: Array, n: int) -> Array:
        choosing, drawing = jax.random.split(key)
        weights = self._joined(lambda _: None)[0]
        chosen = jax.random.choice(choosing, len(weights), (n,), p=weights)
        draws, start = jnp.zeros(n), 0
        for group in self.groups:

            def draw(key: Array, index: Array, group: Group = group) -> Array:
                one, stacked = group.components, not isinstance(group, Single)
                one = jax.tree.map(lambda a: a[index] if stacked and jnp.ndim(a) else a, one)
                return one._sample(key, 1)[0]

            index = jnp.clip(chosen - start, 0, group.weights.size - 1)
            own = jax.vmap(draw)(jax.random.split(drawing, n), index)
            draws, start = jnp.where(chosen >= start, own, draws), start + group.weights.size
        return draws


def groups_of(law: Any) -> tuple[Group, ...]:
    return law.groups if hasattr(law, "groups") else (Single(np.ones(()), law),)


def mixed(weights: Any, laws: Any) -> MixtureLaw:
    """The mixture of `laws`, which may be mixtures themselves."""
    return MixtureLaw._unchecked(
        tuple(
            group._replace(weights=weight * group.weights)
            for weight, law in zip(weights, laws, strict=True)
            for group in groups_of(law)
        )
    )
