"""Units that are ranked together, read a stretch at a time so that no N by M array is held."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from ..._numerics.executor import MOST_ELEMENTS, is_small, small_if
from ..._numerics.pytree import Array, Tree
from ...bayes.mapping import _on_support, cost_of, for_each_unit, law_like
from ...data.base import Data
from ...dist import Conditional, Discrete, Distribution
from ...dist.base import LawSummary
from ...dist.mixture_law import groups_of

# The most values that a stretch holds.
_STRETCH = 2**21
# About how many normal tails cost as much as one of a gamma or beta distribution.
_INCOMPLETE_COST = 16


class RankedUnits(NamedTuple):
    """Valid rows on the host, each standing for `weights` units."""

    prior: Distribution
    data: Data
    weights: Array

    @property
    def size(self) -> int:
        return len(self.weights)

    @property
    def shares_prior(self) -> bool:
        return not isinstance(self.prior, Conditional) and self.prior._units() is None

    @property
    def shares_atoms(self) -> bool:
        return isinstance(self.prior, Discrete) and self.shares_prior

    def take(self, rows: Array | slice) -> "RankedUnits":
        prior = self.prior
        if prior._units() is not None:
            common, own = prior._split()
            prior = common._joined([leaf[rows] for leaf in own])
        return RankedUnits(prior, self.data._take(rows), self.weights[rows])

    def breadth(self) -> tuple[int, int]:
        """About how many components a posterior has, and how many values they cost."""

        def measure(prior: Distribution) -> tuple[int, int]:
            law = law_like(prior, self.data)
            groups = () if isinstance(law, Discrete) else groups_of(law)
            cost = cost_of(law, self.data._model())
            return sum(group.size for group in groups) or cost, cost

        return _on_support(self.prior, 0, measure, False)

    def stretches(
        self, summary: LawSummary, shared: Tree, held: int, width: int
    ) -> Iterator[tuple[slice, Tree]]:
        """Rows and their `summary`, which gives `held` values a row and works on `width`."""
        step = 2 ** max(8, (_STRETCH // held).bit_length() - 1)
        tails = _INCOMPLETE_COST if self.data._domain[0] == 0 and not self.shares_atoms else 1
        small = is_small() and self.size * width * tails <= MOST_ELEMENTS
        for start in range(0, self.size, step):
            # The last stretch overlaps the one before, which spares compiling for its length.
            first = max(0, min(start, self.size - step))
            part = self.take(slice(first, first + step))
            with small_if(small):
                values = for_each_unit(summary, part.prior, part.data, None, shared, width).values
            fresh = jax.tree.map(lambda a, skip=start - first: np.asarray(a)[skip:], values)
            yield slice(start, start + step), fresh
