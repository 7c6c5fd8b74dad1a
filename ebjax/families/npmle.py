"""The nonparametric maximum likelihood estimate of a prior, on a fixed grid."""

import numbers
from functools import partial
from typing import Any

import jax

from .._numerics.arrays import as_array, raise_first
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import bincount, fetch, is_eager, namespace
from .._numerics.units import Rows, resident
from ..data.base import FAR_LOG_KERNEL, Data, ScaledData
from ..dist import Discrete
from ..solvers import compression, driver
from ..solvers.mixture import MixtureSolver, Problem
from ..solvers.status import Status
from .base import Estimate, Family
from .grid import MAX_SIZE, default_grid
from .survey import locate, survey


class NPMLE(Family):
    """Any distribution on a fixed grid (Kiefer and Wolfowitz's estimator).

    `grid` is an array of values of θ; or a number of points, which are placed where the data are;
    or None, which also takes their number from the data (300 under `jit` and `vmap`). At most 8192
    points. The fitted prior is a `Discrete` on the whole grid, with zeros off its support.
    """

    _static = ("size",)
    atoms: Array | None
    size: int | None

    def __init__(self, grid: Any = None) -> None:
        atoms, size = None, None
        if isinstance(grid, numbers.Integral) and not isinstance(grid, bool):
            size = int(grid)
        elif grid is not None:
            atoms = as_array("grid", grid, boolean=False)
            if atoms.ndim != 1:
                raise ValueError(f"grid has shape {atoms.shape}; it needs (M,), a size or None")
        points = size if atoms is None else len(atoms)
        if points is not None and not 1 <= points <= MAX_SIZE:
            raise ValueError(f"grid has {points} points; it needs from 1 to the limit, {MAX_SIZE}")
        super().__init__(atoms=atoms, size=size)

    @property
    def grid(self) -> Array | int | None:
        return self.size if self.atoms is None else self.atoms

    def _shown(self) -> dict[str, Any]:
        return {"grid": self.grid}

    def _initial(self, init: Any) -> Tree:
        return init if isinstance(init, Discrete | None) else as_array("init", init)

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: MixtureSolver) -> Estimate:
        xp = namespace()
        model, rows = data._model(), resident(data._rows())
        seen = survey(data, rows)
        if self.atoms is not None:
            grid, coarse = fetch(self.atoms), xp.asarray(False)
        elif isinstance(model, ScaledData):
            grid, coarse = default_grid(model, rows, seen, self.size)
        else:
            raise ValueError("grid: CustomData needs the values of θ, as in NPMLE(grid=array)")
        unsuitable = model._unsuitable(grid, "grid")
        if is_eager():
            raise_first([unsuitable], "entry")

        # Peaks of the gradient are found between neighbours, so the solver needs sorted atoms.
        order = xp.argsort(grid, stable=True)
        scaled = isinstance(model, ScaledData)
        problem = Problem(_AtomLikelihood(model), grid[order], rows, seen.total_weight, not scaled)
        if scaled:
            compress = partial(compression.by_moments, problem, locate, model, seen.frame)
        else:
            compress = partial(compression.by_members, problem)
        outcome = driver.solve(
            problem,
            compress,
            solver,
            _initial_weights(fetch(init), grid, order),
            fetch(tol),
            valid=~seen.invalid & ~unsuitable.failed.any(),
            argument="data",
        )
        missed = scaled & (outcome.lowest < FAR_LOG_KERNEL)
        fault = xp.where(coarse, Status.GRID_TOO_COARSE, missed * Status.GRID_MISSES_DATA.value)
        return Estimate(
            prior=Discrete._unchecked(grid, outcome.weights[xp.argsort(order)]),
            log_likelihood=outcome.log_likelihood + seen.log_peak,
            gap=outcome.gap,
            converged=outcome.converged,
            status=xp.where(outcome.converged, fault, outcome.status),
            steps=outcome.steps,
        )


class _AtomLikelihood(Record):
    model: Data

    def __init__(self, model: Data) -> None:
        super().__init__(model=model)

    def __call__(self, atoms: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(block)
        return weights, jax.vmap(lambda *row: self.model._log_kernels(atoms, *row))(*columns)


def _initial_weights(init: Tree, grid: Array, order: Array) -> Array | None:
    """Weights for the sorted grid. An earlier prior's mass moves to the nearest grid points."""
    if not isinstance(init, Discrete):
        return init[order] if init is not None and init.shape == grid.shape else init
    if init._per_unit():
        raise ValueError("init must be one prior, not one for each unit")
    xp, ordered = namespace(), grid[order]
    nearest = xp.searchsorted((ordered[1:] + ordered[:-1]) / 2, init.atoms)
    return bincount(nearest, init.weights, len(grid))
