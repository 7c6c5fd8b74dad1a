"""Efron's g-model: a prior on a grid whose log weights are a penalised natural spline."""

import math
from typing import Any

from .._numerics.arrays import Check, as_count, as_number, raise_first
from .._numerics.backend import constant, is_traced, xp
from .._numerics.pytree import Array, Tree
from .._numerics.staging import branch
from .._passes.units import Rows
from .._reduction.estimates import unit_estimates
from .._reduction.subsample import compressed_rows
from .._reduction.summary import DataSummary
from .._special.elementary import root
from ..data.base import Data
from ..dist import Discrete
from ..solvers.base import Solver
from ..solvers.smooth.newton import Maximum, newton_ascent
from ..solvers.smooth.objective import Objective
from ..solvers.smooth.search import Starts
from ._base import Flags
from ._coverage import grid_status, misses
from ._grid import OnGrid, moved_to
from ._smooth import Diagnostics, Marginal, Setup, SmoothFamily
from ._spline import natural_spline_basis

# Lengths of the coordinates. An optimum too near to 0 for the first gains under 1e-10 a unit.
_RADII = 0.003, 0.01, 0.03, 0.1, 0.3
_BESIDE_ZERO = 1e-6
_FEW_ROWS = 512  # Up to this, further starts cost under a second.


