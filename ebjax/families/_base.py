"""The protocol between `fit` and a family."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.backend import is_traced
from .._numerics.implicit import solve_implicitly
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import fetch
from .._passes.units import Rows
from ..data import Data
from ..dist import Distribution
from ..solvers.base import checked_solver
from ..solvers.smooth.objective import Objective, Terms
from ..solvers.smooth.sensitivity import Optimum, Solved, tangents_of


class Unavailable(ValueError):
    """A result that a fit of this kind or size never has."""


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

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple | Flags):
            return NotImplemented
        if self._batched or (isinstance(other, Flags) and other._batched):
            return super().__eq__(other)
        return tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return super().__hash__() if self._batched else hash(tuple(self))

    @property
    def _batched(self) -> bool:
        return is_traced(self) or np.ndim(self.mask) != 1

    def __repr__(self) -> str:
        return super().__repr__() if self._batched else repr(tuple(self))


NO_FLAGS = Flags(names=(), mask=np.zeros(0, bool))


class Report(NamedTuple):
    gap: Array
    converged: Array
    status: Array
    steps: Array
    boundary: Flags = NO_FLAGS
    unidentified: Flags = NO_FLAGS
    units: Array = np.nan
    noise: Array = np.nan


class Estimate(NamedTuple):
    prior: Distribution
    parameters: Tree
    log_likelihood: Array
    report: Report
    # Gives the standard errors of `parameters`.
    errors: Callable[[], Tree]


# The results of `Solved` are the prior and the parameters.
Fitted = tuple[Solved, tuple[Optimum, Report]]


class Family(Record):
    """A set of priors to search."""

    # The kinds of solver that suit it, the default first.
    _solvers: ClassVar[tuple[type, ...]]

    def _covariates(self, data: Data) -> tuple[int, ...]:
        """The positions of the covariates without which a row cannot be fitted."""
        return ()

    def _initial(self, init: Any) -> Tree:
        """The user's `init` as the arrays that `_fit` takes."""
        raise NotImplementedError

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: Any) -> Fitted:
        """Runs in float64, eagerly or traced, and is never differentiated."""
        raise NotImplementedError

    def _objective(self, data: Data, context: Tree) -> tuple[Terms, Rows]:
        """What `_fit` maximised, as a differentiable function of the family and the data."""
        raise NotImplementedError

    def _estimate(self, data: Data, init: Any, tol: Array, solver: Any) -> Estimate:
        solver = checked_solver(solver, self._solvers, type(self).__name__)
        inputs = self, data, self._initial(init), tol
        solved, (optimum, report) = solve_implicitly(
            _fit, _tangents, *inputs, like=data, solver=solver
        )
        prior, parameters = solved.results
        errors = partial(self._standard_errors, data, solved.coordinates, optimum)
        return Estimate(prior, parameters, solved.log_likelihood, report, errors)

    def _standard_errors(self, data: Data, coordinates: Array, optimum: Optimum) -> Tree:
        raise Unavailable(
            f"{type(self).__name__} estimates mixture weights, which have no standard errors; "
            "fit.interval allows for them"
        )


def _fit(family: Family, data: Data, init: Tree, tol: Array, *, solver: Any) -> Fitted:
    family, init, tol = fetch((family, init, tol))
    return family._fit(data, init, tol, solver=solver)


def _tangents(
    solved: Solved, diagnostics: Tree, inputs_at: Any, moving: Tree, tangents: Tree
) -> Solved:
    optimum = diagnostics[0]

    def objective_at(moving: Tree) -> Objective:
        family, data, *_ = inputs_at(moving)
        terms, rows = family._objective(data, optimum.context)
        # Any positive constant would do, since the gradient that it divides is 0.
        total = jax.lax.stop_gradient(jnp.where(rows.weights > 0, rows.weights, 0.0).sum())
        return Objective(terms, rows, total)

    return tangents_of(objective_at, solved, optimum, moving, tangents)
