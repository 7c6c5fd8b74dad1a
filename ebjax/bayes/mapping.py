"""The map of Bayes' rule over all units."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, raise_first
from .._numerics.backend import constant, is_eager, where, xp
from .._numerics.broadcasting import over_units
from .._numerics.columns import derived
from .._numerics.executor import MOST_ELEMENTS, runs_on_host
from .._numerics.pytree import Array, Tree
from .._numerics.staging import compiled, fetch, round_up, with_capacity
from .._passes.units import MANY_ROWS, Rows, fold_units, map_units, take_units
from .._special.roughness import Integrand, rough_points
from .._special.trapezoid import FixedRules
from ..data.base import Data, ScaledData
from ..data.maximum_likelihood import lies_beyond, maximum_likelihood
from ..dist import Conditional, Discrete, Distribution, Mixture, PointMass
from ..dist.base import LawSummary
from ..dist.law import Law, covers_the_line
from ..dist.mixture_law import groups_of
from .update import QUADRATURE_WIDTH, has_closed_form, is_portable, log_marginal, update

T = TypeVar("T")

# Under jit, trimming the prior means compiling twice, which fewer units do not repay.
_MANY_TRACED_UNITS = 2**13
_ADAPTIVE_NODES, _NODES_AT_ONCE = 2**11, 8
# Under XLA a block's quantile searches all wait for its slowest, so a mixture gets small blocks.
SEARCH_WIDTH = 128


def _sorted_if_discrete(prior: Distribution) -> Distribution:
    if isinstance(prior, PointMass):
        return Discrete._unchecked(prior.loc[..., None], xp.ones(1))
    if not isinstance(prior, Discrete):
        return prior
    order = xp.argsort(prior.atoms, axis=-1)
    if order.ndim == 1:
        return Discrete._unchecked(prior.atoms[order], prior.weights[..., order])
    pair = xp.broadcast_arrays(prior.atoms, prior.weights)
    return Discrete._unchecked(*(xp.take_along_axis(a, order, axis=1) for a in pair))


@jax.custom_jvp
def _atoms_that_matter(weights: Array) -> Array:
    return (weights != 0).sum(dtype=float)


@_atoms_that_matter.defjvp
def _all_atoms_matter(primals: tuple[Array], _: tuple[Array]) -> tuple[Array, Array]:
    """A zero weight has a derivative too."""
    return jnp.full((), primals[0].size, float), jnp.zeros(())


def _likely_support(width: int) -> int:
    """A traced capacity that usually holds the positive weights among `width`."""
    return 12 if width <= 32 else 20 if width <= 64 else 64


def core_of(prior: Distribution) -> Any:
    """The distribution that all units share, up to shift and scale; or None."""
    cores: list[Any] = []
    prior._with_core(cores.append)
    return cores[0] if cores else None


def _on_support(
    whole: Distribution,
    units: int,
    run: Callable[[Distribution], T],
    fitted: bool,
    on_host: bool = False,
) -> T:
    """`run` on the prior without most of the atoms or components that have no mass.

    A run that is `on_host` compiles nothing, and so can have any number of them.
    """
    prior = core_of(whole)
    discrete = isinstance(prior, Discrete)
    stacked = discrete or (isinstance(prior, Mixture) and not isinstance(prior.components, tuple))
    if prior is None or not stacked or prior._units() is not None:
        return run(whole)

    def trimmed(size: int) -> T:
        kept = xp.sort(xp.argsort(prior.weights == 0, stable=True)[:size])
        core = jax.tree.map(lambda leaf: leaf[kept] if leaf.ndim else leaf, prior)
        return run(whole._with_core(lambda _: core))

    if is_eager():
        held = int(np.count_nonzero(prior.weights))
        if on_host:
            return trimmed(max(held, 1))
        # A large pass is worth compiling for nearly its exact width.
        return trimmed(
            round_up(held, 32 if discrete else 8) if units < MANY_ROWS else held + -held % 4
        )
    if units < _MANY_TRACED_UNITS:
        return run(whole)
    # Weights that a fit left at 0 stay there as its inputs move.
    needed = _atoms_that_matter(constant(prior.weights) if fitted else prior.weights)
    return with_capacity(
        needed,
        _likely_support(len(prior.weights)),
        len(prior.weights),
        trimmed,
    )


def _unsuitable_atoms(prior: Discrete, model: Data) -> Check:
    check = model._unsuitable(prior.atoms, "prior")
    return check._replace(failed=check.failed & (prior.weights > 0))


def leaves_domain(law: Law, model: Data) -> Array:
    if isinstance(law, Discrete):
        return _unsuitable_atoms(law, model).failed.any(axis=0)
    low, high = law._support()
    return (low < model._domain[0]) | (high > model._domain[1])


def cost_of(law: Law, model: Data, nodes: int = QUADRATURE_WIDTH) -> int:
    """About how many values one unit's update holds. `law` may be abstract."""
    if isinstance(law, Discrete):
        return law.atoms.shape[0]
    return sum(
        group.size * (1 if has_closed_form(model, type(group.components)) else nodes)
        for group in groups_of(law)
    )


