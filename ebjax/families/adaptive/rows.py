"""A bounded number of rows that stand for the data, and points spread over where they lie."""

import operator

import jax
import numpy as np

from ..._numerics import progress
from ..._numerics.backend import constant, is_eager, xp
from ..._numerics.columns import PIECE
from ..._numerics.devices import by_unit, kept_whole
from ..._numerics.executor import portable
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import fetch
from ..._passes.units import Rows, evenly_spread, fold_units, local_sample
from ..._reduction.cells import PHASE, Cells, added, moment_matched_rows
from ..._reduction.estimates import located
from ..._reduction.subsample import usable_weights
from ..._reduction.summary import DataSummary
from ..._reduction.weighted_sample import Sample
from ..._special.elementary import exp, log
from ...data.base import Data, ScaledData

MOST_DIRECT_ROWS = 1024
# A sample stands in where cells cannot. Each coefficient then costs 1 / 16,384 of the error.
_SAMPLED_ROWS = 2**14
_LEVELS, _PLACES, _OUTER_EDGES = 16, 128, 16
# Cells are at least 0.8 standard errors long and 0.4 wide in log standard error. Their first two
# moments are kept, so errors are of third order in these.
_LENGTH, _WIDTH = 0.8, 0.4
_SLICES = 96


def slice_means(values: Array, weights: Array, levels: Array) -> Array:
    """The mean of the quantile function between each two `levels`, which is continuous."""
    order = xp.argsort(values)
    values, shares = values[order], weights[order] / weights.sum()
    reached = xp.concatenate([xp.zeros(1), xp.cumsum(shares)])
    # Summed outwards from the median, an outlier costs the other slices no digits.
    middle = values[xp.searchsorted(reached, 0.5) - 1]
    terms = shares * (values - middle)
    right = xp.append(0.0, xp.cumsum(xp.where(terms > 0, terms, 0.0)))
    left = xp.append(xp.cumsum(xp.where(terms < 0, terms, 0.0)[::-1])[::-1], 0.0)
    return middle + xp.diff(xp.interp(levels, reached, right - left)) / xp.diff(levels)


