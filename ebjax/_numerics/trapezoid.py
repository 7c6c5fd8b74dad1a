"""A fixed rule for the mean of a smooth function, which knows when it cannot be trusted.

On the whole line the trapezoid rule converges exponentially for an analytic integrand. So if every
second node gives the same sum, the full rule has about twice as many digits as they share.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .pytree import Array, Record
from .special import exp

NODE_COUNT = 128
# u = 4 sinh(v) is 0.14 apart in the bulk and reaches 19. No node is at 0, where a jump could hide.
_V = 0.035 * (np.arange(NODE_COUNT) - 63.37)
_NODES, _SLOPES = 4 * np.sinh(_V), np.cosh(_V)
_ALTERNATING = (-1.0) ** np.arange(NODE_COUNT)
_ENDS = 1.0 * (np.abs(np.arange(NODE_COUNT) - 63.5) > 60)
# A kink's error shows in full, so the tolerance is that of the adaptive rule.
_TOLERANCE = 1e-9


class Hasty(Record):
    """A function whose mean may come out NaN, where that spares a costly integration."""

    function: Callable[[Array], Array]

    def __call__(self, theta: Array) -> Array:
        return self.function(theta)


def hasty_expectation(component: Any, function: Hasty) -> Array:
    """Over a chart that covers the whole line."""
    theta, heights = jax.vmap(component._from_chart)(_NODES)
    weights, values = exp(heights) * _SLOPES, jax.vmap(function)(theta)
    terms = jnp.moveaxis(values, 0, -1) * weights
    total, size = weights @ np.ones(NODE_COUNT), jnp.abs(terms) @ np.ones(NODE_COUNT)
    error = jnp.abs(terms @ _ALTERNATING) + jnp.abs(terms) @ _ENDS
    # A function that is 0 at every node may not be so between or beyond them.
    trusted = (error < _TOLERANCE * size) & (
        jnp.abs(weights @ _ALTERNATING) + weights @ _ENDS < _TOLERANCE * total
    )
    # Measured from one of its values, a constant comes out exactly.
    origin = jnp.where((values == values[0]).all(axis=0), values[0], 0.0)
    mean = origin + jnp.moveaxis(values - origin, 0, -1) @ weights / total
    low, high = component._support()
    return jnp.where(low == high, function(low), jnp.where(trusted, mean, jnp.nan))
