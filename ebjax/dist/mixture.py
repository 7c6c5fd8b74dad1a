"""Mixtures of distributions."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from .._numerics.arrays import Check, as_array
from .._numerics.pytree import Array, Record
from .base import Distribution, check_broadcast, weight_checks
from .conditional import Conditional
from .law import Law
from .mixture_law import Group, MixtureLaw, groups_of, mixed
from .shifted import Shifted


class Mixture(Distribution):
    """Component k with probability `weights[k]`. Weights have shape (K,) or (N, K) and sum to 1.

    `components` is a sequence of K distributions of any kinds. Or it is one distribution whose
    parameters have the components on their last axis, as in `Normal(0, [0, 1, 3])`, which compiles
    faster when they are many.

    >>> import ebjax as eb
    >>> print(eb.dist.Mixture([0.75, 0.25], eb.dist.Normal(0, [0, 2])).sd())
    1.0
    """

    weights: Array
    components: Distribution | tuple[Distribution, ...]

    def __init__(self, weights: Any, components: Distribution | Sequence[Distribution]) -> None:
        weights = as_array("weights", weights)
        if weights.ndim not in (1, 2):
            raise ValueError(f"weights has shape {weights.shape}; it needs (K,) or (N, K)")
        if isinstance(components, Distribution):
            if components._rank or isinstance(components, Mixture | Shifted | Conditional):
                kind = type(components).__name__
                raise ValueError(f"components: a {kind} must be listed, as in [first, second]")
            for (name, _), leaf in zip(
                components._ranks(), jax.tree.leaves(components), strict=True
            ):
                check_broadcast({name: leaf.shape, "the last axis of weights": weights.shape[-1:]})
        else:
            components = tuple(components) if isinstance(components, Sequence) else (components,)
            for index, component in enumerate(components):
                if not isinstance(component, Distribution) or isinstance(component, Conditional):
                    raise ValueError(f"components: entry {index} is not from ebjax.dist")
            if len(components) != weights.shape[-1]:
                raise ValueError(
                    f"weights has shape {weights.shape}, for {len(components)} components"
                )
        Record.__init__(self, weights=weights, components=components)
        self._units()
        self._raise_if_invalid()

    def _listed(self) -> tuple[Distribution, ...]:
        return self.components if isinstance(self.components, tuple) else (self.components,)

    def _checks(self) -> Iterator[Check]:
        yield from weight_checks(self.weights)
        for component in self._listed():
            yield from component._checks()

    def _ranks(self) -> list[tuple[str, int]]:
        extra = not isinstance(self.components, tuple)
        inner = [(name, rank + extra) for part in self._listed() for name, rank in part._ranks()]
        return [("weights", 1), *inner]

    def _law(self) -> Law:
        weights = self.weights / self.weights.sum(axis=0)
        if isinstance(self.components, tuple):
            return mixed(weights, [component._law() for component in self.components])
        groups = groups_of(self.components._law())
        return MixtureLaw._unchecked(
            tuple(Group(weights * g.weights, g.components) for g in groups)
        )
