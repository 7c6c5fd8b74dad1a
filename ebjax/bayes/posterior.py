"""The lazy posterior."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from .._numerics.arrays import as_count, rows_from
from .._numerics.backend import is_traced, where, xp
from .._numerics.broadcasting import for_each, total
from .._numerics.closure import Closure
from .._numerics.devices import to_host
from .._numerics.executor import portable
from .._numerics.labels import check_coordinates, shared_labels
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Record, Tree
from .._special.roughness import Integrand
from ..data import MultivariateNormalData
from ..data.base import Data
from ..data.batches import is_source, numbered
from ..dist import Conditional, Discrete, Distribution, Mixture, Predictive, Trended
from ..dist.base import Draws, cdf, checked_argument, checked_key, moments, quantile, sf
from ..dist.law import Law
from ..dist.mixture_law import MixtureLaw, groups_of
from ..dist.multivariate import CUBATURE_POINTS
from ..dist.vector import ByCoordinate
from .checked import check_pair, far_units, summarise
from .list_rates import list_rates
from .mapping import covariates_for


class Posterior(Record):
    """The posterior of each unit of `data` under `prior`, computed when a method is called.

    Methods give one value a unit, in input order, and work under `jit`, `vmap` and `grad`. An
    argument `t`, `q` or `level` is a number or has shape (N,). Under a transformation, an invalid
    unit gets NaN.

    >>> import ebjax as eb
    >>> post = eb.posterior(eb.dist.Normal(0, 3), eb.NormalData([0, 25], se=4))
    >>> post.mean(), post.sd()
    (array([0., 9.]), array([2.4, 2.4]))
    """

    _static = ("_fitted",)
    prior: Distribution
    data: Data
    _fitted: bool

    def __new__(cls, prior: Any = None, data: Any = None, **_: Any) -> "Posterior":
        return object.__new__(VectorPosterior if isinstance(data, MultivariateNormalData) else cls)

    def __init__(self, prior: Distribution, data: Data, *, _fitted: bool = False) -> None:
        super().__init__(prior=check_pair(prior, data), data=data, _fitted=_fitted)

    def _shown(self) -> dict[str, Any]:
        return {"prior": self.prior, "data": self.data}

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
        return self._run(cdf, own=self._argument("t", t))

    def sf(self, t: Any) -> Array:
        """P(θ > t | x), accurate however small it is."""
        return self._run(sf, own=self._argument("t", t))

    def quantile(self, q: Any) -> Array:
        """The smallest θ with `cdf(θ) >= q`."""
        return self._run(
            quantile, self._argument("q", q, probability=True), search=self._is_mixed()
        )

    def interval(self, level: Any = 0.95) -> tuple[Array, Array]:
        """The equal-tailed credible interval `(lower, upper)`, taking the prior as known."""
        return self._run(
            interval, self._argument("level", level, probability=True), search=self._is_mixed()
        )

    def lfsr(self, null: Any = 0.0) -> Array:
        """The local false sign rate min(P(θ <= null | x), P(θ >= null | x))."""
        return self._run(_lfsr, own=self._argument("null", null))

    def lfdr(self, null: Any = 0.0) -> Array:
        """The local false discovery rate P(θ = null | x). The prior needs a spike exactly there."""
        null = self._argument("null", null)
        if not self._has_spike(null):
            raise ValueError(
                "lfdr needs a prior with a spike at exactly 0, or at null=: PointNormal, "
                "PointLaplace, PointExponential, ScaleMixture, Unimodal, or an NPMLE whose "
                "grid holds it; lfsr needs none"
            )
        return self._run(_lfdr, own=null)

    def svalue(self, null: Any = 0.0) -> Array:
        """The mean `lfsr` of all units whose rate is at most this one's, by their weights."""
        return in_float64(list_rates, self.lfsr(null), self.data, like=self.data)

    def qvalue(self, null: Any = 0.0) -> Array:
        """The mean `lfdr` of all units whose rate is at most this one's, by their weights."""
        return in_float64(list_rates, self.lfdr(null), self.data, like=self.data)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """E[f(θ) | x], for a JAX function `f` of one θ. The result has shape (N, *f's shape)."""
        return self._run(_expect, shared=Integrand(f))

    def sample(self, key: Array, n: int = 1) -> Array:
        """`n` independent draws for each unit, of shape (n, N), from a JAX random `key`."""
        key, n = checked_key(key), as_count("n", n, 0)
        return self._run(Draws(n), np.arange(len(self), dtype=float), key, width=n).T

    def outside_support(self) -> Array:
        """Whether each unit is about 10 standard errors or more from all of the prior's mass.

        Such a unit's posterior is exact, yet says more about the prior's edge than about the unit.
        """
        return in_float64(far_units, self.prior, self.data, like=self.data)

    def _has_spike(self, null: Array) -> bool:
        """True unless concrete values show that no unit's prior has a spike at `null`."""
        prior = self.prior
        if is_traced(prior, null, self.data.covariates) or not len(self):
            return True
        if isinstance(prior, Conditional):
            some = self.data if null.ndim else next(self.data.batches(64))
            covariates = to_host(covariates_for(prior, some))
            prior = prior.given(np.where(np.isnan(covariates), prior.centre, covariates))
        return bool(np.any(prior._evaluate(_has_spike, null)))

    def _is_mixed(self) -> bool:
        return isinstance(self.prior, Mixture | Trended | Predictive | Conditional)

    def _moment(self, which: int) -> Array:
        if is_traced(self):
            return self._run(moments)[which]
        # One pass gives both. The other waits for its first caller, who then owns the array.
        waiting = self.__dict__.setdefault("_waiting", {})
        if (value := waiting.pop(which, None)) is None:
            both = self._run(moments)
            value, waiting[1 - which] = both[which], both[1 - which]
        return value

    def _argument(self, name: str, values: Any, *, probability: bool = False) -> Array:
        shared_labels({"data": self.data, name: values})
        array = checked_argument(name, values, probability=probability)
        if array.shape not in ((), (len(self),)):
            raise ValueError(f"{name} has shape {array.shape}; it needs () or ({len(self)},)")
        return array

    def _run(self, summary: Any, own: Tree = None, shared: Tree = None, **cost: Any) -> Tree:
        args = self.prior, self.data, own, shared
        with rows_from(self.__dict__.get("_first_row", 0)):
            return in_float64(
                summarise, *args, like=self.data, summary=summary, fitted=self._fitted, **cost
            )

    def _counting_from(self, row: int) -> Self:
        """For a batch, whose errors name rows by their place in the whole data set."""
        self.__dict__["_first_row"] = row
        return self


