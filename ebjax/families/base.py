"""The protocol between `fit` and a family."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import is_traced
from ..data import Data
from ..dist import Distribution


class Flags(Record):
    """Some of a family's parameters. It acts as a tuple of their names.

    Under a transformation, read `mask`, which has one entry for each of `names` on its last axis.
    """

    _static = ("names",)
    names: tuple[str, ...]
    mask: Array

    def __iter__(self) -> Iterator[str]:
        return (name for name, flagged in zip(self.names, self.mask, strict=True) if flagged)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return super().__repr__() if is_traced(self) or self.mask.ndim > 1 else repr(tuple(self))


class Estimate(NamedTuple):
    prior: Distribution
    parameters: dict[str, Array]
    log_likelihood: Array
    gap: Array
    converged: Array
    status: Array
    steps: Array
    boundary: Flags
    unidentified: Flags


class Family(Record):
    """A set of priors to search."""

    # The kinds of solver that suit it, the default first.
    _solvers: ClassVar[tuple[type, ...]]

    def _initial(self, init: Any) -> Tree:
        """The user's `init` as the arrays that `_fit` takes."""
        raise NotImplementedError

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: Any) -> Estimate:
        """Runs in float64, eagerly or traced."""
        raise NotImplementedError
