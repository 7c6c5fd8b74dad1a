"""The mean and sd of θ on the link scale, and how they follow a unit's features.

These are estimating equations in the first two moments of each unit's own estimate, which hold
whatever the shape of G. They place the candidates, which the exact likelihood then weighs.
"""

from typing import Any, NamedTuple

import numpy as np

from ..._numerics.backend import xp
from ..._numerics.pytree import Array
from ..._numerics.staging import fetch, repeat
from ..._passes.units import Rows
from ..._reduction.estimates import located
from ..._special.elementary import root
from ...data.base import Data, ScaledData
from ...dist.conjugate import Conjugate
from .rows import slice_means

# A unit this many sds out has half its weight. None is so far among 1e9 normal units.
OUTLYING = 7.0
_QUARTILES = np.array([0.15, 0.35, 0.4, 0.6, 0.65, 0.85])


class Units(NamedTuple):
    """Few rows, with each one's own estimate of θ."""

    model: Any
    conjugate: Conjugate
    rows: Rows
    counts: Array
    estimates: Array
    errors: Array  # on the stabilised scale
    centres: Array  # the estimates on the link scale, with half an event in place of none
    ends: Array  # the least and greatest centre that all the units together can show

    @classmethod
    def of(cls, model: Data, conjugate: Conjugate, rows: Rows) -> "Units":
        estimates, errors, counts = fetch(located(model, rows, conjugate.domain))
        if not isinstance(model, ScaledData):  # Its errors are those of θ itself.
            low, high = conjugate.domain
            step = xp.minimum(errors, (high - low) / 2)
            near = xp.clip(estimates, low + step, high - step)
            errors = errors * conjugate.stretch(near) / conjugate.slope(near)
        donor = counts.argmax()
        estimates, errors = (xp.where(counts > 0, a, a[donor]) for a in (estimates, errors))
        pooled = errors[donor] / xp.sqrt(xp.maximum(counts @ (errors[donor] / errors) ** 2, 1.0))
        ends = conjugate.link(conjugate.inside(xp.asarray([1e-300, 1e300]), pooled))
        ends = ends if conjugate.bounded else xp.asarray([-1e300, 1e300])
        centres = conjugate.link(conjugate.inside(estimates, errors))
        return cls(model, conjugate, rows, counts, estimates, errors, centres, ends)

    def stretch(self, centres: Array) -> Array:
        """From a standard error on the stabilised scale to one on the link scale."""
        mean = self.conjugate.mean(centres)
        if not isinstance(self.model, ScaledData):
            return self.conjugate.stretch(mean)
        return self.model._slope(mean) / self.conjugate.slope(mean)

    def widest(self, centres: Array) -> Array:
        """The greatest sd that the data could show.

        A gamma of sd s has nearly all its mass at 0 and its mean in one unit of s², so that needs
        many units with events. A beta's variance is under mean · (1 − mean).
        """
        low, high = self.conjugate.domain
        if not self.conjugate.bounded:
            return xp.inf
        seen = xp.minimum(
            self.counts @ (self.estimates > low), self.counts @ (self.estimates < high)
        )
        most = 0.9 / self.conjugate.slope(self.conjugate.mean(centres)) if high == 1 else xp.inf
        return xp.sqrt(xp.minimum(1 + 4 * seen, most))

    def residuals(self, centres: Array, signal: Array, outlying: float) -> tuple[Array, ...]:
        """Working residuals, their variances, the part due to `signal`, and robust weights."""
        mean = self.conjugate.mean(centres)
        residuals = (self.estimates - mean) / self.conjugate.slope(mean)
        signal = signal * xp.maximum(1 + self.conjugate.curvature * self.errors**2, 0.0)
        variances = signal + (self.errors * self.stretch(centres)) ** 2
        # A rare event has a huge residual, and yet is no outlier on the link scale.
        squares = xp.minimum(residuals**2, (self.centres - centres) ** 2) / variances
        weights = self.counts / (1 + xp.minimum(squares / outlying**2, 1e100) ** 2)
        return residuals, variances, signal / variances, weights

    def start(self, offset: Array, scale: Array) -> tuple[Array, Array]:
        """The median of (centres − offset) / scale, and a robust sd that includes the noise."""
        conjugate = self.conjugate
        low, _, median, _, high = slice_means(
            (self.centres - offset) / scale, self.counts, _QUARTILES
        )
        # Where most units have no event, their median shows only how small the exposures are.
        precisions = self.counts * (self.errors.min() / self.errors) ** 2
        eventless = self.counts @ (conjugate.inside(self.estimates, self.errors) != self.estimates)
        limits = conjugate.mean(self.ends)
        pooled = conjugate.link(xp.clip(precisions @ self.estimates / precisions.sum(), *limits))
        median = xp.where(eventless > 0.4 * self.counts.sum(), pooled, median)
        noise = self.errors * self.stretch(offset + scale * median) / scale
        finest = noise.min()
        noise = finest / xp.sqrt(self.counts @ (finest / noise) ** 2 / self.counts.sum())
        return median, xp.hypot((high - low) / 1.35, noise)


