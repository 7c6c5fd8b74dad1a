"""Bayes' rule for one unit, and its map over all units."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, raise_first
from .._numerics.pytree import Array, Tree
from .._numerics.special import exp
from .._numerics.staging import fetch, is_eager, namespace, round_up, with_capacity
from .._numerics.units import MANY_ROWS, Rows, map_units
from ..data.base import FAR_LOG_KERNEL, Data, ScaledData
from ..dist import Discrete, PointMass

T = TypeVar("T")
Prior = Discrete | PointMass

# Under jit, trimming the prior means compiling twice, which fewer units do not repay.
_MANY_TRACED_UNITS = 2**13


class Unit(NamedTuple):
    posterior: Discrete
    log_marginal: Array
    far: Array  # whether the unit is about 10 standard errors or more from the prior's mass
    impossible: Array


def _guarded_likelihood(
    prior: Discrete, model: Data, row: tuple[Array, ...], informative: Array
) -> tuple[Array, Array]:
    """The kernel at each atom over its largest value on the support, and that value's log."""
    held = prior.weights > 0
    ends = (
        prior.atoms.min(where=held, initial=jnp.inf),
        prior.atoms.max(where=held, initial=-jnp.inf),
    )
    hull = jax.lax.stop_gradient(jnp.stack(ends))
    kernel, offset = jax.vmap(
        lambda theta: model._log_kernel_parts(theta, hull, *row), out_axes=(0, None)
    )(prior.atoms)
    # The likelihood may be undefined where the prior has no mass.
    kernel = jnp.where(informative, jnp.where(jnp.isnan(kernel) & ~held, -jnp.inf, kernel), 0.0)
    shift = jax.lax.stop_gradient(kernel.max(where=held, initial=-jnp.inf))
    # Rounding can leave a residue between huge equal numbers, which the comparison cannot.
    excess = jnp.where(
        (kernel == shift) & (shift < -1e12) & (shift > -jnp.inf), 0.0, kernel - shift
    )
    return exp(jnp.where(excess > 700, 700.0, excess)), shift + offset


def update(
    prior: Discrete, model: Data, row: tuple[Array, ...], informative: Array, *, guarded: bool
) -> Unit:
    """The posterior of one unit, which is the prior if the unit is not `informative`.

    Unless `guarded`, the result is faster, has no derivative, and holds only for possible units
    that are not `far`.
    """
    if guarded:
        # Weights stay out of the logarithm, which keeps the derivative at a zero weight.
        likelihood, shift = _guarded_likelihood(prior, model, row, informative)
        joint = prior.weights * likelihood
    else:
        kernel = jnp.where(informative, model._log_kernels(prior.atoms, *row), 0.0)
        joint, shift = exp(kernel + jnp.log(prior.weights)), 0.0
    posterior = Discrete._unchecked(prior.atoms, joint)
    density = posterior._total()
    log_kernel = jnp.where(
        jnp.isnan(density) & (shift == -jnp.inf), shift, jnp.log(density) + shift
    )
    return Unit(
        posterior,
        jnp.where(informative, log_kernel + model._log_peak(*row), 0.0),
        informative & (log_kernel < FAR_LOG_KERNEL) & isinstance(model, ScaledData),
        ~(density > 0),
    )


def _sorted_discrete(prior: Prior) -> Discrete:
    xp = namespace()
    prior = fetch(prior)
    if isinstance(prior, PointMass):
        return Discrete._unchecked(prior.loc[..., None], xp.ones(1))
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


def _on_support(prior: Discrete, units: int, run: Callable[[Discrete], T]) -> T:
    """`run` on the prior without most of the atoms that have no mass."""
    xp, width = namespace(), prior.atoms.shape[-1]
    if prior._per_unit() or not (is_eager() or units >= _MANY_TRACED_UNITS):
        return run(prior)

    def trimmed(size: int) -> T:
        kept = xp.sort(xp.argsort(prior.weights == 0, stable=True)[:size])
        return run(Discrete._unchecked(prior.atoms[kept], prior.weights[kept]))

    if not is_eager():
        return with_capacity(_atoms_that_matter(prior.weights), 96, width, trimmed)
    held = int(np.count_nonzero(prior.weights))
    # A large pass is worth compiling for nearly its exact width.
    return trimmed(round_up(held, 32) if units < MANY_ROWS else held + -held % 4)


def _faults(prior: Discrete, model: Data) -> list[Check]:
    unsuitable = model._unsuitable(prior.atoms, "prior")
    return [*prior._checks(), unsuitable._replace(failed=unsuitable.failed & (prior.weights > 0))]


# summary(unit, shared arguments, the unit's own arguments) -> arrays
Summary = Callable[[Unit, Tree, Tree], Tree]


@dataclass(frozen=True)
class _Kernel:
    summary: Summary
    guarded: bool
    checked: bool  # whether the input is already known to be valid

    def __call__(self, shared: Tree, block: Rows) -> Tree:
        model, common, arguments = shared
        rows, varying, own = block.columns
        # Frequencies do not enter a posterior, but a missing one marks an omitted row.
        columns, usable = model._screened(Rows(rows.columns, 1.0 * ~jnp.isnan(rows.weights)))

        def one(row: Tree, informative: Array, invalid: Array, varying: Tree, own: Tree) -> Tree:
            prior = common._replace(**varying)
            for check in () if self.checked else _faults(prior, model):
                invalid |= check.failed.any()
            unit = update(prior, model, row, informative, guarded=self.guarded)
            return self.summary(unit, arguments, own), invalid, invalid | unit.impossible, unit.far

        invalid = model._invalid(rows, fitting=False)
        if not self.guarded:  # A row that cannot be fitted has an unbounded kernel.
            invalid |= model._invalid(Rows(columns, usable), fitting=True)
        return jax.vmap(one)(columns, usable > 0, invalid, varying, own)


class Summaries(NamedTuple):
    values: Tree
    invalid: Array
    undefined: Array  # invalid, or impossible under the prior
    far: Array


def for_each_unit(
    summary: Summary,
    prior: Prior,
    data: Data,
    shared: Any = None,
    own: Any = None,
    width: int = 0,
) -> Summaries:
    """`summary` of each unit's posterior. `width` counts its intermediates beyond the atoms."""
    discrete, model, rows = _sorted_discrete(prior), data._model(), data._rows()
    if is_eager():
        raise_first(_faults(discrete, model), "atom")
    varying = discrete._per_unit()
    every = Rows((rows, varying, own), namespace().broadcast_to(1.0, len(data)))

    def run(prior: Discrete, *, guarded: bool) -> Summaries:
        kernel = _Kernel(summary, guarded, checked=is_eager())
        context = model, prior._replace(**dict.fromkeys(varying)), shared
        return Summaries(*map_units(kernel, context, every, width + prior.atoms.shape[-1]))

    if is_eager() and isinstance(model, ScaledData):
        quick = _on_support(discrete, len(data), partial(run, guarded=False))
        if not (quick.undefined.any() or quick.far.any()):
            return quick
    return _on_support(discrete, len(data), partial(run, guarded=True))
