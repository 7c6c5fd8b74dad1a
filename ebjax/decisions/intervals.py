"""Intervals that allow for the prior having been estimated.

On the scale where a unit's likelihood is about normal, the fitted prior is taken to be off by a
normal error of sd h. That moves the posterior a share h² / (h² + se²) of the way to the unit's own
estimate and standard error. Only the posterior's mean and sd enter, so any prior will do.

h² falls with the number of fitted units expected within the width of this unit's likelihood, which
is all that the fit knew about G there. So an outlier, or a unit alone on its atom, gets its
unshrunk interval. A floor on h² covers what no number of units reveals: detail finer than the
noise, and a family of the wrong shape.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.gaussian import normal_tails
from .._numerics.pytree import Array, Tree
from .._numerics.special import exp, root
from ..data import MultivariateNormalData
from ..data.base import Data, ScaledData
from ..data.peak import likelihood_peak
from ..dist.base import moments
from ..dist.law import Law
from ..dist.vector import ByCoordinate
from ..posterior.bayes import FromUnit
from ..posterior.update import Unit

# With n units nearby and p parameters, (h / noise)² = _FLOOR + _BY_ROOT / √n + _BY_PARAMETER·p / n.
# They are set to cover in the simulations of benchmarks/decisions.py, at scales from 0.5 to 4.
_FLOOR, _BY_ROOT, _BY_PARAMETER = 0.14, 1.5, 2.0
_WEIGHTS_COUNT_AS = 8
_BY_COORDINATE = ByCoordinate(moments)


class Evidence(NamedTuple):
    """What a fit rests on."""

    units: Array
    noise: Array
    parameters: Array
    roughness: Array  # how far the posterior variance errs low, where it matters most


def evidence_of(fit: Any) -> Evidence:
    # Parameters that vary by unit were given, and do not count.
    given = (fit.prior._units(),)
    count = sum(np.size(a) for a in jax.tree.leaves(fit.parameters) if np.shape(a) != given)
    cores: list[Any] = []
    fit.prior._with_core(cores.append)
    rough = bool(cores) and np.shape(getattr(cores[0], "weights", ()))[-1:] > (2,)
    return Evidence(
        fit.units,
        fit.noise,
        float(max(count + _WEIGHTS_COUNT_AS * rough, 2)),
        0.5 if rough else 0.15,
    )


def _doubt(rarity: Array, fit: Evidence) -> Array:
    """(h / noise)² without its floor. `rarity` is the log of N / n."""
    scarcity = exp(jnp.where(rarity < 200, rarity, 200.0)) / fit.units
    return _BY_ROOT * root(scarcity) + _BY_PARAMETER * fit.parameters * scarcity


def _widened(
    mean: Array,
    sd: Array,
    estimate: Array,
    precision: Array,
    noise: Array,
    roughness: Array,
    doubt: Array,
    floor: float,
) -> tuple[Array, Array]:
    """The centre and sd of θ once h is allowed for. `precision` is 1 / se."""
    kept = jnp.where(sd * precision < 1, (sd * precision) ** 2, 1.0)
    doubt = doubt + floor * (1 - kept)
    odds = doubt * (noise * precision) ** 2
    added = noise * root(doubt / (1 + odds) * (1 - kept + roughness * kept / (1 + odds)))
    return mean + odds / (1 + odds) * (estimate - mean), jnp.hypot(sd, added)


class _Normal(NamedTuple):
    """A unit's θ on the model's scale."""

    centre: Array
    sd: Array
    ends: list[Array]


def _approximate(
    unit: Unit,
    prior: Law,
    model: Data,
    row: Tree,
    informative: Array,
    z: Array,
    fit: Evidence,
    floor: float,
) -> _Normal:
    centre, sd = moments(unit.posterior, None, None)
    if isinstance(model, ScaledData):
        estimate, width = model._unshrunk(z, *row)
        centre, sd = model._moments_on_scale(centre, sd)
        peak, ends = model._log_peak(*row), [model._to_scale(jnp.asarray(e)) for e in model._domain]
        noise = jnp.where(fit.noise > 0, fit.noise, width)
    else:
        ends = _possible(model, prior, row)
        estimate, width = likelihood_peak(model, ends, *row)
        peak, noise = model._log_kernel(estimate, *row), width
    usable = informative & (width > 0) & jnp.isfinite(estimate)
    exact = informative & (width == 0)
    # A posterior without moments is as wide as the likelihood.
    known = jnp.isfinite(centre) & jnp.isfinite(sd)
    centre, sd = jnp.where(known, centre, estimate), jnp.where(known, sd, width)

    doubt = _doubt(jnp.where(usable, peak - unit.log_marginal, 0.0), fit)
    precision = usable / jnp.where(usable, width, 1.0)
    centre, sd = _widened(
        centre,
        sd,
        jnp.where(usable, estimate, centre),
        precision,
        noise,
        fit.roughness,
        doubt,
        floor,
    )
    sd = jnp.where(exact, 0.0, jnp.where(known | usable, sd, jnp.inf))
    return _Normal(jnp.where(exact, estimate, centre), sd, ends)


def _approximate_vector(
    unit: Unit, model: Any, row: Tree, informative: Array, fit: Evidence
) -> _Normal:
    """Each coordinate on its own. One that was not observed has the posterior's sd as its noise."""
    (mean, sd), errors = _BY_COORDINATE(unit.posterior, None, None), model._errors(*row)
    usable = informative & (errors < jnp.inf)
    doubt = _doubt(jnp.where(informative, model._log_peak(*row) - unit.log_marginal, 0.0), fit)
    estimate, noise = jnp.where(usable, row[0], mean), jnp.where(usable, errors, sd)
    precision = usable / jnp.where(usable, errors, 1.0)
    return _Normal(
        *_widened(mean, sd, estimate, precision, noise, fit.roughness, doubt, _FLOOR),
        [-jnp.inf, jnp.inf],
    )


