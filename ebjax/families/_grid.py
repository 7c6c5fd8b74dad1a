"""The default grid: points where the data are, as close as the likelihood there can resolve.

Units are grouped into boxes about one standard error long. An atom of the NPMLE lies within a
standard error of some unit, so each box asks for points on itself and its two neighbours, and
empty stretches get none. A box needs one point to be resolved at all. Beyond that, spacing h costs
n units about n·(h/se)⁴ in log-likelihood, so the remaining points go in proportion to n^(1/4).

Boxes are dyadic fractions of the data's range and counts are rounded, so the grid moves with a
shift or scaling of the data, and otherwise depends on it only through the two extreme units.
"""

import numbers
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics import progress
from .._numerics.arrays import as_array, resolution
from .._numerics.backend import is_eager, where, xp
from .._numerics.executor import portable
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import bincount, fetch, round_up, scatter_max
from .._numerics.triangular import module_of
from .._passes.units import Rows, map_lazily, reduce_units
from .._reduction.cells import PHASE, Lattice, group
from .._reduction.compression import SLOTS
from .._reduction.summary import DataSummary, locate
from ..data.base import Data, ScaledData
from ..data.multivariate import NEEDS_VECTORS, MultivariateNormalData

DEFAULT_SIZE = 300
MAX_SIZE, MAX_VECTOR_SIZE = 8192, 65_536
# Points for each box below which shrinkage can do more harm than good.
_COARSEST = 0.7
_MAX_DOUBLINGS = 3


class OnGrid(Record):
    """A family with a `grid`: an array of θ, a number of points, or None."""

    _static: ClassVar[tuple[str, ...]] = ("size",)
    _takes_vectors: ClassVar[bool] = False
    atoms: Array | None
    size: int | None

    def __init__(self, grid: Any = None, **others: Any) -> None:
        atoms, size = None, None
        if isinstance(grid, numbers.Integral) and not isinstance(grid, bool):
            size = int(grid)
        elif grid is not None:
            atoms = as_array("grid", grid, boolean=False)
            if not 1 <= atoms.ndim <= 1 + self._takes_vectors:
                raise ValueError(f"grid has shape {atoms.shape}; it needs (M,), a size or None")
            atoms = _through_zero(atoms, resolution(grid)) if len(atoms) else atoms
        super().__init__(atoms=atoms, size=size, **others)
        self._check_size(vectors=self._takes_vectors and (atoms is None or atoms.ndim == 2))

    def _check_size(self, *, vectors: bool) -> None:
        points = self.size if self.atoms is None else len(self.atoms)
        if points is not None and not 1 <= points <= (MAX_VECTOR_SIZE if vectors else MAX_SIZE):
            raise ValueError(
                f"grid has {points} points; it needs from 1 to the limit, {MAX_SIZE}"
                + f" ({MAX_VECTOR_SIZE} for MultivariateNormalData)" * self._takes_vectors
            )

    @property
    def grid(self) -> Array | int | None:
        return self.size if self.atoms is None else self.atoms

    def _shown(self) -> dict[str, Any]:
        others = {name: getattr(self, name) for name in self._fields}
        return {"grid": self.grid} | {n: v for n, v in others.items() if n not in OnGrid._fields}

    def _regrown(self, model: Data, rows: Rows, origin: Tree) -> Array:
        """The grid again, as a differentiable function of the family and the data."""
        return _regrown(model, rows, origin) if self.atoms is None else self.atoms

    def _grid(self, model: Data, rows: Rows, summary: DataSummary) -> tuple[Array, Array, Tree]:
        """The grid, whether it is too coarse, and its origin for `_regrown`."""
        if isinstance(model, MultivariateNormalData):
            raise ValueError(f"family: {NEEDS_VECTORS}")
        self._check_size(vectors=False)
        if self.atoms is not None and self.atoms.ndim > 1:
            raise ValueError(f"grid has shape {self.atoms.shape}; these data need (M,)")
        if self.atoms is not None:
            return fetch(self.atoms), xp.asarray(False), None
        if not isinstance(model, ScaledData):
            name = type(self).__name__
            raise ValueError(f"grid: CustomData needs the values of θ, as in {name}(grid=array)")
        return default_grid(model, rows, summary, self.size)


