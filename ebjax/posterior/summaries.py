"""The lazy posterior, and the marginal likelihood."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, as_array, raise_first
from .._numerics.closure import Closure
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import is_eager, is_traced, namespace
from .._numerics.warning import warn
from ..data.base import Data, check_data
from ..dist import PointMass
from .bayes import Prior, Summary, Unit, for_each_unit


class Posterior(Record):
    """The posterior of each unit of `data` under `prior`, computed when a method is called.

    Methods give one value a unit, in input order, and work under `jit`, `vmap` and `grad`. An
    argument `t`, `q` or `level` is a number or has shape (N,). Under a transformation, an invalid
    unit gets NaN.
    """

    prior: Prior
    data: Data

    def __init__(self, prior: Prior, data: Data) -> None:
        _check_pair(prior, data)
        super().__init__(prior=prior, data=data)

    def __len__(self) -> int:
        return len(self.data)

    def mean(self) -> Array:
        """E[θ | x]."""
        return self._moment(0)

    def sd(self) -> Array:
        """The standard deviation of θ given x."""
        return self._moment(1)

    def cdf(self, t: Any) -> Array:
        """P(θ <= t | x)."""
        return self._run(_cdf, own=self._argument("t", t))

    def sf(self, t: Any) -> Array:
        """P(θ > t | x), accurate however small it is."""
        return self._run(_sf, own=self._argument("t", t))

    def quantile(self, q: Any) -> Array:
        """The smallest θ with `cdf(θ) >= q`."""
        return self._run(_quantile, own=self._argument("q", q, probability=True))

    def interval(self, level: Any = 0.95) -> tuple[Array, Array]:
        """The equal-tailed credible interval `(lower, upper)`, taking the prior as known."""
        return self._run(_interval, own=self._argument("level", level, probability=True))

    def lfsr(self) -> Array:
        """The local false sign rate min(P(θ <= 0 | x), P(θ >= 0 | x))."""
        return self._run(_lfsr)

    def lfdr(self) -> Array:
        """The local false discovery rate P(θ = 0 | x). The prior needs an atom at exactly 0."""
        atoms = self.prior.loc if isinstance(self.prior, PointMass) else self.prior.atoms
        if not is_traced(atoms) and not (np.asarray(atoms) == 0).any():
            raise ValueError(
                "lfdr needs a prior with a spike at exactly 0, such as an NPMLE whose grid holds "
                "0; lfsr needs none"
            )
        return self._run(_lfdr)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """E[f(θ) | x], for a JAX function `f` of one θ. The result has shape (N, *f's shape)."""
        function = Closure("f", f, jax.ShapeDtypeStruct((), np.float64))
        return self._run(_expect, shared=function)

    def sample(self, key: Array, n: int = 1) -> Array:
        """`n` independent draws for each unit, of shape (n, N), from a JAX random `key`."""
        if not isinstance(n, numbers.Integral) or n < 0:
            raise ValueError(f"n must be a whole number >= 0, not {n!r}")
        if not isinstance(key, jax.Array):
            raise ValueError(f"key must come from jax.random.key, not be {key!r}")
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        return self._run(_Sample(int(n)), key, np.arange(len(self), dtype=float), int(n)).T

    def outside_support(self) -> Array:
        """Whether each unit is about 10 standard errors or more from all of the prior's mass.

        Such a unit's posterior is exact, yet says more about the prior's edge than about the unit.
        """
        return in_float64(_far, self.prior, self.data, like=self.data)

    def _moment(self, which: int) -> Array:
        if is_traced(self):
            return self._run(_moments)[which]
        # One pass gives both. The other waits for its first caller, who then owns the array.
        waiting = self.__dict__.setdefault("_waiting", {})
        if (value := waiting.pop(which, None)) is None:
            moments = self._run(_moments)
            value, waiting[1 - which] = moments[which], moments[1 - which]
        return value

    def _argument(self, name: str, values: Any, *, probability: bool = False) -> Array:
        array = as_array(name, values, boolean=False)
        if array.shape not in ((), (len(self),)):
            raise ValueError(f"{name} has shape {array.shape}; it needs () or ({len(self)},)")
        if not is_traced(array):
            concrete = np.asarray(array)
            outside = probability & ((concrete < 0) | (concrete > 1))
            raise_first(
                [
                    Check(np.isnan(concrete), name, "is NaN"),
                    Check(outside, name, "is not in [0, 1]"),
                ],
                "entry",
            )
        return array

    def _run(self, summary: Summary, shared: Tree = None, own: Tree = None, width: int = 0) -> Tree:
        args = self.prior, self.data, shared, own
        return in_float64(_summarise, *args, like=self.data, summary=summary, width=width)


def posterior(prior: Prior, data: Data) -> Posterior:
    """The lazy posterior of each unit's θ. The units need not be those that `prior` was fitted to.

    >>> import ebjax as eb
    >>> prior = eb.dist.Discrete([-1, 1], [0.5, 0.5])
    >>> eb.posterior(prior, eb.NormalData([0.0, 0.5])).mean().round(4)
    array([0.    , 0.4621])
    """
    return Posterior(prior, data)


def marginal_log_prob(prior: Prior, data: Data) -> Array:
    """log ∫ p(x_i | θ) dG(θ) for each unit, with all constants and without its frequency weight.

    Works under `jit`, `vmap` and `grad`. An omitted or uninformative unit gets 0.
    """
    _check_pair(prior, data)
    return in_float64(_marginal, prior, data, like=data)


def _check_pair(prior: Any, data: Any) -> None:
    if not isinstance(prior, Prior):
        raise ValueError(f"prior must be from ebjax.dist or a fit, not {type(prior).__name__}")
    check_data(data)
    for name, array in prior._per_unit().items():
        if len(array) != len(data):
            raise ValueError(f"prior: {name} has shape {array.shape}, for {len(data)} units")


def _blanked(values: Tree, undefined: Array) -> Tree:
    def blank(array: Array) -> Array:
        return jnp.where(undefined.reshape(-1, *[1] * (array.ndim - 1)), jnp.nan, array)

    return values if is_eager() else jax.tree.map(blank, values)


def _summarise(
    prior: Prior, data: Data, shared: Tree, own: Tree, *, summary: Summary, width: int
) -> Tree:
    own = None if own is None else namespace().broadcast_to(own, len(data))
    values, _, undefined, far = for_each_unit(summary, prior, data, shared, own, width)
    if is_eager():
        if undefined.any():
            cause = "is impossible under the prior, so it has no posterior"
            raise_first([Check(np.asarray(undefined), "data", cause)])
        if far.any():
            warn(
                f"{far.sum()} of the units, first row {far.argmax()}, lie far outside the support "
                "of the prior; outside_support() marks them"
            )
    return _blanked(values, undefined)


def _marginal(prior: Prior, data: Data) -> Array:
    summaries = for_each_unit(_log_marginal, prior, data)
    return _blanked(summaries.values, summaries.invalid)


def _far(prior: Prior, data: Data) -> Array:
    return for_each_unit(_log_marginal, prior, data).far


def _log_marginal(unit: Unit, _: None, __: None) -> Array:
    return unit.log_marginal


def _moments(unit: Unit, _: None, __: None) -> tuple[Array, Array]:
    return unit.posterior._moments()


def _cdf(unit: Unit, _: None, t: Array) -> Array:
    return jnp.where(jnp.isnan(t), jnp.nan, unit.posterior._cdf(t))


def _sf(unit: Unit, _: None, t: Array) -> Array:
    return jnp.where(jnp.isnan(t), jnp.nan, unit.posterior._sf(t))


def _quantile(unit: Unit, _: None, q: Array) -> Array:
    return jnp.where((q >= 0) & (q <= 1), unit.posterior._quantile(q), jnp.nan)


def _interval(unit: Unit, _: None, level: Array) -> tuple[Array, Array]:
    tail = jnp.where(level >= 0, (1 - level) / 2, jnp.nan)
    return _quantile(unit, None, tail), _quantile(unit, None, 1 - tail)


def _lfsr(unit: Unit, _: None, __: None) -> Array:
    given = unit.posterior
    return jnp.minimum(given._cdf(0.0), given._sf(0.0) + given._mass_at(0.0))


def _lfdr(unit: Unit, _: None, __: None) -> Array:
    return unit.posterior._mass_at(0.0)


def _expect(unit: Unit, function: Closure, _: None) -> Array:
    return unit.posterior._expect(function)


@dataclass(frozen=True)
class _Sample:
    n: int

    def __call__(self, unit: Unit, key: Array, row: Array) -> Array:
        # A key for each row makes the draws independent of how rows fall into blocks.
        return unit.posterior._sample(jax.random.fold_in(key, row.astype(jnp.uint32)), self.n)
