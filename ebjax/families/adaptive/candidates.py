"""Six estimates of G, averaged by how well each predicts a unit that it has not seen.

docs/adaptive.md gives the method. Everything is on the link scale, where a unit's components have
centre offset + scale · c and sd scale · h for the c and h that are estimated here.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._numerics.pytree import Array, Tree
from ..._numerics.special import exp, root
from ..._numerics.staging import fetch, namespace, repeat
from ..._numerics.units import Rows, map_units
from ...dist.predictive import (
    TAIL_SDS,
    TAIL_SHARES,
    TAIL_UNITS,
    spread_nodes,
    tail_centres,
    with_doubt,
)
from ...posterior.update import update_component
from ...solvers.interior import penalised_weights
from .merging import merged
from .regression import Units, regress
from .rows import knots, slice_means

NAMES = "conjugate", "peak at 0", "peak", "clusters", "narrow bumps", "wide bumps"
_SIZE, _SPREADS = 28, 10
_BUMP_WIDTHS = np.array([[0.0], [0.3], [0.6]])
# The three-point Gauss–Hermite rule, with weights for integrating against dz.
_NODES = np.sqrt(3) * np.array([-1.0, 0.0, 1.0])
_NODE_WEIGHTS = np.array([1, 4, 1]) * np.exp(_NODES**2 / 2)
import os

PSEUDO = float(os.environ.get("PSEUDO", 1))
NULL0 = float(os.environ.get("NULL0", 2))
NULL1 = float(os.environ.get("NULL1", 1))
TEMPER = float(os.environ.get("TEMPER", 0.5))
_ODDS = np.array(eval(os.environ.get("ODDS", "[2.0, 1, 1, 1, 1, 1]")))


class Average(NamedTuple):
    weights: Array
    centres: Array
    sds: Array
    shares: Array  # of the candidates
    score: Array  # their leave-one-out log-likelihood, averaged
    df: Array  # by how much the plain log-likelihood exceeds that
    gap: Array
    steps: Array
    evidence: tuple[Array, Array]  # the `units` and `noise` of `dist.predictive.Evidence`


def _likelihoods(shared: Tree, block: Rows) -> tuple[Array, Array]:
    """Each row over its largest value, and the log of that."""
    (model, conjugate, centres, sds), (columns, offset, log_scale) = shared, block.columns
    columns, weights = model._screened(Rows(columns, block.weights))

    def one(row: Tree, offset: Array, scale: Array) -> Array:
        components = conjugate.at(offset + scale * centres, scale * sds)
        return jax.vmap(lambda own: update_component(own, model, *row)[0])(components)

    logs = jnp.where(weights[:, None] > 0, jax.vmap(one)(columns, offset, exp(log_scale)), 0.0)
    shift = jax.lax.stop_gradient(logs).max(axis=1)
    return exp(jnp.clip(logs - shift[:, None], -300.0, 1.0)), shift


def _softmax(logs: Array) -> tuple[Array, Array]:
    xp = namespace()
    terms = xp.exp(logs - logs.max())
    return terms / terms.sum(), logs.max() + xp.log(terms.sum())


def _conjugate_nodes(units: Units, offset: Array, scale: Array, centre: Array, sd: Array) -> Tree:
    """Centres, sds and masses that integrate flat priors on a conjugate prior's centre and sd."""
    xp = namespace()
    residuals, variances, share, weights = units.residuals(
        offset + scale * centre, (scale * sd) ** 2, 7.0
    )
    # As many units of one total variance would tell as much about the sd.
    first, second = weights @ share + 1e-100, weights @ share**2 + 1e-200
    noise = sd * xp.sqrt(xp.maximum(first / second - 1, 1e-6))
    evidence = first * first / second, noise / units.conjugate.stretch(units.conjugate.mean(centre))
    sds, lengths = spread_nodes(sd, noise, evidence[0], _SPREADS)
    variances = variances * (1 + share * ((sds[:, None] / sd) ** 2 - 1))
    information = (scale * scale / variances) @ weights
    shifts = (scale * residuals / variances) @ weights / information
    centres = (
        xp.clip(centre + shifts, *units.ends)[:, None] + _NODES / xp.sqrt(information)[:, None]
    )
    masses = (lengths / xp.sqrt(information))[:, None] * _NODE_WEIGHTS
    return centres.ravel(), xp.repeat(sds, len(_NODES)), masses.ravel(), evidence


