"""Where each unit stands among all the units, given a prior."""

from typing import Any

import numpy as np

from ..._numerics.arrays import as_count
from ..._numerics.backend import is_traced
from ..._numerics.precision import in_float64
from ..._numerics.pytree import Array
from ..._numerics.staging import fetch
from ...bayes.checked import check_pair, summarise
from ...data.base import Data
from ...dist import Discrete, Distribution, Mixture, PointMass
from ...dist.base import moments
from .lattice import condense
from .pooling import pooled
from .threshold import top_chances
from .units import RankedUnits


def expected_ranks(prior: Any, data: Data, *, largest: bool = True) -> Array:
    """Each unit's posterior expected rank, of shape (N,). Rank 1 has the `largest` θ, or smallest.

    `prior` is a distribution, or a `Fit`, whose `predictive` is then used.

    Ties are broken at random, so the ranks of N units sum to N(N + 1) / 2. A row of weight w stands
    for w units, and one of weight 0 gets the rank it would have on joining the rest. The result is
    exact for a shared `Discrete` prior, and otherwise within about N / 1000. Not for use under
    `jit`, `vmap` or `grad`.

    >>> import ebjax as eb
    >>> eb.expected_ranks(eb.dist.Normal(0, 1), eb.NormalData([2.0, 0.0, 1.0])).round(2)
    array([1.47, 2.53, 2.  ])
    """
    prior = _checked(prior, data, largest)
    return in_float64(_ranks, prior, data, like=None, largest=bool(largest))


def top_probability(prior: Any, data: Data, k: int, *, largest: bool = True) -> Array:
    """Each unit's posterior probability of being among the `k` with the `largest` θ, or smallest.

    The result has shape (N,), is within a few thousandths, and sums to `k` over the units. `prior`,
    ties and weights are as in `expected_ranks`. Not for use under `jit`, `vmap` or `grad`.

    >>> import ebjax as eb
    >>> eb.top_probability(eb.dist.Normal(0, 1), eb.NormalData([2.0, 0.0, 1.0]), 1).round(2)
    array([0.63, 0.1 , 0.27])
    """
    prior = _checked(prior, data, largest)
    k = as_count("k", k, 1)
    return in_float64(_top, prior, data, like=None, k=k, largest=bool(largest))


def _checked(prior: Any, data: Any, largest: Any) -> Distribution:
    prior = getattr(prior, "predictive", prior)
    check_pair(prior, data)
    if not isinstance(largest, bool | np.bool_):
        raise ValueError(f"largest must be True or False, not {largest!r}")
    if is_traced(prior, data):
        raise ValueError(
            "ranks need a concrete prior and data; call this outside jit, vmap and grad"
        )
    return prior


def _units(prior: Distribution, data: Data) -> RankedUnits:
    prior, data = fetch((prior, data))
    # This raises or warns for any unit without a sound posterior, by its row in the input.
    summarise(prior, data, None, None, summary=moments)
    if isinstance(prior, Discrete) and np.any(data._exact(*data.columns)):
        # Such a unit lies off the atoms, so the posteriors share none.
        prior = Mixture._unchecked(prior.weights, PointMass._unchecked(prior.atoms))
    weights = np.ones(()) if data.weights is None else np.nan_to_num(data.weights)
    return RankedUnits(prior, data, np.broadcast_to(weights, len(data)))


def _ranks(prior: Distribution, data: Data, *, largest: bool) -> Array:
    units = _units(prior, data)
    if not units.size:
        return np.zeros(0)
    if units.shares_atoms:
        above = pooled(units).outranking()
    else:
        condensed = condense(units)
        above = condensed.expand(pooled(condensed.units).outranking())
    # The pool holds the unit itself, and a draw from it outranks another half of the time.
    itself = np.minimum(units.weights, 1.0)
    others = units.weights.sum() - itself
    above = np.clip(above - itself / 2, 0.0, others)
    return 1 + (above if largest else others - above)


def _top(prior: Distribution, data: Data, *, k: int, largest: bool) -> Array:
    units = _units(prior, data)
    weights = units.weights
    assured = np.ceil(weights).sum() - (weights > 0) < k
    if assured.all():
        return np.ones(units.size)
    condensed = condense(units)
    # A fraction of a unit would be there by chance, and add to the variance of a count.
    lattice, rest = np.split(condensed.units.weights, [condensed.points])
    whole = np.append(np.diff(np.round(np.cumsum(lattice)), prepend=0.0), rest)
    chances = condensed.expand(top_chances(condensed.units._replace(weights=whole), k, largest))
    doubt = chances * (1 - chances)
    if (weights == np.floor(weights)).all() and (total := weights @ doubt) > 0:
        # The total is known to be k, and a small common shift in log odds restores it.
        chances = chances + doubt * np.clip((k - weights @ chances) / total, -1.0, 1.0)
    return np.where(assured, 1.0, np.clip(chances, 0.0, 1.0))
