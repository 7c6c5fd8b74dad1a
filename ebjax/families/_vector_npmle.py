"""The NPMLE for a vector θ."""

from typing import Any

from .._numerics.arrays import Check, as_array, passes
from .._numerics.backend import xp
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import bincount, branch, fetch
from .._passes.units import Rows, map_units, resident
from .._reduction.summary import summarise_data
from .._reduction.weighted_sample import draw_sample, typical
from ..bayes.vector import as_vector_prior
from ..data.base import FAR_LOG_KERNEL, Data
from ..dist import Distribution
from ..dist.base import finite, weight_checks
from ..dist.discrete import VectorDiscrete
from ..solvers.mixture import driver
from ..solvers.mixture.problem import MixtureSolver, Problem
from ..solvers.mixture.weight_terms import WeightTerms
from ._base import Fitted
from ._coverage import grid_status
from ._exemplars import choose_seeds, grow_atoms
from ._weights import MixtureFamily, ModelComponents, WeightsProblem


class VectorNPMLE(MixtureFamily):
    """What `NPMLE` becomes for `MultivariateNormalData`."""

    _static = ("size", "dimension")
    atoms: Array | None
    size: int | None
    dimension: int

    def __init__(self, atoms: Array | None, size: int | None, dimension: int) -> None:
        if atoms is not None and atoms.shape[1:] != (dimension,):
            raise ValueError(f"grid has shape {atoms.shape}; these data need (M, {dimension})")
        super().__init__(atoms=atoms, size=size, dimension=dimension)

    def _initial(self, init: Any) -> Tree:
        if not isinstance(init, Distribution):
            return None if init is None else as_array("init", init)
        prior = as_vector_prior(init, self.dimension, "init")
        if not isinstance(prior, VectorDiscrete):
            raise ValueError(f"init must be a prior of NPMLE, not {init!r}")
        return prior

    def _fit(self, data: Data, init: Tree, tol: Array, *, solver: MixtureSolver) -> Fitted:
        rows = resident(data._rows())
        model: Any = data._model()
        summary = summarise_data(data, rows)
        atoms, seeds, coarse = self.atoms, None, xp.asarray(False)
        checks: list[Check] = [] if atoms is None else [finite("grid", atoms)]
        if atoms is None:
            seeds, coarse = choose_seeds(model, rows, self.size)
            atoms = grow_atoms(model, rows, seeds)
        sample = draw_sample(model, rows, summary.total_weight)
        noise = typical(model, sample)[1]
        if isinstance(init, VectorDiscrete):
            checks += [finite("init", init.atoms), *weight_checks(init.weights)]
            init = _moved_to(atoms / noise, init.atoms / noise, init.weights)
        valid = ~summary.invalid & passes(checks)
        component_set = _Points._unchecked(model, atoms)
        problem = Problem(
            *component_set.at(0.0)[:2], rows, summary.total_weight, False, atoms / noise
        )
        outcome = driver.solve(
            problem, lambda *_: sample, solver, init, tol, valid=valid, argument="data"
        )
        missed = outcome.lowest < FAR_LOG_KERNEL - self.dimension
        fault = grid_status(coarse, missed, summary.shortfall(model))
        return WeightsProblem(model, rows, summary, solver, tol, valid).fitted(
            outcome, component_set, fault, seeds
        )

    def _objective(self, data: Data, context: Tree) -> tuple[WeightTerms, Rows]:
        model: Any = data._model()
        rows = data._rows()
        atoms = grow_atoms(model, rows, context) if self.atoms is None else self.atoms
        return WeightTerms._unchecked(_Points._unchecked(model, atoms), None, None), rows


class _Points(ModelComponents):
    atoms: Array

    def at(self, place: Array) -> tuple[Any, Tree, int]:
        return _PointLikelihood._unchecked(self.model), self.atoms, 0

    def results(self, place: Array, weights: Array) -> Tree:
        return VectorDiscrete._unchecked(self.atoms, weights), {}


class _PointLikelihood(Record):
    model: Data

    def __call__(self, atoms: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(block)
        return weights, self.model._log_kernels(atoms, *columns)


def _nearest_atom(atoms: Array, block: Rows) -> Array:
    return ((block.columns[:, None] - atoms) ** 2).sum(axis=-1).argmin(axis=1)


def _moved_to(atoms: Array, points: Array, weights: Array) -> Array:
    """Each weight at the atom nearest to its point."""

    def moved() -> Array:
        nearest = fetch(map_units(_nearest_atom, atoms, Rows(points, weights), atoms.size))
        return bincount(nearest, weights, len(atoms))

    if points.shape != atoms.shape:
        return moved()
    return branch((points == atoms).all(), lambda: weights, moved)
