"""The prior behind reported error rates, and each unit's posterior under it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.pytree import Array, Tree
from .._numerics.special import LOG_2PI, log, shifted_exp
from .._numerics.staging import fetch
from .._numerics.units import Rows, map_units
from ..data.base import Data, ScaledData
from ..data.peak import likelihood_peak
from ..families.pilot import thinned_units, usable_weights
from ..families.survey import locate, survey
from ..solvers import compression
from .averaging import Sample, averaged_prior
from .mesh import mesh

_FEW_ROWS, _MOST_ROWS = 512, 2048


class Cautious(NamedTuple):
    atoms: Array  # values of θ
    masses: Array
    widths: Array  # of each atom's cell, on the model's scale; 0 at a threshold


def _stand_ins(data: Data) -> Rows:
    """Few rows with about the evidence of all. A subsample counts for no more than it holds."""
    model, rows = data._model(), data._rows()
    seen, worth = survey(data, rows, constants=False), 1
    if rows.size > _FEW_ROWS and isinstance(model, ScaledData):
        for coarseness in 1.5, 3.0:
            cells = compression.by_moments(
                rows, locate, model, seen.frame, rows, coarseness, compression.LARGE_SLOTS
            )
            if 0 < cells.size <= _MOST_ROWS:
                return cells
        if cells.size:  # Cells are thinned in order of position, which adds less noise.
            rows, worth = cells, 16
    columns, weights = thinned_units(rows._replace(weights=usable_weights(model, rows)), _MOST_ROWS)
    return Rows(columns, weights * min(1.0, worth * _MOST_ROWS / seen.units))


def _located(shared: Tree, block: Rows) -> tuple[Array, Array]:
    model, support = shared
    columns = model._screened(block).columns
    if isinstance(model, ScaledData):
        return model._locate(*columns)
    return jax.vmap(lambda *row: likelihood_peak(model, support, *row))(*columns)


def _likelihoods(shared: Tree, block: Rows) -> tuple[Array, Array]:
    """Each row over its largest value, and the log of that. A flat likelihood is all ones."""
    model, atoms = shared
    columns, weights = model._screened(block)
    hull = jnp.stack([atoms.min(), atoms.max()])
    each = jax.vmap(
        lambda theta, *row: model._log_kernel_parts(theta, hull, *row),
        (0, *[None] * len(columns)),
        (0, None),
    )
    logs, offset = jax.vmap(lambda *row: each(atoms, *row))(*columns)
    logs = jnp.where(weights[:, None] > 0, jnp.where(logs == logs, logs, -jnp.inf), 0.0)
    shift = logs.max(axis=1)
    return shifted_exp(logs, shift[:, None]), shift + offset


def _quantiles(values: Array, weights: Array, levels: Array) -> Array:
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")


def cautious_prior(data: Data, thresholds: Array, support: Array, *, spiked: bool) -> Cautious:
    """`support` is a range of θ to search, for a model that has no scale."""
    model, rows = data._model(), _stand_ins(data)
    rows = jax.tree.map(lambda column: column[rows.weights > 0], rows)
    estimates, errors = fetch(map_units(_located, (model, support), rows, 1))
    marks, ends = thresholds, support
    if isinstance(model, ScaledData):
        marks, ends = model._to_scale(thresholds), model._to_scale(np.asarray(model._domain))
    else:
        errors = np.minimum(errors, support[1] - support[0])
    # Imprecise units say little about where G lies.
    error = _quantiles(errors, rows.weights, 0.25)
    low, centre, high = _quantiles(
        estimates, rows.weights / (1 + (errors / error) ** 2), np.array([0.25, 0.5, 0.75])
    )
    spread = max((high - low) / 1.35, error)
    bottom = min(max(min(estimates.min(), marks[0]) - 3 * spread, ends[0]), marks[0])
    top = max(min(max(estimates.max(), marks[-1]) + 3 * spread, ends[1]), marks[-1])
    cells = mesh(marks, bottom, top, errors.min())

    size, positions = len(cells.centres) + len(marks), cells.positions
    atoms = model._from_scale(positions) if isinstance(model, ScaledData) else positions
    atoms[len(cells.centres) : size], atoms[size:] = thresholds, thresholds[-1]
    table = fetch(map_units(_likelihoods, (model, atoms), rows, len(atoms)))[0][:, :size]
    # Products of smaller numbers would be subnormal, which are slow on the host.
    sample = Sample(np.where(table > 1e-140, table, 0.0), rows.weights, cells, centre, spread)
    masses = np.maximum(averaged_prior(sample, spiked=spiked), 1e-200)
    return Cautious(atoms, *(np.pad(a, (0, len(atoms) - len(a))) for a in (masses, cells.widths)))


def _chances(shared: Tree, block: Rows) -> Tree:
    model, prior, events, with_marginal = shared
    # Frequencies do not enter a posterior, but a missing one marks an omitted row.
    block = block._replace(weights=1.0 * ~jnp.isnan(block.weights))
    matrix, shift = _likelihoods((model, prior.atoms), block)
    density = matrix @ prior.masses
    chances = [jnp.minimum(matrix @ (prior.masses * event) / density, 1.0) for event in events]
    if with_marginal is None:
        return chances, None
    columns, weights = model._screened(block)
    if isinstance(model, ScaledData):
        # A likelihood that falls between cells is integrated as a normal one.
        width, span = model._locate(*columns)[1], matrix @ prior.widths
        coarse = (matrix * prior.widths).max(axis=1) > 1.5 * width
        shift = jnp.where(coarse, LOG_2PI / 2 + log(width / span), shift)
    return chances, jnp.where(weights > 0, log(density) + shift + model._log_peak(*columns), 0.0)


def chances(
    prior: Cautious, data: Data, events: list[Array], *, marginal: bool = False
) -> tuple[list[Array], Array]:
    """Each unit's posterior probability of each mask of atoms; and perhaps its log marginal."""
    rows = data._rows()
    shared = data._model(), prior, [1.0 * e for e in events], () if marginal else None
    return fetch(map_units(_chances, shared, rows, len(prior.atoms), plain=True))
