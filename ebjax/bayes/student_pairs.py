"""Fast routes for Student t data under normal and uniform components."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from .._numerics.backend import constant, where, xp
from .._numerics.broadcasting import elementwise, for_each, joined, total
from .._numerics.pytree import Array
from .._special import student_normal
from .._special.elementary import exp, log
from .._special.student_interval import log_mean_density, side_rule
from ..data.student import StudentData
from ..dist.law import Atom, Component
from ..dist.normal import Normal
from ..dist.uniform import Uniform
from .numerical import integrate_pair

_MODEL = StudentData([0.0], df=1.0)._model()


def _limits(se: Array, df: Array, collapsed: Array) -> tuple[Array, Array]:
    """Finite stand-ins for `se` 0 and infinite `df`, which give the limits to rounding."""
    normal = (df > 1e30) | ((se == 0) & ~collapsed)
    return where(se == 0, 1e-100, se), where(normal, 1e30, df)


class StudentTimesNormal(Component):
    """Moments and tails have a quick route. The general one is slow to trace, so it waits."""

    loc: Array
    scale: Array
    x: Array
    se: Array
    df: Array

    def _standardised(self) -> tuple[Array, tuple[Array, ...]]:
        """A unit of θ, and the arguments of `student_normal` in it."""
        se, df = _limits(self.se, self.df, self.scale == 0)
        unit = constant(xp.maximum(xp.abs(self.scale), se))
        return unit, ((self.x - self.loc) / unit, (self.scale / unit) ** 2, (se / unit) ** 2, df)

    def _observed(self) -> Array:
        return self.se == 0

    def _moments(self) -> tuple[Array, Array]:
        (unit, standard), observed = self._standardised(), self._observed()
        shift, variance = student_normal.signal_moments(*standard)
        mean = where(observed, self.x, self.loc + unit * shift)
        return mean, where(observed, 0.0, unit * unit * variance)

    def _support(self) -> tuple[Array, Array]:
        low, high = Normal._unchecked(self.loc, self.scale)._support()
        return where(self._observed(), self.x, low), where(self._observed(), self.x, high)

    def _integrated(self) -> Component:
        prior = Normal._unchecked(self.loc, self.scale)
        return integrate_pair(_MODEL, prior, self.x, self.se, self.df)[1]

    def _tails(self, t: Array) -> tuple[Array, Array]:
        low, high = self._support()
        inside = (low < high) & (xp.abs(t) < 1e150)
        # Harmless values stand in where the answer is a step.
        safe = jax.tree.map(lambda field: where(inside, field, 1.0), self)
        unit, standard = safe._standardised()
        tails = student_normal.signal_tails((where(inside, t, 0.0) - safe.loc) / unit, *standard)
        step = Atom._unchecked(where(low < high, 0.0, high))._tails(t)
        return where(inside, tails[0], step[0]), where(inside, tails[1], step[1])

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        return self._integrated()._expect(function)

    def _sample(self, key: Array, n: int) -> Array:
        return self._integrated()._sample(key, n)


def student_normal_pair(prior: Normal, x: Array, se: Array, df: Array) -> tuple[Array, Component]:
    posterior = StudentTimesNormal._unchecked(prior.loc, prior.scale, x, se, df)
    unit, standard = posterior._standardised()
    return student_normal.log_density(*standard) - log(unit), posterior


class _Window(NamedTuple):
    """A rule for the mean of the likelihood over an interval, relative to its value at `origin`."""

    origin: Array
    offsets: Array
    weights: Array

    def sum(self, factor: Array = 1.0) -> Array:
        return total(self.weights * factor)


def _window(low: Array, high: Array, x: Array, se: Array, df: Array) -> _Window:
    # Splitting a short interval at x would divide by its width, which may be 0.
    split = (x > low) & (x < high) & (high - low > 0.1 * se * xp.sqrt(df / (df + 1)))
    down = ~split & (x >= high)
    origin = where(split, x, where(down, high, low))

    def side(sign: Array, length: Array, share: Array) -> tuple[Array, Array]:
        r, weights = side_rule(sign * (origin - x) / se, length / se, df)
        return sign * se * r, share * weights

    lengths = where(split, high - x, high - low), where(split, x - low, 0.0)
    whole = where(split, high - low, 1.0)
    shares = where(split, lengths[0] / whole, 1.0), lengths[1] / whole
    sides = for_each(side, (where(down, -1.0, 1.0), -xp.ones(())), lengths, shares)
    return _Window(origin, *map(joined, zip(*sides, strict=True)))


def _window_moments(*arguments: Array) -> tuple[Array, Array]:
    window = _window(*arguments)
    shift = window.sum(window.offsets) / window.sum()
    return window.origin + shift, window.sum((window.offsets - shift) ** 2) / window.sum()


def _window_mean(*arguments: Array) -> tuple[Array, Array]:
    window = _window(*arguments)
    return window.origin, window.sum()


class TruncatedStudent(Component):
    """x + se · t(df), restricted to [low, high]. With `se` 0, the point x."""

    low: Array
    high: Array
    x: Array
    se: Array
    df: Array

    def _support(self) -> tuple[Array, Array]:
        x, exact = self.x, self.se == 0
        return where(exact, x, self.low), where(exact, x, self.high)

    def _row(self) -> tuple[Array, Array, Array]:
        return self.x, *_limits(where(self.se == 0, 1.0, self.se), self.df, xp.array(False))

    def _moments(self) -> tuple[Array, Array]:
        return elementwise(_window_moments, *self._support(), *self._row())

    def _tails(self, t: Array) -> tuple[Array, Array]:
        (low, high), row = self._support(), self._row()
        inside = (t > low) & (t < high)
        at = where(inside, t, (low + high) / 2)
        cut, hull = constant((at, (low, high)))

        def density(theta: Array) -> Array:
            return exp(_MODEL._log_kernel_parts(theta, hull, *row)[0])

        def mass(start: Array, end: Array) -> Array:
            origin, mean = elementwise(_window_mean, start, end, *row)
            return (end - start) * mean * density(origin)

        below, above = for_each(mass, [low, cut], [cut, high])
        # A panel of no width carries the derivatives in t: the density itself, not a rule's.
        sliver, total = density((at + cut) / 2) * (at - cut), where(inside, below + above, 1.0)
        tails = (below + sliver) / total, (above - sliver) / total
        step = Atom._unchecked(high)._tails(t)
        return where(inside, tails[0], step[0]), where(inside, tails[1], step[1])

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        prior = Uniform._unchecked(self.low, self.high)
        return integrate_pair(_MODEL, prior, self.x, self.se, self.df)[1]._expect(function)


def student_uniform_pair(prior: Uniform, x: Array, se: Array, df: Array) -> tuple[Array, Component]:
    low, high = prior._support()
    posterior = TruncatedStudent._unchecked(low, high, x, se, df)
    se, df = _limits(se, df, low == high)
    near = where(2 * x > low + high, x - high, low - x)
    log_peak = _MODEL._log_peak(x, 1.0, df)
    return elementwise(log_mean_density, near / se, (high - low) / se, df, log_peak) - log(
        se
    ), posterior


PAIRS = {(StudentData, Normal): student_normal_pair, (StudentData, Uniform): student_uniform_pair}
