"""The sum of all units' posteriors, and each unit's expected number of units above it.

Every component of a posterior becomes a histogram between its own quantiles, so that a precise
unit is resolved as well as a vague one. All is exact for those histograms, and for atoms.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._numerics.backend import xp
from ..._numerics.broadcasting import dot, elementwise, joined, over_points
from ..._numerics.executor import portable
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import round_up
from ...bayes.mapping import for_each_unit
from ...dist import Discrete
from ...dist.law import Atom, Law
from ...dist.mixture_law import Group, groups_of
from .units import RankedUnits

# Histograms span this many standard deviations of a normal posterior each way.
_REACH = 5.0
_NEGLIGIBLE = 1e-10
# Up to this many edges are all knots. Beyond it they move to the nearest of a sample.
_KNOTS = 2**21
# A bin narrower than this share of the whole range is an atom: its density would swamp the rest.
_NARROWEST = 1e-11


class PooledPosterior(NamedTuple):
    """How many units are expected on each of the increasing `knots`, and between neighbours."""

    knots: Array
    on: Array
    between: Array

    def above(self) -> Array:
        """The expected number of units strictly above each knot."""
        return np.append(np.cumsum((self.on[1:] + self.between)[::-1])[::-1], 0.0)


def pooled(units: RankedUnits) -> "_Atoms | _Histograms":
    return _Atoms(units) if units.shares_atoms else _Histograms(units)


class _Atoms:
    """For a discrete prior that all units share."""

    def __init__(self, units: RankedUnits) -> None:
        prior = units.prior
        assert isinstance(prior, Discrete)
        atoms, index = np.unique(prior.atoms[prior.weights > 0], return_inverse=True)
        self._spare = 0, round_up(len(atoms), 16) - len(atoms)
        weights = np.pad(np.bincount(index, prior.weights[prior.weights > 0]), self._spare)
        prior = Discrete._unchecked(np.pad(atoms, self._spare, "edge"), weights)
        self._units = units._replace(prior=prior)
        on = np.zeros(len(atoms))
        for rows, masses in self._units.stretches(_masses, None, len(weights), 0):
            on += np.einsum("i,ij->j", units.weights[rows], masses[:, : len(atoms)])
        self.pooled_posterior = PooledPosterior(atoms, on, np.zeros(len(atoms) - 1))

    def outranking(self) -> Array:
        """For each row, the expected number of units above it, with ties counting half."""
        table = np.pad(self.pooled_posterior.above() + self.pooled_posterior.on / 2, self._spare)
        return for_each_unit(_average, *self._units[:2], None, table).values


@portable
def _masses(law: Law, _: None, __: None) -> Array:
    assert isinstance(law, Discrete)
    return law.weights / law._total()


@portable
def _average(law: Law, _: None, table: Array) -> Array:
    assert isinstance(law, Discrete)
    return dot(table[: len(law.weights)], law.weights) / law._total()


@portable
def _quantiles(law: Law, _: None, levels: Array) -> list[tuple[Array, Array]]:
    """For each group, its components' weights and the edges of their bins."""

    def edges(group: Group, level: Array) -> Array:
        each = group.each(lambda part: elementwise(type(part)._quantile, part, level))
        return joined([each], [group.size])

    def of_group(group: Group) -> Array:
        own = levels[:2] if isinstance(group.components, Atom) else levels
        return xp.swapaxes(over_points(edges, group, own), 0, 1)

    return [(group.weights, of_group(group)) for group in groups_of(law)]


def _normal_cdf(z: Array) -> Array:
    return np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in z])


class _Bins(NamedTuple):
    """Components of one kind: their rows, their weights in them, and their edges as knots."""

    rows: Array
    weights: Array
    edges: Array


