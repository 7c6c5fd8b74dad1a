"""Plots with a mark for each unit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from .._numerics.arrays import as_number
from .._numerics.labels import shared_labels
from .._numerics.pytree import Array
from ..bayes import posterior
from ..fitting import Fit
from .axes import BLUE, GREY, ORANGE, View, axes, legend, quantiles
from .inputs import checked_prior, checked_units, evenly, rows_where

# Above _ALL_POINTS units, each cell of a _CELLS by _CELLS grid over the plot shows one.
_ALL_POINTS, _CELLS = 2000, 150
_MOST_INTERVALS, _MOST_LABELS, _EXTREMES, _LONGEST_LABEL = 300, 50, 10, 40


def shrinkage(fit_or_prior: Any, data: Any, ax: Axes | None = None) -> Axes:
    """Draw each unit's posterior mean against its own estimate, and return the Axes.

    Colours tell thirds of the units apart by precision. Of units that would overlap, one is drawn;
    the extremes always are. Omitted and uninformative rows have no estimate, and are left out.

    >>> import ebjax as eb
    >>> from matplotlib.figure import Figure
    >>> prior, data = eb.dist.Normal(0, 1), eb.NormalData([-2.0, 0.5, 3.0])
    >>> eb.plot.shrinkage(prior, data, Figure().subplots()).get_ylabel()
    'posterior mean'
    """
    units = checked_units(fit_or_prior, data)
    model = units.model("plot.shrinkage")
    raw, shrunk = units.estimates(), posterior(units.prior, units.data).mean()
    rows = rows_where(units.informative & np.isfinite(shrunk))
    raw, shrunk, precision = raw[rows], shrunk[rows], units.columns[1][rows]
    log = model.log and min(raw.min(), shrunk.min()) > 0
    view = View.of(raw)
    if (beyond := shrunk[(shrunk < view.least) | (shrunk > view.most)]).size:
        view = view.covering(beyond.min(), beyond.max())
    place = np.log if log else view.forward
    kept = _apart(place(raw), place(shrunk))

    ax = axes(ax)
    size = float(np.clip(250 / len(kept) ** 0.5, 4, 30))
    for label, colour, group in _by_precision(units.data.names[1], precision):
        chosen = kept[group[kept]]
        style: Any = {"color": colour, "linewidths": 0, "rasterized": len(kept) > _ALL_POINTS}
        ax.scatter(raw[chosen], shrunk[chosen], size, label=label, **style)
    ends = [view.least, view.most]
    ax.plot(ends, ends, "--", color=GREY, linewidth=1, zorder=0.5, label="no shrinkage")
    if log:
        ax.set(xscale="log", yscale="log")
    else:
        view.apply(ax, "x")
        view.apply(ax, "y")
    ax.set(xlabel=model.label, ylabel="posterior mean")
    legend(ax, loc="upper left")
    return ax


def _apart(x: Array, y: Array) -> Array:
    """The positions of points that cover the same ground as all of them."""
    if len(x) <= _ALL_POINTS:
        return np.arange(len(x))
    low = min(x.min(), y.min())
    span = max(x.max(), y.max()) - low or 1.0
    across, up = (((a - low) / span * _CELLS).astype(int) for a in (x, y))
    chosen = np.full((_CELLS + 1) ** 2, x.argmin())
    chosen[across * (_CELLS + 1) + up] = np.arange(len(x))
    return np.unique([*chosen, x.argmin(), x.argmax(), y.argmin(), y.argmax()])


def _by_precision(name: str, values: Array) -> Iterator[tuple[str | None, str, Array]]:
    """A label, a colour and a mask for up to three groups."""
    if not np.ptp(values):
        yield None, BLUE, np.ones(len(values), bool)
        return
    thirds = np.searchsorted(quantiles(values, None, [1 / 3, 2 / 3]), values)
    for third, colour in enumerate([BLUE, "#1b9e77", ORANGE]):
        if (group := thirds == third).any():
            ends = (values[group].min(), values[group].max())
            texts = dict.fromkeys(f"{v:,.0f}" if 100 <= v < 1e7 else f"{v:.3g}" for v in ends)
            yield f"{name} {' to '.join(texts)}", colour, group


def intervals(
    fit: Any, data: Any, level: float = 0.95, labels: Any = None, ax: Axes | None = None
) -> Axes:
    """Draw each unit's posterior mean and interval, the largest mean on top; return the Axes.

    They are those of `fit.summary`, or for a bare prior those of its posterior. `labels`
    has one name a row. Of more than 300 units, the ten at each end and evenly spaced ranks between
    are drawn. Omitted rows are left out.

    >>> import ebjax as eb
    >>> from matplotlib.figure import Figure
    >>> prior, data = eb.dist.Normal(0, 1), eb.NormalData([-2.0, 3.0])
    >>> ax = eb.plot.intervals(prior, data, labels=["low", "high"], ax=Figure().subplots())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['high', 'low']
    """
    units, level = checked_units(fit, data), float(as_number("level", level))
    if not 0 < level < 1:
        raise ValueError(f"level must be strictly between 0 and 1, not {level}")
    shared_labels({"data": data, "labels": labels})
    names = _checked_labels(labels, len(units.data))
    model, rows = units.data._display, rows_where(units.present)
    if isinstance(fit, Fit):
        units = units._replace(prior=checked_prior(fit.predictive))
    means = posterior(units.prior, units.data).mean()
    raw = np.where(units.informative, units.estimates(), np.nan)
    # A collapsed prior gives every unit one mean, and then their own estimates set the order.
    key = means[rows] if means[rows].min() < means[rows].max() else raw[rows]
    ranks = _shown_ranks(len(rows))
    shown = rows[np.argsort(-key, kind="stable")[ranks - 1]]
    lower, upper = posterior(*units.at(shown)).interval(level)
    means, raw, listed = means[shown], raw[shown], len(shown) <= _MOST_LABELS
    values = np.concatenate([lower, means, upper, raw if listed else []])
    # Each interval drawn stands for the ranks up to the next.
    shares = np.resize(np.diff(ranks, append=ranks[-1] + 1), len(values))[np.isfinite(values)]
    values = values[np.isfinite(values)]
    log = model is not None and model.log and values.min() > 0
    view = View.of(values, shares, 4 if listed else 1)
    if not listed and (own := raw[np.isfinite(raw)]).size:
        # Posteriors that nearly all sit on one atom would leave a linear stretch of no width.
        view = view.covering(*np.clip(quantiles(own, None, [0.05, 0.95]), view.least, view.most))

    ax = axes(ax, max(3.0, 1.5 + 0.18 * len(shown)) if listed else 4.5)
    # An unbounded interval runs to the edge of the others.
    lower, upper = np.maximum(lower, view.least), np.minimum(upper, view.most)
    style: Any = {"linewidth": 1.8 if listed else 0.8, "alpha": 0.55}
    ax.hlines(ranks, lower, upper, colors=BLUE, label=f"{100 * level:.6g}% interval", **style)
    ax.plot(means, ranks, "o", color=BLUE, markersize=4 if listed else 1.5, label="posterior mean")
    if listed and model is not None:
        ax.plot(raw, ranks, "x", color=GREY, markersize=4, label="unshrunk")
    if log:
        ax.set_xscale("log")
    else:
        view.apply(ax)
    _label_ranks(ax, ranks, None if names is None else [names[row] for row in shown])
    ax.set_xlabel("θ")
    if listed:
        ax.legend(loc="upper center", ncols=3, fontsize="small", frameon=False, columnspacing=1)
    else:
        legend(ax, f"{len(shown)} of {len(rows):,} units" if len(shown) < len(rows) else None)
    return ax


def _checked_labels(labels: Any, count: int) -> list[Any] | None:
    if labels is None:
        return None
    if isinstance(labels, str) or not hasattr(labels, "__len__") or len(labels) != count:
        raise ValueError(f"labels needs one name for each of the {count} rows of data")
    return list(labels)


def _shown_ranks(count: int) -> Array:
    if count <= _MOST_INTERVALS:
        return 1 + np.arange(count)
    ends = np.arange(_EXTREMES)
    between = _EXTREMES + evenly(count - 2 * _EXTREMES, _MOST_INTERVALS - 2 * _EXTREMES)
    return 1 + np.concatenate([ends, between, count - _EXTREMES + ends])


def _label_ranks(ax: Axes, ranks: Array, names: list[Any] | None) -> None:
    margin, points = max(0.7, 0.02 * ranks[-1]), 72 * ax.bbox.height / ax.figure.dpi
    # A short list has its legend in a band above the first rank.
    band = (len(ranks) <= _MOST_LABELS) * (ranks[-1] + 1) * 20 / max(points - 20, 20)
    ax.set_ylim(ranks[-1] + margin, 1 - margin - band)
    if names is None:
        steps = MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]).tick_values(1, ranks[-1] + 0.5)
        ax.set_yticks([1, *(at for at in steps if max(1, ranks[-1] / 20) < at <= ranks[-1])])
        ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        ax.set_ylabel("rank")
        return
    ticks = np.arange(len(ranks))
    if len(ranks) > _MOST_LABELS:
        ticks = np.searchsorted(ranks, 1 + evenly(ranks[-1], 20))
        ax.set_ylabel("some of the units, by rank")
    texts = [str(names[tick]) for tick in ticks]
    texts = [t if len(t) <= _LONGEST_LABEL else t[: _LONGEST_LABEL - 1] + "…" for t in texts]
    size = np.clip(0.85 * points / len(ticks), 4, 9)
    ax.set_yticks(ranks[ticks], texts, fontsize=size, parse_math=False, usetex=False)