def knots(values: Array, weights: Array, units: Array, noise: Array, size: int) -> Array:
    """Increasing points, spaced as density^(-1/3): the best quantiser. Empty stretches get few."""
    inner = 1 / (1 + (3 * units + 3) ** xp.linspace(1, -1, _SLICES - 1))
    levels = xp.concatenate([xp.zeros(1), inner, xp.ones(1)])
    means = slice_means(values, weights, levels)
    gaps = xp.maximum(xp.diff(means), 0.0) + 1e-9 * noise
    longest = 3 * (noise + xp.sort(gaps)[len(gaps) // 2])
    demand = xp.cbrt((gaps / (gaps + longest)) ** 2 * (levels[2:] - levels[:-2]))
    reached = xp.append(0.0, xp.cumsum(demand)) / demand.sum()
    return xp.interp(xp.linspace(0, 1, size), reached, means)


@portable
def _add_cells(shared: Tree, sums: Array, block: Rows) -> tuple[Array, None]:
    model, edges, origin, typical, bend, reference = shared
    columns, weights = model._screened(block)
    position, error = model._locate(*constant(columns))
    # Levels of log standard error grow wider away from the typical one.
    distance = log(error / typical) / bend
    level = xp.sign(distance) * log(xp.abs(distance) + xp.sqrt(1 + distance * distance))
    level = xp.clip(xp.floor(3 * level + PHASE), -_LEVELS // 2, _LEVELS // 2 - 1)
    growth = exp((level + 0.5 - PHASE) / 3)
    length = _LENGTH * typical * exp(bend * (growth - 1 / growth) / 2)
    middle = origin + length * (xp.floor((position - origin) / length + PHASE) + 0.5 - PHASE)
    place = xp.searchsorted(edges, middle, **({} if is_eager() else {"method": "scan_unrolled"}))
    a, b = columns[0] - reference, columns[1]
    terms = weights[:, None] * xp.stack([xp.ones_like(a), a, b, a * a, a * b, b * b], axis=1)
    return added(sums, (level.astype(int) + _LEVELS // 2) * _PLACES + place, terms), None


def _layout(model: ScaledData, rows: Rows, summary: DataSummary) -> Tree:
    """Edges from a sample, and more in equal ratios out to the extremes that it may miss."""
    some = kept_whole(evenly_spread(rows, 4 * MOST_DIRECT_ROWS))
    estimates, _, weights = fetch(located(model, some, model._domain))
    positions = xp.where(weights > 0, model._to_scale(estimates), summary.low)
    weights = weights + 1e-300
    typical, origin = summary.noise, slice_means(positions, weights, np.array([0.49, 0.51]))[0]
    outer = [
        origin + side * typical * xp.sinh(xp.arcsinh(distance / typical) * share)
        for side, distance in [(-1, origin - summary.low), (1, summary.high - origin)]
        for share in [np.arange(0.5, _OUTER_EDGES) / _OUTER_EDGES]
    ]
    inner = knots(positions, weights, some.size, typical, _PLACES - 1 - 2 * _OUTER_EDGES)
    reach = xp.log(xp.maximum(summary.widest / typical, typical / summary.finest))
    bend = xp.maximum(3 * _WIDTH, reach / np.sinh(_LEVELS / 6))
    reference = origin * (model._domain[0] == -np.inf)
    return xp.sort(xp.concatenate([inner, *outer])), origin, typical, bend, reference


def binned(model: ScaledData, rows: Rows, summary: DataSummary) -> Rows:
    """At most four rows for each cell. Columns after the second must be constant."""
    layout = _layout(model, constant(rows), summary)
    progress.begin("compressing", rows.size)
    empty = xp.zeros((_LEVELS * _PLACES, 6))
    sums = fold_units(_add_cells, (model, *layout), empty, rows, merge=operator.add, keep=False)[0]
    weight = sums[:, 0]
    a, b, aa, ab, bb = sums[:, 1:].T / xp.where(weight > 0, weight, 1.0)
    # Rows lie up to √2 sds from a cell's mean. Where that would leave the range, they move in.
    excess = xp.maximum(1.0, 1.2 * (bb / xp.where(b > 0, b * b, 1.0) - 1))
    if model._domain[0] > -np.inf:
        excess = xp.maximum(excess, 2.1 * (aa / xp.where(a > 0, a * a, 1.0) - 1))
    second = [u * v + (uv - u * v) / excess for u, v, uv in [(a, a, aa), (a, b, ab), (b, b, bb)]]
    first = kept_whole(evenly_spread(rows, 1))
    member = layout[-1], 0.0, *(column[0] for column in first.columns[2:])
    moments = xp.stack([a, b, *second], axis=1) * weight[:, None]
    cells = moment_matched_rows(Cells(None, None, weight, member, moments, False))
    # Three units can make four rows, and no fewer can.
    return kept_whole(jax.tree.map(lambda column: column[: 2 * rows.size], cells))


def sample(data: Data, rows: Rows, used: tuple[int, ...]) -> tuple[Rows, Array]:
    """Some rows and their covariates. A sample counts for no more units than it holds."""
    size = _SAMPLED_ROWS if isinstance(data, ScaledData) else MOST_DIRECT_ROWS
    both = rows._replace(columns=(rows.columns, data.covariates if used else None))
    if rows.size <= size:
        (columns, covariates), weights = kept_whole(fetch(both))
    else:
        # Rows are drawn by weight, so that the sample is not spent on those that are left out.
        both = both._replace(weights=usable_weights(data._model(), rows))
        both = kept_whole(fetch(local_sample(both, size if by_unit(rows) else PIECE)))
        drawn = Sample.of(constant(both.weights), size)
        (columns, covariates), weights = drawn.rows(both)
        # A row that is there by chance counts as one unit.
        least = xp.where(weights > 0, weights, xp.inf).min()
        weights = weights / xp.maximum(
            xp.where(drawn.inflation > 0, least, 0), rows.size / both.size
        )
    if not used:
        return Rows(columns, weights), xp.zeros((len(weights), 0))
    wanted = np.isin(np.arange(covariates.shape[1]), used)
    return Rows(columns, weights), xp.where(wanted, covariates, 0.0)
