"""The default grid: points where the data are, as close as the likelihood there can resolve.

Units are grouped into boxes about one standard error long. An atom of the NPMLE lies within a
standard error of some unit, so each box asks for points on itself and its two neighbours, and
empty stretches get none. A box needs one point to be resolved at all. Beyond that, spacing h costs
n units about n·(h/se)⁴ in log-likelihood, so the remaining points go in proportion to n^(1/4).

Boxes are dyadic fractions of the data's range and counts are rounded, so the grid moves with a
shift or scaling of the data, and otherwise depends on it only through the two extreme units.
"""

from typing import NamedTuple

from .._numerics import progress
from .._numerics.cells import PHASE, Lattice, group
from .._numerics.pytree import Array
from .._numerics.staging import is_eager, namespace, round_up, scatter_max
from .._numerics.units import Rows
from ..data.base import ScaledData
from ..solvers.compression import SLOTS
from .survey import Survey, locate

DEFAULT_SIZE = 300
MAX_SIZE = 8192
# Points for each box below which shrinkage can do more harm than good.
_COARSEST = 0.7
_MAX_DOUBLINGS = 3


class _Demand(NamedTuple):
    edges: Array
    # The number of points that each stretch between edges asks for.
    minimum: Array
    extra: Array
    overflowed: Array


def _demand(model: ScaledData, rows: Rows, survey: Survey, slots: int) -> _Demand:
    xp = namespace()
    progress.begin("placing the grid", rows.size)
    lattice = Lattice(*map(xp.asarray, (*survey.frame, 1.0, 1.0)))
    boxes = group(locate, model, rows, lattice, slots)
    length = lattice.spacing(boxes.level)
    left, right = (
        xp.clip(lattice.origin + (boxes.index + side - PHASE) * length, survey.low, survey.high)
        for side in (-1, 2)
    )
    edges = xp.sort(xp.concatenate([left, right]))
    # Scaling all weights down must not thin the grid, so the lightest box counts at least once.
    count = boxes.weight * xp.maximum(1.0, 1 / xp.where(boxes.weight > 0, boxes.weight, 1.0).min())
    doublings = xp.clip(xp.floor(xp.log2(count + 0.5) / 4), 0, _MAX_DOUBLINGS)
    first, last = xp.searchsorted(edges, left), xp.searchsorted(edges, right)
    density = xp.where(boxes.weight > 0, 1 / length, 0.0)
    stretch = xp.diff(edges)
    minimum = _largest_covering(first, last, density, len(stretch)) * stretch
    extra = _largest_covering(first, last, density * 2**doublings, len(stretch)) * stretch
    return _Demand(edges, minimum, extra, boxes.overflowed)


def _largest_covering(first: Array, last: Array, values: Array, size: int) -> Array:
    """For each i below `size`, the largest of `values` with first <= i < last, or 0.

    Each range is two overlapping runs of a power-of-two length, which are halved down to 1.
    """
    xp = namespace()
    powers = size.bit_length()
    power = xp.floor(xp.log2(xp.maximum(last - first, 1) + 0.5)).astype(int)
    place = xp.tile(power, 2), xp.clip(xp.concatenate([first, last - 2**power]), 0, size - 1)
    runs = scatter_max(xp.zeros((powers, size)), place, xp.tile(values * (last > first), 2))
    largest = runs[-1]
    for level in reversed(range(powers - 1)):
        second_half = xp.concatenate([xp.zeros(2**level), largest[: size - 2**level]])
        largest = xp.maximum(runs[level], xp.maximum(largest, second_half))
    return largest


def _size_from_data(demand: _Demand) -> int:
    minimum, extra = demand.minimum.sum(), demand.extra.sum()
    if demand.overflowed or minimum > MAX_SIZE:
        raise ValueError(
            f"grid: no grid within the limit of {MAX_SIZE} points can resolve these data, whose "
            f"estimates fill more than {MAX_SIZE} standard errors. Units this precise gain almost "
            "nothing from shrinkage; check se, or fit the less precise units alone"
        )
    if minimum == 0:  # Every unit has the same estimate, which is the NPMLE.
        return 1
    wanted = int(minimum + extra / 2)
    return DEFAULT_SIZE if wanted <= DEFAULT_SIZE else min(round_up(wanted), MAX_SIZE)


def default_grid(
    model: ScaledData, rows: Rows, survey: Survey, size: int | None
) -> tuple[Array, Array]:
    """An increasing grid, and whether it is too coarse. With no `size`, the data choose it."""
    xp = namespace()
    if is_eager():
        demand = _demand(model, rows, survey, SLOTS)
        if demand.overflowed:
            demand = _demand(model, rows, survey, 8 * SLOTS)
        size = size or _size_from_data(demand)
    else:
        size = size or DEFAULT_SIZE
        demand = _demand(model, rows, survey, 2 ** min(2 * rows.size, 8 * size).bit_length())

    minimum, extra = demand.minimum.sum(), demand.extra.sum()
    spare = xp.maximum(size - 1 - minimum, 0.0) / xp.where(extra > 0, extra, 1.0)
    reached = xp.concatenate([xp.zeros(1), xp.cumsum(demand.minimum + spare * demand.extra)])
    inner = xp.interp(xp.arange(1, size - 1) / (size - 1) * reached[-1], reached, demand.edges)
    positions = xp.concatenate([xp.stack([survey.low]), inner, xp.stack([survey.high])])[:size]
    return model._from_scale(positions), demand.overflowed | (size < _COARSEST * minimum)