def _tiers(law: Law, model: Data, shared: Tree) -> Iterator[tuple[bool, Tree]]:
    """Passes of rising cost, as whether to guard the update and the summary's shared argument.

    Each serves most units, and shows which need the next.
    """
    integrating = is_eager() and isinstance(shared, Integrand)
    if isinstance(law, Discrete):
        guarded = not (is_eager() and isinstance(model, ScaledData))
        if integrating or not guarded:
            yield guarded, FixedRules._unchecked(shared, None) if integrating else shared
    elif integrating:
        kinds = [type(group.components) for group in groups_of(law)]
        if all(has_closed_form(model, kind) for kind in kinds):
            if all(map(covers_the_line, kinds)) and not shared.probes.size:
                yield True, FixedRules._unchecked(shared, None)
            if (breaks := rough_points(shared)) is not None:
                yield True, FixedRules._unchecked(shared, breaks)
    yield True, shared


class Summaries(NamedTuple):
    values: Tree
    faults: Array  # the sum of the flags below

    def flagged(self, flags: int) -> Array:
        return self.faults & flags > 0


INVALID, UNSUITABLE, IMPOSSIBLE, FAR = 1, 2, 4, 8


@dataclass(frozen=True)
class FromMarginal:
    """The posterior mean as `rule(log_marginal, model, *row)`."""

    rule: Callable[..., Array]
    portable = True


@dataclass(frozen=True)
class FromUnit:
    """`rule(unit, prior, model, row, informative, own argument, shared argument)`."""

    rule: Callable[..., Tree]
    portable = True


Summary = LawSummary | FromMarginal | FromUnit | None


@dataclass(frozen=True)
class _Kernel:
    summary: Summary
    guarded: bool
    checked: bool  # whether the input is already known to be valid
    portable: bool

    def __call__(self, shared: Tree, block: Rows) -> Summaries:
        model, common, argument = shared
        rows, varying, own = block.columns
        columns, usable = model._screened(Rows(rows.columns, xp.ones(block.size)))
        invalid = model._invalid(rows, fitting=False)
        if not self.guarded:  # A row that cannot be fitted has an unbounded kernel.
            invalid = invalid | model._invalid(Rows(columns, usable), fitting=True)
        presorted = isinstance(common, Discrete)
        if not self.checked:
            # A failed fit's NaN must not reach shared data through a cotangent of 0.
            failed = [xp.isnan(leaf).any() for leaf in jax.tree.leaves(common)]
            invalid = invalid | xp.asarray([False, *failed]).any()
            common = jax.tree.map(lambda leaf: where(xp.isnan(leaf), 0.5, leaf), common)
        common, varying = _for_block(common, varying)

        def one(shared: Tree, row: Tree, informative: Array, invalid: Array, *rest: Tree) -> Tree:
            (common, argument), (varying, own) = shared, rest
            prior = _prior_of(common, varying)
            invalid = invalid if self.checked else invalid | prior._is_invalid()
            law = prior if presorted else prior._law_for(model, row, informative)
            assert isinstance(law, Law)
            unit = update(law, model, row, informative, guarded=self.guarded)
            far = unit.far if isinstance(model, ScaledData) else _far(law, model, row) & informative
            faults = INVALID * invalid + IMPOSSIBLE * unit.impossible + FAR * far
            faults = faults + UNSUITABLE * leaves_domain(law, model)
            if isinstance(self.summary, FromMarginal):
                value = self.summary.rule(partial(log_marginal, law, model), model, *row)
                value = where(informative, value, law._moments()[0])
            elif isinstance(self.summary, FromUnit):
                value = self.summary.rule(unit, prior, model, row, informative, own, argument)
            else:
                value = (
                    self.summary(unit.posterior, own, argument)
                    if self.summary
                    else unit.log_marginal
                )
            return Summaries(value, xp.asarray(faults).astype(xp.int8))

        return over_units(one, (common, argument), columns, usable > 0, invalid, varying, own)


