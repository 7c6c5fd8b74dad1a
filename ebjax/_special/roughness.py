"""The kinks and jumps of a function of θ, found once for all units."""

from collections.abc import Callable

import jax
import numpy as np

from .._numerics.closure import Closure
from .._numerics.pytree import Array
from .._passes.units import Rows, map_units
from .quadrature import NODES, TO_LEGENDRE

# No edge is a round number, at which a kink would show in neither panel.
_EDGES = 1.0837 * 4.0 ** np.arange(-48, 50)
_PARTS, _DEEPEST, _MOST_PANELS, _MOST_POINTS = 8, 17, 64, 15
_TOLERANCE = 1e-13
# A smooth function is a polynomial, to that tolerance, before its panel is split so often.
_SMOOTH_DEPTH = 3
# Three windows. Each number costs the adaptive rule two panels.
_MOST_NUMBERS = 6


class Integrand(Closure):
    """A function of one θ, with `probes` for a window that is too narrow for a rule to see.

    A window such as 2 < θ < 2.05 or |θ − 1| < 0.01 begins at one of the function's own numbers, or
    holds one, and is no narrower than the least gap between them. A probe lies just past each.
    """

    probes: Array

    def __init__(self, function: Callable[[Array], Array]) -> None:
        super().__init__("f", function, jax.ShapeDtypeStruct((), np.float64))
        sizes = np.unique([abs(n) for n in self.compared_numbers() if abs(n) < np.inf])
        points = np.unique(np.r_[-sizes[:_MOST_NUMBERS], sizes[:_MOST_NUMBERS], 0.0])
        probes = np.zeros(0)
        if len(sizes) > 1:  # A threshold alone makes no window.
            gaps = np.diff(points, append=np.inf)
            # An edge that all but meets a kink would hide it.
            steps = np.minimum(0.37 * gaps, np.maximum(0.37 * gaps.min(), 1.1e-4 * abs(points)))
            probes = np.resize(points + steps, 2 * _MOST_NUMBERS + 1)
        self.__dict__["probes"] = probes


def _evaluate(function: Callable[[Array], Array], block: Rows) -> Array:
    return jax.vmap(function)(block.columns).reshape(block.size, -1)


def _values(function: Callable[[Array], Array], starts: Array, lengths: Array) -> Array:
    """Panels by nodes by entries."""
    theta = starts[:, None] + lengths[:, None] * (NODES + 1) / 2
    values = map_units(_evaluate, function, Rows(theta.ravel(), np.ones(theta.size)), 2**9)
    return values.reshape(*theta.shape, -1)


def _is_rough(values: Array, sizes: Array) -> Array:
    return (np.abs(TO_LEGENDRE[-2:] @ values).sum(axis=1) > _TOLERANCE * sizes).any(axis=1)


def rough_points(function: Integrand) -> np.ndarray | None:
    """In order: 0, and the sharpest points elsewhere. None if the function seems to be 0.

    Eager only. A point that this misses costs time, since the rule that uses them checks itself.
    """
    sides = [np.union1d(_EDGES, s * function.probes[s * function.probes > 0]) * s for s in (1, -1)]
    starts = np.concatenate([edges[:-1] for edges in sides])
    lengths = np.concatenate([np.diff(edges) for edges in sides])
    values = _values(function, starts, lengths)
    if not values.any():
        return None
    sizes = np.abs(values).max(axis=1)
    kept, points = np.flatnonzero(_is_rough(values, sizes)), []
    for depth in range(_DEEPEST):
        if not len(kept):
            break
        middles, lengths = starts[kept] + lengths[kept] / 2, lengths[kept] / _PARTS
        starts = (starts[kept, None] + lengths[:, None] * np.arange(_PARTS)).ravel()
        lengths, sizes = np.repeat(lengths, _PARTS), np.repeat(sizes[kept], _PARTS, axis=0)
        rough = _is_rough(_values(function, starts, lengths), sizes).reshape(-1, _PARTS)
        if depth >= _SMOOTH_DEPTH:
            points += list(middles[~rough.any(axis=1) | (depth == _DEEPEST - 1)])
        # Oscillation and noise are rough everywhere, and have no point to split at.
        kept = np.flatnonzero(rough & (rough.sum(axis=1, keepdims=True) <= _PARTS // 2))
        kept = kept[:_MOST_PANELS]
    return np.unique([0.0, *points[-_MOST_POINTS:]])
