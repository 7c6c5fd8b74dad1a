"""From a named family's fit to the distribution of a new unit's θ."""

from typing import Any

import jax
import numpy as np

from .. import families
from .._numerics.backend import is_eager, is_traced, xp
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Tree
from .._numerics.staging import fetch
from ..bayes.mapping import _on_support, core_of
from ..data import MultivariateNormalData
from ..data.base import Data, ScaledData
from ..dist import Coefficients, Conditional, Discrete, Distribution, Predictive
from ..dist.base import cdf
from ..dist.conditional import Filling
from ..dist.conjugate import CONJUGATES
from ..dist.multivariate import NormalMixture
from ..dist.predictive import TAIL_SDS, TAIL_SHARES, TAIL_UNITS, Evidence, with_doubt
from ..dist.vector import VectorDistribution
from ..families.adaptive import estimate
from ..families.adaptive.regression import Units, standardised
from ..families.adaptive.rows import sample
from ..solvers import Newton
from ..solvers.base import DEFAULT_TOL

SPIKE_FAMILIES = "PointNormal", "PointLaplace", "PointExponential", "ScaleMixture", "Unimodal"
# Without the data nothing checks the family, so a fit counts as no larger than one in which a
# wrong shape seldom shows.
_UNCHECKED_UNITS = 100.0
# In log-likelihood. Under a true family the adaptive prior's lead, by AIC, is seldom above 1. Its
# averaging is the uncertainty of estimated weights, so those must lead by 3 to keep any share.
_CHANCE_LEAD, _WEIGHTS_LEAD = 1.0, 3.0


def has_free_weights(fit: Any) -> bool:
    weights = getattr(core_of(fit.prior), "weights", ())
    return fit.family != "Custom" and np.shape(weights)[-1:] > (2,)


def predictive_of(fit: Any, data: Data | None) -> Distribution:
    """Without `data`, it rests on the fit's size and typical standard error alone."""
    prior = fit.prior
    if isinstance(prior, VectorDistribution):
        return in_float64(_of_vectors, prior, data, fit.units, fit.log_likelihood, like=prior)
    inputs = prior, data, fit.units, fit.noise, fit.log_likelihood, _estimated(fit)
    conjugate = None if data is None else _conjugate_for(fit.family, prior, data)
    options: Any = {"conjugate": conjugate, "weights": has_free_weights(fit)}
    return in_float64(_of_numbers, *inputs, like=prior, **options)


def _estimated(fit: Any) -> Array:
    """The number of parameters; then the slopes, located, scaled and spiked of `Evidence`."""
    spiked, free, place = fit.family in SPIKE_FAMILIES, {"": fit.parameters}, "loc"
    located, scaled = not spiked, True
    if hasattr(getattr(families, fit.family, None), "_free"):
        place = next(name for name in ("loc", "mean", "scale") if name in fit.parameters)
        free = {name: fit.parameters[name] for name in fit.boundary.names}
        located, scaled = place in free, bool(set(free) - {place})
    leaves = jax.tree.leaves(free, is_leaf=lambda value: isinstance(value, Coefficients))
    # Parameters that vary by unit were given.
    sizes = [len(a) if isinstance(a, Coefficients) else np.size(a) for a in leaves]
    count = sum(size for size in sizes if size != fit.prior._units())
    slopes = len(getattr(free.get(place), "names", ()))
    return np.array([count, slopes, located, scaled, spiked], float)


def _conjugate_for(family: str, prior: Distribution, data: Data) -> str:
    """A model that states no range for θ takes the family's."""
    if isinstance(data, ScaledData) and (own := data._conjugate()):
        return own.name
    if isinstance(prior, Discrete) and not is_traced(prior.atoms) and prior.atoms.min() >= 0:
        return "beta" if prior.atoms.max() <= 1 else "gamma"
    return {"Beta": "beta", "Gamma": "gamma", "ScaledInvChi2": "gamma"}.get(family, "normal")


def _trimmed(prior: Any) -> Any:
    return _on_support(prior, 0, lambda kept: kept, True) if is_eager() else prior