class _Histograms:
    """For any prior."""

    def __init__(self, units: RankedUnits) -> None:
        self._units, self._breadth = units, units.breadth()
        components = units.size * self._breadth[0]
        bins = 128 if components <= 2**12 else 48 if components <= 2**14 else 24
        z, step = np.linspace(-_REACH, _REACH, bins + 1, retstep=True)
        self._shares = np.diff([0.0, *_normal_cdf(z[1:-1]), 1.0])
        # Flat bins add step² / 6 to a variance, which drawing the edges in takes out again.
        self._levels = _normal_cdf(z / math.sqrt(1 + step**2 / 6))

        every = -(-components * (bins + 1) // _KNOTS)
        sample = list(self._components(units if every == 1 else self._sample(every)))
        edges = [part.edges.ravel() for part in sample]
        if every > 1:  # These give each precise unit a knot of its own.
            edges.append(for_each_unit(_mean, *units[:2]).values)
        knots, index = np.unique(np.concatenate(edges), return_inverse=True)
        self._knots, self._kept = knots[np.isfinite(knots)], None
        if every == 1:
            pieces = np.split(index, np.cumsum([len(part) for part in edges]))
            pairs = zip(sample, pieces, strict=False)
            self._kept = [part._replace(edges=at.reshape(part.edges.shape)) for part, at in pairs]
        # No bin crosses a gap wider than itself. Closing these up keeps an outlier from costing
        # the others their digits.
        domain = units.data._domain
        widest = max(np.diff(_straightened(part.edges, domain)).max(initial=0) for part in sample)
        gaps = np.minimum(np.diff(_straightened(self._knots, domain)), widest)
        self._places = np.append(0.0, np.cumsum(gaps))
        self._narrowest = _NARROWEST * self._places[-1]
        self.pooled_posterior = self._summed()

    def _sample(self, every: int) -> RankedUnits:
        size = self._units.size
        return self._units.take(np.random.default_rng(0).permutation(size)[: size // every + 1])

    def _components(self, units: RankedUnits) -> Iterator[_Bins]:
        held, width = (len(self._levels) * count for count in self._breadth)
        for rows, groups in units.stretches(_quantiles, self._levels, held, width):
            for weights, edges in groups:
                weights = weights.reshape(len(weights), -1)
                row, column = np.nonzero(weights > _NEGLIGIBLE)
                edges = edges.reshape(*weights.shape, -1)[row, column]
                yield _Bins(rows.start + row, weights[row, column], np.clip(edges, -1e300, 1e300))

    def _snapped(self, part: _Bins) -> _Bins:
        # Sorted values are found several times faster.
        values, index = np.unique(part.edges.ravel(), return_inverse=True)
        right = np.minimum(np.searchsorted(self._knots, values), len(self._knots) - 1)
        left = np.maximum(right - 1, 0)
        nearest = np.where(values - self._knots[left] < self._knots[right] - values, left, right)
        return part._replace(edges=nearest[index].reshape(part.edges.shape))

    def _bins(self) -> Iterator[Tree]:
        """Components, with the share of each bin and the reciprocal of its width: 0 for an atom."""
        for part in self._kept or map(self._snapped, self._components(self._units)):
            widths = np.diff(self._places[part.edges])
            shares = self._shares if widths.shape[1] > 1 else np.ones(1)
            yield part, shares, np.where(widths > self._narrowest, 1 / widths, 0.0)

    def _summed(self) -> PooledPosterior:
        on, rises = np.zeros((2, len(self._knots)))
        for (rows, weights, edges), shares, per_width in self._bins():
            masses = (self._units.weights[rows] * weights)[:, None] * shares
            flat = per_width == 0
            np.add.at(on, edges[:, :-1][flat], masses[flat])
            steps = np.diff(masses * per_width, prepend=0.0, append=0.0)
            np.add.at(rises, edges.ravel(), steps.ravel())
        density = np.maximum(np.cumsum(rises[:-1]), 0.0)
        return PooledPosterior(self._knots, on, density * np.diff(self._places))

    def outranking(self) -> Array:
        """For each row, the expected number of units above it, with ties counting half."""
        above, (_, on, between) = self.pooled_posterior.above(), self.pooled_posterior
        slices = (above[:-1] - between / 2) * np.diff(self._places)
        area, middle = np.append(np.cumsum(slices[::-1])[::-1], 0.0), above + on / 2
        counts = np.zeros(self._units.size)
        for (rows, weights, edges), shares, per_width in self._bins():
            ends = middle[edges]
            # The count falls across a bin, which bounds what cancellation can do to its average.
            average = np.clip(-np.diff(area[edges]) * per_width, ends[:, 1:], ends[:, :-1])
            average = np.where(per_width > 0, average, ends[:, :-1])
            np.add.at(counts, rows, weights * np.einsum("ij,j->i", average, shares))
        return counts


@portable
def _mean(law: Law, _: None, __: None) -> Array:
    return law._moments()[0]


def _straightened(theta: Array, domain: tuple[float, float]) -> Array:
    """θ on a scale without ends, on which a density that is unbounded at an end is smooth."""
    low, high = domain
    if low == -math.inf:
        return theta
    place = np.log(np.maximum(theta - low, 1e-305))
    return place if high == math.inf else place - np.log(np.maximum(high - theta, 1e-17))
