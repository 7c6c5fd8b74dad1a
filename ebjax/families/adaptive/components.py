"""Where the candidates' components lie, on the link scale."""

from typing import NamedTuple

import numpy as np

from ..._numerics.backend import xp
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import repeat
from ..._special.elementary import root
from ...dist.predictive import TAIL_SDS, spread_nodes, tail_centres
from .regression import OUTLYING, Units, regress
from .rows import knots, slice_means

SIZE, _SPREADS = 28, 10
_BUMP_WIDTHS = np.array([[0.0], [0.3], [0.6]])
# The three-point Gauss–Hermite rule, with weights for integrating against dz.
_NODES = np.sqrt(3) * np.array([-1.0, 0.0, 1.0])
_NODE_WEIGHTS = np.array([1, 4, 1]) * np.exp(_NODES**2 / 2)


class Components(NamedTuple):
    """`SIZE` for each of five candidates, then the conjugate prior's nodes, then the tail."""

    centres: Array
    sds: Array
    noise: Array  # a typical standard error at each centre
    precisions: Array  # of each row, relative to that
    placed: Array  # whether the data chose the centre; without the tail
    masses: Array  # of the nodes, before the data
    evidence: Array


def _conjugate_nodes(units: Units, offset: Array, scale: Array, centre: Array, sd: Array) -> Tree:
    """Centres, sds and masses that integrate flat priors on a conjugate prior's centre and sd."""
    conjugate = units.conjugate
    residuals, variances, share, weights = units.residuals(
        offset + scale * centre, (scale * sd) ** 2, OUTLYING
    )
    # As many units of one total variance would tell as much about the sd.
    first, second = weights @ share + 1e-100, weights @ share**2 + 1e-200
    count, noise = first * first / second, sd * xp.sqrt(xp.maximum(first / second - 1, 1e-6))
    sds, lengths = spread_nodes(sd, noise, count, np.arange(_SPREADS), units.widest(centre))
    precisions = (scale * sd) ** 2 / variances
    first, second = weights @ precisions, weights @ precisions**2
    noise = sd * xp.sqrt(xp.maximum(weights @ (precisions * (1 - share)) / second, 1e-300))
    evidence = xp.stack([first**2 / second, noise / conjugate.stretch(conjugate.mean(centre))])
    variances = variances * (1 + share * ((sds[:, None] / sd) ** 2 - 1))
    information = (scale * scale / variances) @ weights
    shifts = (scale * residuals / variances) @ weights / information
    errors = 1 / xp.sqrt(information)[:, None]
    if conjugate.bounded:  # On a log scale the likelihood is far from normal beyond this.
        errors, shifts = xp.minimum(errors, 1.5), xp.clip(shifts, -3.0, 3.0)
    centres = xp.clip(centre + shifts, *units.ends)[:, None] + _NODES * errors
    masses = lengths[:, None] * errors * _NODE_WEIGHTS
    return centres.ravel(), xp.repeat(sds, len(_NODES)), masses.ravel(), evidence


def _mode(units: Units, offset: Array, scale: Array, start: Array) -> Array:
    """By mean shift, over about two of each unit's standard errors."""

    def step(mode: Array) -> Array:
        residuals, variances, _, weights = units.residuals(offset + scale * mode, 0.0, 2.0)
        weights = weights * scale / variances
        move = weights @ residuals / (weights * scale).sum()
        limit = 1.0 if units.conjugate.bounded else xp.inf
        return xp.clip(mode + xp.clip(move, -limit, limit), *units.ends)

    return repeat(6, step, start)


