"""From each unit's own error rate to that of the list which ends with it."""

from .._numerics.pytree import Array
from .._numerics.staging import fetch, namespace, placed
from ..data.base import Data


def list_weights(data: Data) -> Array | None:
    """How many units each row adds to a list: NaN for an omitted row, and None if all add one."""
    if data.weights is None and data.missing == "raise":
        return None
    xp, (columns, weights) = namespace(), fetch(data._rows())
    for column in columns:
        weights = xp.where(xp.isnan(column).any(axis=tuple(range(1, column.ndim))), xp.nan, weights)
    return weights


def list_rates(rates: Array, data: Data) -> Array:
    """`running_means` for each column of `rates`."""
    weights = list_weights(data)
    if rates.ndim == 1:
        return running_means(rates, weights)
    return namespace().stack([running_means(column, weights) for column in rates.T], axis=1)


def running_means(rates: Array, weights: Array | None) -> Array:
    """For each unit, the weighted mean of the rates up to its own, all ties included.

    A NaN weight counts as 0. A unit with no weight up to its rate keeps that rate.
    """
    xp, (rates, weights) = namespace(), fetch((rates, weights))
    order = xp.argsort(rates)
    ordered, size = rates[order], len(rates)
    if weights is None:
        means = xp.cumsum(ordered) / xp.arange(1.0, size + 1)
    else:
        weights = xp.broadcast_to(xp.where(weights > 0, weights, 0.0), size)[order]
        counts = xp.cumsum(weights)
        means = xp.cumsum(weights * ordered) / xp.where(counts > 0, counts, 1.0)
        means = xp.where(counts > 0, means, -xp.inf)
    # The means never fall, so each tie takes the least of those that end a run from there on.
    ends = xp.where(xp.diff(ordered, append=xp.inf) != 0, means, xp.inf)
    means = xp.minimum.accumulate(ends[::-1])[::-1]
    if weights is not None:
        means = xp.where(means < 0, ordered, means)
    return placed(order, means)
