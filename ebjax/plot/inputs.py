"""What the plots read from priors and data, as NumPy float64."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._numerics.backend import is_traced, running
from .._numerics.pytree import Array, Tree
from ..bayes.checked import check_pair
from ..data import Data
from ..data.base import Display, _any, _is_nan
from ..data.multivariate import MultivariateNormalData
from ..dist import Conditional, Distribution
from ..dist.vector import VectorDistribution
from ..fitting import Fit

_VECTOR = "has a vector θ, and the plots show one number a unit"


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

    def model(self, plot: str) -> Display:
        if (model := self.data._display) is None:
            raise ValueError(
                f"data: {plot} needs each unit's own estimate of θ, which "
                f"{type(self.data).__name__} does not have; plot.intervals needs none"
            )
        return model

    def estimates(self, columns: Sequence[Array] | None = None) -> Array:
        """Each unit's own, from its columns or from others; NaN if the model has none."""
        if (display := self.data._display) is None:
            return np.full(len(self.data), np.nan)
        with np.errstate(all="ignore"):
            return display.estimate(*(columns or self.columns))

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
