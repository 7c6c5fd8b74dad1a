"""The protocol between `fit` and a family."""

from typing import Any, NamedTuple

from .._numerics.pytree import Array, Record, Tree
from ..data import Data
from ..dist import Discrete
from ..solvers.mixture import MixtureSolver


class Estimate(NamedTuple):
    prior: Discrete
    log_likelihood: Array
    gap: Array
    converged: Array
    status: Array
    steps: Array


class Family(Record):
    """A set of priors to search."""

    def _initial(self, init: Any) -> Tree:
        """The user's `init` as the arrays that `_fit` takes."""
        raise NotImplementedError

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: MixtureSolver) -> Estimate:
        """Runs in float64, eagerly or traced."""
        raise NotImplementedError
