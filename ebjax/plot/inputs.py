"""What the plots read from priors and data, as NumPy float64."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from .._numerics.backend import is_traced, running
from .._numerics.pytree import Array, Tree
from ..bayes.checked import check_pair
from ..data import BinomialData, Data, NormalData, PoissonData, StudentData, VarianceData
from ..data.base import _any, _is_nan
from ..data.multivariate import MultivariateNormalData
from ..dist import Conditional, Distribution
from ..dist.vector import VectorDistribution
from ..fitting import Fit


class Model(NamedTuple):
    """How a sampling model is shown. Its second column sets a unit's precision."""

    estimate: str  # the name of a unit's own estimate of θ
    draw: Callable[..., Array]  # the first column, from a generator, θ and the other columns
    counts: bool = False  # whether the estimate is the first column over the second
    log: bool = False

    def estimates(self, first: Array, second: Array, *_: Array) -> Array:
        with np.errstate(all="ignore"):
            return first / second if self.counts else first


_MODELS = {
    NormalData: Model("x", lambda rng, theta, se: rng.normal(theta, se)),
    StudentData: Model(
        "x", lambda rng, theta, se, df: theta + se * rng.standard_t(np.minimum(df, 1e12))
    ),
    PoissonData: Model(
        "counts / exposure",
        lambda rng, theta, exposure: rng.poisson(np.minimum(theta * exposure, 1e18)),
        counts=True,
    ),
    BinomialData: Model(
        "successes / trials",
        lambda rng, theta, trials: rng.binomial(trials.astype(np.int64), theta),
        counts=True,
    ),
    VarianceData: Model("s2", lambda rng, theta, df: theta * rng.chisquare(df) / df, log=True),
}
_VECTOR = "has a vector θ, and the plots show one number a unit"


def model_of(data: Data) -> Model | None:
    return _MODELS.get(data._likelihood)


def _on_host(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)


def checked_prior(fit_or_prior: Any) -> Distribution:
    prior = fit_or_prior.prior if isinstance(fit_or_prior, Fit) else fit_or_prior
    if not isinstance(prior, Distribution):
        kind = type(fit_or_prior).__name__
        raise ValueError(f"fit_or_prior must be a Fit or from ebjax.dist, not {kind}")
    if isinstance(prior, VectorDistribution):
        raise ValueError(f"fit_or_prior {_VECTOR}")
    if is_traced(prior):
        raise ValueError("fit_or_prior is traced; plot it outside jit, vmap and grad")
    batched = isinstance(prior, Conditional) and prior.centre.ndim > 1
    if batched or (isinstance(fit_or_prior, Fit) and np.ndim(fit_or_prior.status)):
        raise ValueError("fit_or_prior is a batch from vmap; plot one at a time")
    prior = _on_host(prior)
    prior._raise_if_invalid()
    return prior


class Units(NamedTuple):
    prior: Distribution
    data: Data
    columns: tuple[Array, ...]  # each of full length
    weights: Array
    present: Array  # not omitted
    informative: Array  # present, with a likelihood that depends on θ

    def model(self, plot: str) -> Model:
        if (model := model_of(self.data)) is None:
            raise ValueError(
                f"data: {plot} needs each unit's own estimate of θ, which "
                f"{type(self.data).__name__} does not have; plot.intervals needs none"
            )
        return model

    def at(self, rows: Array) -> tuple[Distribution, Data]:
        """The prior and the data of these rows alone."""
        return prior_at(self.prior, rows), self.data._take(rows)


def checked_units(fit_or_prior: Any, data: Any) -> Units:
    prior = checked_prior(fit_or_prior)
    if isinstance(data, MultivariateNormalData):
        raise ValueError(f"data {_VECTOR}")
    check_pair(prior, data)
    if is_traced(data):
        raise ValueError("data is traced; plot it outside jit, vmap and grad")
    data = _on_host(data)
    data._raise_for_bad_rows(fitting=False)
    with running(eagerly=True):
        columns, weights = data._rows()
    present = ~_any(map(_is_nan, columns))
    return Units(prior, data, columns, weights, present, data._observed(*columns))


def prior_at(prior: Distribution, rows: Array) -> Distribution:
    if prior._units() is None:
        return prior
    common, own = prior._split()
    return common._joined([leaf[rows] for leaf in own])


def rows_where(shown: Array) -> Array:
    if not shown.any():
        raise ValueError("data has no units to plot")
    return np.flatnonzero(shown)


def evenly(count: int, most: int) -> Array:
    """At most `most` positions among `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)
