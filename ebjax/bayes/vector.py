"""Bayes' rule for a vector θ."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.arrays import raise_first
from .._numerics.backend import is_eager, xp
from .._numerics.pytree import Array, Tree
from .._numerics.staging import fetch
from .._numerics.triangular import applied, diagonal, gram, symmetrised, whitener
from .._passes.units import Rows, map_units
from .._special.elementary import log
from ..data import MultivariateNormalData
from ..data.base import FAR_LOG_KERNEL
from ..dist import Discrete, Distribution, MultivariateNormal, NormalMixture
from ..dist.discrete import VectorDiscrete
from ..dist.mixture_law import Group
from ..dist.vector import VectorDistribution
from .mapping import FAR, IMPOSSIBLE, INVALID, SEARCH_WIDTH, Summaries, _on_support
from .update import _shares


def as_vector_prior(prior: Distribution, dimension: int, argument: str = "prior") -> Any:
    if type(prior) is Discrete and prior.weights.shape == prior.atoms.shape[:-1] == (dimension,):
        prior = VectorDiscrete._unchecked(prior.atoms, prior.weights)
    if not isinstance(prior, VectorDistribution):
        raise ValueError(
            f"{argument} must be a MultivariateNormal, or a Discrete with atoms of shape "
            f"(M, {dimension}), for MultivariateNormalData; not {prior!r}"
        )
    if prior._dimension != dimension or min(a.ndim for a in jax.tree.leaves(prior)) > 1:
        raise ValueError(f"{argument} must be one prior in {dimension} dimensions, not {prior!r}")
    return prior


class Convolved(NamedTuple):
    """The marginal of x under a normal prior, for one row or a block."""

    noise: Array  # W, which whitens x given θ
    inner: Array  # whitens Wx
    residual: Array  # x − loc, whitened by both

    @classmethod
    def of(cls, prior: MultivariateNormal, model: Any, *row: Array) -> "Convolved":
        noise = model._whitener(*row)
        signal = noise @ prior.cov @ noise.swapaxes(-1, -2)
        inner = whitener(jnp.eye(prior._dimension) + signal)
        return cls(noise, inner, applied(inner, applied(noise, row[0] - prior.loc)))

    @property
    def log_kernel(self) -> Array:
        terms = log(diagonal(self.inner)) - 0.5 * self.residual * self.residual
        return terms @ jnp.ones(terms.shape[-1])

    @property
    def whitener(self) -> Array:
        return self.inner @ self.noise


def _update_normal(prior: Any, model: Any, row: Tree, informative: Array) -> Tree:
    marginal = Convolved.of(prior, model, *row)
    reach = jnp.where(informative, marginal.whitener @ prior.cov, 0.0).T
    gain = reach @ marginal.inner
    kept = jnp.eye(prior._dimension) - gain @ marginal.noise
    # A sum of two semidefinite parts, where the prior's covariance less a gain would cancel.
    cov = symmetrised(kept @ prior.cov @ kept.T + gram(gain.T))
    posterior = MultivariateNormal._unchecked(prior.loc + applied(reach, marginal.residual), cov)
    return posterior, marginal.log_kernel, (prior.cov == 0).all()


def _update_mixture(prior: NormalMixture, model: Any, row: Tree, informative: Array) -> Tree:
    parts, kernels, _ = prior._each(lambda part: _update_normal(part, model, row, informative))
    kernels = jnp.where(informative, kernels, 0.0)
    (joint,), total, shift = _shares((Group(prior.weights, parts),), [kernels])
    posterior = NormalMixture._unchecked(joint / total, parts.loc, parts.cov)
    return posterior, jnp.log(total) + shift, False


def _update_discrete(prior: Any, model: Any, row: Tree, informative: Array) -> Tree:
    kernels = jnp.where(informative, model._log_kernels(prior.atoms, *row), 0.0)
    (joint,), total, shift = _shares((Group(prior.weights, None),), [kernels])  # type: ignore[arg-type]
    return (
        VectorDiscrete._unchecked(prior.atoms, joint),
        jnp.log(total / prior._mass_in_all()) + shift,
        True,
    )


@dataclass(frozen=True)
class _Kernel:
    summary: Any
    checked: bool  # whether the input is already known to be valid

    def __call__(self, shared: Tree, block: Rows) -> Summaries:
        (model, prior, argument), (rows, own) = shared, block.columns
        invalid = jnp.zeros(block.size, bool)
        if not self.checked:
            invalid = model._invalid(rows, fitting=False) | prior._is_invalid()
            # A failed fit's NaN must not reach shared data through a cotangent of 0.
            prior = jax.tree.map(lambda leaf: jnp.where(jnp.isnan(leaf), 0.5, leaf), prior)
        columns, usable = model._screened(Rows(rows.columns, jnp.ones(block.size)))
        update: Any = {VectorDiscrete: _update_discrete, NormalMixture: _update_mixture}.get(
            type(prior), _update_normal
        )

        def one(row: Tree, informative: Array, invalid: Array, own: Tree) -> Summaries:
            posterior, log_kernel, bounded = update(prior, model, row, informative)
            far = informative & bounded & (log_kernel < FAR_LOG_KERNEL - prior._dimension)
            impossible = informative & bounded & ~(log_kernel > -jnp.inf)
            faults = INVALID * invalid + IMPOSSIBLE * impossible + FAR * far
            if self.summary is None:
                value = jnp.where(informative, log_kernel + model._log_peak(*row), 0.0)
            else:
                value = self.summary(posterior, own, argument)
            return Summaries(value, faults.astype(jnp.int8))

        return jax.vmap(one)(columns, usable > 0, invalid, own)


def for_each_vector(
    summary: Any,
    prior: Distribution,
    data: MultivariateNormalData,
    own: Any = None,
    shared: Any = None,
    width: int = 0,
    fitted: bool = False,
    search: bool = False,
) -> Summaries:
    """As `bayes.for_each_unit`."""
    prior, dimension = fetch(prior), data.x.shape[1]
    if is_eager():
        raise_first(prior._checks(), "entry")
    every = Rows((data._rows(), own), xp.broadcast_to(1.0, len(data)))

    def run(prior: Distribution) -> Summaries:
        prior_size = jax.tree.leaves(prior)[-1].size
        cost = len(prior.weights) if isinstance(prior, Discrete) else prior_size // dimension
        kernel = _Kernel(summary, checked=is_eager())
        common = data._model(), prior, shared
        return map_units(
            kernel, common, every, (width + cost + SEARCH_WIDTH * search) * dimension, plain=True
        )

    return _on_support(prior, len(data), run, fitted)
