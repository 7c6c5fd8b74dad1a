"""The nonparametric maximum likelihood estimate of a prior, with atoms or bumps on a fixed grid."""

from typing import Any

from .._numerics.arrays import Check, as_number, passes, raise_first
from .._numerics.backend import is_traced, xp
from .._numerics.broadcasting import over_units
from .._numerics.pytree import Array, Record, Tree
from .._passes.units import Rows, resident
from .._reduction.estimates import Pooled, located
from .._reduction.summary import summarise_data
from ..data import MultivariateNormalData
from ..data.base import FAR_SDS, Data, ScaledData
from ..dist import Discrete, Distribution, Mixture, Normal
from ..solvers.mixture.problem import MixtureSolver
from ..solvers.mixture.weight_terms import WeightTerms
from ._base import Estimate, Fitted
from ._coverage import grid_status
from ._grid import OnGrid, moved_to
from ._links import Scale
from ._vector_npmle import VectorNPMLE
from ._weights import ComponentLikelihood, MixtureFamily, ModelComponents, WeightsProblem


class NPMLE(OnGrid, MixtureFamily):
    """Any distribution on a fixed grid (Kiefer and Wolfowitz's estimator).

    `grid` is an array of values of θ; or a number of points, which are placed where the data are;
    or None, which also takes their number from the data (300 under `jit` and `vmap`). At most 8192
    points. The fitted prior is a `Discrete` on the whole grid, with zeros off its support.

    For `MultivariateNormalData` the array has shape (M, d), the limit is 65,536 points, and the
    number under `jit` and `vmap` is 512.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30], se=0.01)
    >>> fit = eb.fit(data, eb.families.NPMLE([0, 15, 30]))
    >>> print(fit.prior.weights.round(2))
    [0.75 0.   0.25]
    """

    _takes_vectors = True

    def __init__(self, grid: Any = None) -> None:
        super().__init__(grid)

    def _estimate(self, data: Data, init: Any, tol: Array, solver: Any) -> Estimate:
        if not (self._takes_vectors and isinstance(data, MultivariateNormalData)):
            return super()._estimate(data, init, tol, solver)
        family = VectorNPMLE(self.atoms, self.size, data.x.shape[1])
        return family._estimate(data, init, tol, solver)

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        return (prior.atoms, prior.weights) if type(prior) is Discrete else None

    def _checks(self, model: Data) -> list[Check]:
        return []

    def _component_set(self, model: Data, rows: Rows, grid: Array) -> "_Atoms":
        return _Atoms._unchecked(model, grid)

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: MixtureSolver) -> Fitted:
        model, rows = data._model(), resident(data._rows())
        checks = self._checks(model)
        summary = summarise_data(data, rows)
        grid, coarse, shares = self._grid(model, rows, summary)
        valid = ~summary.invalid & passes([*checks, model._unsuitable(grid, "grid")])
        problem, component_set = (
            WeightsProblem(model, rows, summary, solver, tol, valid),
            self._component_set(model, rows, grid),
        )
        if isinstance(init, Distribution):
            init = moved_to(grid, *self._masses(init))  # type: ignore[misc]
        # Peaks of the gradient are found between neighbours, so the solver needs sorted atoms.
        order = xp.argsort(grid, stable=True)
        start = init[order] if init is not None and init.shape == grid.shape else init
        outcome = problem.solve(*component_set._replace(grid=grid[order]).at(0.0)[:2], start)
        outcome = outcome._replace(weights=outcome.weights[xp.argsort(order)])
        missed = problem.missed(outcome, grid, component_set.reach)
        fault = grid_status(coarse, missed, summary.shortfall(model))
        return problem.fitted(outcome, component_set, fault, shares)

    def _objective(self, data: Data, context: Tree) -> tuple[WeightTerms, Rows]:
        model, rows = data._model(), data._rows()
        grid = self._regrown(model, rows, context)
        return WeightTerms._unchecked(self._component_set(model, rows, grid), None, None), rows


class _Atoms(ModelComponents):
    grid: Array

    reach = property(lambda self: 0.0)

    def at(self, place: Array) -> tuple[Any, Tree, int]:
        return _AtomLikelihood._unchecked(self.model), self.grid, 0

    def results(self, place: Array, weights: Array) -> Tree:
        return Discrete._unchecked(self.grid, weights), {}


class _AtomLikelihood(Record):
    model: Data

    def __call__(self, atoms: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(block)
        return weights, over_units(self.model._log_kernels, atoms, *columns)


class SmoothNPMLE(NPMLE):
    """A mixture of normal bumps of sd `bandwidth`, centred on a grid as for `NPMLE`.

    By default the bandwidth is the widest that costs about 1 in log-likelihood even if the true
    prior is a point, (4 / Σ se⁻⁴)^¼, and at least half the grid's median spacing.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30], se=0.01)
    >>> fit = eb.fit(data, eb.families.SmoothNPMLE([0, 30], bandwidth=1))
    >>> print(fit.prior.weights.round(2), fit.prior.mean().round(2))
    [0.75 0.25] 7.5
    """

    _takes_vectors = False
    bandwidth: Array | None

    def __init__(self, grid: Any = None, bandwidth: Any = None) -> None:
        bandwidth = None if bandwidth is None else as_number("bandwidth", bandwidth)
        OnGrid.__init__(self, grid, bandwidth=bandwidth)
        if not is_traced(self):
            raise_first(self._bandwidth_checks(), "entry")

    def _bandwidth_checks(self) -> list[Check]:
        return [] if self.bandwidth is None else [Scale.check("bandwidth", self.bandwidth)]

    def _checks(self, model: Data) -> list[Check]:
        model._check_support(self)
        return self._bandwidth_checks()

    def _masses(self, prior: Any) -> tuple[Array, Array] | None:
        if isinstance(prior, Mixture) and isinstance(prior.components, Normal):
            return prior.components.loc + 0 * prior.weights, prior.weights
        return super()._masses(prior)

    def _component_set(self, model: Data, rows: Rows, grid: Array) -> "_Smoothed":
        bandwidth = self.bandwidth
        if bandwidth is None and isinstance(model, ScaledData):
            pooled = Pooled.of(located(model, rows, model._domain))
            count = xp.maximum(pooled.weight, pooled.units)
            bandwidth = pooled.finest * (4 * pooled.weight / (count * pooled.squares)) ** 0.25
        if self.bandwidth is None:
            spacing = xp.median(xp.diff(xp.sort(grid))) if len(grid) > 1 else 0.0
            bandwidth = xp.maximum(0.0 if bandwidth is None else bandwidth, spacing / 2)
        return _Smoothed._unchecked(model, grid, xp.asarray(bandwidth))


class _Smoothed(_Atoms):
    bandwidth: Array

    reach = property(lambda self: FAR_SDS * self.bandwidth)

    def at(self, place: Array) -> tuple[Any, Tree, int]:
        live = xp.ones(len(self.grid), bool)
        return _Bumps._unchecked(self.model, self.bandwidth), (self.grid, live), 0

    def results(self, place: Array, weights: Array) -> Tree:
        bumps = Normal._unchecked(self.grid, self.bandwidth)
        return Mixture._unchecked(weights, bumps), {"bandwidth": self.bandwidth}


class _Bumps(ComponentLikelihood):
    costly, kind = False, Normal
    bandwidth: Array

    def component(self, value: Array) -> Normal:
        return Normal._unchecked(value, self.bandwidth)
