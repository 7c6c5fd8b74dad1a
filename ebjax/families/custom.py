"""A prior given by any function of any parameters, a neural network included."""

import itertools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import as_array
from .._numerics.backend import running, xp
from .._numerics.closure import Closure
from .._numerics.pytree import Array, Record, Tree
from .._numerics.staging import fetch, shapes_of
from .._numerics.status import Status
from .._passes.units import Rows
from .._reduction.subsample import Reduced, usable_weights
from .._reduction.summary import DataSummary
from ..bayes.mapping import cost_of, leaves_domain
from ..bayes.update import log_marginal
from ..data.base import Data
from ..dist import Conditional, Distribution
from ..dist.conditional import Rule
from ..solvers.base import Solver
from ..solvers.smooth.newton import Maximum
from ..solvers.smooth.objective import Objective
from ..solvers.smooth.search import Starts, train
from ._base import Estimate, Family
from ._smooth import Diagnostics, Marginal, Setup, SmoothFamily
from .linear import Spread, all_covariates


class Custom(Family):
    """`make_prior(params, z)` gives the distribution of a unit with covariates `z`.

    `z` is one row of the data's covariates, or None if it has none. `params` is any pytree, and is
    where the search starts; its numbers and float arrays are estimated, and come back as
    `fit.parameters`. The search is local. Pass `solver=solvers.Gradient(optimizer, batch_size=...)`
    for any optax optimiser and for minibatches.

    >>> import ebjax as eb
    >>> family = eb.families.Custom(lambda loc, z: eb.dist.Normal(loc, 1.0), 0.0)
    >>> print(eb.fit(eb.NormalData([1, 2, 6]), family).parameters.round(3))
    3.0
    """

    _static = ("make_prior",)
    make_prior: Callable[[Tree, Array], Distribution]
    params: Tree

    def __init__(self, make_prior: Callable[[Tree, Array], Distribution], params: Tree) -> None:
        if not callable(make_prior):
            raise ValueError(f"make_prior must be a function, not {type(make_prior).__name__}")
        super().__init__(make_prior=make_prior, params=params)

    def _shown(self) -> dict[str, Any]:
        return {
            "make_prior": getattr(self.make_prior, "__name__", "<function>"),
            "params": self.params,
        }

    def _covariates(self, data: Data) -> tuple[int, ...]:
        return all_covariates(data)

    def _estimate(self, data: Data, init: Any, tol: Array, solver: Any) -> Estimate:
        start = _trainable(self.params if init is None else init)
        if jax.tree.map(jnp.shape, start) != jax.tree.map(jnp.shape, _trainable(self.params)):
            raise ValueError("init must be an earlier fit of this family, or be shaped like params")

        covariates = None if data.covariates is None else np.zeros(data.covariates.shape[1:])
        closure = traced_prior(self.make_prior, self.params, covariates)
        found = _Traced._unchecked(closure, start)._estimate(data, None, tol, solver)
        return found._replace(parameters=with_untrained(found.parameters, self.params))


def with_untrained(trained: Tree, params: Tree) -> Tree:
    """`trained` has None for the leaves that a fit holds fixed, which `params` supplies."""
    if params is None:
        return trained
    return jax.tree.map(lambda old, new: old if new is None else new, params, trained)


def traced_prior(make_prior: Callable[..., Any], params: Tree, covariates: Array) -> Closure:
    """`make_prior` as a function of the estimated leaves and of one unit's covariates."""

    def checked(trained: Tree, covariates: Array) -> Distribution:
        prior = make_prior(with_untrained(trained, params), covariates)
        if not isinstance(prior, Distribution) or prior._units() is not None:
            raise ValueError(
                f"make_prior must return one distribution from ebjax.dist, not {prior!r}"
            )
        return prior

    examples = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, np.float64), (_trainable(params), covariates)
    )
    return Closure("make_prior", checked, *examples, identity=make_prior)


def _trainable(params: Tree) -> Tree:
    """With None for leaves that are not estimated."""

    def convert(path: Any, leaf: Any) -> Array | None:
        number = isinstance(leaf, numbers.Real) and not isinstance(leaf, bool)
        array = isinstance(leaf, np.ndarray | jax.Array) and jnp.issubdtype(
            leaf.dtype, jnp.floating
        )
        return as_array(f"params{jax.tree_util.keystr(path)}", leaf) if number or array else None

    return jax.tree.map_with_path(convert, params)


