"""A fitted prior, widened for having been estimated. docs/adaptive.md gives the method."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import Check
from .._numerics.backend import constant, where, xp
from .._numerics.broadcasting import joined, vector
from .._numerics.pytree import Array, Record, Tree
from .._special.elementary import root
from .base import Distribution, finite
from .conditional import Conditional
from .conjugate import Conjugate
from .discrete import Discrete
from .inverse_chi2 import InverseChi2BySpread
from .law import Atom, Law
from .mixture_law import Group, MixtureLaw, Single, groups_of, mixed

# The tail's weight in units, and its components' widths in units of the data's spread.
TAIL_UNITS = 0.25
TAIL_SDS, TAIL_SHARES = np.array([1.5, 4, 12, 1000]), np.array([0.6, 0.3, 0.1 - 1e-6, 1e-6])
_SPREADS, _FEW_UNITS, _SPIKE_SHARE = 5, 30.0, 0.25


def with_doubt(sd: Array, noise: Array, units: Array, placed: Array) -> Array:
    """A component's sd, given the `units` that show it and whether its place was estimated.

    Their mean has variance (sd² + noise²) / n, and a variance under noise² / √n does not show.
    """
    variance = sd * sd + placed * (noise * noise + sd * sd) / xp.maximum(units - 0.8, 0.2)
    return xp.sqrt(xp.maximum(variance, 0.5 * noise * noise / xp.sqrt(xp.maximum(units, 1.0))))


def spread_nodes(
    sd: Array, noise: Array, units: Array, index: Array, top: Array = np.inf
) -> tuple[Array, Array]:
    """The sds that `units` leave plausible, and the length that each one stands for.

    They cover four standard errors, √(2 / n), of the log of sd² + noise², and stop at `top`.
    `index` counts them from 0.
    """
    error = xp.sqrt(2 / xp.maximum(units, 2.0))

    def end(errors: float, limit: Array) -> Array:
        variance = (1 + (sd / noise) ** 2) * xp.exp(error * errors)
        return xp.arcsinh(xp.minimum(noise * root(xp.maximum(variance - 1, 0.0)), limit) / noise)

    low, high = end(-4.0, top / 2), end(4.5, top)
    places = low + (high - low) * (index + 0.5) / len(index)
    return noise * xp.sinh(places), xp.cosh(places)


def tail_centres(conjugate: Conjugate, centre: Array, sds: Array) -> Array:
    """An inverse χ² has a heavy right tail and almost no left one, so wide ones move left."""
    return centre - (conjugate.curvature > 0) * xp.minimum(sds, 100.0)


class Evidence(Record):
    """What a fit rests on: as much as `units` with one standard error, `noise`, would show."""

    units: Array
    noise: Array  # on the stabilised scale; 0 if unknown
    slopes: Array  # how many were estimated
    # 1 if the location was estimated, if the spread was, and if the family has a spike; or 0.
    located: Array
    scaled: Array
    spiked: Array
    centre: Array  # of the covariates, and their inverse covariance
    precision: Array
    # The leverage that a missing covariate adds. It is the square of its slope's z-score, since
    # that is `units` times the variance that it explains over the variance that is left.
    unknown: Array


class Predictive(Distribution):
    """`fit.predictive` of a named family.

    It is `prior` with its parameters' uncertainty, and with probability `share` the `adaptive`
    prior in its place. A part that has no share is None.
    """

    prior: Any
    adaptive: Any
    share: Array
    conjugate: Conjugate | None  # None leaves it to each posterior's model
    evidence: Evidence
    leverage: Array  # in units of that at the covariates' centre

    def _parts(self) -> list[Any]:
        return [part for part in (self.prior, self.adaptive) if part is not None]

    def _with_covariates(self, covariates: Array) -> "Predictive":
        prior, adaptive = (
            part._given(covariates) if isinstance(part, Conditional) else part
            for part in (self.prior, self.adaptive)
        )
        known, missing = self.evidence, covariates != covariates
        offsets = xp.where(known.precision.any(axis=0) & ~missing, covariates - known.centre, 0.0)
        leverage = 1 + (offsets @ known.precision * offsets).sum(axis=-1) + missing @ known.unknown
        return self._replace(prior=prior, adaptive=adaptive, leverage=leverage)

    def _without_se_trend(self) -> "Predictive":
        return self._replace(adaptive=self.adaptive and self.adaptive._without_se_trend())

    def _with_core(self, change: Callable[[Any], Any]) -> Distribution:
        return self

    def _checks(self) -> Iterator[Check]:
        for part in self._parts():
            yield from part._checks()
        yield Check(~((self.share >= 0) & (self.share <= 1)), "share", "is not in [0, 1]")
        yield Check(~(self.evidence.units > 0), "units", "is not positive")
        yield finite("leverage", self.leverage)

    def _ranks(self) -> list[tuple[str, int]]:
        shared = [("evidence", xp.ndim(leaf)) for leaf in jax.tree.leaves(self.evidence)]
        inner = [rank for part in self._parts() for rank in part._ranks()]
        return [*inner, ("share", 0), *shared, ("leverage", 0)]

    def _law(self) -> Law:
        return self._law_for(None, (), False)

    def _law_for(self, model: Any, row: Tree, informative: Array) -> Law:
        laws = [part._law_for(model, row, informative) for part in self._parts()]
        if self.prior is not None:
            conjugate = self.conjugate or (model is not None and model._conjugate()) or Conjugate()
            laws[0] = self._widened(laws[0], conjugate)
        return laws[0] if len(laws) == 1 else mixed([1 - self.share, self.share], laws)

    def _widened(self, law: Any, conjugate: Conjugate) -> Law:
        known, groups = self.evidence, components_of(law)
        finite_groups = tuple(g._replace(components=_with_moments(g.components)) for g in groups)
        mean, variance = MixtureLaw._unchecked(finite_groups)._moments()
        # Without a noise, the prior's own spread stands in.
        guess = xp.hypot(root(variance), 0.1 * mean + 1e-100) / conjugate.slope(mean)
        noise = where(known.noise > 0, known.noise, guess / conjugate.stretch(mean))

        def on_link(mean: Array, variance: Array) -> tuple[Array, Array, Array]:
            mean = conjugate.inside(mean, noise / xp.sqrt(known.units))
            sd = root(variance) / conjugate.slope(mean)
            return conjugate.link(mean), sd, noise * conjugate.stretch(mean)

        def widen(component: Any, weight: Array, *, alone: bool) -> Tree:
            centre, sd, error = on_link(*component._moments())
            units = known.units * weight + 1e-100
            share = self._uncertain_share(sd, error, units)
            if alone:
                sds, masses = self._spreads(sd, error, units * share)
            else:
                # A few units' NPMLE has atoms about two errors apart, each for its whole stretch.
                stretch = error / 3**0.5 * xp.minimum(100 / known.units, 1.0) ** 0.25
                sd = xp.maximum(sd, known.located * stretch)
                sds = with_doubt(sd, error, units * share / self.leverage, known.located)
                masses = 1.0
            share = share * xp.maximum(known.located, known.scaled)
            return weight * (1 - share), weight * share * masses, centre, sds

        kept, new, sizes = [], [], []
        for group, original in zip(finite_groups, groups, strict=True):
            alone = isinstance(group, Single)
            rest, *parts = group.each(partial(widen, alone=alone), group.weights)
            kept.append(original._replace(weights=rest))
            new.append(parts)
            sizes.append(_SPREADS if alone else group.size)
        (centre, sd, error), tail = (
            on_link(mean, variance),
            TAIL_UNITS / xp.maximum(known.units, 1.0),
        )
        doubt = xp.sqrt(1 + known.located * self.leverage / known.units)
        sds = vector(TAIL_SDS) * xp.hypot(sd, error) * doubt
        new.append([tail * vector(TAIL_SHARES), tail_centres(conjugate, centre, sds), sds])
        weights, centres, sds = (joined(a, [*sizes, len(sds)]) for a in zip(*new, strict=True))
        whole = MixtureLaw._unchecked((*kept, Group(weights, conjugate.at(centres, sds))))
        return mixed([1 / (1 + tail)], [whole])

    def _uncertain_share(self, sd: Array, error: Array, units: Array) -> Array:
        """So much of a component is as uncertain as a fit to a few units without noise.

        The rest keeps its shape. The whole then has the variance that all its units leave.
        """
        few, reliability = _FEW_UNITS * self.leverage, (sd / xp.hypot(sd, error)) ** 2
        share = few / xp.maximum(units * reliability**2, few)
        return where((sd == 0) & (self.evidence.spiked > 0), _SPIKE_SHARE, share)

    def _spreads(self, sd: Array, error: Array, units: Array) -> tuple[Array, Array]:
        """A new θ's sds and their probabilities, by normal theory with flat priors."""
        known = self.evidence
        free = xp.maximum(units - known.located - known.slopes, 0.5)
        total = (sd**2 + error**2) * xp.maximum(units / free, 1.0)
        index = vector(np.arange(_SPREADS))
        sds, lengths = spread_nodes(root(xp.maximum(total - error**2, 0.0)), error, free, index)
        ratio = total / (sds**2 + error**2)
        logs = xp.log(lengths) + free * (xp.log(ratio) - ratio) / 2
        masses = xp.exp(logs - constant(logs).max(axis=0))
        sds = where(known.scaled > 0, sds, sd)
        doubt = known.located * self.leverage * (sds**2 + error**2) / xp.maximum(units, 1.0)
        return root(sds**2 + doubt), masses / masses.sum(axis=0)

    def _shown(self) -> dict[str, Any]:
        return {"prior": self.prior, "adaptive": self.adaptive, "share": self.share}


def components_of(law: Any) -> tuple[Group, ...]:
    """`groups_of`, with each atom of a discrete law as a component."""
    if not isinstance(law, Discrete):
        return groups_of(law)
    return (Group(law.weights / law.weights.sum(axis=0), Atom._unchecked(law.atoms)),)


def _with_moments(components: Any) -> Any:
    """An inverse χ² with few degrees of freedom has none, and counts as one with 5."""
    if not isinstance(components, InverseChi2BySpread):
        return components
    return components._replace(spread=xp.minimum(xp.abs(components.spread), 0.4**0.5))