def _mode(units: Units, offset: Array, scale: Array, start: Array) -> Array:
    """By mean shift, over about two of each unit's standard errors."""
    xp = namespace()

    def step(mode: Array) -> Array:
        residuals, variances, _, weights = units.residuals(offset + scale * mode, 0.0, 2.0)
        weights = weights * scale / variances
        move = weights @ residuals / (weights * scale).sum()
        limit = xp.inf if units.conjugate.name == "normal" else 1.0
        return xp.clip(mode + xp.clip(move, -limit, limit), *units.ends)

    return repeat(6, step, start)


def average(units: Units, offset: Array, scale: Array, tol: Array, max_steps: int) -> Average:
    xp, counts, total = namespace(), units.counts, units.counts.sum()
    bounded = units.conjugate.name != "normal"
    median, reach = units.start(offset, scale)
    lines = regress(units, offset, scale, xp.ones((len(counts), 1)), (median, reach, reach), 7)
    centre, sd = xp.clip(lines[0].coefficients[0], *units.ends), xp.exp(lines[1].coefficients[0])
    # The few most precise units do not set the resolution for the rest.
    errors = units.errors * units.stretch(offset + scale * centre) / scale
    few = xp.stack([xp.zeros(()), 2 / (2 + xp.sqrt(total))])
    finest = xp.exp(slice_means(xp.log(errors), counts, few)[0])
    precisions = counts * xp.minimum(finest / errors, 1.0) ** 2
    noise = finest * xp.sqrt(total / precisions.sum())
    spread, values = xp.hypot(sd, noise), (units.centres - offset) / scale

    def ladder(mode: Array) -> Array:
        """0, then equal ratios up to twice the furthest unit. A log link reaches sd² away."""
        distance = xp.abs(values - mode).max()
        distance = 2 * xp.sinh(xp.minimum(distance, 100.0) / 2) if bounded else distance
        top = 2 * xp.maximum(distance, noise)
        return xp.append(0.0, noise / 4 * (4 * top / noise) ** xp.linspace(0, 1, _SIZE - 1))

    mode = _mode(units, offset, scale, median)
    null = centre if bounded else xp.zeros(())
    trust = counts / (1 + (errors / spread) ** 2)
    # Counts of 0 show no estimate of their own, so the grid also spans the conjugate prior.
    ends = centre + xp.asarray([-3.0, 3.0]) * (xp.minimum(sd, 2.0) if bounded else 0.0)
    grid = knots(
        xp.append(values, ends),
        xp.append(trust, xp.full(2, trust.sum() / total / 2)),
        total,
        noise,
        _SIZE,
    )
    gaps = xp.diff(grid)
    gaps = xp.minimum(xp.append(gaps, gaps[-1]), xp.append(gaps[0], gaps))
    # Bumps further apart than the noise must overlap, or the prior would have holes.
    least = (
        xp.maximum(gaps**2 - (noise * units.stretch(grid) / units.stretch(centre)) ** 2, 0.0) / 4
    )
    bumps = root((_BUMP_WIDTHS * sd) ** 2 + least)
    tail_sds = xp.maximum(spread * TAIL_SDS, ladder(centre)[-1] * (TAIL_SDS == TAIL_SDS[-1]))
    node_centres, node_sds, masses, evidence = _conjugate_nodes(units, offset, scale, centre, sd)
    centres = xp.concatenate(
        [
            xp.full(_SIZE, null),
            xp.full(_SIZE, mode),
            xp.tile(grid, 3),
            node_centres,
            tail_centres(units.conjugate, centre, tail_sds),
        ]
    )
    sds = xp.concatenate([ladder(null), ladder(mode), bumps.ravel(), node_sds, tail_sds])

    own = (xp.broadcast_to(a, len(counts)) for a in (offset, xp.log(scale)))
    shared = units.model, units.conjugate, centres, sds
    table, shift = fetch(
        map_units(_likelihoods, shared, Rows((units.rows.columns, *own), counts), len(sds))
    )
    tail_weight = TAIL_UNITS / (xp.maximum(total, 1.0) + TAIL_UNITS)
    tail = tail_weight * (table[:, -len(tail_sds) :] @ TAIL_SHARES)
    table = table.T[: -len(tail_sds)]
    table = ((1 - tail_weight) * table).reshape(-1).reshape(table.shape) + tail
    mixed, nodes = table[: 5 * _SIZE].reshape(5, _SIZE, -1), table[5 * _SIZE :]

    pseudo = np.full((5, _SIZE), PSEUDO / _SIZE)
    pseudo[0, 0] += NULL0 * (not bounded)
    pseudo[1, 0] += NULL1
    fitted = penalised_weights(mixed, counts, xp.asarray(pseudo), tol, max_steps)
    posterior = _softmax(xp.log(masses) + xp.log(nodes) @ counts)[0]
    densities = xp.concatenate([(posterior @ nodes)[None], (fitted.weights[:, None] @ mixed)[:, 0]])
    # A row that holds less than one unit is left out whole.
    left = xp.minimum(counts, 1.0)
    kept = xp.maximum(1 - left * fitted.leverage, 0.0) / (
        1 - left / (total + pseudo.sum(axis=1)[:, None])
    )
    unseen = xp.concatenate(
        [1 / (posterior @ (1 / nodes))[None], (densities[1:] - tail) * kept + tail]
    )
    scores = xp.log(xp.maximum(unseen, 1e-300)) @ counts
    shares, score = _softmax(TEMPER * scores + np.log(_ODDS))
    df = shares @ (xp.log(densities) @ counts - scores)

    # Each component's own noise, from the units that it explains.
    inverse = 1 / densities
    sums = xp.concatenate(
        [
            (mixed @ xp.stack([counts * inverse[1:], precisions * inverse[1:]], axis=-1)).reshape(
                -1, 2
            ),
            nodes @ xp.stack([counts * inverse[0], precisions * inverse[0]], axis=-1),
        ]
    )
    local = (
        finest
        * xp.sqrt(sums[:, 0] / sums[:, 1])
        * units.stretch(centres[: len(sums)])
        / units.stretch(centre)
    )
    parts = [a[: 5 * _SIZE].reshape(5, _SIZE) for a in (centres, sds, local)]
    place, width, error = parts
    own = error**2 + width**2
    both = own[..., None] + own[:, None]
    overlap = xp.minimum(xp.sqrt(2 * own[..., None] / both), 1.0) * xp.exp(
        -((place[..., None] - place[:, None]) ** 2) / (2 * both)
    )
    near = total * (overlap @ fitted.weights[..., None])[..., 0]
    placed = np.repeat([bounded, True, True, True, True], _SIZE)
    near = xp.append(near.ravel(), xp.full(len(posterior), total))
    widened = with_doubt(sds[: len(near)], local, near, np.append(placed, np.zeros(len(posterior))))
    weights = xp.append((shares[1:, None] * fitted.weights).ravel(), shares[0] * posterior)
    mixture = merged(
        xp.append((1 - tail_weight) * weights, tail_weight * TAIL_SHARES),
        centres,
        xp.append(widened, tail_sds),
        xp.append(local, xp.full(len(tail_sds), noise)),
        total,
        units.conjugate,
    )
    return Average(
        *mixture, shares, score / TEMPER + counts @ shift, df, fitted.gap, fitted.steps, evidence
    )
