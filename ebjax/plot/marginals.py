"""The plot of the fitted marginal against the data."""

import math
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._numerics.precision import in_float64
from .._numerics.pytree import Array
from ..bayes.mapping import covariates_for
from ..data.base import Display
from ..dist import Conditional, Trended
from .axes import BLUE, GREY, View, axes, legend, quantiles
from .inputs import Units, checked_units, evenly, rows_where

_PAIRS, _REPLICATES = 2**13, 2**8
_CURVE_BINS, _MOST_BINS, _MOST_MARKS = 100, 80, 200


def marginal(fit_or_prior: Any, data: Any, ax: Axes | None = None) -> Axes:
    """Draw a histogram of the units' own estimates, with what the prior predicts; return the Axes.

    The prediction is for these units, with their weights, precisions and covariates. It comes from
    two million seeded draws, so its cost does not grow with N. Counts that share one exposure or
    number of trials are shown as counts, others as rates, and variances on a log axis.

    >>> import ebjax as eb
    >>> from matplotlib.figure import Figure
    >>> data = eb.PoissonData([0, 1, 2, 3], weights=[30, 41, 20, 9])
    >>> eb.plot.marginal(eb.dist.Discrete([1], [1]), data, Figure().subplots()).get_xlabel()
    'counts'
    """
    units = checked_units(fit_or_prior, data)
    model = units.model("plot.marginal")
    rows = rows_where(units.informative & (units.weights > 0))
    columns, weights = [column[rows] for column in units.columns], units.weights[rows]
    whole = model.counts and np.ptp(columns[1]) == 0
    drawn = _simulated(units, model, rows)
    seen, predicted = (c[0] if whole else units.estimates(c) for c in (columns, drawn))
    total, label = weights.sum(), "data"
    if model.log:
        positive = rows_where(seen > 0)
        label += f", without {len(seen) - len(positive):,} at 0" * (len(positive) < len(seen))
        seen, weights = np.log10(seen[positive]), weights[positive]
        predicted = np.log10(np.maximum(predicted, 1e-300))
    view = _view(seen, weights, predicted)
    bins = int(np.clip(3 * total ** (1 / 3), 8, _MOST_BINS))
    edges = _whole_edges(view, bins) if whole else np.linspace(view.low, view.high, bins + 1)
    # Counts lie on a lattice, which bins of another width would meet differently.
    fine = edges if model.counts else np.linspace(view.low, view.high, _CURVE_BINS + 1)
    bars, curve = (
        _density(seen, weights, total, edges),
        _density(predicted, None, predicted.size, fine),
    )
    marks = np.unique(
        seen[(seen < edges[0]) | (seen > edges[-1]) | (len(seen) <= 50 and not whole)]
    )
    middles, marks = (fine[1:] + fine[:-1]) / 2, marks[evenly(len(marks), _MOST_MARKS)]

    ax = axes(ax)
    if model.log:
        edges, middles, marks = 10**edges, 10**middles, 10**marks
        ax.set_xscale("log")
    ax.stairs(bars, edges, fill=True, color=GREY, alpha=0.45, linewidth=0, label=label)
    marker = "o" if model.counts else ""
    ax.plot(middles, curve, color=BLUE, marker=marker, markersize=3, label="fitted marginal")
    ax.plot(marks, np.full(len(marks), 0.02), "|", color="0.2", transform=ax.get_xaxis_transform())
    if whole:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    if not model.log:
        view.covering(edges[0], edges[-1]).apply(ax)
    ax.set_ylim(bottom=0)
    ax.set_xlabel(units.data.names[0] if whole else model.label)
    ax.set_ylabel("probability" if whole else "density" + f" of log₁₀ {model.label}" * model.log)
    legend(ax)
    return ax


def _simulated(units: Units, model: Display, rows: Array) -> list[Array]:
    """Columns of new data, for pairs of a row and a quantile of its prior.

    The pairs form a golden-ratio lattice over rows in order of precision, so their average errs far
    less than that of random ones.
    """
    rows = rows[np.argsort(units.columns[1][rows], kind="stable")]
    steps, mass = np.arange(_PAIRS), np.cumsum(units.weights[rows])
    rows = rows[np.searchsorted(mass, (steps + 0.5) / _PAIRS * mass[-1])]
    levels = (steps * (round(_PAIRS * (math.sqrt(5) - 1) / 2) | 1) % _PAIRS + 0.5) / _PAIRS
    prior, data = units.at(rows)
    if isinstance(prior, Conditional):
        covariates = covariates_for(prior, data)
        covariates = np.where(np.isnan(covariates), prior.centre, covariates)
        prior = prior._replace(names=None).given(covariates)
        prior._raise_if_invalid()
    errors = in_float64(_errors, data, like=None)
    prior = jax.tree.map(
        lambda p: p.given_se(errors) if _has_trend(p) else p, prior, is_leaf=_has_trend
    )
    theta = prior.quantile(levels)
    low, high = data._domain
    if not np.all((theta >= low) & (theta <= high)):
        raise ValueError(f"fit_or_prior: {data._outside_domain(type(prior).__name__)}")
    theta, *others = (
        np.repeat(a, _REPLICATES) for a in (theta, *(c[rows] for c in units.columns[1:]))
    )
    with np.errstate(all="ignore"):
        return [model.draw(np.random.default_rng(0), theta, *others).astype(float), *others]


def _has_trend(prior: Any) -> bool:
    return isinstance(prior, Trended) and prior.se is None


def _errors(data: Any) -> Array:
    return data._locate(*data._rows().columns)[1]


def _view(seen: Array, weights: Array, predicted: Array) -> View:
    """The data's range, widened by up to half on each side to show the prediction's tails."""
    view = View.of(seen, weights)
    low, high = quantiles(predicted[:: _REPLICATES // 4], None, [0.002, 0.998])
    if width := view.high - view.low:
        low, high = max(low, view.low - width / 2), min(high, view.high + width / 2)
    view = view.covering(low, high)
    return (
        view if view.high > view.low else view.covering(view.low, view.low + (abs(view.low) or 1))
    )


def _whole_edges(view: View, bins: int) -> Array:
    """Bins that hold equally many whole numbers: one each, where that is legible."""
    first, last = math.ceil(view.low), math.floor(view.high)
    count = last - first + 1
    step = 1 if count <= max(bins, 30) else math.ceil(count / bins)
    return first - 0.5 + float(step) * np.arange(math.ceil(count / step) + 1)


def _density(values: Array, weights: Array, total: float, edges: Array) -> Array:
    found = np.histogram(values, len(edges) - 1, (edges[0], edges[-1]), weights=weights)[0]
    return found / total / np.diff(edges)
