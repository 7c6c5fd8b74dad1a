"""Six estimates of G, averaged by how well each predicts a unit that it has not seen.

docs/adaptive.md gives the method. Everything is on the link scale, where a unit's components have
centre offset + scale · c and sd scale · h for the c and h that are estimated here.
"""

from typing import NamedTuple

import numpy as np

from ..._numerics.backend import constant, where, xp
from ..._numerics.broadcasting import over_components, over_units
from ..._numerics.executor import portable
from ..._numerics.pytree import Array, Record, Tree
from ..._numerics.staging import fetch
from ..._passes.units import Rows, map_units
from ..._special.elementary import exp
from ...bayes.update import component_marginal, is_portable
from ...data.base import Data
from ...dist.conjugate import Conjugate
from ...dist.predictive import TAIL_SHARES, TAIL_UNITS, with_doubt
from ...solvers.mixture.interior import Weights, penalised_weights
from .components import SIZE, Components, components
from .merging import merged
from .regression import Units

NAMES = "conjugate", "peak at 0", "peak", "clusters", "narrow bumps", "wide bumps"
# Odds before the data, which favour the plainest shape and then the null hypothesis.
_ODDS = np.array([6.0, 2.0, 1.0, 1.0, 0.5, 1.0])
# Scores are noisy, so shares follow the square roots of their likelihood ratios.
_TEMPER = 0.5
# Half a unit spread evenly keeps every weight positive, and so a smooth function of the data. Data
# cannot tell an atom from a narrow bump, so a few more units lean towards the atom.
_PSEUDO = np.full((5, SIZE), 0.5 / SIZE)
_PSEUDO[:3, 0] += [2.0, 1.0, 1.0]


class Average(NamedTuple):
    weights: Array
    centres: Array
    sds: Array
    shares: Array  # of the candidates
    score: Array  # their leave-one-out log-likelihood, averaged
    df: Array  # by how much the plain log-likelihood exceeds that
    gap: Array
    steps: Array
    evidence: Array  # the `units` and `noise` of `dist.predictive.Evidence`


class _Table(Record):
    """What `_likelihoods` needs besides the rows."""

    model: Data
    conjugate: Conjugate
    centres: Array
    sds: Array

    @property
    def _portable(self) -> bool:
        kind = type(self.conjugate.at(self.centres, self.sds))
        return is_portable(self.model, kind)


@portable
def _likelihoods(table: _Table, block: Rows) -> tuple[Array, Array]:
    """Each row over its largest value, and the log of that."""
    model, (columns, offset, log_scale) = table.model, block.columns
    columns, weights = model._screened(Rows(columns, block.weights))

    def one(table: _Table, row: Tree, offset: Array, log_scale: Array) -> Array:
        scale = exp(log_scale)
        components = table.conjugate.at(offset + scale * table.centres, scale * table.sds)
        return over_components(lambda own: component_marginal(own, model, *row), components)

    logs = where(weights[:, None] > 0, over_units(one, table, columns, offset, log_scale), 0.0)
    logs = where(xp.isnan(logs), -xp.inf, logs)
    shift = constant(logs).max(axis=1)
    return exp(xp.clip(logs - shift[:, None], -300.0, 1.0)), shift


def _softmax(logs: Array) -> tuple[Array, Array]:
    terms = xp.exp(logs - logs.max())
    return terms / terms.sum(), logs.max() + xp.log(terms.sum())


def _unseen(fitted: Weights, densities: Array, tail: Array, counts: Array) -> Array:
    """Each row's density under weights fitted without it, by one Newton step."""
    # A row that holds less than one unit is left out whole.
    left, total = xp.minimum(counts, 1.0), counts.sum() + _PSEUDO.sum(axis=1)[:, None]
    kept = xp.maximum(1 - left * fitted.leverage, 0.0) / (1 - left / total)
    return (densities - tail) * kept + tail


def _nearby(parts: Components, noise: Array, weights: Array) -> Array:
    """For each component, the weight in its candidate that the data cannot tell from it."""
    size = weights.size
    place, own = (a[:size].reshape(5, SIZE) for a in (parts.centres, noise**2 + parts.sds**2))
    both = own[..., None] + own[:, None]
    overlap = xp.minimum(xp.sqrt(2 * own[..., None] / both), 1.0)
    overlap = overlap * xp.exp(-((place[..., None] - place[:, None]) ** 2) / (2 * both))
    return (overlap @ weights[..., None]).ravel()


def average(units: Units, offset: Array, scale: Array, tol: Array, max_steps: int) -> Average:
    counts, total = units.counts, units.counts.sum()
    parts, size = components(units, offset, scale), len(TAIL_SHARES)
    own = (xp.broadcast_to(a, len(counts)) for a in (offset, xp.log(scale)))
    shared, rows = (
        _Table._unchecked(units.model, units.conjugate, *parts[:2]),
        Rows((units.rows.columns, *own), counts),
    )
    table, shift = fetch(map_units(_likelihoods, shared, rows, len(parts.sds)))
    tail_weight = TAIL_UNITS / (xp.maximum(total, 1.0) + TAIL_UNITS)
    tail = tail_weight * (table[:, -size:] @ TAIL_SHARES)
    # Each component's row is made contiguous, and includes the tail.
    table = (1 - tail_weight) * table.T[:-size].ravel().reshape(-1, len(counts)) + tail
    mixed, nodes = table[: 5 * SIZE].reshape(5, SIZE, -1), table[5 * SIZE :]

    fitted = penalised_weights(mixed, counts, xp.asarray(_PSEUDO), tol, max_steps)
    posterior = _softmax(xp.log(parts.masses) + xp.log(nodes) @ counts)[0]
    densities = xp.concatenate([(posterior @ nodes)[None], (fitted.weights[:, None] @ mixed)[:, 0]])
    # Under a posterior, the density of a unit left out is the harmonic mean.
    unseen = [1 / (posterior @ (1 / nodes))[None], _unseen(fitted, densities[1:], tail, counts)]
    scores = xp.log(xp.maximum(xp.concatenate(unseen), 1e-300)) @ counts
    shares, score = _softmax(_TEMPER * scores + np.log(_ODDS))
    df = shares @ (xp.log(densities) @ counts - scores)

    # Each component's own noise, from the units that it explains.
    terms = xp.stack([counts / densities, counts * parts.precisions / densities], axis=-1)
    sums = xp.concatenate(
        [(mixed @ terms[1:]).reshape(-1, 2), nodes @ terms[0], xp.ones((size, 2))]
    )
    noise = parts.noise * xp.sqrt(sums[:, 0] / sums[:, 1])
    near = total * xp.append(_nearby(parts, noise, fitted.weights), xp.ones(len(nodes)))
    weights = xp.append((shares[1:, None] * fitted.weights).ravel(), shares[0] * posterior)
    sds = with_doubt(parts.sds[:-size], noise[:-size], near, parts.placed)
    sds = xp.minimum(sds, units.widest(parts.centres[:-size]))
    bulk = merged(weights, parts.centres[:-size], sds, noise[:-size], total, units.conjugate)
    return Average(
        xp.append((1 - tail_weight) * bulk[0], tail_weight * TAIL_SHARES),
        xp.append(bulk[1], parts.centres[-size:]),
        xp.append(bulk[2], parts.sds[-size:]),
        shares,
        score / _TEMPER + counts @ shift,
        df,
        fitted.gap,
        fitted.steps,
        parts.evidence,
    )
