"""A distribution moved and stretched."""

from collections.abc import Callable, Iterator
from typing import Any

from .._numerics.arrays import Check, as_array
from .._numerics.backend import where, xp
from .._numerics.labels import shared_labels
from .._numerics.pytree import Array, Record
from .base import Distribution, finite
from .discrete import Discrete
from .exponential import HalfLine
from .gamma import GammaByMean, positive
from .inverse_chi2 import InverseChi2BySpread
from .law import Atom, Component, Law
from .mixture_law import MixtureLaw
from .normal import Normal
from .uniform import Uniform


class Shifted(Distribution):
    """θ = loc + scale · u, with u from `base`. Each is a number or has shape (N,).

    A `loc` of None is 0, and keeps a gamma or inverse χ² base conjugate.

    >>> import ebjax as eb
    >>> print(eb.dist.Shifted(eb.dist.Uniform(0, 1), loc=[0, 10], scale=4).mean())
    [ 2. 12.]
    """

    base: Distribution
    loc: Array | None
    scale: Array

    def __init__(self, base: Distribution, loc: Any = None, scale: Any = 1.0) -> None:
        if not isinstance(base, Distribution):
            raise ValueError(f"base must be from ebjax.dist, not {type(base).__name__}")
        labels = shared_labels({"base": base, "loc": loc, "scale": scale})
        loc = None if loc is None else as_array("loc", loc)
        Record.__init__(self, base=base, loc=loc, scale=as_array("scale", scale), _labels=labels)
        self._units()
        self._raise_if_invalid()

    def _checks(self) -> Iterator[Check]:
        yield from self.base._checks()
        yield positive("scale", self.scale)
        if self.loc is not None:
            yield finite("loc", self.loc)

    def _ranks(self) -> list[tuple[str, int]]:
        return [*self.base._ranks(), *[("loc", 0)] * (self.loc is not None), ("scale", 0)]

    def _with_core(self, change: Callable[[Any], Any]) -> Distribution:
        return self._replace(base=self.base._with_core(change))

    def _law(self) -> Law:
        return _moved(self.base._law(), self.loc, self.scale)


# The fields that are places, and those that are lengths, for laws that keep their kind.
_FIELDS: dict[type, tuple[tuple[str, ...], tuple[str, ...]]] = {
    Atom: (("loc",), ()),
    Discrete: (("atoms",), ()),
    Normal: (("loc",), ("scale",)),
    HalfLine: (("loc",), ("scale",)),
    Uniform: (("low", "high"), ()),
    GammaByMean: ((), ("mean",)),
    InverseChi2BySpread: ((), ("scale",)),
}


def _moved(law: Any, loc: Array | None, scale: Array) -> Any:
    if isinstance(law, MixtureLaw):
        groups = (g._replace(components=_moved(g.components, loc, scale)) for g in law.groups)
        return MixtureLaw._unchecked(tuple(groups))
    places, lengths = _FIELDS.get(type(law), ((), ()))
    origin = xp.zeros(()) if loc is None else loc
    if not (places or (lengths and loc is None)):
        return _Moved._unchecked(law, origin, scale)
    changes = {name: scale * getattr(law, name) for name in lengths}
    return law._replace(**changes, **{name: origin + scale * getattr(law, name) for name in places})


class _Moved(Component):
    inner: Component
    loc: Array
    scale: Array

    _standard_range = property(lambda self: self.inner._standard_range)

    def _out(self, u: Array) -> Array:
        """An infinite end stays infinite, with derivative 0."""
        bounded = xp.isfinite(u)
        return where(bounded, self.loc + self.scale * where(bounded, u, 0.0), u)

    def _back(self, theta: Array) -> Array:
        bounded = xp.isfinite(theta)
        return where(bounded, (where(bounded, theta, 0.0) - self.loc) / self.scale, theta)

    def _moments(self) -> tuple[Array, Array]:
        mean, variance = self.inner._moments()
        return self._out(mean), self.scale * self.scale * variance

    def _tails(self, t: Array) -> tuple[Array, Array]:
        return self.inner._tails(self._back(t))

    def _support(self) -> tuple[Array, Array]:
        low, high = self.inner._support()
        return self._out(low), self._out(high)

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        theta, log_density = self.inner._from_standard(u)
        return self._out(theta), log_density

    def _to_standard(self, theta: Array) -> Array:
        return self.inner._to_standard(self._back(theta))

    def _sample(self, key: Array, n: int) -> Array:
        return self._out(self.inner._sample(key, n))
