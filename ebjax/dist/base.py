"""What every public distribution offers."""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_array, as_count, raise_first
from .._numerics.backend import is_traced, where, xp
from .._numerics.broadcasting import any_in_unit, over_units, unit_first
from .._numerics.executor import portable
from .._numerics.labels import shared_labels
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Record, Tree
from .._passes.units import Rows, map_units
from .._special.elementary import root
from .law import Law


class Distribution(Record):
    """A distribution of θ. A parameter with a leading axis of size N varies by unit.

    Methods then give one value a unit, and their argument is a number or has shape (N,).
    Otherwise it can have any shape. They work under `jit`, `vmap` and `grad`.

    >>> import ebjax as eb
    >>> eb.dist.Normal([0, 10], 1).quantile(0.5)
    array([ 0., 10.])
    """

    # The number of axes that each parameter has for one unit.
    _rank: ClassVar[int] = 0

    def __init__(self, **parameters: Any) -> None:
        arrays = {name: as_array(name, value) for name, value in parameters.items()}
        for name, array in arrays.items():
            if not self._rank <= array.ndim <= 2:
                needed = "(M,) or (N, M)" if self._rank else "() or (N,)"
                raise ValueError(f"{name} has shape {array.shape}; it needs {needed}")
        check_broadcast({name: array.shape for name, array in arrays.items()})
        labels = shared_labels(parameters)
        by_unit = any(array.ndim > self._rank for array in arrays.values())
        super().__init__(
            **dict.fromkeys(self._fields) | arrays, _labels=labels if by_unit else None
        )
        self._raise_if_invalid()

    def mean(self) -> Array:
        """E[θ]."""
        return self._evaluate(_mean)

    def sd(self) -> Array:
        """The standard deviation of θ."""
        return self._evaluate(_sd)

    def cdf(self, t: Any) -> Array:
        """P(θ <= t)."""
        return self._evaluate(cdf, checked_argument("t", t))

    def sf(self, t: Any) -> Array:
        """P(θ > t), accurate however small it is."""
        return self._evaluate(sf, checked_argument("t", t))

    def quantile(self, q: Any) -> Array:
        """The smallest θ with `cdf(θ) >= q`."""
        return self._evaluate(quantile, checked_argument("q", q, probability=True))

    def sample(self, key: Array, n: int = 1) -> Array:
        """`n` draws from a JAX random `key`, of shape (n,), or (n, N) if they vary by unit."""
        key, n, units = checked_key(key), as_count("n", n, 0), self._units()
        if units is None:
            return self._evaluate(Draws(1), np.arange(n, dtype=float), key)[:, 0]
        return self._evaluate(Draws(n), np.arange(units, dtype=float), key).T

    def _law(self) -> Law:
        """The law of one unit, from that unit's parameters."""
        assert isinstance(self, Law)
        return self

    def _law_for(self, model: Any, row: Tree, informative: Array) -> Law:
        """The law of a unit with this row of data, whose precision may matter."""
        return self._law()

    def _without_se_trend(self) -> "Distribution":
        """As for a unit of typical precision, with the same components."""
        return self

    def _checks(self) -> Iterator[Check]:
        """Faults in the parameters. Runs on NumPy and JAX arrays."""
        raise NotImplementedError

    def _is_invalid(self) -> Array:
        """In a kernel."""
        failed = (any_in_unit(check.failed) for check in unit_first(self)._checks())
        return functools.reduce(operator.or_, failed, xp.asarray(False))

    def _with_core(self, change: Callable[[Any], Any]) -> "Distribution":
        """With `change` applied to the distribution that all units share, up to shift and scale."""
        return change(self)

    def _raise_if_invalid(self) -> None:
        if not is_traced(self):
            concrete = jax.tree.map(lambda array: np.asarray(array, np.float64), self)
            with np.errstate(all="ignore"):
                raise_first(concrete._checks(), "entry")

    def _ranks(self) -> list[tuple[str, int]]:
        """For each leaf, its name and its number of axes for one unit."""
        return [(name, self._rank) for name in self._fields if getattr(self, name) is not None]

    def _units(self) -> int | None:
        """N, if any parameter varies by unit."""
        sizes = {}
        for (name, rank), leaf in zip(self._ranks(), jax.tree.leaves(self), strict=True):
            if jnp.ndim(leaf) > rank + 1:
                raise ValueError(f"{name} has shape {leaf.shape}; it needs () or (N,)")
            if jnp.ndim(leaf) > rank:
                sizes[f"{name} has shape {leaf.shape}"] = len(leaf)
        if len(set(sizes.values())) > 1:
            raise ValueError(f"{' and '.join(sizes)}, for different numbers of units")
        return next(iter(sizes.values()), None)

    def _split(self) -> tuple["Distribution", list[Array]]:
        """The distribution with gaps for what varies by unit, and those leaves for `_joined`."""
        leaves, structure = jax.tree.flatten(self)
        pairs = [(a, a.ndim > rank) for (_, rank), a in zip(self._ranks(), leaves, strict=True)]
        common = [_Gap() if varies else leaf for leaf, varies in pairs]
        return jax.tree.unflatten(structure, common), [leaf for leaf, varies in pairs if varies]

    def _joined(self, own: list[Array]) -> "Distribution":
        values = iter(own)
        return jax.tree.map(lambda a: next(values) if _is_gap(a) else a, self, is_leaf=_is_gap)

    def _evaluate(self, summary: "LawSummary", argument: Array = None, key: Array = None) -> Array:
        units = self._units()
        if units is not None and argument is not None and argument.shape not in ((), (units,)):
            raise ValueError(f"the argument has shape {argument.shape}; it needs () or ({units},)")
        like = self, None if key is not None else argument
        return in_float64(_evaluate, self, argument, key, like=like, summary=summary)


