"""Spike-and-slab priors: θ is exactly `loc` with probability `pi0`."""

import math
from typing import Any, ClassVar

from .. import dist
from .._numerics.arrays import Check
from .._numerics.backend import xp
from .._numerics.pytree import Array
from .._reduction.estimates import UnitEstimates
from ..data import Data
from ..dist.exponential import HalfLine
from ..dist.law import Atom, Law
from ..dist.mixture_law import mixed
from ._links import Link, Location, OneSidedScale, Scale, Share
from ._parametric import Parametric
from ._terms import Values

_SCALES = 16
_SLAB_SHARES = 0.95, 0.6, 0.2
# A spike can sit on any crowd of units, or on one precise unit.
_CROWDS, _PRECISE_UNITS = 48, 16


def _excess_sd(rough: UnitEstimates, loc: Array, spread: Array) -> Array:
    """The sd about `loc` beyond the noise, weighing units as a prior of this `spread` would.

    It is at least its own standard error, since a fit can find signal as faint as that.
    """
    signal = 1 / (1 + (rough.errors / spread) ** 2)
    weights = rough.shares * signal
    excess = (weights * (signal * ((rough.estimates - loc) / spread) ** 2 + signal - 1)) @ xp.ones(
        len(rough.shares)
    )
    least = (rough.noise / spread) ** 2 * xp.where(rough.shares > 0, rough.shares, 1.0).min() ** 0.5
    return spread * xp.sqrt(
        xp.maximum((excess / ((signal * signal) @ rough.shares))[:, None], least)
    )


class _SpikeAndSlab(Parametric):
    _links: ClassVar = {"loc": Location, "pi0": Share, "scale": Scale}
    _centre, _spread, _peaks = "loc", "scale", 4
    _slab: ClassVar[type[dist.Distribution]]
    # The slab's mean and its root mean square about `loc`, for a scale of 1.
    _slab_mean: ClassVar[float] = 0.0
    _slab_size: ClassVar[float] = math.sqrt(2)
    loc: Array | None
    pi0: Array | None
    scale: Array | None

    def __init__(self, *, loc: Any, pi0: Any = None, scale: Any = None) -> None:
        super().__init__(loc=loc, pi0=pi0, scale=scale)

    def _law(self, loc: Array, pi0: tuple[Array, Array], scale: Array) -> Law:
        return mixed(pi0, [Atom._unchecked(loc), self._slab._unchecked(loc, scale)._law()])

    def _prior(self, loc: Array, pi0: tuple[Array, Array], scale: Array) -> dist.Mixture:
        components = dist.PointMass._unchecked(loc), self._slab._unchecked(loc, abs(scale))
        return dist.Mixture._unchecked(xp.stack(pi0, axis=-1), components)

    def _parameters_of(self, prior: Any) -> Values | None:
        parts: Any = prior._listed() if isinstance(prior, dist.Mixture) else ()
        if tuple(map(type, parts)) != (dist.PointMass, self._slab):
            return None
        return {"loc": parts[0].loc, "pi0": prior.weights[0], "scale": parts[1].scale}

    def _scaled_links(self, rough: UnitEstimates) -> dict[str, Link]:
        centre, scale = rough.centre(), self._links["scale"](unit=rough.noise)
        return {"loc": Location(centre, rough.reach(centre)), "pi0": Share(0.5), "scale": scale}

    def _candidates(self, rough: UnitEstimates) -> Values:
        """No slab, then a grid of scales, and if `loc` is free, places for the spike."""
        centre = rough.centre() if self.loc is None else self.loc
        spreads, first = (
            rough.spreads(centre, _SCALES)[:, None],
            xp.arange(_SCALES)[:, None] == 0,
        )
        if self.pi0 is None:
            # Without a slab its scale is free, and one near the noise lets a faint slab show.
            spreads = xp.where(first, rough.noise, spreads)
            matching = xp.minimum((_excess_sd(rough, centre, spreads) / spreads) ** 2, 1.0)
            share = xp.where(
                first, 0.0, matching * xp.asarray([1.0, 0.2, 0.5][: 2 + (self.loc is None)])
            )
        else:
            share = 1 - self.pi0
        scale, loc = spreads / self._slab_size, centre
        if self.loc is None:
            mean = rough.centre(xp.where(first, 0.0, spreads))
            loc = xp.concatenate(xp.broadcast_arrays(mean, centre, rough.quantiles(0.5)), axis=1)
            loc -= self._slab_mean * share * scale * xp.asarray([1.0, 0.0, 0.0])
        elif self._slab_mean:
            # A one-sided slab far narrower than the noise still shows, by shifting the mean.
            narrow, shift = xp.arange(_SCALES)[:, None] == 1, rough.centre() - self.loc
            narrow &= (shift > 0) & (shift < scale)
            scale, share = xp.where(narrow, shift, scale), xp.where(narrow, 1.0, share)
        scale_grid = xp.broadcast_arrays(loc, share, scale)
        if self.loc is None:
            places = xp.broadcast_arrays(*self._places(rough))
            scale_grid = [xp.concatenate(pair) for pair in zip(scale_grid, places, strict=True)]
        return {"loc": scale_grid[0], "pi0": 1 - scale_grid[1], "scale": scale_grid[2]}

    def _places(self, rough: UnitEstimates) -> tuple[Array, Array, Array]:
        """Each with the scale that explains the rest of the data's spread about it."""
        crowds = rough.quantiles(xp.linspace(1e-9, 1, _CROWDS))
        precise = xp.argsort(rough.errors)[:_PRECISE_UNITS]
        precise = xp.where(rough.shares[precise] > 0, rough.estimates[precise], crowds[0])
        loc = xp.sort(xp.concatenate([crowds, precise]))[:, None]
        spread = rough.reach(rough.centre()) * xp.ones_like(loc)
        for _ in range(3):
            spread = _excess_sd(rough, loc, spread)
        shares = xp.asarray(_SLAB_SHARES) if self.pi0 is None else xp.full(3, 1 - self.pi0)
        return loc, shares, spread / xp.sqrt(xp.maximum(shares, 1e-4)) / self._slab_size

    def _settled(self, coordinates: Values, flat: Values) -> tuple[Values, Values]:
        """A slab of scale 0 is the spike again."""
        if self.pi0 is not None or self.scale is not None:
            return coordinates, flat
        null = (coordinates["scale"] == 0) | (coordinates["pi0"] % 2 == 0)
        settled = {"pi0": xp.where(null, 0.0, coordinates["pi0"])}
        return coordinates | settled, flat | {
            "pi0": flat["pi0"] & ~null,
            "scale": flat["scale"] | null,
        }


