"""Spike-and-slab priors: θ is exactly `loc` with probability `pi0`."""

import math
from typing import Any, ClassVar

from .. import dist
from .._numerics.arrays import Check
from .._numerics.pytree import Array
from .._numerics.staging import namespace
from ..data import Data
from ..dist.blend import blend
from ..dist.exponential import HalfLine
from ..dist.law import Atom, Law
from .links import Link, Location, OneSidedScale, Scale, Share
from .parametric import Parametric
from .pilot import Pilot
from .terms import Values

_SCALE_RUNGS = 20
_SLAB_SHARES = 1.0, 0.6, 0.25, 0.06, 0.008, 0.0003
# A spike can sit on any crowd of units, or on one precise unit.
_CROWDS, _PRECISE_UNITS = 48, 16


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
        return blend(pi0, [Atom._unchecked(loc), self._slab._unchecked(loc, scale)._law()])

    def _prior(self, loc: Array, pi0: tuple[Array, Array], scale: Array) -> dist.Mixture:
        components = dist.PointMass._unchecked(loc), self._slab._unchecked(loc, abs(scale))
        return dist.Mixture._unchecked(namespace().stack(pi0, axis=-1), components)

    def _parameters_of(self, prior: Any) -> Values | None:
        parts = prior._listed() if isinstance(prior, dist.Mixture) else ()
        if tuple(map(type, parts)) != (dist.PointMass, self._slab):
            return None
        return {"loc": parts[0].loc, "pi0": prior.weights[0], "scale": parts[1].scale}

    def _scaled_links(self, guide: Pilot) -> dict[str, Link]:
        centre, scale = guide.centre(), self._links["scale"](unit=guide.noise)
        return {"loc": Location(centre, guide.reach(centre)), "pi0": Share(0.5), "scale": scale}

    def _candidates(self, guide: Pilot) -> Values:
        """The model without a slab, a ladder of scales, and if `loc` is free, places for the spike."""
        xp = namespace()
        shares = xp.asarray(_SLAB_SHARES) if self.pi0 is None else 1 - self.pi0[None]
        spreads = guide.spreads(guide.centre() if self.loc is None else self.loc, _SCALE_RUNGS)
        first = xp.arange(_SCALE_RUNGS)[:, None] == 0
        # Without a slab its scale is free, and one near the noise lets a faint slab show.
        scale = xp.where(
            first & (self.pi0 is None), guide.noise, spreads[:, None] / self._slab_size
        )
        mean, median = guide.centres(spreads).T[:, :, None]
        share = xp.where(first, 0.0, shares)
        loc = xp.where(first | (shares > 0.5), mean - self._slab_mean * share * scale, median)
        ladder = xp.broadcast_arrays(loc, share, scale)
        if self.loc is None:
            places = xp.broadcast_arrays(*self._places(guide, shares))
            ladder = [xp.concatenate(pair) for pair in zip(ladder, places, strict=True)]
        return {"loc": ladder[0], "pi0": 1 - ladder[1], "scale": ladder[2]}

    def _places(self, guide: Pilot, shares: Array) -> tuple[Array, Array, Array]:
        """Each with the scale that explains the rest of the data's spread about it."""
        xp = namespace()
        crowds = guide.quantiles(xp.linspace(1e-9, 1, _CROWDS))
        precise = xp.argsort(guide.errors)[:_PRECISE_UNITS]
        precise = xp.where(guide.shares[precise] > 0, guide.estimates[precise], crowds[0])
        loc = xp.sort(xp.concatenate([crowds, precise]))[:, None]
        unit = guide.reach(guide.centre())
        squares, noise = ((guide.estimates - loc) / unit) ** 2, (guide.errors / unit) ** 2
        variance = xp.ones_like(loc)
        for _ in range(3):
            weights = guide.shares * (variance / (variance + noise)) ** 2
            excess = (weights * (squares - xp.minimum(noise, 1e100))).sum(axis=1) / weights.sum(
                axis=1
            )
            variance = xp.maximum(excess, (guide.noise / unit) ** 2 / 25)[:, None]
        shares = xp.minimum(shares, 0.95)
        return loc, shares, unit * xp.sqrt(variance / xp.maximum(shares, 1e-4)) / self._slab_size

    def _settled(self, coordinates: Values, flat: Values) -> tuple[Values, Values]:
        """A slab of scale 0 is the spike again."""
        if self.pi0 is not None or self.scale is not None:
            return coordinates, flat
        xp = namespace()
        null = (coordinates["scale"] == 0) | (coordinates["pi0"] % 2 == 0)
        settled = {"pi0": xp.where(null, 0.0, coordinates["pi0"])}
        return coordinates | settled, flat | {
            "pi0": flat["pi0"] & ~null,
            "scale": flat["scale"] | null,
        }


class PointNormal(_SpikeAndSlab):
    """θ is `loc` with probability `pi0`, and otherwise N(loc, scale²). None is estimated.

    `loc` has no default: pass `loc=0` for effects, or `loc=None` to estimate it.
    """

    _slab, _component, _slab_size = dist.Normal, dist.Normal, 1.0


class PointLaplace(_SpikeAndSlab):
    """θ is `loc` with probability `pi0`, and otherwise Laplace(loc, scale). None is estimated.

    `loc` has no default: pass `loc=0` for effects, or `loc=None` to estimate it.
    """

    _slab, _component = dist.Laplace, HalfLine


class PointExponential(_SpikeAndSlab):
    """θ is `loc` with probability `pi0`, and otherwise above it by an exponential of mean `scale`.

    None is estimated. `loc` has no default. For counts and variances it must be a number.
    """

    _links: ClassVar = {"loc": Location, "pi0": Share, "scale": OneSidedScale}
    _slab, _component, _slab_mean = dist.Exponential, HalfLine, 1.0

    def _model_checks(self, model: Data) -> list[Check]:
        if "loc" in self._free() or model._domain[1] < math.inf:
            return super()._model_checks(model)
        return [model._unsuitable(self.loc, "loc")]
