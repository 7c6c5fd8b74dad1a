"""The nonparametric maximum likelihood estimate of a prior, with atoms or bumps on a fixed grid."""

import math
from typing import Any

import jax

from .._numerics.arrays import Check, as_number, passes, raise_first
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import fetch, is_traced, namespace
from .._numerics.units import Rows, resident
from ..data.base import Data
from ..dist import Discrete, Distribution, Mixture, Normal
from ..solvers.mixture import MixtureSolver
from .base import Estimate
from .grid import OnGrid, default_grid, moved_to
from .links import Scale
from .pilot import pilot, stand_ins
from .survey import survey
from .weights import ComponentLikelihood, MixtureFamily, Weighing


class NPMLE(OnGrid, MixtureFamily):
    """Any distribution on a fixed grid (Kiefer and Wolfowitz's estimator).

    `grid` is an array of values of θ; or a number of points, which are placed where the data are;
    or None, which also takes their number from the data (300 under `jit` and `vmap`). At most 8192
    points. The fitted prior is a `Discrete` on the whole grid, with zeros off its support.
    """

    def __init__(self, grid: Any = None) -> None:
        super().__init__(grid)

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        return (prior.atoms, prior.weights) if isinstance(prior, Discrete) else None

    def _checks(self, model: Data) -> list[Check]:
        return []

    def _likelihood(self, weighing: Weighing, grid: Array) -> tuple[Any, Tree]:
        return _AtomLikelihood._unchecked(weighing.model), grid

    def _estimate(self, likelihood: Any, grid: Array, weights: Array) -> tuple[Distribution, Tree]:
        return Discrete._unchecked(grid, weights), {}

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: MixtureSolver) -> Estimate:
        xp, (family, init, tol) = namespace(), fetch((self, init, tol))
        model, rows = data._model(), resident(data._rows())
        checks = family._checks(model)
        seen = survey(data, rows)
        grid, coarse = family._grid(default_grid, model, rows, seen)
        valid = ~seen.invalid & passes([*checks, model._unsuitable(grid, "grid")])
        weighing = Weighing(model, rows, seen, solver, tol, valid)
        if isinstance(init, Distribution):
            init = moved_to(grid, *self._masses(init))  # type: ignore[misc]
        # Peaks of the gradient are found between neighbours, so the solver needs sorted atoms.
        order = xp.argsort(grid, stable=True)
        start = init[order] if init is not None and init.shape == grid.shape else init
        likelihood, components = family._likelihood(weighing, grid[order])
        outcome = weighing.solve(likelihood, components, start)
        prior, parameters = self._estimate(likelihood, grid, outcome.weights[xp.argsort(order)])
        return weighing.estimate(outcome, prior, coarse, **parameters)


class _AtomLikelihood(Record):
    model: Data

    def __call__(self, atoms: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(block)
        return weights, jax.vmap(lambda *row: self.model._log_kernels(atoms, *row))(*columns)


class SmoothNPMLE(NPMLE):
    """A mixture of normal bumps of sd `bandwidth`, centred on a grid as for `NPMLE`.

    By default the bandwidth is the widest that costs about 1 in log-likelihood even if the true
    prior is a point, (4 / Σ se⁻⁴)^¼, and at least half the grid's median spacing.
    """

    bandwidth: Array | None

    def __init__(self, grid: Any = None, bandwidth: Any = None) -> None:
        bandwidth = None if bandwidth is None else as_number("bandwidth", bandwidth)
        OnGrid.__init__(self, grid, bandwidth=bandwidth)
        if not is_traced(self):
            raise_first(self._bandwidth_checks(), "entry")

    def _bandwidth_checks(self) -> list[Check]:
        return [] if self.bandwidth is None else [Scale.check("bandwidth", self.bandwidth)]

    def _checks(self, model: Data) -> list[Check]:
        if model._domain != (-math.inf, math.inf):
            raise ValueError(f"family: {model._outside_domain('SmoothNPMLE')}")
        return self._bandwidth_checks()

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        if isinstance(prior, Mixture) and isinstance(prior.components, Normal):
            return prior.components.loc + 0 * prior.weights, prior.weights
        return super()._masses(prior)

    def _likelihood(self, weighing: Weighing, grid: Array) -> tuple[Any, Tree]:
        xp, bandwidth, (model, rows, seen, *_) = namespace(), self.bandwidth, weighing
        if bandwidth is None:
            noise = pilot(model, stand_ins(model, rows, seen)[0], model._domain).noise
            spacing = xp.median(xp.diff(grid)) if len(grid) > 1 else 0.0
            count = xp.maximum(seen.total_weight, seen.units)
            bandwidth = xp.maximum(noise * (4 / count) ** 0.25, spacing / 2)
        return _Bumps._unchecked(model, xp.asarray(bandwidth)), (grid, xp.ones(len(grid), bool))

    def _estimate(self, likelihood: Any, grid: Array, weights: Array) -> tuple[Distribution, Tree]:
        bumps = likelihood.component(grid)
        return Mixture._unchecked(weights, bumps), {"bandwidth": likelihood.bandwidth}


class _Bumps(ComponentLikelihood):
    costly = False
    bandwidth: Array

    def component(self, value: Array) -> Normal:
        return Normal._unchecked(value, self.bandwidth)
