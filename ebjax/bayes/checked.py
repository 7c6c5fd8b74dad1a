"""A pass of Bayes' rule as users meet it: checked input, errors, warnings, and NaN when traced."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, raise_first
from .._numerics.backend import is_eager, xp
from .._numerics.labels import shared_labels
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Tree
from .._numerics.staging import fetch
from .._numerics.warning import warn
from .._passes.units import is_remote
from .._special.quadrature import MOST_MODES
from ..data import BinomialData, MultivariateNormalData, PoissonData
from ..data.base import Data, check_data
from ..dist import Conditional, Distribution
from ..dist.vector import VectorDistribution
from .mapping import FAR, IMPOSSIBLE, INVALID, UNSUITABLE, Summaries, Summary, for_each_unit
from .vector import as_vector_prior, for_each_vector

# Fewer rows fit in one or two blocks, which cost the same however many rows repeat.
_MANY_COUNTS = 1024


def marginal_log_prob(prior: Distribution, data: Data) -> Array:
    """log ∫ p(x_i | θ) dG(θ) for each unit, with all constants and without its frequency weight.

    Works under `jit`, `vmap` and `grad`. An omitted or uninformative unit gets 0.

    >>> import ebjax as eb
    >>> eb.marginal_log_prob(eb.dist.Beta(1, 1), eb.BinomialData([0, 1], trials=[1, 3])).round(3)
    array([-0.693, -1.386])
    """
    return in_float64(_marginal, check_pair(prior, data), data, like=data)


def check_pair(prior: Any, data: Any) -> Distribution:
    """The prior, as one of vectors if the data have them."""
    if not isinstance(prior, Distribution):
        raise ValueError(f"prior must be from ebjax.dist or a fit, not {type(prior).__name__}")
    check_data(data)
    if isinstance(data, MultivariateNormalData):
        return as_vector_prior(prior, data.x.shape[1])
    if isinstance(prior, VectorDistribution):
        raise ValueError(f"prior has a vector θ, which needs MultivariateNormalData: {prior!r}")
    if isinstance(prior, Conditional):
        prior._matched(data.covariates, data.covariate_names)
    shared_labels({"data": data, "prior": prior})
    if prior._units() not in (None, len(data)):
        leaves = zip(prior._ranks(), jax.tree.leaves(prior), strict=True)
        name, shape = next((name, a.shape) for (name, rank), a in leaves if a.ndim > rank)
        raise ValueError(f"prior: {name} has shape {shape}, for {len(data)} units")
    return prior


def _mapper(data: Data) -> Callable[..., Summaries]:
    return for_each_vector if isinstance(data, MultivariateNormalData) else for_each_unit


def _blanked(values: Tree, undefined: Array) -> Tree:
    def blank(array: Array) -> Array:
        return jnp.where(undefined.reshape(-1, *[1] * (array.ndim - 1)), jnp.nan, array)

    return values if is_eager() else jax.tree.map(blank, values)


def _distinct(prior: Distribution, data: Data, own: Tree) -> tuple[Data, Array | None]:
    """Many counts without their repeats, and each row's place among them."""
    counts = data._is(PoissonData, BinomialData) and len(data) >= _MANY_COUNTS
    if not counts or not is_eager() or data.missing == "omit" or is_remote(data._rows()):
        return data, None
    if isinstance(prior, Conditional) or prior._units() or any(map(np.ndim, jax.tree.leaves(own))):
        return data, None
    (first, i), (second, j) = (np.unique(c, return_inverse=True) for c in data.columns)
    keys, places = np.unique(i * len(second) + j, return_inverse=True)
    columns = first[keys // len(second)], second[keys % len(second)]
    return data._replace(columns=columns, weights=None, covariates=None), places


def summarise(
    prior: Distribution,
    data: Data,
    own: Tree,
    shared: Tree,
    *,
    summary: Summary,
    width: int = 0,
    fitted: bool = False,
    search: bool = False,
) -> Tree:
    # Samples differ between equal rows, and cheaper summaries would not repay the sorting.
    data, places = _distinct(prior, data, own) if search else (data, None)
    own = jax.tree.map(lambda array: xp.broadcast_to(array, (len(data), *array.shape[1:])), own)
    summaries = _mapper(data)(summary, prior, data, own, shared, width, fitted, search)
    if places is not None:
        summaries = jax.tree.map(lambda values: values[places], summaries)
    undefined = summaries.flagged(INVALID | UNSUITABLE | IMPOSSIBLE)
    if is_eager() and summaries.faults.any():
        cause = "is impossible under the prior, so it has no posterior"
        if not data._regular and not isinstance(data, MultivariateNormalData):
            cause += f"; or has over {MOST_MODES} peaks, which need a Discrete prior"
        raise_first([Check(fetch(undefined), "data", cause)])
        far = summaries.flagged(FAR)
        warn(
            f"{far.sum()} of the units, first row {far.argmax()}, lie far outside the support "
            "of the prior; outside_support() marks them"
        )
    return _blanked(summaries.values, undefined)


def _marginal(prior: Distribution, data: Data) -> Array:
    summaries = _mapper(data)(None, prior, data)
    return _blanked(summaries.values, summaries.flagged(INVALID | UNSUITABLE))


def far_units(prior: Distribution, data: Data) -> Array:
    return _mapper(data)(None, prior, data).flagged(FAR)
