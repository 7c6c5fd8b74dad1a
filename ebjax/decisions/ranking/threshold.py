"""The chance of being in the top k: of passing the k-th best of the other units.

That threshold is random. Each unit's posterior is integrated against its distribution, on points
placed where the distribution changes. A tie is broken by a uniform draw, which stretches an atom
into an interval: a point is a value of θ with the share of an atom there that lies above it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..._numerics.backend import xp
from ..._numerics.broadcasting import over_points
from ..._numerics.pytree import Array
from ...dist.law import Law
from .poisson_binomial import PoissonBinomial, leaving_out
from .pooling import PooledPosterior, pooled
from .units import RankedUnits

_ROUNDS = 8
# The threshold's distribution is followed this far into each tail.
_TAIL = 1e-6


@dataclass(frozen=True)
class _Passing:
    largest: bool
    portable = True

    def __call__(self, law: Law, _: None, points: tuple[Array, Array]) -> Array:
        def chance(law: Law, t: Array, share: Array) -> Array:
            (below, above), tied = law._tails(t), share * law._mass_at(t)
            return xp.clip(above + tied if self.largest else below - tied, 0.0, 1.0)

        return over_points(chance, law, *points)


class _Line:
    """Positions from worst to best. Each knot of a pool and each gap between two has length 1."""

    def __init__(self, pooled_posterior: PooledPosterior, largest: bool) -> None:
        first, last = pooled_posterior.knots[[0, -1]]
        margin = last - first
        self._theta = np.repeat(
            np.concatenate([[first - margin], pooled_posterior.knots, [last + margin]]), 2
        )
        self._theta, self._largest = self._theta[1:-1], largest
        masses = np.zeros(len(self._theta) - 1)
        masses[1::2], masses[2:-1:2] = pooled_posterior.on, pooled_posterior.between
        self.length = len(masses)
        # The expected number of units within each whole distance of the best end.
        self._passing = np.append(0.0, np.cumsum(masses[::-1] if largest else masses))

    def passed_by(self, counts: Array) -> Array:
        return self.length - np.interp(counts, self._passing, np.arange(self.length + 1))

    def points(self, positions: Array) -> tuple[Array, Array]:
        rising = positions if self._largest else self.length - positions
        piece = np.minimum(rising.astype(int), self.length - 1)
        along, low, high = rising - piece, self._theta[piece], self._theta[piece + 1]
        theta = np.minimum(low + along * (high - low), high)
        # In a gap, a point that rounds onto a knot stays on the gap's side of its atom.
        in_gap = np.where(low == high, piece == 0, theta == high)
        return theta, np.where(piece % 2, 1 - along, in_gap)


def _progress(table: Array) -> Array:
    """Rises with the cdfs of the k-th and the next best, faster in their tails.

    Without any one unit, the k-th best of the rest is one of those two.
    """
    cdfs = np.clip(table[:, :, 0], _TAIL, 1 - _TAIL)
    return (cdfs**0.25 - (1 - cdfs) ** 0.25).sum(axis=1)


def top_chances(units: RankedUnits, k: int, largest: bool) -> Array:
    line, count = _Line(pooled(units).pooled_posterior, largest), 256 if units.size <= 2**11 else 64
    width = count * units.breadth()[1]

    def chances(positions: Array) -> Iterator[tuple[slice, Array]]:
        return units.stretches(_Passing(largest), line.points(positions), 4 * count, width)

    # A count's square root has a standard deviation of at most about 1/2.
    roots = np.linspace(np.sqrt(k) + 3.5, max(np.sqrt(k) - 3.5, 0.0), count - 2)
    following = np.concatenate([[0.0], line.passed_by(roots**2), [line.length]])
    tried, reached = np.zeros((2, 0))
    for _ in range(_ROUNDS):
        positions, passing_count = following, PoissonBinomial(count)
        for rows, passing in chances(positions):
            passing_count.add(passing, units.weights[rows])
        table = passing_count.fewer_than(k)
        progress = _progress(table)
        tried, first = np.unique(np.append(tried, positions), return_index=True)
        reached = np.maximum.accumulate(np.append(reached, progress)[first])
        low, high = reached[[0, -1]]
        if np.diff([low, *progress, high]).max() <= 2 * (high - low) / count + 1e-3:
            break
        following = np.interp(np.linspace(low + 1e-3, high - 1e-3, count), reached, tried)

    result = np.empty(units.size)
    for rows, passing in chances(positions):
        enough = leaving_out(table, passing * np.minimum(units.weights[rows], 1.0)[:, None])
        inner = (passing[:, :-1] - passing[:, 1:]) * (enough[:, :-1] + enough[:, 1:]) / 2
        # Before the first point the cdf is flat if there are too few others, and else falls to 0.
        before = np.where(enough[:, 0] > 100 * _TAIL, enough[:, 0], 0.0) * (1 - passing[:, 0])
        result[rows] = before + inner.sum(axis=1) + passing[:, -1] * enough[:, -1]
    return np.clip(result, 0.0, 1.0)