def _interval(
    unit: Unit, prior: Law, model: Data, row: Tree, informative: Array, level: Array, shared: Tree
) -> tuple[Array, ...]:
    # One level for all units is inverted once.
    fit, level = shared[0], shared[1] if level is None else level
    z = math.sqrt(2) * jax.lax.erf_inv(jnp.where(level < 1, level, 0.5))
    if vector := isinstance(model, MultivariateNormalData):
        centre, sd, ends = _approximate_vector(unit, model, row, informative, fit)
    else:
        centre, sd, ends = _approximate(unit, prior, model, row, informative, z, fit, _FLOOR)
    reach = jnp.where(level < 1, z * sd, jnp.inf)
    lower, upper = (jnp.clip(centre + side * reach, *ends) for side in (-1, 1))
    if isinstance(model, ScaledData):
        lower, upper = model._from_scale(lower), model._from_scale(upper)
    undefined = jnp.where((level >= 0) & (level <= 1), 0.0, jnp.nan)
    mean, sd = (_BY_COORDINATE if vector else moments)(unit.posterior, None, None)
    return mean, sd, lower + undefined, upper + undefined


def _masses(
    unit: Unit, prior: Law, model: Data, row: Tree, informative: Array, _: None, shared: Tree
) -> Tree:
    fit, thresholds = shared
    centre, sd = _approximate(unit, prior, model, row, informative, jnp.full((), 2.0), fit, 0.0)[:2]
    marks = model._to_scale(thresholds) if isinstance(model, ScaledData) else thresholds
    least = jax.vmap(normal_tails)((marks - centre) / jnp.maximum(sd, 1e-300))
    below, above = jax.vmap(unit.posterior._tails)(thresholds)
    at = jax.vmap(unit.posterior._mass_at)(thresholds)
    return jnp.maximum(below, least[0]), jnp.maximum(above + at, least[1]), at, unit.log_marginal


def _possible(model: Data, prior: Law, row: Tree) -> list[Array]:
    """The range of θ for a model that does not state it: all but where the likelihood is NaN."""
    low, high = jax.lax.stop_gradient(prior._support())
    ends = []
    for held, side, natural in (low, -1, 0.0), (high, 1, 1.0):
        edge = jnp.where(side * held <= side * natural, natural, held)
        beyond = model._log_kernel(edge + side * (1e-6 + 1e-6 * jnp.abs(edge)), *row)
        ends.append(jnp.where(jnp.isnan(beyond), edge, side * jnp.inf))
    return ends


# The posterior's mean and sd, then the interval's ends.
WIDENED = FromUnit(_interval)
# For each threshold t: P(θ <= t) and P(θ >= t), each raised for the prior's sampling error, and
# P(θ = t). Then the log marginal density.
WIDENED_TAILS = FromUnit(_masses)
