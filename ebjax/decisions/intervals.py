"""Intervals that allow for the prior having been estimated.

On the scale where a unit's likelihood is about normal, the fitted prior is taken to be off by a
normal error of sd h. Adding h² to a normal prior's variance changes the posterior's mean and
variance in a way that needs only those two moments, and the same change serves any prior.

h² falls with the number of fitted units expected within the width of this unit's likelihood, which
is all that the fit knew about G there. So an outlier, or a unit alone on its atom, gets its unshrunk
interval. A floor on h² covers what no number of units reveals: detail finer than the noise, and a
family of the wrong shape.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.pytree import Array, Tree
from .._numerics.special import exp, root
from ..data.base import Data, ScaledData
from ..data.peak import likelihood_peak
from ..dist.base import moments
from ..dist.law import Law
from ..posterior.bayes import FromUnit
from ..posterior.update import Unit

# With n units nearby and p parameters, (h / noise)² is _FLOOR + _BY_ROOT / √n + _BY_PARAMETER · p / n.
# The values are the smallest that cover in benchmarks/decisions.py, at scales 0.5 to 4.
_FLOOR, _BY_ROOT, _BY_PARAMETER = 0.16, 1.5, 2.0


class Evidence(NamedTuple):
    """What a fit rests on."""

    units: Array
    noise: Array
    parameters: Array


def _widened(
    mean: Array, sd: Array, estimate: Array, precision: Array, doubt: Array
) -> tuple[Array, Array]:
    """The posterior's mean and sd with `doubt`² more prior variance. `precision` is 1 / se."""
    shrinkage = 1 - (sd * precision) ** 2
    shrinkage = jnp.where(shrinkage > 0, shrinkage, 0.0)
    odds = shrinkage * (doubt * precision) ** 2
    added = doubt * shrinkage / jnp.sqrt(1 + odds)
    return mean + odds / (1 + odds) * (estimate - mean), jnp.hypot(sd, added)


def _rule(
    unit: Unit, prior: Law, model: Data, row: Tree, informative: Array, level: Array, fit: Evidence
) -> tuple[Array, ...]:
    z = math.sqrt(2) * jax.lax.erf_inv(jnp.where(level < 1, level, 0.5))
    mean, sd = moments(unit.posterior, None, None)
    if isinstance(model, ScaledData):
        estimate, width = model._unshrunk(z, *row)
        (centre, spread), noise = model._moments_on_scale(mean, sd), fit.noise
        peak, ends = model._log_peak(*row), [model._to_scale(jnp.asarray(e)) for e in model._domain]
        # A fit to CustomData has no noise on this scale.
        noise = jnp.where(noise > 0, noise, width)
    else:
        ends = _possible(model, prior, row)
        estimate, width = likelihood_peak(model, ends, *row)
        peak, centre, spread = model._log_kernel(estimate, *row), mean, sd
        noise = width
    usable = informative & (width > 0) & jnp.isfinite(estimate)
    exact = informative & (width == 0)
    # A posterior without moments is no narrower than the likelihood.
    known = jnp.isfinite(centre) & jnp.isfinite(spread)
    centre, spread = jnp.where(known, centre, estimate), jnp.where(known, spread, width)

    rarity = jnp.where(usable, peak - unit.log_marginal, 0.0)
    scarcity = exp(jnp.where(rarity < 200, rarity, 200.0)) / fit.units
    doubt = _FLOOR + _BY_ROOT * root(scarcity) + _BY_PARAMETER * fit.parameters * scarcity
    precision = usable / jnp.where(usable, width, 1.0)
    centre, spread = _widened(
        centre, spread, jnp.where(usable, estimate, centre), precision, noise * jnp.sqrt(doubt)
    )
    centre, reach = jnp.where(exact, estimate, centre), jnp.where(exact, 0.0, z * spread)
    reach = jnp.where((level < 1) & (known | usable), reach, jnp.inf)
    lower, upper = (jnp.clip(centre + side * reach, *ends) for side in (-1, 1))
    if isinstance(model, ScaledData):
        lower, upper = model._from_scale(lower), model._from_scale(upper)
    undefined = jnp.where((level >= 0) & (level <= 1), 0.0, jnp.nan)
    return mean, sd, lower + undefined, upper + undefined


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
WIDENED = FromUnit(_rule)
