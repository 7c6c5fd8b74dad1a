"""Bayes' rule for one unit, and its map over all units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.arrays import Check, raise_first
from .._numerics.pytree import Array, Tree
from .._numerics.special import exp
from .._numerics.staging import fetch, is_eager, namespace, round_up
from .._numerics.units import Rows, map_units
from ..data.base import FAR_LOG_KERNEL, Data, ScaledData
from ..dist import Discrete, Distribution, PointMass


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
    kernel = jnp.where(informative, kernel, 0.0)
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


def as_discrete(prior: Distribution, units: int) -> Discrete:
    """The prior with sorted atoms and, when eager, without most of those that have no mass."""
    xp = namespace()
    prior = fetch(prior)
    if isinstance(prior, PointMass):
        return Discrete._unchecked(prior.loc[..., None], xp.ones(1))
    assert isinstance(prior, Discrete)
    atoms, weights = prior.atoms, prior.weights
    if atoms.ndim == 2:
        order = xp.argsort(atoms, axis=1)
        pair = xp.broadcast_arrays(atoms, weights)
        return Discrete._unchecked(*(xp.take_along_axis(a, order, axis=1) for a in pair))
    order = xp.argsort(atoms)
    if is_eager() and weights.size:
        held = (weights != 0).reshape(-1, len(atoms)).any(axis=0)[order]
        # A large pass is worth compiling for nearly its exact width.
        size = round_up(held.sum()) if units < 2**18 else held.sum() + -held.sum() % 4
        order = order[np.sort(np.argsort(~held, stable=True)[:size])]
    return Discrete._unchecked(atoms[order], weights[..., order])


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
        return jax.vmap(one)(columns, usable > 0, invalid, varying, own)


class Summaries(NamedTuple):
    values: Tree
    invalid: Array
    undefined: Array  # invalid, or impossible under the prior
    far: Array


def for_each_unit(
    summary: Summary,
    prior: Distribution,
    data: Data,
    shared: Any = None,
    own: Any = None,
    width: int = 0,
) -> Summaries:
    """`summary` of each unit's posterior. `width` counts its intermediates beyond the atoms."""
    prior, model, rows = as_discrete(prior, len(data)), data._model(), data._rows()
    if is_eager():
        raise_first(_faults(prior, model), "atom")
    varying = prior._per_unit()
    common = prior._replace(**dict.fromkeys(varying))
    every = Rows((rows, varying, own), namespace().broadcast_to(1.0, len(data)))
    width += prior.atoms.shape[-1]

    def run(*, guarded: bool) -> Summaries:
        kernel = _Kernel(summary, guarded, checked=is_eager())
        return Summaries(*map_units(kernel, (model, common, shared), every, width))

    if is_eager() and isinstance(model, ScaledData):
        quick = run(guarded=False)
        if not (quick.undefined.any() or quick.far.any()):
            return quick
    return run(guarded=True)