def _far(law: Law, model: Data, row: Tree) -> Array:
    """`Unit.far` for a model whose peak must be searched for."""
    if isinstance(law, Discrete):
        return lies_beyond(model, law.atoms, law.weights > 0, 0.0, *row)
    low, high = law._support()
    nearest = maximum_likelihood(model, (low, high), *row)[0]
    beyond = lies_beyond(model, nearest[None], xp.ones(1, bool), 0.0, *row)
    return beyond & ((low > -xp.inf) | (high < xp.inf))


def _prior_of(common: Distribution, varying: list[Array]) -> Distribution:
    return common._given(*varying) if isinstance(common, Conditional) else common._joined(varying)


def _for_block(common: Distribution, varying: list[Array]) -> tuple[Distribution, list[Array]]:
    """On NumPy, a rule reads the block's table of covariates at once."""
    tabular = is_eager() and isinstance(common, Conditional)
    return _prior_of(common, varying)._split() if tabular else (common, varying)


def _first_law(common: Distribution, varying: list[Array]) -> Law:
    return _prior_of(common, varying)._law()


_traced_law = compiled(_first_law)


def law_like(prior: Distribution, data: Data) -> Law:
    """A law with the kinds and numbers of components that each unit's has."""
    common, varying = _by_unit(prior, data)
    if runs_on_host(prior):
        laws: list[Law] = []
        common, own = _for_block(common, [np.zeros((1, *leaf.shape[1:])) for leaf in varying])
        over_units(lambda *args: laws.append(_first_law(*args[:2])), common, own, np.ones(1))
        return laws[0]
    if isinstance(prior, Law) and not varying:
        return prior
    shapes = [jax.ShapeDtypeStruct(leaf.shape[1:], float) for leaf in varying]
    return _traced_law.eval_shape(common, shapes)


def _by_unit(prior: Distribution, data: Data) -> tuple[Distribution, list[Array]]:
    """The arguments of `_prior_of`, for all units."""
    if isinstance(prior, Conditional):
        return prior, [covariates_for(prior, data)]
    return prior._split()


def covariates_for(prior: Conditional, data: Data) -> Array:
    columns = prior._matched(data.covariates, data.covariate_names)
    in_order = columns == tuple(range(data.covariates.shape[1]))  # type: ignore[union-attr]
    shape = len(data), len(columns)
    return (
        data.covariates
        if in_order
        else derived(lambda a: a[:, list(columns)], shape, data.covariates)
    )


@dataclass(frozen=True)
class _AddMarginals:
    portable: bool

    def __call__(self, shared: Tree, total: Array, block: Rows) -> tuple[Array, None]:
        (model, prior), (columns, covariates) = shared, block.columns
        columns, weights = model._screened(Rows(columns, block.weights))
        common, varying = _for_block(prior, covariates)

        def one(common: Distribution, row: Tree, varying: list[Array]) -> Array:
            return log_marginal(_prior_of(common, varying)._law_for(model, row, True), model, *row)

        logs = over_units(one, common, columns, varying)
        return total + weights @ where(weights > 0, logs, 0.0), None


