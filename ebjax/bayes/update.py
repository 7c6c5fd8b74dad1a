"""Bayes' rule for one unit: the table of closed-form pairs, and mixtures on top of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .._numerics.backend import constant, where, xp
from .._numerics.broadcasting import dot, may_hold, over_components
from .._numerics.pytree import Array
from .._special.elementary import exp, log
from ..data.base import FAR_LOG_KERNEL, Data, ScaledData
from ..data.variance import VarianceData
from ..dist import Discrete
from ..dist.law import Atom, Component, Law
from ..dist.mixture_law import Group, MixtureLaw, groups_of
from . import conjugate_pairs, normal_pairs, student_pairs
from .numerical import integrate_pair

_EXACT: dict[Any, Any] = normal_pairs.PAIRS | conjugate_pairs.PAIRS
_PAIRS: dict[Any, Any] = _EXACT | student_pairs.PAIRS
_PORTABLE = frozenset(_PAIRS)
# About how many values any other pair holds for one component.
QUADRATURE_WIDTH = 256
# Under the rounding error of any variance that the posterior can hold, which is at least 1e-150.
_NEAR_ZERO = 1e-200


class Unit(NamedTuple):
    posterior: Law
    log_marginal: Array
    far: Array  # whether a scaled model's unit is about 10 standard errors from the prior's mass
    impossible: Array
    origins: tuple[int, ...] = (0,)  # the prior's group behind each of the posterior's


def register_pair(model: type[Data], component: type[Component], pair: Callable[..., Any]) -> None:
    """Use `pair(component, *row)` in place of quadrature, in every fit and posterior.

    It is a JAX function that returns one row's log marginal density, with all constants, and its
    posterior as a `Component`. It must hold when `component` has collapsed to a point.

    Args:
        model: The class that defines the likelihood.
        component: A class such as `GammaByMean`, which stands for `dist.Gamma`.
        pair: The closed form. One that ebjax already has cannot be replaced.
    """
    if not (isinstance(model, type) and getattr(model, "_likelihood", None) is model):
        raise ValueError(f"model must be the class that defines the likelihood, not {model!r}")
    if not (isinstance(component, type) and issubclass(component, Component)):
        raise ValueError(f"component must be a class like extend.GammaByMean, not {component!r}")
    if (model, component) in _PORTABLE:
        raise ValueError(f"pair: {model.__name__} and {component.__name__} already have one")
    _EXACT[model, component] = _PAIRS[model, component] = pair


def has_closed_form(model: Data, kind: type) -> bool:
    return kind is Atom or (model._likelihood, kind) in _EXACT


def is_portable(model: Data, kind: type) -> bool:
    """Whether the pair runs on NumPy too. Adaptive quadrature does not."""
    return model._portable and (kind is Atom or (model._likelihood, kind) in _PORTABLE)


def _unless_exact(places: Array, model: Data, row: tuple[Array, ...], informative: Array) -> Array:
    """An exact observation is θ itself, wherever the prior has its mass."""
    exact = model._exact(*row)
    return places if exact is False else where(exact & informative, row[0], places)


def component_marginal(component: Component, model: Data, *row: Array) -> Array:
    """The first result of `update_component`."""
    if marginal := normal_pairs.MARGINALS.get((model._likelihood, type(component))):
        return marginal(component, *row)
    return update_component(component, model, *row)[0]


def update_component(component: Component, model: Data, *row: Array) -> tuple[Array, Component]:
    """The log marginal density of an informative row, and its posterior."""
    if isinstance(component, Atom):
        posterior = Atom._unchecked(_unless_exact(component.loc, model, row, True))
        return model._log_kernel(component.loc, *row) + model._log_peak(*row), posterior
    if pair := _PAIRS.get((model._likelihood, type(component))):
        return pair(component, *row)
    return integrate_pair(model, component, *row)


def _shares(groups: tuple[Group, ...], logs: list[Array]) -> tuple[list[Array], Array, Array]:
    """Each group's joint densities over exp(shift); their total; and the shift."""
    pairs = list(zip(groups, logs, strict=True))
    # The likelihood may be undefined where the prior has no mass.
    logs = [where(xp.isnan(own) & (g.weights == 0), -xp.inf, own) for g, own in pairs]
    shift: Array = -xp.inf
    for group, own in zip(groups, logs, strict=True):
        held = where(group.weights > 0, constant(own), -xp.inf)
        shift = xp.maximum(shift, group.max(held))
    shift = where(shift == -xp.inf, 0.0, shift)
    # Weights stay out of the logarithm, which keeps the derivative at a zero weight. Its cap lets
    # second derivatives be finite.
    joint = [
        group.weights * exp(where(own - shift > 300, 300.0, own - shift))
        for group, own in zip(groups, logs, strict=True)
    ]
    return joint, sum(g.sum(part) for g, part in zip(groups, joint, strict=True)), shift


def _update_groups(
    groups: tuple[Group, ...], model: Data, row: tuple[Array, ...]
) -> tuple[Array, list[Group]]:
    updated = [g.each(lambda component: update_component(component, model, *row)) for g in groups]
    joint, total, shift = _shares(groups, [own for own, _ in updated])
    parts = zip(groups, joint, updated, strict=True)
    given = [type(group)(part / total, new) for group, part, (_, new) in parts]
    return log(total) + shift, given


