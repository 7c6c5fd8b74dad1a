"""A sample of bounded size from vector data, and the data's typical place and precision."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.backend import is_eager, xp
from .._numerics.pytree import Array
from .._numerics.staging import fetch
from .._passes.units import Rows, local_sample, take_units
from ..data.base import Data
from .subsample import usable_weights

SAMPLE_SIZE = 8192
_GOLDEN = (5**0.5 - 1) / 2


def spread_evenly(counter: Array) -> Array:
    """Numbers in (0, 1] that follow no period in the order of the rows."""
    return 1 - counter * _GOLDEN % 1


def largest(values: Array, count: int) -> Array:
    """The indices of the `count` largest values, or of all if they are fewer, largest first."""
    count = min(count, len(values))
    if not is_eager():
        return jax.lax.top_k(values, count)[1].astype(int)
    index = np.sort(np.argpartition(-values, count - 1)[:count])
    return index[np.argsort(-values[index], stable=True)]


class Sample(NamedTuple):
    """Rows with the largest weight over a uniform number. Any first part of it is a sample too."""

    index: Array  # rows that cannot be fitted come last
    usable: Array
    # The first row left out sets the weight that each sampled row stands for, at the least.
    runner_up: Array
    inflation: Array

    @classmethod
    def of(cls, weights: Array, size: int) -> "Sample":
        """Rows without weight have no effect on it."""
        uniform = spread_evenly(xp.cumsum(weights > 0))
        order = largest(weights / uniform, size + 1)
        index, last = order[:size], order[-1]
        inflation = (len(order) > size) * (weights[last] > 0) / uniform[last]
        return cls(index, weights[index] > 0, last, inflation)

    def rows(self, rows: Rows) -> Rows:
        """With weights whose sums are unbiased."""
        columns, weights = take_units(rows, self.index)
        least = xp.where(self.inflation > 0, take_units(rows, self.runner_up[None]).weights[0], 0.0)
        least *= self.inflation
        return Rows(
            columns, xp.where(self.usable > 0, xp.where(weights < least, least, weights), 0)
        )


def draw_sample(model: Data, rows: Rows, total_weight: Array) -> Rows:
    """Rows that stand for all of them."""
    rows = local_sample(rows, 128 * SAMPLE_SIZE)
    some = Sample.of(fetch(usable_weights(model, rows)), SAMPLE_SIZE).rows(rows)
    return some._replace(weights=some.weights * (total_weight / some.weights.sum()))


def _medians(values: Array, observed: Array, default: float) -> Array:
    """The lower median of each column's observed values."""
    count = observed.sum(axis=0)
    ordered = xp.sort(xp.where(observed, values, jnp.inf), axis=0)
    middle = xp.take_along_axis(ordered, xp.maximum(count - 1, 0)[None] // 2, axis=0)[0]
    return xp.where(count > 0, middle, default)


def typical(model: Any, sample: Rows) -> tuple[Array, Array]:
    """The median observation and standard error of each coordinate."""
    errors = model._errors(*sample.columns)
    observed = (sample.weights[:, None] > 0) & (errors < jnp.inf)
    return _medians(sample.columns[0], observed, 0.0), _medians(errors, observed, 1.0)