class _Gap(Record):
    """Stands for a leaf that varies by unit."""


def _is_gap(node: Any) -> bool:
    return isinstance(node, _Gap)


# summary(law, the unit's own argument, a shared one) -> arrays
LawSummary = Callable[[Law, Tree, Tree], Tree]


@dataclass(frozen=True)
class _Kernel:
    summary: LawSummary

    portable = property(lambda self: getattr(self.summary, "portable", False))

    def __call__(self, shared: Tree, block: Rows) -> Array:
        def one(shared: Tree, own: list[Array], argument: Array) -> Array:
            distribution = shared[0]._joined(own)
            value = self.summary(distribution._law(), argument, shared[1])
            return where(distribution._is_invalid(), xp.nan, value)

        return over_units(one, shared, *block.columns)


def _evaluate(distribution: Distribution, argument: Array, key: Array, *, summary: Any) -> Array:
    units = distribution._units()
    argument = xp.zeros(()) if argument is None else argument
    shape = argument.shape if units is None else (units,)
    common, own = distribution._split()
    rows = Rows((own, xp.broadcast_to(argument, shape).ravel()), xp.ones(math.prod(shape)))
    width = sum(leaf.size for leaf in jax.tree.leaves(common)) + sum(a[:1].size for a in own)
    values = map_units(_Kernel(summary), (common, key), rows, max(width, 64))
    return values.reshape(shape + values.shape[1:])


@portable
def moments(law: Law, _: None, __: None) -> tuple[Array, Array]:
    """The mean and the standard deviation."""
    mean, variance = law._moments()
    return mean, root(where(variance < 0, 0.0, variance))


@portable
def _mean(law: Law, _: None, __: None) -> Array:
    return law._moments()[0]


@portable
def _sd(law: Law, _: None, __: None) -> Array:
    return moments(law, None, None)[1]


@portable
def cdf(law: Law, t: Array, _: None) -> Array:
    return where(xp.isnan(t), xp.nan, law._tails(t)[0])


@portable
def sf(law: Law, t: Array, _: None) -> Array:
    return where(xp.isnan(t), xp.nan, law._tails(t)[1])


@portable
def quantile(law: Law, q: Array, _: None) -> Array:
    return where((q >= 0) & (q <= 1), law._quantile(q), xp.nan)


@dataclass(frozen=True)
class Draws:
    n: int

    def __call__(self, law: Law, row: Array, key: Array) -> Array:
        # A key for each row makes the draws independent of how rows fall into blocks.
        return law._sample(jax.random.fold_in(key, row.astype(jnp.uint32)), self.n)


def check_broadcast(shapes: dict[str, tuple[int, ...]]) -> None:
    """Shapes must agree on their last axes. An axis of size 1 is never stretched."""
    longest, full = max(shapes.items(), key=lambda item: len(item[1]))
    for name, shape in shapes.items():
        if shape != full[len(full) - len(shape) :]:
            raise ValueError(f"{longest} has shape {full} and {name} has shape {shape}")


def checked_argument(name: str, values: Any, *, probability: bool = False) -> Array:
    array = as_array(name, values, boolean=False)
    if not is_traced(array):
        concrete = np.asarray(array)
        outside = probability & ((concrete < 0) | (concrete > 1))
        checks = Check(np.isnan(concrete), name, "is NaN"), Check(outside, name, "is not in [0, 1]")
        raise_first(checks, "entry")
    return array


def checked_key(key: Any) -> Array:
    if not isinstance(key, jax.Array):
        raise ValueError(f"key must come from jax.random.key, not be {key!r}")
    return key if xp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)


def finite(name: str, values: Array) -> Check:
    return Check(~(abs(values) < math.inf), name, "is not finite")


def weight_checks(weights: Array) -> Iterator[Check]:
    yield Check(~(weights >= 0), "weights", "is negative or missing")
    # Loose enough for float32 weights and for finite differences in one weight.
    off = abs(weights.sum(axis=-1) - 1) > 1e-3
    yield Check(off, "weights", "begins weights that do not sum to 1")