class VectorPosterior(Posterior):
    """The `Posterior` of a vector θ.

    Moments, tails, quantiles, intervals and sign rates describe each coordinate, and have shape
    (N, d). An argument `t`, `q`, `level` or `null` is a number or has shape (d,) or (N, d).
    """

    data: MultivariateNormalData

    def cov(self) -> Array:
        """The covariance matrix of θ given x, of shape (N, d, d)."""
        return super()._run(_covariance)

    def expect(self, f: Callable[[Array], Array]) -> Array:
        """E[f(θ) | x], for a JAX function `f` of one θ of shape (d,)."""
        function = Closure("f", f, jax.ShapeDtypeStruct(self.data.x.shape[1:], np.float64))
        nodes = 0 if isinstance(self.prior, Discrete) else CUBATURE_POINTS
        return super()._run(_expect, shared=function, width=nodes)

    def sample(self, key: Array, n: int = 1) -> Array:
        """`n` independent draws for each unit, of shape (n, N, d), from a JAX random `key`."""
        key, n, rows = checked_key(key), as_count("n", n, 0), np.arange(len(self), dtype=float)
        return super()._run(Draws(n), rows, key, width=n).swapaxes(0, 1)

    def _has_spike(self, null: Array) -> bool:
        if is_traced(self.prior, null):
            return True
        if isinstance(self.prior, Discrete):
            return bool(np.isin(self.prior.atoms, null).any())
        return bool(np.any(self.prior.sd() == 0) and np.isin(self.prior.mean(), null).any())

    def _argument(self, name: str, values: Any, *, probability: bool = False) -> Array:
        check_coordinates({"data": self.data, name: values})
        array, shape = checked_argument(name, values, probability=probability), self.data.x.shape
        if array.shape not in ((), shape[1:], shape):
            raise ValueError(f"{name} has shape {array.shape}; it needs (), {shape[1:]} or {shape}")
        return array if array.ndim != 1 else array[None]

    def _run(self, summary: Any, own: Tree = None, shared: Tree = None, **cost: Any) -> Tree:
        each = ByCoordinate(summary, ordered=summary in (quantile, interval))
        return super()._run(each, own, shared, **cost)


def posterior(prior: Distribution, data: Any, *, _fitted: bool = False) -> Any:
    """The lazy posterior of each unit's θ. The units need not be those that `prior` was fitted to.

    A source of batches, as for `from_batches`, gives an iterator with one `Posterior` a batch.

    >>> import ebjax as eb
    >>> prior = eb.dist.Discrete([-1, 1], [0.5, 0.5])
    >>> eb.posterior(prior, eb.NormalData([0.0, 0.5])).mean().round(4)
    array([0.    , 0.4621])
    """
    if not is_source(data):
        return Posterior(prior, data, _fitted=_fitted)
    return (Posterior(prior, batch)._counting_from(row) for row, batch in numbered(data))


@portable
def interval(law: Law, level: Array, _: None) -> tuple[Array, Array]:
    tail = where(level >= 0, (1 - level) / 2, xp.nan)
    lower, upper = for_each(lambda q: quantile(law, q, None), [tail, 1 - tail])
    return lower, upper


@portable
def _lfsr(law: Law, null: Array, _: None) -> Array:
    below, above = law._tails(null)
    above = above + law._mass_at(null)
    return where(xp.isnan(null), xp.nan, where(below <= above, below, above))


@portable
def _lfdr(law: Law, null: Array, _: None) -> Array:
    return where(xp.isnan(null), xp.nan, law._mass_at(null))


@portable
def _has_spike(law: Law, null: Array, _: None) -> Array:
    """Whether a component is a point at `null`, whatever its weight."""
    return total(MixtureLaw._unchecked(groups_of(law))._joined(lambda part: part._mass_at(null))[1])


def _covariance(law: Any, _: None, __: None) -> Array:
    return law._covariance()


def _expect(law: Law, _: None, function: Closure) -> Array:
    return law._expect(function)