def components(units: Units, offset: Array, scale: Array) -> Components:
    counts, total, conjugate = units.counts, units.counts.sum(), units.conjugate
    bounded, (median, reach) = conjugate.bounded, units.start(offset, scale)
    lines = regress(units, offset, scale, xp.ones((len(counts), 1)), (median, reach, reach), 7)
    centre, sd = xp.clip(lines[0].coefficients[0], *units.ends), xp.exp(lines[1].coefficients[0])
    sd = xp.minimum(sd, 0.7 * units.widest(centre))
    # The few most precise units do not set the resolution for the rest.
    errors = units.errors * units.stretch(offset + scale * centre) / scale
    few = xp.stack([xp.zeros(()), 2 / (2 + xp.sqrt(total))])
    finest = xp.exp(slice_means(xp.log(errors), counts, few)[0])
    precisions = xp.minimum(finest / errors, 1.0) ** 2
    noise = finest * xp.sqrt(total / (counts @ precisions))
    spread, values = xp.hypot(sd, noise), (units.centres - offset) / scale

    def scale_grid(mode: Array) -> Array:
        """0, then equal ratios up to twice the furthest θ. A log link reaches sd² away."""
        distance = xp.maximum((xp.abs(values - mode) - errors).max(), 0.0)
        distance = 2 * xp.sinh(xp.minimum(distance, 100.0) / 2) if bounded else distance
        top = xp.minimum(2 * xp.maximum(distance, noise), units.widest(mode))
        first = xp.minimum(noise, top) / 4
        # Ratios stay near √2 until the last few, however far an outlier lies.
        reach, steps = xp.log(top / first), np.linspace(0, 1, SIZE - 1)
        logs = xp.minimum(reach, 9.0) * steps + xp.maximum(reach - 9.0, 0.0) * steps**16
        return xp.append(0.0, first * xp.exp(logs))

    mode = _mode(units, offset, scale, median)
    null = mode if bounded else xp.zeros(())
    first: Tree = xp.full(SIZE, null), scale_grid(null)
    if bounded:  # Where 0 is no null, the first peak keeps its mode and the second its mean.
        skew = conjugate.skew(mode)
        growth = 1 + first[1] ** 2
        first = mode + skew * xp.log(growth), first[1] / growth ** (xp.abs(skew) / 2)

    trust = counts / (1 + (errors / spread) ** 2)
    # Counts of 0 show no estimate of their own, so the grid also spans the conjugate prior.
    ends = centre + xp.asarray([-3.0, 3.0]) * (xp.minimum(sd, 2.0) if bounded else 0.0)
    trust = xp.append(trust, xp.full(2, trust.sum() / total / 2))
    grid = knots(xp.append(values, ends), trust, total, noise, SIZE - 1)
    gaps = xp.diff(grid)
    gaps = xp.minimum(xp.append(gaps, gaps[-1]), xp.append(gaps[0], gaps))
    # Bumps further apart than the noise must overlap, or the prior would have holes.
    least = xp.maximum(gaps**2 - (noise * units.stretch(grid) / units.stretch(centre)) ** 2, 0.0)
    # The first of each is at the null, or as near as the data reach.
    grid = xp.append(xp.clip(null, grid[0], grid[-1]), grid)
    # Past 1,000 units they narrow as a kernel estimate's bandwidth does.
    widths = _BUMP_WIDTHS * sd * xp.minimum(1000 / total, 1.0) ** 0.2
    bumps = root(widths**2 + xp.append(least.min(), least) / 4)

    tail = xp.maximum(spread * TAIL_SDS, scale_grid(centre)[-1] * np.array([0, 0, 0, 1]))
    *nodes, masses, evidence = _conjugate_nodes(units, offset, scale, centre, sd)
    centres = xp.concatenate(
        [
            first[0],
            xp.full(SIZE, mode),
            xp.tile(grid, 3),
            nodes[0],
            tail_centres(conjugate, centre, tail),
        ]
    )
    return Components(
        centres,
        xp.concatenate([first[1], scale_grid(mode), bumps.ravel(), nodes[1], tail]),
        noise * units.stretch(centres) / units.stretch(centre),
        precisions * (noise / finest) ** 2,
        np.repeat([bounded, True, False], [SIZE, 4 * SIZE, len(masses)]),
        masses,
        evidence,
    )
