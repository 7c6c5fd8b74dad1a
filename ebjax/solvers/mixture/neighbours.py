"""Which components are alike, where they are points in several dimensions."""

from ..._numerics.backend import xp
from ..._numerics.pytree import Array

_CURVES, _REACH = 4, 2
# The squared distance, in standard errors, up to which two points explain the same units.
_ALIKE = 3.0


def _neighbours(points: Array) -> Array:
    """For each of the (M, d) points, the indices of a few near it, found by sorting alone.

    They are those next to it along Z-order curves through the points' ranks, which ignore scales
    and outliers. Each curve has its seams elsewhere. A wrong neighbour costs only speed.
    """
    count, dimension = points.shape
    bits = min(52 // dimension, 12)
    ranks = xp.stack([xp.searchsorted(xp.sort(column), column) for column in points.T], axis=1)
    places = 2.0 ** (dimension * xp.arange(bits) + xp.arange(dimension)[:, None])
    steps = xp.asarray([step for step in range(-_REACH, _REACH + 1) if step])
    found = []
    for curve in range(_CURVES):
        cells = ((ranks / count + curve / (_CURVES + 1)) * 2 ** (bits - 1)).astype(int)
        digits = cells[..., None] >> xp.arange(bits) & 1
        order = xp.argsort((digits * xp.roll(places, curve, axis=0)).sum(axis=(1, 2)), stable=True)
        found.append(order[xp.clip(xp.argsort(order)[:, None] + steps, 0, count - 1)])
    near = xp.concatenate(found, axis=1)
    alike = ((points[near] - points[:, None]) ** 2).sum(axis=-1) < _ALIKE
    return xp.where(alike, near, xp.arange(count)[:, None])


def outranked(values: Array, points: Array) -> Array:
    """How many of each point's neighbours have a larger value: 0 at a peak. The first wins ties."""
    neighbours = _neighbours(points)
    others, own = values[neighbours], values[:, None]
    earlier = neighbours < xp.arange(len(values))[:, None]
    return ((others > own) | ((others == own) & earlier)).sum(axis=1)
