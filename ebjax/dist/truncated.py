"""Truncated normals: what a normal likelihood makes of a uniform or an exponential prior.

Their fields are the prior's and the observation's, with se > 0. The usual mean and limits would
lose a narrow window or a short scale to rounding, and be singular where the prior collapses.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .._numerics.backend import where, xp
from .._numerics.derivatives import with_gradient
from .._numerics.pytree import Array
from .._special.elementary import LOG_2PI, log
from .._special.gaussian import (
    FLAT_RATIO,
    ROOT_2PI,
    UNDERFLOW,
    Window,
    bell,
    log_average_bell,
    split_window,
    third_ratio,
)
from .exponential import HalfLine
from .law import Component
from .uniform import clamp, step_outside


class TruncatedNormal(Component):
    """N(x, se²) between `low` and `high`, which are finite and in order."""

    low: Array
    high: Array
    x: Array
    se: Array

    def _in_se(self, difference: Array) -> Array:
        return difference * (1 / self.se)

    def _standardised(self) -> Iterator[Array]:
        return map(self._in_se, (self.low - self.x, self.high - self.x, self.high - self.low))

    def _window(self) -> Window:
        return Window(*self._standardised())

    def _mode(self) -> Array:
        """On the same side of each tie as the point of `Window` that is nearest to 0."""
        return where(self.x <= self.low, self.low, where(self.x > self.high, self.high, self.x))

    def _log_evidence(self) -> Array:
        """The log of the normal density's average between the ends, which may be reversed."""
        return log_average_bell(*self._standardised()) - (0.5 * LOG_2PI + log(self.se))

    def _moments(self) -> tuple[Array, Array]:
        mean, variance = self._window().moments(self.se)
        return self._mode() + mean, variance

    def _tails(self, t: Array) -> tuple[Array, Array]:
        inside = (self.low <= t) & (t < self.high)
        # Outside, any cut will do that leaves some mass on one side.
        cut = where(inside, t, self.low)
        start, middle, end = (self._in_se(point - self.x) for point in (self.low, cut, self.high))
        after = where(inside, self._in_se(self.high - cut), 1.0)
        shares = split_window(
            start, middle, where(inside, end, middle + 1), self._in_se(cut - self.low), after
        )
        return step_outside(inside, t < self.low, *shares)

    def _support(self) -> tuple[Array, Array]:
        return self.low, self.high

    def _standard_step(self) -> tuple[Array, Array]:
        """The change in θ for each unit of u, and the number of units in the window."""
        width = self.high - self.low
        length = 1 + self._in_se(width) * (1 + self._window().gap)
        return width / length, length

    @property
    def _standard_range(self) -> tuple[Array, Array]:  # type: ignore[override]
        mode, length, point = self._mode(), self._standard_step()[1], self.low == self.high
        width = where(point, 1.0, self.high - self.low)
        before = where(point, where(self.x > self.high, 1.0, 0.0), (mode - self.low) / width)
        after = where(point, 1 - before, (self.high - mode) / width)
        return -before * length, after * length

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        (step, length), mode = self._standard_step(), self._mode()
        moved = self._in_se(step * u)
        fall = moved * (self._in_se(mode - self.x) + 0.5 * moved)
        return mode + step * u, -fall - log(length * self._window().average())

    def _to_standard(self, theta: Array) -> Array:
        step = self._standard_step()[0]
        return clamp((theta - self._mode()) / where(step == 0, 1.0, step), *self._standard_range)


class _Shape(NamedTuple):
    """A `TruncatedHalfLine` seen along its own direction, with lengths in standard errors.

    The prior's Exp(1) variable e has the posterior density exp(−rate·e − (spread·e)²/2). Where
    rate >= 0 the mode is at the edge, and formulas in e are smooth through spread = 0. Elsewhere
    the mode is `interior`, and they are those of a normal with less than half cut off.
    """

    spread: Array  # the prior's scale
    rate: Array
    interior: Array
    # With the mode at the edge:
    mass: Array  # the integral of that density
    mean: Array  # E[e]
    weighted_mean: Array  # E[e²] / E[e]
    # With an interior mode:
    pull: Array  # how far the mode is behind the observation; otherwise 0
    depth: Array  # how far the mode is past the edge
    kept: Array  # the integral of exp(−z²/2) over z > −depth
    push: Array  # how far the mean is past the mode


def _shape(spread: Array, ahead: Array) -> _Shape:
    """For an observation `ahead` of the edge."""
    # A fused multiply-add could give `rate` different signs in different uses.
    rate, interior = 1 - ahead * spread, ahead * spread > 1
    slope = where(interior, -rate, rate)
    flat = ~interior & (slope > FLAT_RATIO * spread)
    z = where(flat, FLAT_RATIO, slope / where(flat, 1.0, spread))
    # The recurrence of the Mills ratios, each divided by `spread`.
    weighted_mean = 2 / (slope + spread * third_ratio(z))
    mean = 1 / (slope + spread * (spread * weighted_mean))
    mass = 1 / (slope + spread * (spread * mean))
    height = bell(z)
    kept = ROOT_2PI - height * (spread * mass)
    pull = where(interior, 1.0, 0.0) / where(interior, spread, 1.0)
    return _Shape(spread, rate, interior, mass, mean, weighted_mean, pull, z, kept, height / kept)


