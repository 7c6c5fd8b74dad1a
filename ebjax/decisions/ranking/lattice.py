"""Stands a lattice of rows in for the many that crowd together under one shared prior.

A posterior changes smoothly with its row. So a crowded row lends its weight to the lattice points
around it, and later reads its result from them, in the same shares. Other rows stay as they are.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._numerics.pytree import Array
from ...data import BinomialData, NormalData, PoissonData, StudentData, VarianceData
from ...data.base import Data
from .units import RankedUnits

FEWEST_ROWS = 2**14
# Lattice points for each standard error, and for each unit of log standard error.
_PER_SE, _PER_LOG_SE = 12, 16
_LEVELS, _PLACES = 1024, 2048
_CROWD = 8


class _Coordinates(NamedTuple):
    """Rows as a level, and a place within a level; either may be fractional."""

    levels: Array
    place: Callable[[Array], Array]  # of each row, in the given whole level
    columns: Callable[[Array, Array], tuple[Array, ...]]  # from level and place


def _typical(values: Array) -> float:
    sample = values[:: len(values) // 1024 + 1]
    sample = sample[np.isfinite(sample)]
    return float(np.median(sample)) if len(sample) else 0.0


def _by_error(x: Array, se: Array, *rest: Array) -> _Coordinates:
    log_se = np.log(se)
    centre, middle = _typical(x), _typical(log_se)
    errors = np.exp(middle + (np.arange(_LEVELS) - _LEVELS // 2) / _PER_LOG_SE)
    offset = (x - centre) * _PER_SE
    return _Coordinates(
        (log_se - middle) * _PER_LOG_SE + _LEVELS // 2,
        lambda level: offset / errors[level] + _PLACES // 2,
        lambda level, place: (
            centre + (place - _PLACES // 2) * errors[level] / _PER_SE,
            errors[level],
            *(np.full(len(level), column[0]) for column in rest),
        ),
    )


def _by_count(counts: Array, sizes: Array, order: int) -> _Coordinates:
    """For a whole number and a size whose logarithm it resolves to about 1 / √count."""
    logs = np.log(sizes)
    middle, density = _typical(logs), _PER_SE * np.sqrt(np.arange(_LEVELS) + 1.0)
    return _Coordinates(
        np.where(counts == np.round(counts), counts, np.nan),
        lambda level: (logs - middle) * density[level] + _PLACES // 2,
        lambda level, place: (
            1.0 * level,
            np.exp(middle + (place - _PLACES // 2) / density[level]),
        )[::order],
    )


def _coordinates(data: Data) -> _Coordinates | None:
    first, *others = (np.broadcast_to(c, len(data)) if not c.ndim else c for c in data.columns)
    kind = data._likelihood
    if kind is NormalData or (kind is StudentData and np.all(others[1] == others[1][0])):
        return _by_error(first, *others)
    if kind is PoissonData:
        return _by_count(first, others[0], 1)
    if kind is VarianceData:
        return _by_count(others[0], first, -1)
    if kind is BinomialData:
        return _Coordinates(
            others[0], lambda _: first, lambda level, place: (1.0 * place, 1.0 * level)
        )
    return None


class Condensed(NamedTuple):
    """`units` has the lattice's `points` rows first, and then the rows that were `kept`."""

    units: RankedUnits
    points: int
    kept: Array | slice
    corners: list[tuple[Array, Array]]  # for every original row, a cell of the table and its share
    cells: Array  # the lattice's, in that table

    def expand(self, values: Array) -> Array:
        """One value for each original row, from one for each row of `units`."""
        if not self.points:
            return values
        table = np.zeros(_LEVELS * _PLACES)
        table[self.cells] = values[: self.points]
        expanded: Array = sum(table[cell] * share for cell, share in self.corners)
        expanded[self.kept] = values[self.points :]
        return expanded


def condense(units: RankedUnits) -> Condensed:
    unchanged = Condensed(units, 0, slice(None), [], None)
    data, weights = units.data, units.weights
    coordinates = _coordinates(data) if units.size >= FEWEST_ROWS and units.shares_prior else None
    if coordinates is None:
        return unchanged

    inside = (coordinates.levels >= 0) & (coordinates.levels < _LEVELS - 1) & (weights >= 1)
    levels = np.where(inside, coordinates.levels, 0.0)
    lower = levels.astype(np.intp)
    rise = levels - lower
    corners = []
    for level, share in [(lower, 1 - rise), (lower + 1, rise)][: 1 + bool(rise.any())]:
        place = coordinates.place(level)
        inside &= (place >= 0) & (place < _PLACES - 1)
        place = np.where(inside, place, 0.0)
        left = place.astype(np.intp)
        cell, right_share = level * _PLACES + left, (place - left) * share
        corners += [(cell, share - right_share), (cell + 1, right_share)]
    crowded = inside & (np.bincount(corners[0][0], inside)[corners[0][0]] >= _CROWD)
    if not crowded.any():
        return unchanged

    lent, table = weights * crowded, np.zeros(_LEVELS * _PLACES)
    for cell, share in corners:
        np.add.at(table, cell, share * lent)
    cells, kept = np.flatnonzero(table), np.flatnonzero(~crowded)
    rest = units.take(kept).data._rows()
    pairs = zip(coordinates.columns(*np.divmod(cells, _PLACES)), rest.columns, strict=True)
    both = data._replace(
        columns=tuple(map(np.concatenate, pairs)),
        weights=np.concatenate([table[cells], rest.weights]),
        covariates=None,
        covariate_names=None,
    )
    joined = RankedUnits(units.prior, both, np.concatenate([table[cells], weights[kept]]))
    return Condensed(joined, len(cells), kept, corners, cells)