def _of_numbers(
    prior: Any, data: Any, *numbers: Array, conjugate: str | None, weights: bool
) -> Any:
    prior, numbers = fetch((prior, numbers))
    units, noise, log_likelihood, (count, *flags) = numbers
    whole, used = prior, getattr(prior, "used", ())
    width = len(prior.centre) if isinstance(prior, Conditional) else 0
    covariates: Tree = xp.zeros(width), xp.zeros((width, width)), xp.zeros(width)
    adaptive, share, prior = None, xp.zeros(()), _trimmed(prior)
    if conjugate is None:
        units, noise = xp.minimum(units, _UNCHECKED_UNITS), xp.nan_to_num(noise)
    else:
        options: Any = {"conjugate": conjugate, "used": used, "max_steps": Newton().max_steps}
        adaptive, found, total, _, (units, noise) = estimate(
            data, xp.asarray(DEFAULT_TOL), **options
        )
        lead = total - found["df"] - (log_likelihood - count) - _CHANCE_LEAD
        if weights:
            lead += (core_of(prior).weights > 0).sum() + _CHANCE_LEAD + _WEIGHTS_LEAD
        # The family keeps its likelihood ratio as its share, and loses it from e^-10 down.
        share = xp.minimum(xp.expm1(-xp.maximum(lead, 0.0)) / np.expm1(-10.0), 1.0)
        if isinstance(whole, Discrete) and not isinstance(data, ScaledData):
            adaptive, share, prior = _on_grid(adaptive, whole.atoms), xp.ones(()), None
        if used:
            covariates = *_spread_of(data, conjugate, used, noise), _squared_scores(adaptive, width)
        adaptive = None if is_eager() and share == 0 else _trimmed(adaptive)
        prior = None if is_eager() and share == 1 else prior
    evidence = Evidence._unchecked(units, noise, *flags, *covariates)
    result = Predictive._unchecked(
        prior, adaptive, share, CONJUGATES.get(conjugate or ""), evidence, xp.ones(())
    )
    return whole._replace(rule=Filling._unchecked(result)) if width else result


def _on_grid(prior: Distribution, atoms: Array) -> Discrete:
    """On a finer copy of the user's grid, where a custom likelihood needs no quadrature."""
    size = len(atoms)
    atoms = xp.interp(xp.linspace(0, size - 1, 4 * size - 3), xp.arange(size), xp.sort(atoms))
    below = prior._evaluate(cdf, (atoms[1:] + atoms[:-1]) / 2)
    return Discrete._unchecked(atoms, xp.maximum(xp.diff(below, prepend=0.0, append=1.0), 1e-16))


def _spread_of(data: Data, conjugate: str, used: tuple[int, ...], noise: Array) -> Tree:
    """The covariates' mean and inverse covariance, in which imprecise units count for less."""
    some, covariates = sample(data, data._rows(), used)
    units = Units.of(data._model(), CONJUGATES[conjugate], some)
    weights = units.counts / (1 + (units.errors / noise) ** 2)
    centre, sd, z = standardised(covariates, weights)
    precision = xp.linalg.inv((z.T * weights) @ z / weights.sum() + 1e-9 * xp.eye(len(sd)))
    return centre, precision * xp.outer(z.any(axis=0) / sd, z.any(axis=0) / sd)


def _squared_scores(adaptive: Any, width: int) -> Array:
    """Of the covariates' slopes in the adaptive prior's location; 0 without a trend."""
    if not isinstance(adaptive, Conditional):
        return xp.zeros(width)
    trend = adaptive.rule.template.trend  # type: ignore[attr-defined]
    variances = xp.diagonal(trend.covariance)[1:]
    return trend.loc[1:] ** 2 / xp.where(variances > 0, variances, 1.0)


def _of_vectors(prior: Any, data: MultivariateNormalData | None, *numbers: Array) -> Any:
    """Half on any atoms, and the rest on a normal with the prior's moments, and on the tail."""
    prior, (units, log_likelihood) = fetch((_trimmed(prior), numbers))
    # Without the data, the sd of a normal with the marginal's entropy bounds the noise.
    bound = xp.exp(-log_likelihood / (units * prior._dimension)) / (2 * np.pi * np.e) ** 0.5
    units, noise = xp.minimum(units, _UNCHECKED_UNITS), xp.full(prior._dimension, bound)
    if data is not None:
        columns, counts = sample(data, data._rows(), ())[0]
        errors = data._errors(*columns)
        counts = xp.where((counts[:, None] > 0) & (errors < xp.inf), counts[:, None], 0.0)
        noise = xp.exp(
            (counts * xp.log(xp.where(counts > 0, errors, 1.0))).sum(axis=0) / counts.sum(axis=0)
        )
    weights, locs, covs = (
        xp.zeros(0),
        xp.zeros((0, len(noise))),
        xp.zeros((0, len(noise), len(noise))),
    )
    if isinstance(prior, Discrete):
        weights, locs, mean = prior.weights / 2, prior.atoms, prior.weights @ prior.atoms
        cov = ((locs - mean).T * prior.weights) @ (locs - mean)
        covs = with_doubt(0.0, noise, units * prior.weights[:, None], 1.0)[..., None] ** 2 * xp.eye(
            len(noise)
        )
    else:
        mean, cov = prior.loc, prior.cov
    total, tail = cov + xp.diag(noise**2), TAIL_UNITS / (xp.maximum(units, 1.0) + TAIL_UNITS)
    # The mean has covariance total / N, and each variance a relative error of √(2 / N).
    cov = cov + total * (1 + len(noise)) / units + xp.diag(noise**2) * xp.sqrt(2 / units)
    return NormalMixture._unchecked(
        xp.append((1 - tail) * xp.append(weights, 1 - weights.sum()), tail * TAIL_SHARES),
        xp.concatenate([locs, xp.tile(mean, (1 + len(TAIL_SDS), 1))]),
        xp.concatenate([covs, cov[None], TAIL_SDS[:, None, None] ** 2 * total]),
    )