def _log_half_line_slopes(spread: Array, ahead: Array) -> tuple[Array, Array]:
    shape = _shape(spread, ahead)
    # The slope in `spread` is (E[e] − 1) / spread, which at the edge has a form without cancelling.
    by_spread = where(
        shape.interior,
        shape.pull * (shape.pull * (shape.depth + shape.push) - 1),
        shape.mean * (ahead - spread * shape.weighted_mean),
    )
    return by_spread, where(shape.interior, shape.push - shape.pull, spread * shape.mean - ahead)


@with_gradient(_log_half_line_slopes)
def _log_half_line_mass(spread: Array, ahead: Array) -> Array:
    """The log of the integral of exp(−e − (ahead − spread·e)²/2) over e > 0."""
    shape = _shape(spread, ahead)
    fall = where(shape.interior, shape.pull * (ahead - 0.5 * shape.pull), 0.5 * ahead * ahead)
    return log(where(shape.interior, shape.kept * shape.pull, shape.mass)) - fall


class TruncatedHalfLine(Component):
    """The density of `HalfLine(loc, scale)` times that of N(x, se²), normalised."""

    loc: Array
    scale: Array
    x: Array
    se: Array

    def _along(self, difference: Array) -> Array:
        return where(self.scale < 0, -difference, difference) * (1 / self.se)

    def _standardised(self) -> tuple[Array, Array]:
        return self._along(self.scale), self._along(self.x - self.loc)

    def _mode(self, shape: _Shape) -> Array:
        return where(shape.interior, self.x - self._signed_se() * shape.pull, self.loc)

    def _signed_se(self) -> Array:
        return where(self.scale < 0, -self.se, self.se)

    def _log_evidence(self) -> Array:
        """The log of the integral that normalises the product."""
        return _log_half_line_mass(*self._standardised()) - (0.5 * LOG_2PI + log(self.se))

    def _moments(self) -> tuple[Array, Array]:
        shape = _shape(*self._standardised())
        edge, depth = self.scale * shape.mean, where(shape.push > 0, shape.depth, 0.0)
        offset = where(shape.interior, self._signed_se() * shape.push, edge)
        variance = where(
            shape.interior,
            self.se * self.se * (1 - shape.push * (shape.push + depth)),
            edge * (self.scale * (shape.weighted_mean - shape.mean)),
        )
        return self._mode(shape) + offset, variance

    def _tails(self, t: Array) -> tuple[Array, Array]:
        shape = _shape(*self._standardised())
        start = shape.rate / where(self.scale == 0, 1.0, shape.spread)

        def split(t: Array) -> tuple[Array, Array]:
            before = self._along(t - self.loc)
            # Ending on a division, this is computed once, and so has one sign at a tie.
            from_mode = (t - self._mode(shape)) / self._signed_se()
            cut = from_mode + where(shape.interior, 0.0, start)
            # Nothing is left this far past both the cut and the mode.
            end = where(cut < 0, 0.0, cut) + UNDERFLOW
            after = where(cut < 0, -cut, 0.0) + UNDERFLOW
            return split_window(start, cut, end, before, after)

        reach = self.se * (where(shape.interior, 2 * shape.depth, 0.0) + UNDERFLOW)
        return self._prior()._tails_from(split, t, where(self.scale == 0, 0.0, reach))

    def _prior(self) -> HalfLine:
        return HalfLine._unchecked(self.loc, self.scale)

    def _support(self) -> tuple[Array, Array]:
        return self._prior()._support()

    def _standard_step(self, shape: _Shape) -> Array:
        """The change in θ for each unit of u."""
        return where(shape.interior, self._signed_se(), self.scale * shape.mean)

    @property
    def _standard_range(self) -> tuple[Array, Array]:  # type: ignore[override]
        shape = _shape(*self._standardised())
        return where(shape.interior, -shape.depth, 0.0), xp.inf

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        shape = _shape(*self._standardised())
        e = shape.mean * u
        fall = where(shape.interior, 0.5 * u * u, e * shape.rate + 0.5 * (shape.spread * e) ** 2)
        mass = where(shape.interior, shape.kept, shape.mass / shape.mean)
        return self._mode(shape) + self._standard_step(shape) * u, -fall - log(mass)

    def _to_standard(self, theta: Array) -> Array:
        shape = _shape(*self._standardised())
        step = where(self.scale == 0, 1.0, self._standard_step(shape))
        return clamp((theta - self._mode(shape)) / step, *self._standard_range)
