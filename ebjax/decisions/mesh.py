"""Values of θ that resolve every unit's likelihood near a threshold, and fewer away from it."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from .._numerics.pytree import Array
from .._numerics.staging import round_up

# Cells are this share of their distance from a threshold, which counts as at least 3 errors.
_GROWTH, _NEAR = 0.06, 3.0
_MOST_CELLS = 380


class Mesh(NamedTuple):
    """Cells on the model's scale, in order, with each threshold as an edge."""

    centres: Array
    widths: Array
    thresholds: Array

    @property
    def positions(self) -> Array:
        """The cells, then the thresholds, the last repeated to make one of a few sizes."""
        points = np.concatenate([self.centres, self.thresholds])
        return np.pad(points, (0, round_up(len(points), 64) - len(points)), "edge")


def mesh(thresholds: Array, low: float, high: float, finest: float) -> Mesh:
    """From `low` to `high`, which hold the increasing `thresholds`."""
    unit = max(_NEAR * finest, 1e-13 * np.abs(thresholds).max())
    ends = [low, *((a + b) / 2 for a, b in itertools.pairwise(thresholds)), high]
    spans = [
        (origin, math.asinh((end - origin) / unit))
        for origin, pair in zip(thresholds, itertools.pairwise(ends), strict=True)
        for end in pair
    ]
    growth = max(_GROWTH, sum(abs(span) for _, span in spans) / (_MOST_CELLS - len(spans)))
    stretches = [
        origin + unit * np.sinh(np.linspace(0, span, math.ceil(abs(span) / growth) + 1))
        for origin, span in spans
    ]
    centres = np.concatenate([(edges[1:] + edges[:-1]) / 2 for edges in stretches])
    widths = np.concatenate([np.abs(np.diff(edges)) for edges in stretches])
    order = np.argsort(centres)
    return Mesh(centres[order], widths[order], thresholds)
