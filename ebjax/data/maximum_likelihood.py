"""Where one unit's likelihood is largest, and how wide it is there."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.pytree import Array
from .._special.mode import local_mode
from .base import FAR_LOG_KERNEL, Data, ScaledData

_DISTANCES = 10.0 ** np.arange(-10, 10.1, 0.5)
_ENTRIES_TRIED = 4
_WIDEST = 1e12
# In widths of the grid or of a peak. A pole is followed to 1e-16 of its distance.
_FURTHEST = 1e12


def maximum_likelihood(model: Data, support: Any, *row: Array) -> tuple[Array, Array]:
    """The θ in `support` = (low, high) with the largest likelihood, and the likelihood's width.

    The width is about a standard error. Neither has a derivative. A model without a natural scale
    is searched, and of several peaks the one found need not be the highest.
    """
    model, (low, high), row = jax.lax.stop_gradient((model, tuple(support), row))
    low, high = jnp.maximum(low, model._domain[0]), jnp.minimum(high, model._domain[1])
    if not isinstance(model, ScaledData):
        return _search(model, low, high, row)
    position, error = model._locate(*row)
    below, peak, above = (model._from_scale(position + k * error) for k in (-1, 0, 1))
    # A scale folds back at an end of the domain, where the two sides do not bracket the peak.
    return jnp.clip(peak, low, high), (jnp.abs(above - peak) + jnp.abs(peak - below)) / 2


def lies_beyond(model: Data, points: Array, held: Array, reach: Array, *row: Array) -> Array:
    """Whether the likelihood peaks about 10 standard errors, and `reach`, from all `held` points.

    Outside its own range of θ a formula may rise without end, or to a pole. Neither is a peak.
    """
    model, points, reach, row = jax.lax.stop_gradient((model, points, reach, row))
    height = partial(_height, model, row)
    heights = jnp.where(held, jax.vmap(height)(points), -jnp.inf)
    start, size = points[heights.argmax()], jnp.ptp(points) + reach
    size = jnp.where(size > 0, size, jnp.where(start == 0, 1.0, jnp.abs(start)))
    room = _FURTHEST * size
    top = local_mode(height, start, size / len(points), start - room, start + room)
    distance = jnp.abs(top.place - start)
    peaked = (distance < room / 2) & (distance < _FURTHEST * top.width)
    return peaked & (distance > reach) & (heights.max() - top.height < FAR_LOG_KERNEL)


def _height(model: Data, row: tuple[Array, ...], theta: Array) -> Array:
    value = model._log_kernel(theta, *row)
    return jnp.where(value < jnp.inf, value, -jnp.inf)


def _search(model: Data, low: Array, high: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
    height = partial(_height, model, row)
    # The row's own entries find a likelihood that vanishes except near an observation.
    entries = [jnp.ravel(column)[:_ENTRIES_TRIED].astype(float) for column in row]
    bottom, top = jnp.where(low > -jnp.inf, low, 0.0), jnp.where(high < jnp.inf, high, 0.0)
    spread = bottom + (top - bottom) * np.linspace(0, 1, 9)
    trials = jnp.concatenate([*entries, spread, bottom + _DISTANCES, top - _DISTANCES])
    trials = jnp.clip(trials, low, high)
    start = trials[jnp.argmax(jax.vmap(height)(trials))]
    maximum = local_mode(height, start, jnp.maximum(jnp.abs(start), _DISTANCES[0]) / 2, low, high)
    width = _half_drop(height, maximum.place, maximum.height, low, high)
    peak, value = _polish(height, maximum.place, maximum.height, width, low, high)
    return peak, _half_drop(height, peak, value, low, high)


def _half_drop(
    height: Callable[[Array], Array], peak: Array, value: Array, low: Array, high: Array
) -> Array:
    """The distance at which the log-likelihood is down by 1/2 on both sides, or out of room."""

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bracket[0] * bracket[1])
        sides = peak + middle * jnp.array([-1.0, 1.0])
        near = ((jax.vmap(height)(sides) > value - 0.5) & (sides >= low) & (sides <= high)).any()
        return jnp.where(near, middle, bracket[0]), jnp.where(near, bracket[1], middle)

    return jax.lax.fori_loop(0, 12, halve, (jnp.full((), 1e-30), jnp.full((), _WIDEST)))[1]


def _polish(
    height: Callable[[Array], Array], peak: Array, value: Array, step: Array, *ends: Array
) -> tuple[Array, Array]:
    """The top to about 1e-4 of `step`, given that it is within two steps."""

    def halve(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        peak, value, step = state
        sides = jnp.clip(peak + step * jnp.array([-1.0, 1.0]), *ends)
        left, right = jax.vmap(height)(sides)
        better = jnp.maximum(left, right)
        peak = jnp.where(better > value, jnp.where(right > left, sides[1], sides[0]), peak)
        return peak, jnp.maximum(better, value), step / 2

    return jax.lax.fori_loop(0, 14, halve, (peak, value, step))[:2]