def _suits_host(summary: Summary, prior: Distribution, data: Data) -> bool:
    model, written = data._model(), summary is None or getattr(summary, "portable", False)
    if not (written and runs_on_host(prior, model)):
        return False
    law = law_like(prior, data)
    groups = () if isinstance(law, Discrete) else groups_of(law)
    portable = all(is_portable(model, type(group.components)) for group in groups)
    return portable and len(data) * cost_of(law, model) <= MOST_ELEMENTS


def total_log_marginal(prior: Distribution, data: Data) -> Array:
    """The log-likelihood of a mixture that has no parameter by unit. It holds nothing of size N."""
    model, rows = data._model(), data._rows()
    covariates = [data.covariates] if isinstance(prior, Conditional) else []
    rows = rows._replace(columns=(rows.columns, covariates))
    step = _AddMarginals(_suits_host(None, prior, data))

    def run(prior: Distribution) -> Array:
        options: Any = {"merge": operator.add, "width": 32, "keep": False, "in_cache": True}
        return fold_units(step, (model, prior), xp.zeros(()), rows, **options)[0]

    return _on_support(prior, len(data), run, True, step.portable)


def _put(index: np.ndarray, whole: np.ndarray, part: np.ndarray) -> np.ndarray:
    whole[index] = part
    return whole


def for_each_unit(
    summary: Summary,
    prior: Distribution,
    data: Data,
    own: Any = None,
    shared: Any = None,
    width: int = 0,
    fitted: bool = False,
    search: bool = False,
) -> Summaries:
    """`summary` of each unit's posterior, or else its log marginal density.

    `width` counts the summary's intermediates beyond the components, and `search` says that it
    finds a mixture's quantiles.
    """
    prior, model, rows = _sorted_if_discrete(fetch(prior)), data._model(), data._rows()
    discrete = isinstance(prior, Discrete)
    if is_eager():
        raise_first(prior._checks(), "atom" if discrete else "entry")
        if isinstance(prior, Discrete):
            raise_first([_unsuitable_atoms(prior, model)], "atom")

    on_host = _suits_host(summary, prior, data)

    def run(prior: Distribution) -> Summaries:
        conditional = isinstance(prior, Conditional)
        (common, varying), law = _by_unit(prior, data), law_like(prior, data)
        every = Rows((rows, varying, own), xp.broadcast_to(1.0, len(data)))
        found: Any = None
        index = None
        for guarded, argument in _tiers(law, model, shared):
            fixed, cost = isinstance(argument, FixedRules), width + cost_of(law, model)
            if on_host:  # Finished rows leave a search, and a rule's nodes come a few at a time.
                cost = width + cost_of(law, model, _NODES_AT_ONCE)
            elif search:
                cost += SEARCH_WIDTH
            if isinstance(argument, FixedRules | Integrand) and not discrete:
                cost *= argument.nodes if isinstance(argument, FixedRules) else _ADAPTIVE_NODES
            part = map_units(
                _Kernel(summary, guarded, is_eager() and not conditional, on_host),
                (model, common, argument),
                every if index is None else take_units(every, index),
                cost,
                plain=discrete,
            )
            found = part if index is None else jax.tree.map(partial(_put, index), found, part)
            if guarded and not fixed:
                break
            left = (part.faults > 0) & (not guarded)
            if fixed:
                left |= ~(abs(part.values) < np.inf).all(axis=tuple(range(1, part.values.ndim)))
            if not left.any():
                break
            if not isinstance(left, jax.Array):  # Rows on a device all go through again.
                index = np.flatnonzero(left) if index is None else index[left]
        return found

    summaries = _on_support(prior, len(data), run, fitted, on_host)
    if is_eager() and summaries.flagged(UNSUITABLE).any():
        raise ValueError(f"prior: {model._outside_domain(type(prior).__name__)}")
    if is_eager() and summaries.flagged(INVALID).any():
        raise_first(
            [
                Check(
                    fetch(summaries.flagged(INVALID)),
                    "data",
                    "gets an invalid prior from its covariates",
                )
            ]
        )
    return summaries