class Line(NamedTuple):
    """Coefficients, intercept first, and their sandwich covariance."""

    coefficients: Array
    covariance: Array

    def kept(self) -> Array:
        """The James–Stein factor of the slopes, or 0 unless Wald's test passes at about 5%."""
        slopes, covariance = self.coefficients[1:], self.covariance[1:, 1:]
        wald, size = slopes @ xp.linalg.solve(covariance, slopes), len(slopes)
        return xp.where(wald > size + 2 * (2 * size) ** 0.5, 1 - size / xp.maximum(wald, size), 0.0)


def _scored(design: Array, at: Array, scores: Array, information: Array, ridge: Array) -> Array:
    matrix = (design.T * information) @ design + xp.diag(ridge)
    return xp.linalg.solve(matrix, scores @ design - ridge * at)


def regress(
    units: Units, offset: Array, scale: Array, design: Array, start: tuple[Array, ...], steps: int
) -> tuple[Line, Line]:
    """Fisher scoring for centre = offset + scale · design @ β, and sd² = scale² exp(design @ γ).

    `start` is the centre, the sd, and the sd of all the estimates. The design's columns have
    variance 1, and slopes have normal priors: of that last sd for β, and of sd 1 for γ.
    """
    centre, sd, unit = start
    size, moving = design.shape[1], unit * xp.asarray(scale)[..., None] * design
    first = 1.0 * (xp.arange(size) == 0)
    ridge, bounded = 1 - first + 1e-12, units.conjugate.bounded

    def equations(beta: Array, gamma: Array) -> list[tuple[Array, ...]]:
        centres = xp.clip(offset + scale * centre + moving @ beta, *units.ends)
        signal = (scale * sd) ** 2 * xp.exp(xp.clip(design @ gamma, -100, 100))
        residuals, variances, share, weights = units.residuals(centres, signal, OUTLYING)
        # One unit of excess for each slope is REML. The intercept's is a flat prior on the sd.
        excess = share * (residuals**2 / variances - 1) + (size + 1) / units.counts.sum()
        return [
            (moving, beta, weights * residuals / variances, weights / variances, ridge),
            (design, gamma, weights * excess / 2, weights * share**2 / 2 + 0.5 / len(share), ridge),
        ]

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        beta, gamma = (_scored(*equation) for equation in equations(*state))
        # On a log scale the equations are linear only over about one unit.
        beta = beta / xp.maximum(1.0, bounded * unit * xp.abs(beta).max())
        return state[0] + beta, state[1] + gamma / xp.maximum(1.0, xp.abs(gamma).max() / 2)

    def line(matrix: Array, at: Array, scores: Array, information: Array, ridge: Array) -> Line:
        inverse = xp.linalg.inv((matrix.T * information) @ matrix + xp.diag(ridge))
        squares = scores**2 / xp.where(units.counts > 0, units.counts, 1.0)
        move = inverse @ (scores @ matrix - ridge * at)
        covariance = inverse @ ((matrix.T * squares) @ matrix + xp.diag(ridge)) @ inverse
        return Line(at + move * (1 - first), covariance)

    state = repeat(steps, step, (xp.zeros(size), xp.zeros(size)))
    beta, gamma = (line(*equation) for equation in equations(*state))
    return (
        Line(centre * first + unit * beta.coefficients, unit * unit * beta.covariance),
        Line(xp.log(sd) * first + gamma.coefficients / 2, gamma.covariance / 4),
    )


def standardised(features: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Each column's mean and sd, and the columns in those units. A constant one becomes 0.

    So does a missing value.
    """
    known = (counts[:, None] > 0) & ~xp.isnan(features)
    total = xp.where(known.any(axis=0), counts @ known, 1.0)
    centre = counts @ xp.where(known, features, 0.0) / total
    features = xp.where(known, features, centre)
    sd = root(counts @ (features - centre) ** 2 / total)
    varies = sd > 1e-12 * xp.abs(centre)
    sd = xp.where(varies, sd, 1.0)
    return centre, sd, varies * (features - centre) / sd
