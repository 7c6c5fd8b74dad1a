"""Axes, colours, and a scale on which an outlier leaves room for the rest."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator

from .._numerics.pytree import Array

BLUE, ORANGE, GREY = "#1f6fb2", "#d95f02", "#8c8c8c"
# The share of the bulk's width that the outliers on one side get.
_ROOM = 0.25
_FEW = 8


def axes(ax: Axes | None, height: float = 4.0) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # A caller with its own Axes may not want a backend.

        return pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise ValueError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    return ax


def legend(ax: Axes, title: str | None = None, loc: Any = "best") -> None:
    ax.legend(title=title, loc=loc, fontsize="small", title_fontsize="small", edgecolor="none")


def quantiles(values: Array, weights: Array, levels: Any) -> Array:
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")


def _tick_label(labels: dict[float, str], at: float, _: Any) -> str:
    return labels.get(at, f"{at:g}").replace("-", "−")


class View(NamedTuple):
    """An axis from `least` to `most` that is linear from `low` to `high` and squeezed beyond."""

    least: float
    low: float
    high: float
    most: float

    @classmethod
    def of(cls, values: Array, weights: Array = None, tolerance: float = 1) -> "View":
        """Outliers lie far beyond the central 98%, or are a few very far beyond the central 60%.

        `tolerance` multiplies those distances.
        """
        low, high = least, most = values.min(), values.max()
        ends = quantiles(values, weights, [0.01, 0.2, 0.8, 0.99])
        # Among few values, one outlier is more than 1% of them.
        rules = (ends[1], ends[2], 25, _FEW), (ends[0], ends[3], 1, len(values))
        for first, last, widths, allowed in rules:
            margin = tolerance * widths * (last - first)
            near = values[
                (values >= max(low, first - margin)) & (values <= min(high, last + margin))
            ]
            if margin and len(values) - len(near) <= allowed:
                low, high = near.min(), near.max()
        width = high - low
        low = low - 0.04 * width if low - least > tolerance * width else least
        high = high + 0.04 * width if most - high > tolerance * width else most
        return cls(least, low, high, most)

    def covering(self, low: float, high: float) -> "View":
        low, high = min(low, self.low), max(high, self.high)
        return View(min(self.least, low), low, high, max(self.most, high))

    def _sides(self) -> list[tuple[int, float, float]]:
        """For each squeezed side: its sign, where it starts, and how far it reaches."""
        sides = (-1, self.low, self.low - self.least), (1, self.high, self.most - self.high)
        return [side for side in sides if side[2] > 0]

    def _warped(self, values: Array, inverse: bool) -> Array:
        width = self.high - self.low
        for sign, start, reach in self._sides():
            beyond = sign * (values - start) / width
            rate = np.log1p(reach / width) / _ROOM
            if inverse:
                moved = np.expm1(np.clip(beyond * rate, 0, 700))
            else:
                moved = np.log1p(np.maximum(beyond, 0)) / rate
            values = np.where(beyond > 0, start + sign * width * moved, values)
        return values

    def forward(self, values: Array) -> Array:
        return self._warped(values, inverse=False)

    def inverse(self, positions: Array) -> Array:
        return self._warped(positions, inverse=True)

    def apply(self, ax: Axes, which: str = "x") -> None:
        """Squeezed stretches are shaded, and have one tick, at the most extreme value."""
        if not self._sides():
            return
        getattr(ax, f"set_{which}scale")("function", functions=(self.forward, self.inverse))
        margin = 0.05 * (self.high - self.low)
        ends = self.forward(np.array([self.least, self.most])) + np.array([-margin, margin])
        limits = self.inverse(ends)
        ticks = np.asarray(MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        inner = ticks[(ticks >= self.low - margin / 99) & (ticks <= self.high + margin / 99)]
        labels = {tick: f"{tick:.12g}" for tick in inner}
        if which == "x" and sum(map(len, labels.values())) > 36:
            labels = {tick: labels[tick] for tick in inner[1::3]}
        for sign, start, reach in self._sides():
            span = ax.axvspan if which == "x" else ax.axhspan
            span(start, limits[int(sign > 0)], color=GREY, alpha=0.12, linewidth=0, zorder=0)
            extreme = start + sign * reach
            digits = 3 + int(np.log10(max(abs(extreme) / reach, 1)))
            labels[extreme] = f"{extreme:.{digits}g}"
        axis = getattr(ax, f"{which}axis")
        axis.set_major_locator(FixedLocator(sorted(labels)))
        axis.set_major_formatter(FuncFormatter(partial(_tick_label, labels)))
        getattr(ax, f"set_{which}lim")(*limits)