class LogSpline(OnGrid, SmoothFamily):
    """Weights softmax(Q α) on a grid, maximising the log-likelihood less `penalty` · ‖α‖.

    Q is a natural cubic spline with `df` columns and knots at quantiles of the grid, each column
    centred and of length 1, as in deconvolveR. `spike` adds a first column that marks the grid
    point nearest to it. `grid` is as for `NPMLE`; a default grid is uneven, so each of its weights
    is also in proportion to the spacing there. The fitted prior is a `Discrete`.

    >>> import ebjax as eb
    >>> data = eb.NormalData([-1, 0, 0, 1])
    >>> fit = eb.fit(data, eb.families.LogSpline([-2, -1, 0, 1, 2], df=2, penalty=100))
    >>> print(fit.prior.weights)
    [0.2 0.2 0.2 0.2 0.2]
    """

    _static = ("size", "df")
    df: int
    penalty: Array
    spike: Array | None

    def __init__(
        self, grid: Any = None, df: int = 5, penalty: Any = 1.0, spike: Any = None
    ) -> None:
        if (df := as_count("df", df, 1)) > 50:
            raise ValueError(f"df must be a whole number from 1 to 50, not {df!r}")
        spike = None if spike is None else as_number("spike", spike)
        super().__init__(grid, df=df, penalty=as_number("penalty", penalty), spike=spike)
        points = self.size if self.atoms is None else len(self.atoms)
        if points is not None and points <= df:
            raise ValueError(f"grid has {points} points; a spline with df={df} needs more")
        if not is_traced(self):
            raise_first(self._checks(), "entry")

    def _checks(self) -> list[Check]:
        usable = (self.penalty >= 0) & (self.penalty < math.inf)
        checks = [Check(~usable, "penalty", "is not a finite number >= 0")]
        if self.spike is not None:
            checks.append(Check(~(abs(self.spike) < math.inf), "spike", "is not finite"))
        return checks

    def _initial(self, init: Any) -> Tree:
        if not (init is None or (isinstance(init, Discrete) and init._units() is None)):
            raise ValueError(f"init must be an earlier fit or one Discrete prior, not {init!r}")
        return init

    def _terms(self, model: Data, grid: Array) -> "_Penalised":
        places, widths = grid, xp.ones(len(grid))
        if self.atoms is None:
            grid = xp.broadcast_to(
                grid, max(len(grid), self.df + 1)
            )  # Equal estimates give one point.
            # The spline is a density along the stretches that hold data, with the gaps closed.
            steps = xp.diff(grid)
            widths = xp.minimum(xp.append(steps[0], steps), xp.append(steps, steps[-1]))
            widths = xp.where(widths.min() > 0, widths, 1.0)
            places = xp.cumsum(widths) - widths / 2
        basis = natural_spline_basis(places, self.df)
        if self.spike is not None:
            marked = xp.arange(len(grid)) == xp.abs(grid - self.spike).argmin()
            # A default grid moves its nearest point onto the spike.
            grid = xp.where(marked, self.spike, grid) if self.atoms is None else grid
            basis = xp.concatenate([marked[:, None], basis], axis=1)
        return _Penalised._unchecked(model, len(grid), grid, basis, xp.log(widths), self.penalty)

    def _objective(self, data: Data, context: Tree) -> tuple["_Penalised", Rows]:
        model, rows = data._model(), data._rows()
        grid = self._regrown(model, rows, context[0])
        return self._terms(model, grid), rows

    def _setup(
        self, data: Data, rows: Rows, summary: DataSummary, init: Tree, solver: Solver
    ) -> Setup:
        model = data._model()
        grid, coarse, origin = self._grid(model, rows, summary)
        terms = self._terms(model, grid)
        grid, basis = terms.grid, terms.basis
        sample, cells = compressed_rows(model, rows, summary)
        rough = unit_estimates(model, sample.rows, (grid.min(), grid.max()))
        missed = self.atoms is not None and misses(model, rows, grid)
        fault = grid_status(coarse, missed, summary.shortfall(model))

        def nearest(atoms: Array, weights: Array, floor: float) -> Array:
            """The coordinates whose log weights best match some given ones."""
            logs = xp.log(moved_to(grid, atoms, weights) + floor) - terms.offset
            centred = basis - basis.mean(axis=0)
            gram = centred.T @ centred + 1e-12 * xp.eye(basis.shape[1])
            return terms.coordinates(xp.linalg.solve(gram, centred.T @ logs))

        shrunk = xp.asarray([0.0, 0.03, 0.3, 0.7, 1.0])[:, None, None]
        candidates = shrunk * nearest(rough.estimates, rough.shares, 0.1 / len(grid))
        start = None if init is None else nearest(init.atoms, init.weights, 1e-300)
        checks = [*self._checks(), model._unsuitable(grid, "grid")]
        objective = Objective(terms, rows, summary.total_weight, cells)
        # On a few rows with large weights the penalty is negligible, and there are several maxima.
        tabulated = data.weights is not None and rows.size <= _FEW_ROWS
        starts = Starts(candidates, 1, always=tuple(range(len(shrunk) * tabulated)))
        return Setup(terms, (origin, fault), objective, sample, starts, start, checks)

    def _search(self, setup: Setup, tol: Array, solver: Solver) -> Maximum:
        """α = 0 is always stationary, and a maximum only if no slope there beats the penalty."""
        objective, maximum = setup.objective, super()._search(setup, tol, solver)

        def up_the_steepest_slope() -> Maximum:
            # At r · e, for a unit vector e, the score is in proportion to (I + e eᵀ) · slope in α.
            first = 1.0 * (xp.arange(len(maximum.coordinates)) == 0)
            slope = objective.sums(_BESIDE_ZERO * first, 1)[1][0] / (1 + first)
            along = xp.asarray(_RADII)[:, None] * slope / (xp.linalg.norm(slope) + 1e-300)
            points = xp.concatenate([maximum.coordinates[None], along])
            values = objective.values(points)
            start, exact = points[values.argmax()], objective._replace(cells=None)
            return branch(
                values.max() > values[0] + 1e-11,
                lambda: newton_ascent(exact, start, 0.0, maximum.steps, solver.max_steps),
                lambda: maximum,
            )

        at_zero = (xp.abs(maximum.coordinates) < _RADII[0]).all()
        return branch(at_zero, up_the_steepest_slope, lambda: maximum)

    def _diagnostics(self, setup: Setup, maximum: Maximum, summary: DataSummary) -> Diagnostics:
        uniform = (maximum.coordinates == 0).all()
        free = xp.full(len(maximum.coordinates), ~uniform)
        boundary = Flags(names=("alpha",), mask=uniform[None])
        return Diagnostics(maximum.coordinates, free, boundary, status=setup.context[1])


class _Penalised(Marginal):
    """α is v · ‖v‖ times the grid's root size, which makes the penalty smooth at 0."""

    finished = True
    _portable = property(lambda self: self.model._portable)
    grid: Array
    basis: Array
    offset: Array
    penalty: Array

    def alpha(self, coordinates: Array) -> Array:
        return coordinates * root(coordinates @ coordinates) * len(self.grid) ** 0.5

    def coordinates(self, alpha: Array) -> Array:
        return alpha * (alpha @ alpha * len(self.grid) + 1e-300) ** -0.25

    def law(self, coordinates: Array) -> Discrete:
        logs = self.offset + self.basis @ self.alpha(coordinates)
        weights = xp.exp(logs - constant(logs).max())
        return Discrete._unchecked(self.grid, weights / weights.sum())

    def results(self, coordinates: Array) -> Tree:
        return self.law(coordinates), {"alpha": self.alpha(coordinates)}

    def finish(self, coordinates: Array, sums: Array) -> Array:
        return sums[0] - self.penalty * (coordinates @ coordinates) * len(self.grid) ** 0.5

    def nearest_boundary(self, coordinates: Array) -> Array:
        return xp.where(xp.abs(coordinates).max() < 1e-5, 0.0, xp.nan * coordinates)