class PointNormal(_SpikeAndSlab):
    """θ is `loc` with probability `pi0`, and otherwise N(loc, scale²). None is estimated.

    `loc` has no default: pass `loc=0` for effects, or `loc=None` to estimate it.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30], se=0.01)
    >>> fit = eb.fit(data, eb.families.PointNormal(loc=0))
    >>> print(fit.parameters["pi0"].round(2), fit.parameters["scale"].round())
    0.75 30.0
    """

    _slab, _component, _slab_size = dist.Normal, dist.Normal, 1.0


class PointLaplace(_SpikeAndSlab):
    """θ is `loc` with probability `pi0`, and otherwise Laplace(loc, scale). None is estimated.

    `loc` has no default: pass `loc=0` for effects, or `loc=None` to estimate it.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30], se=0.01)
    >>> fit = eb.fit(data, eb.families.PointLaplace(loc=0))
    >>> print(fit.parameters["pi0"].round(2), fit.parameters["scale"].round())
    0.75 30.0
    """

    _slab, _component = dist.Laplace, HalfLine


class PointExponential(_SpikeAndSlab):
    """θ is `loc` with probability `pi0`, and otherwise above it by an exponential of mean `scale`.

    None is estimated. `loc` has no default. For counts and variances it must be a number.

    >>> import ebjax as eb
    >>> data = eb.NormalData([0, 0, 0, 30], se=0.01)
    >>> fit = eb.fit(data, eb.families.PointExponential(loc=0))
    >>> print(fit.parameters["pi0"].round(2), fit.parameters["scale"].round())
    0.75 30.0
    """

    _links: ClassVar = {"loc": Location, "pi0": Share, "scale": OneSidedScale}
    _slab, _component, _slab_mean = dist.Exponential, HalfLine, 1.0

    def _model_checks(self, model: Data) -> list[Check]:
        if "loc" in self._free() or model._domain[1] < math.inf:
            return super()._model_checks(model)
        return [model._unsuitable(self.loc, "loc")]
