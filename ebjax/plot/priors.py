"""The plot of a prior."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._numerics.backend import xp
from .._numerics.executor import portable
from .._numerics.pytree import Array
from ..bayes.mapping import core_of
from ..dist import Conditional, Discrete, Distribution, ScaledInvChi2, Trended
from ..dist.law import Law
from ..dist.mixture_law import MixtureLaw, groups_of
from .axes import BLUE, ORANGE, View, axes, legend, quantiles
from .inputs import checked_prior, evenly, prior_at

_UNITS, _BINS = 128, 400
# The quantiles of the continuous part that set the range.
_LEVELS = np.linspace(0.002, 0.998, 41)
# Every float of a size between these has its own place on the scale asinh(t / _TINY).
_TINY, _HUGE = 1e-150, 1e150


def prior(fit_or_prior: Any, ax: Axes | None = None) -> Axes:
    """Draw a prior's density as a curve and its atoms as stems, and return the Axes.

    Beside a density, a stem's probability is its share of the plot's height. A prior that depends
    on covariates is drawn at their means; pass `fit.prior.given(covariates)` for others. One that
    varies by unit is averaged over 128 evenly spaced units. An adaptive prior with a trend is drawn
    at a typical precision; pass `fit.prior.given_se(se)` for another.

    >>> import ebjax as eb
    >>> from matplotlib.figure import Figure
    >>> eb.plot.prior(eb.dist.Discrete([0, 2], [0.7, 0.3]), Figure().subplots()).get_ylabel()
    'probability'
    """
    shown, note = checked_prior(fit_or_prior), ""
    if isinstance(shown, Conditional):
        shown, note = shown.given(shown.centre[None]), ", at the mean covariates"
    elif (count := shown._units()) is not None:
        if not count:
            raise ValueError("fit_or_prior has no units to plot")
        shown, note = prior_at(shown, evenly(count, _UNITS)), ", averaged over units"
    if isinstance(shown, Trended) and shown.se is None:
        shown, note = shown._without_se_trend(), f"{note}, at a typical precision"
    average = _Average(shown)
    atoms, masses, continuous = average.atoms, average.masses, average.continuous > 0
    points = average.continuous_quantiles() if continuous else np.zeros(0)
    values = np.concatenate([atoms, points])
    log = _is_logarithmic(shown, values, masses)
    # The density gets room however little mass it has.
    shares = np.concatenate([masses, np.full(len(points), 1 / len(_LEVELS))])
    view = View.of(values, shares, tolerance=8)

    ax = axes(ax)
    if continuous:
        _draw_density(ax, average, view, points, log)
    else:
        ax.set(ylabel="probability", ylim=(0, 1.15 * masses.max()))
    if len(atoms):
        _draw_atoms(ax, atoms, masses, beside_density=continuous)
    if log:
        ax.set_xscale("log")
    else:
        view.apply(ax)
    ax.set_xlabel(f"θ{note}")
    return ax


@portable
def _atoms(law: Law, _: None, __: None) -> Array:
    return xp.stack(xp.broadcast_arrays(*MixtureLaw._unchecked(groups_of(law))._atoms()))


class _Average:
    """A distribution averaged over its units, as atoms and a continuous part."""

    def __init__(self, distribution: Distribution) -> None:
        self._distribution, self._units = distribution, distribution._units()
        if isinstance(distribution, Discrete):
            found = np.stack(np.broadcast_arrays(distribution.atoms, distribution.weights), -2)
        else:
            found = distribution._evaluate(_atoms)
        places, masses = found[..., 0, :].ravel(), found[..., 1, :].ravel() / (self._units or 1)
        self.atoms, index = np.unique(places[masses > 0], return_inverse=True)
        self.masses = np.bincount(index, masses[masses > 0], len(self.atoms))
        # Less than this is lost in the rounding of the cdf.
        rest = 1 - self.masses.sum()
        self.continuous = rest if rest > 1e-9 and not isinstance(distribution, Discrete) else 0.0

    def continuous_cdf(self, t: Array) -> Array:
        if self._units is None:
            whole = self._distribution.cdf(t)
        else:
            tiled = prior_at(self._distribution, np.repeat(np.arange(self._units), len(t)))
            whole = tiled.cdf(np.tile(t, self._units)).reshape(self._units, -1).mean(axis=0)
        return whole - np.r_[0, self.masses.cumsum()][np.searchsorted(self.atoms, t, "right")]

    def continuous_quantiles(self) -> Array:
        low, high = (np.full(len(_LEVELS), np.arcsinh(end / _TINY)) for end in (-_HUGE, _HUGE))
        for _ in range(54):
            middle = (low + high) / 2
            reached = self.continuous_cdf(_TINY * np.sinh(middle)) >= _LEVELS * self.continuous
            low, high = np.where(reached, low, middle), np.where(reached, middle, high)
        return _TINY * np.sinh(high)


def _is_logarithmic(shown: Distribution, values: Array, masses: Array) -> bool:
    """For a prior of variances, or positive atoms whose sizes differ by orders of magnitude."""
    if isinstance(core_of(shown), Discrete) and values.min() > 0:
        low, middle, high = quantiles(values, masses, [0.1, 0.5, 0.99])
        return bool(high > 10 * middle > 20 * low)
    kind = getattr(core_of(shown), "components", core_of(shown))
    trended = getattr(getattr(shown, "conjugate", None), "name", None) == "scaled_inv_chi2"
    return (trended or isinstance(kind, ScaledInvChi2)) and values.max() > values.min() > 0


def _draw_density(ax: Axes, average: _Average, view: View, points: Array, log: bool) -> None:
    if log:
        edges = np.geomspace(points[0], points[-1], _BINS + 1)
    else:
        inner = np.clip(points[[0, -1]], view.low, view.high)
        margin = 0.03 * (inner[1] - inner[0])
        ends = view.forward(points[[0, -1]]) + np.array([-margin, margin])
        edges = view.inverse(np.linspace(ends[0], ends[1], _BINS + 1))
    # A density may be narrower than the search for its quantiles can resolve.
    edges = np.unique(np.r_[edges, points[0] - 1e-12 * abs(points[0])])
    widths = np.diff(np.log10(edges) if log else edges)
    heights = np.maximum(np.diff(average.continuous_cdf(edges)), 0) / widths
    middles = (edges[1:] + edges[:-1]) / 2
    label = f"continuous part, probability {average.continuous:.3g}" if len(average.atoms) else None
    ax.plot(middles, heights, color=BLUE, label=label)
    ax.fill_between(middles, heights, color=BLUE, alpha=0.15, linewidth=0)
    # A narrow peak runs off the top, and so does not flatten the rest.
    top = min(heights.max(), 6 * np.quantile(heights[heights > 0], 0.95))
    ax.set_ylim(0, (1.3 if len(average.atoms) else 1.05) * top)
    ax.set_ylabel("density of log₁₀ θ" if log else "density")


def _draw_atoms(ax: Axes, atoms: Array, masses: Array, *, beside_density: bool) -> None:
    colour, label, frame = BLUE, None, ax.transData
    if beside_density or len(atoms) == 1:
        where = f"at {atoms[0]:.4g}" if len(atoms) == 1 else f"at {len(atoms)} points"
        label = f"mass {where}, probability {masses.sum():.3g}"
    if beside_density:
        colour, frame = ORANGE, ax.get_xaxis_transform()
    few = len(atoms) <= 60
    ax.vlines(atoms, 0, masses, colors=colour, linewidth=1.5 if few else 0.7, transform=frame)
    style: Any = {"color": colour, "markersize": 5 if few else 2, "clip_on": False}
    ax.plot(atoms, masses, "o", transform=frame, label=label, **style)
    if label:
        legend(ax)
