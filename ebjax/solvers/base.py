"""What all solvers share: their options, and how a fit's end is told."""

import dataclasses
import numbers
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import as_array, as_count
from .._numerics.backend import is_traced, xp
from .._numerics.pytree import Array
from .._numerics.status import Status
from .._numerics.warning import warn

DEFAULT_TOL = 1e-8


@dataclasses.dataclass(frozen=True)
class Solver:
    max_steps: int

    def __post_init__(self) -> None:
        self.__dict__["max_steps"] = as_count("max_steps", self.max_steps, 0)

    def _status(self, converged: Array, steps: Array) -> Array:
        unfinished = xp.where(steps >= self.max_steps, Status.STEP_LIMIT, Status.STALLED)
        return xp.where(converged, Status.OK, unfinished).astype(int)


def checked_solver(solver: Any, suitable: tuple[type, ...], task: str) -> Any:
    """The first of the `suitable` kinds is the default."""
    if not (solver is None or isinstance(solver, suitable)):
        names = " or ".join(f"solvers.{kind.__name__}()" for kind in suitable)
        raise ValueError(f"solver must be {names} for {task}, not {solver!r}")
    return solver or suitable[0]()


def checked_tol(tol: Any) -> Array:
    number = isinstance(tol, numbers.Real | jax.Array)
    value = as_array("tol", tol, boolean=False) if number else None
    if value is None or value.ndim or not (is_traced(value) or 0 <= value < np.inf):
        raise ValueError(f"tol must be a finite number >= 0, not {tol!r}")
    return value


def announce(status: Array, gap: Array) -> Array:
    """A concrete status as a `Status`, with a warning unless it is OK."""
    if is_traced(status):
        return status
    named = Status(int(status))
    if named != Status.OK:
        warn(named.message + ("" if is_traced(gap) else f" (gap {float(gap):.3g})"))
    return named
