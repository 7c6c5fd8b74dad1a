"""From each unit's own error rate to that of the list which ends with it."""

from .._numerics.backend import is_eager, xp
from .._numerics.columns import derived
from .._numerics.pytree import Array
from .._numerics.staging import fetch, placed
from ..data.base import Data


def list_rates(rates: Array, data: Data, outside: float = 1.0) -> Array:
    """`running_means` for each column of `rates`. A row without data is in no list: `outside`."""
    rows = data._rows()
    listed = fetch(derived(data._model()._observed, (len(data),), *rows.columns))
    weights = None if data.weights is None else fetch(rows.weights)
    if not (is_eager() and listed.all()):
        weights = xp.where(listed, 1.0 if weights is None else weights, 0.0)
    columns = [rates] if rates.ndim == 1 else rates.T
    means = [xp.where(listed, running_means(column, weights), outside) for column in columns]
    return means[0] if rates.ndim == 1 else xp.stack(means, axis=1)


def running_means(rates: Array, weights: Array | None) -> Array:
    """For each unit, the weighted mean of the rates up to its own, all ties included.

    A NaN weight counts as 0. A unit with no weight up to its rate keeps that rate.
    """
    rates, weights = fetch((rates, weights))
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