def _through_zero(atoms: Array, spacing: float) -> Array:
    """With 0 for a point that misses it by rounding, as in `arange(-3, 3, 0.1)`, and so has a sign.

    Each step of such a grid rounds once. A point that is tiny on purpose has tiny neighbours.
    """
    module = module_of(atoms)
    size = abs(atoms)
    small = size <= len(atoms) * spacing * size.max(axis=0)
    alone = size <= 1e-3 * module.where(size > size.min(axis=0), size, np.inf).min(axis=0)
    residue = module.where(small & alone & ((atoms < 0) & ~small).any(axis=0), atoms, 0)
    return (
        atoms - jax.lax.stop_gradient(residue)
        if module is jnp
        else as_array("grid", atoms - residue)
    )


def moved_to(grid: Array, atoms: Array, weights: Array) -> Array:
    """Each weight at the grid point nearest to its atom."""
    order = xp.argsort(grid, stable=True)
    nearest = xp.searchsorted((grid[order][1:] + grid[order][:-1]) / 2, atoms)
    return bincount(order[nearest], weights, len(grid))


@portable
def _extremes(model: ScaledData, block: Rows) -> tuple[Array, Array]:
    block, positions, _, _ = locate(model, block)
    return where(block.weights > 0, positions, xp.inf), where(block.weights > 0, positions, -xp.inf)


def _regrown(model: Any, rows: Rows, origin: tuple[Array, Array]) -> Array:
    """From the summary's `low` and `high`, found again with a derivative."""
    (shares, fixed), ends = origin, map_lazily(_extremes, model, rows)
    low, high = reduce_units(_range, lambda a, b: (min(a[0], b[0]), max(a[1], b[1])), ends)
    between = xp.where(shares == 1, high, low + xp.nan_to_num(shares) * (high - low))
    return model._from_scale(xp.where(xp.isnan(shares), fixed, between))


def _range(ends: tuple[Array, Array]) -> tuple[Array, Array]:
    return ends[0].min(), ends[1].max()


class _Demand(NamedTuple):
    edges: Array
    # The number of points that each stretch between edges asks for.
    minimum: Array
    extra: Array
    overflowed: Array


def _demand(model: ScaledData, rows: Rows, summary: DataSummary, slots: int) -> _Demand:
    progress.begin("placing the grid", rows.size)
    lattice = Lattice(*map(xp.asarray, (*summary.frame, 1.0, 1.0)))
    boxes = group(locate, model, rows, lattice, slots, 8 * slots)
    length = lattice.spacing(boxes.level)
    left, right = (
        xp.clip(lattice.origin + (boxes.index + side - PHASE) * length, summary.low, summary.high)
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


def default_grid(model: ScaledData, rows: Rows, summary: DataSummary, size: int | None) -> Tree:
    """An increasing grid, and whether it is too coarse. With no `size`, the data choose it."""
    if is_eager():
        demand = _demand(model, rows, summary, SLOTS)
        size = size or _size_from_data(demand)
    else:
        size = size or DEFAULT_SIZE
        demand = _demand(model, rows, summary, 2 ** min(2 * rows.size, 8 * size).bit_length())

    minimum, extra = demand.minimum.sum(), demand.extra.sum()
    spare = xp.maximum(size - 1 - minimum, 0.0) / xp.where(extra > 0, extra, 1.0)
    reached = xp.concatenate([xp.zeros(1), xp.cumsum(demand.minimum + spare * demand.extra)])
    inner = xp.interp(xp.arange(1, size - 1) / (size - 1) * reached[-1], reached, demand.edges)
    positions = xp.concatenate([xp.stack([summary.low]), inner, xp.stack([summary.high])])[:size]
    span = summary.high - summary.low
    shares = (positions - summary.low) / xp.where(span > 0, span, 1.0)
    # Beside an extreme outlier the lattice does not follow the ends, and inner points stay put.
    follows = summary.anchored | (positions == summary.low) | (positions == summary.high)
    coarse = demand.overflowed | (size < _COARSEST * minimum)
    return model._from_scale(positions), coarse, (xp.where(follows, shares, xp.nan), positions)
