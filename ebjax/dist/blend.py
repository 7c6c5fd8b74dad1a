"""The law of a mixture, written once over any components."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.pytree import Array, Tree
from .law import Component, Law


class Group(NamedTuple):
    """One component with a scalar weight, or K of one kind: each field of shape () or (K,)."""

    weights: Array
    components: Component

    def each(self, function: Callable[..., Tree], *own: Array) -> Tree:
        """`function(component, *own)` for each component."""
        if not self.weights.ndim:
            return function(self.components, *own)
        # Shared fields stay scalar, so that what depends on them alone is computed once.
        axes = jax.tree.map(lambda field: 0 if jnp.ndim(field) else None, self.components)
        in_axes = axes, *[0] * len(own)
        return jax.vmap(function, in_axes, axis_size=len(self.weights))(self.components, *own)

    def total(self, values: Array) -> Array:
        """The weighted sum. A component without weight may have an infinite value."""
        weights = self.weights.reshape(
            self.weights.shape + (1,) * (values.ndim - self.weights.ndim)
        )
        terms = weights * jnp.where((weights == 0) & ~jnp.isfinite(values), 0.0, values)
        return jnp.tensordot(jnp.ones(len(weights)), terms, 1) if self.weights.ndim else terms


class Blend(Law):
    """Groups of components, whose weights together sum to 1."""

    groups: tuple[Group, ...]

    def _average(self, function: Callable[[Any], Tree]) -> Tree:
        parts = [jax.tree.map(group.total, group.each(function)) for group in self.groups]
        return jax.tree.map(lambda *terms: functools.reduce(operator.add, terms), *parts)

    def _joined(self, function: Callable[[Any], Tree]) -> tuple[Array, Tree]:
        """The weights and `function` of all components, along one axis."""
        parts = [(group.weights, group.each(function)) for group in self.groups]
        parts = [p if p[0].ndim else jax.tree.map(lambda a: jnp.asarray(a)[None], p) for p in parts]
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)

    def _moments(self) -> tuple[Array, Array]:
        parts: list[Any] = [(group, *group.each(lambda c: c._moments())) for group in self.groups]
        # Measured from one component's mean, equal means give exactly no variance between them.
        # One that is far from the whole's would cancel its digits.
        first, rough = jnp.ravel(parts[0][1])[0], sum(group.total(mean) for group, mean, _ in parts)
        origin = jax.lax.stop_gradient(jnp.where(abs(first - rough) <= abs(rough), first, rough))
        origin = jnp.where(jnp.isfinite(origin), origin, 0.0)
        shift = sum(group.total(mean - origin) for group, mean, _ in parts)
        variance = sum(
            group.total(own + (mean - origin - shift) ** 2) for group, mean, own in parts
        )
        return origin + shift, jnp.where(jnp.isinf(shift), jnp.inf, variance)

    def _tails(self, t: Array) -> tuple[Array, Array]:
        below, above = self._average(lambda component: component._tails(t))
        return jnp.where(below > 1, 1.0, below), jnp.where(above > 1, 1.0, above)

    def _support(self) -> tuple[Array, Array]:
        weights, (low, high) = self._joined(lambda component: component._support())
        held = weights > 0
        return jnp.where(held, low, jnp.inf).min(), jnp.where(held, high, -jnp.inf).max()

    def _atoms(self) -> tuple[Array, Array]:
        weights, (locations, masses) = self._joined(lambda component: component._atoms())
        return locations.ravel(), (weights[:, None] * masses).ravel()

    def _mass_at(self, t: Array) -> Array:
        mass = self._average(lambda component: component._mass_at(t))
        return jnp.where(mass > 1, 1.0, mass)

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        return self._average(lambda component: component._expect(function))

    def _sample(self, key: Array, n: int) -> Array:
        choosing, drawing = jax.random.split(key)
        weights = self._joined(lambda _: None)[0]
        chosen = jax.random.choice(choosing, len(weights), (n,), p=weights)
        draws, start = jnp.zeros(n), 0
        for group in self.groups:

            def draw(key: Array, index: Array, group: Group = group) -> Array:
                one, stacked = group.components, group.weights.ndim
                one = jax.tree.map(lambda a: a[index] if stacked and jnp.ndim(a) else a, one)
                return one._sample(key, 1)[0]

            index = jnp.clip(chosen - start, 0, group.weights.size - 1)
            own = jax.vmap(draw)(jax.random.split(drawing, n), index)
            draws, start = jnp.where(chosen >= start, own, draws), start + group.weights.size
        return draws


def groups_of(law: Any) -> tuple[Group, ...]:
    return law.groups if hasattr(law, "groups") else (Group(np.ones(()), law),)


def blend(weights: Any, laws: Any) -> Blend:
    """The mixture of `laws`, which may be mixtures themselves."""
    return Blend._unchecked(
        tuple(
            Group(weight * group.weights, group.components)
            for weight, law in zip(weights, laws, strict=True)
            for group in groups_of(law)
        )
    )