class _CustomRule(Rule):
    make_prior: Closure
    params: Tree

    def __call__(self, covariates: Array) -> Distribution:
        if covariates is not None and covariates.ndim > 1:
            with running(eagerly=False):
                priors = jax.vmap(self)(covariates)
            return fetch(priors)
        return self.make_prior(self.params, covariates)


class Unravelling(Record):
    """Between a pytree shaped like `example` and one vector."""

    example: Tree

    def __call__(self, vector: Array) -> Tree:
        leaves, structure = jax.tree.flatten(self.example)
        ends = itertools.pairwise([0, *itertools.accumulate(math.prod(a.shape) for a in leaves)])
        parts = (vector[a:b].reshape(leaf.shape) for leaf, (a, b) in zip(leaves, ends, strict=True))
        return jax.tree.unflatten(structure, parts)

    def coordinates(self, tree: Tree) -> Array:
        return xp.concatenate([xp.zeros(0), *(xp.ravel(leaf) for leaf in jax.tree.leaves(tree))])


class _CustomTerms(Marginal):
    """Rows are the data's columns and the covariates or None."""

    make_prior: Closure
    unravel: Unravelling
    frame: Conditional | None

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        columns, weights = self.model._screened(Rows(block.columns[0], block.weights))
        params, covariates = self.unravel(coordinates), block.columns[1]
        if self.frame is not None:
            covariates = jnp.where(weights[:, None] > 0, covariates, self.frame.centre)

        def one(covariates: Array, row: Tree) -> Array:
            prior = self.make_prior(params, covariates)
            law, invalid = prior._law(), prior._is_invalid()
            invalid |= leaves_domain(law, self.model)
            return log_marginal(law, self.model, *row) + jnp.where(invalid, jnp.nan, 0.0)

        return weights, jax.vmap(one)(covariates, columns)[None]

    def results(self, coordinates: Array) -> Tree:
        rule = _CustomRule._unchecked(self.make_prior, self.unravel(coordinates))
        return rule(None) if self.frame is None else self.frame._replace(rule=rule), rule.params


class _Traced(SmoothFamily):
    make_prior: Closure
    start: Tree

    def _initial(self, init: Any) -> Tree:
        return None

    def _terms(
        self, data: Data, rows: Rows, frame: Conditional | None
    ) -> tuple[_CustomTerms, Rows]:
        model, covariates = data._model(), None if frame is None else frame.centre
        law = shapes_of(lambda *args: self.make_prior(*args)._law(), self.start, covariates)
        # A network's layers are about as wide as the root of its size.
        hidden = math.isqrt(sum(leaf.size for leaf in jax.tree.leaves(self.start)))
        fields = self.make_prior, Unravelling._unchecked(self.start), frame
        terms = _CustomTerms._unchecked(model, cost_of(law, model) + hidden, *fields)
        return terms, rows._replace(columns=(rows.columns, data.covariates))

    def _objective(self, data: Data, context: Tree) -> tuple[_CustomTerms, Rows]:
        return self._terms(data, data._rows(), context)

    def _setup(
        self, data: Data, rows: Rows, summary: DataSummary, init: Tree, solver: Solver
    ) -> Setup:
        frame = None
        if data.covariates is not None:
            centre = Spread.of(data.covariates, usable_weights(data._model(), rows)).centre
            frame = Conditional._unchecked(
                None, centre, data.covariate_names, tuple(range(len(centre)))
            )
        terms, rows = self._terms(data, rows, frame)
        objective, start = (
            Objective(terms, rows, summary.total_weight),
            terms.unravel.coordinates(self.start),
        )
        starts = Starts(start[None, None], 0)
        return Setup(terms, frame, objective, Reduced(rows, True), starts, None, [])

    def _search(self, setup: Setup, tol: Array, solver: Solver) -> Maximum:
        terms: Any = setup.terms
        return train(setup.objective, self.start, terms.unravel, tol, solver)

    def _diagnostics(self, setup: Setup, maximum: Maximum, summary: DataSummary) -> Diagnostics:
        size = len(maximum.coordinates)
        status = xp.where(summary.single & (size > 1), Status.SINGLE_UNIT, Status.OK)
        return Diagnostics(maximum.coordinates, xp.ones(size, bool), status=status)

    def _impossible_cause(self) -> str:
        return "gets a prior from make_prior that is invalid, or that does not suit its model"
