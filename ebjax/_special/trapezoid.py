"""Fixed rules for the mean of a function, which know when they cannot be trusted.

On the whole line the trapezoid rule converges exponentially for an analytic integrand. So if every
second node gives the same sum, the full rule has about twice as many digits as they share. A map
that crowds nodes toward both ends of an interval carries this over to each smooth piece of a
function with kinks or jumps.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.pytree import Array, Record
from .elementary import exp

# A kink's error shows in full, so the tolerance is that of the adaptive rule.
_TOLERANCE = 1e-9
_LINE_NODES, _PIECE_NODES = 128, 160
# u = 4 sinh(v) is 0.14 apart in the bulk and reaches 19. No node is at 0, where a jump could hide.
_V = 0.035 * (np.arange(_LINE_NODES) - 63.37)
_LINE, _LINE_WEIGHTS = 4 * np.sinh(_V), np.cosh(_V)
# Pieces are cut from u = 8v / (1 − v²), out to where a normal density underflows.
_REACH = 40.0


def _piece_rule() -> tuple[np.ndarray, np.ndarray]:
    """On (0, 1): evenly spaced in the middle, then geometrically, and to 1e-13 from each end."""
    t, middle = 0.2 * (np.arange(_PIECE_NODES) - 79.37), 8.8
    haste = 2 * np.exp(-middle - 4)
    g = t + haste * np.sinh(t)
    nodes = (np.logaddexp(0, g + middle) - np.logaddexp(0, g - middle)) / (2 * middle)
    return nodes, (1 + haste * np.cosh(t)) / (np.cosh(g) + np.cosh(middle))


_PIECE, _PIECE_WEIGHTS = _piece_rule()


class FixedRules(Record):
    """A function whose mean may come out NaN, where that spares a costly integration.

    `breaks` are the points where it is not smooth, or None to assume one smooth piece.
    """

    function: Callable[[Array], Array]
    breaks: Array | None

    def __call__(self, theta: Array) -> Array:
        return self.function(theta)

    @property
    def nodes(self) -> int:
        return _LINE_NODES if self.breaks is None else _PIECE_NODES * (len(self.breaks) + 1)


def _error(terms: Array, ends: int) -> Array:
    """Of sums along the last axis: their finest ripple, and the `ends` outermost terms.

    The alternating sum vanishes for some positions of a kink. A slightly longer wave has two
    phases, which cannot both vanish.
    """
    index = np.arange(terms.shape[-1])
    outer = 1.0 * (np.minimum(index, index[::-1]) < ends)
    ripple = sum(jnp.abs(terms @ wave(0.95 * np.pi * index)) for wave in (np.cos, np.sin))
    return ripple + jnp.abs(terms) @ outer


def _weighted_mean(weights: Array, values: Array, ends: int) -> tuple[Array, Array, Array]:
    """For pieces by nodes: the mean, the mean size, and whether the rule has converged."""
    values, ones = jnp.moveaxis(values, (0, 1), (-2, -1)), np.ones(weights.shape[1])
    terms, total = values * weights, (weights @ ones).sum()
    size = (jnp.abs(terms) @ ones).sum(axis=-1)
    converged = _error(terms, ends).sum(axis=-1) <= _TOLERANCE * size
    converged &= _error(weights, ends).sum() < _TOLERANCE * total
    # Measured from one of its values, a constant comes out exactly.
    first = values[..., :1, :1]
    origin = jnp.where((values == first).all(axis=(-2, -1), keepdims=True), first, 0.0)
    mean = origin[..., 0, 0] + (((values - origin) * weights) @ ones).sum(axis=-1) / total
    return mean, size / total, converged


def _over_the_line(component: Any, function: FixedRules) -> tuple[Array, Array]:
    theta, heights = jax.vmap(component._from_standard)(_LINE)
    weights, values = exp(heights) * _LINE_WEIGHTS, jax.vmap(function)(theta)
    mean, size, converged = _weighted_mean(weights[None], values[None], 4)
    # A function that is 0 at every node may not be so between or beyond them.
    return mean, converged & (size > 0)


def _over_pieces(component: Any, function: FixedRules) -> tuple[Array, Array]:
    limits, breaks = (
        jnp.asarray(component._standard_range),
        jax.vmap(component._to_standard)(function.breaks),
    )
    ends = jnp.clip(limits, -_REACH, _REACH)
    # The map to u is monotone, so the sorted breaks are in order or reversed.
    cuts = jnp.clip(jnp.where(breaks[0] <= breaks[-1], breaks, breaks[::-1]), *ends)
    edges = jnp.concatenate([ends[:1], cuts, ends[1:]])
    edges /= 4 + jnp.sqrt(16 + edges * edges)
    lengths = jnp.diff(edges)[:, None]
    # An empty piece moves inside the range, off any singularity.
    v = jnp.where(lengths > 0, edges[:-1, None], 0.62 * edges[0] + 0.38 * edges[-1])
    v += lengths * _PIECE
    stretch = 1 / (1 - v * v)
    theta, heights = jax.vmap(jax.vmap(component._from_standard))(8 * v * stretch)
    weights = exp(heights) * (lengths * _PIECE_WEIGHTS * (1 + v * v) * stretch * stretch)
    mean, size, converged = _weighted_mean(weights, jax.vmap(jax.vmap(function))(theta), 1)

    # Beyond the reach, the density of u falls at least as fast as exp(−|u| / 10).
    theta, heights = jax.vmap(component._from_standard)(ends)
    left = jnp.where(ends == limits, 0.0, 10 * exp(heights))
    values = jnp.abs(jnp.moveaxis(jax.vmap(function)(theta), 0, -1))
    lost = jnp.where(left > 0, values * left, 0.0).sum(axis=-1)
    beyond = jnp.stack(
        [(breaks > limits[0]) & (breaks < ends[0]), (breaks > ends[1]) & (breaks < limits[1])]
    )
    hidden = (size == 0) & (beyond.any(axis=1) & (left > 0)).any()
    return mean, converged & (lost <= _TOLERANCE * size) & (left.sum() < _TOLERANCE) & ~hidden


def fixed_rule_expectation(component: Any, function: FixedRules) -> Array:
    """Without breaks, the component's u must cover the whole line."""
    mean, trusted = (_over_the_line if function.breaks is None else _over_pieces)(
        component, function
    )
    low, high = component._support()
    return jnp.where(low == high, function(low), jnp.where(trusted, mean, jnp.nan))