def log_marginal(prior: Law, model: Data, *row: Array) -> Array:
    """The log marginal density of a row that can be fitted."""
    if isinstance(prior, Component):
        return component_marginal(prior, model, *row)
    if isinstance(prior, Discrete):
        likelihood, shift = _guarded_likelihood(prior, model, row, True)
        density = dot(prior.weights, likelihood) / prior._mass_in_all()
        return _shifted_log(density, shift) + model._log_peak(*row)
    groups = groups_of(prior)
    logs = [g.each(lambda component: component_marginal(component, model, *row)) for g in groups]
    _, total, shift = _shares(groups, logs)
    return log(total) + shift


def _unless_uninformative(given: Group, prior: Group, informative: Array) -> list[Group]:
    if not may_hold(xp.logical_not(informative)):
        return [given]
    if len({jax.tree.structure(given), jax.tree.structure(prior)}) == 1:
        return [jax.tree.map(lambda a, b: where(informative, a, b), given, prior)]
    return [
        given._replace(weights=where(informative, given.weights, 0.0)),
        prior._replace(weights=where(informative, 0.0, prior.weights)),
    ]


def update(
    prior: Law, model: Data, row: tuple[Array, ...], informative: Array, *, guarded: bool = True
) -> Unit:
    """The posterior of one unit, which is the prior if the unit is not `informative`.

    Unless `guarded`, the result for a discrete prior is faster, has no derivative, and holds only
    for possible units that are not `far`.
    """
    if isinstance(prior, Discrete):
        return _update_discrete(prior, model, row, informative, guarded=guarded)
    # At s2 = 0 all components' densities are 0 or infinite, and their ratios have a limit.
    zero = row[0] == 0 if model._is(VarianceData) else False
    near = row if zero is False else (where(zero, _NEAR_ZERO, row[0]), *row[1:])
    if isinstance(prior, MixtureLaw):
        groups = prior.groups
        marginal, given = _update_groups(groups, model, near)
    else:
        assert isinstance(prior, Component)
        groups = groups_of(prior)
        marginal, component = update_component(prior, model, *near)
        given = list(groups_of(component))
    parts, origins = zip(
        *(
            (part, index)
            for index, (new, old) in enumerate(zip(given, groups, strict=True))
            for part in _unless_uninformative(new, old, informative)
        ),
        strict=True,
    )
    alone = isinstance(prior, Component) and len(parts) == 1

    low, high = hull = constant(prior._support())
    far, impossible = False, ~(marginal > -xp.inf)
    if isinstance(model, ScaledData):
        estimate = model._from_scale(model._locate(*row)[0])
        kernel = sum(model._log_kernel_parts(xp.clip(estimate, low, high), hull, *row))
        far = ((estimate < low) | (estimate > high)) & (kernel < FAR_LOG_KERNEL)
        if zero is not False:  # A constant sample is no outlier.
            far = far & (row[0] > model._spread(*row)[1] * low)  # type: ignore[index]
        if isinstance(prior, Component) and has_closed_form(model, type(prior)):
            # A conjugate posterior exists even where the marginal density is 0 or underflows.
            impossible = (low == high) & (kernel == -xp.inf)
    if zero is not False:
        marginal = marginal + where(zero & (row[1] != 2), model._log_peak(*row), 0.0)
    inexact = xp.logical_not(model._exact(*row))
    return Unit(
        parts[0].components if alone else MixtureLaw._unchecked(parts),
        where(informative, marginal, 0.0),
        informative & far & inexact,
        informative & impossible & inexact,
        origins,
    )


def _guarded_likelihood(
    prior: Discrete, model: Data, row: tuple[Array, ...], informative: Array
) -> tuple[Array, Array]:
    """The kernel at each atom over its largest value on the support, and that value's log."""
    held, hull = prior.weights > 0, constant(prior._support())
    kernel, offset = over_components(
        lambda theta: model._log_kernel_parts(theta, hull, *row), prior.atoms, out_axes=(0, None)
    )
    # The likelihood may be undefined where the prior has no mass.
    kernel = where(informative, where(xp.isnan(kernel) & ~held, -xp.inf, kernel), 0.0)
    shift = where(held, constant(kernel), -xp.inf).max(axis=0)
    # Rounding can leave a residue between huge equal numbers, which the comparison cannot.
    excess = where((kernel == shift) & (shift < -1e12) & (shift > -xp.inf), 0.0, kernel - shift)
    return exp(where(excess > 700, 700.0, excess)), shift + offset


def _shifted_log(density: Array, shift: Array) -> Array:
    return where(xp.isnan(density) & (shift == -xp.inf), shift, xp.log(density) + shift)


def _update_discrete(
    prior: Discrete, model: Data, row: tuple[Array, ...], informative: Array, *, guarded: bool
) -> Unit:
    if guarded:
        # Weights stay out of the logarithm, which keeps the derivative at a zero weight.
        likelihood, shift = _guarded_likelihood(prior, model, row, informative)
        joint = prior.weights * likelihood
    else:
        kernel = where(informative, model._log_kernels(prior.atoms, *row), 0.0)
        joint, shift = exp(kernel + xp.log(prior.weights)), 0.0
    atoms = _unless_exact(prior.atoms, model, row, informative) if guarded else prior.atoms
    posterior = Discrete._unchecked(atoms, joint)
    density = posterior._total() / prior._mass_in_all()
    log_kernel = _shifted_log(density, shift)
    return Unit(
        posterior,
        where(informative, log_kernel + model._log_peak(*row), 0.0),
        informative & (log_kernel < FAR_LOG_KERNEL) & xp.logical_not(model._exact(*row)),
        ~(density > 0),
    )
