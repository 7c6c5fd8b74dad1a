"""Fast routes for Student t data under normal and uniform components."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from .._numerics import student_normal
from .._numerics.pytree import Array
from .._numerics.special import exp, log
from .._numerics.student_interval import log_mean_density, side_rule
from ..data.student import StudentData
from ..dist.law import Atom, Component
from ..dist.normal import Normal
from ..dist.uniform import Uniform
from .numerical import integrate_pair

_MODEL = StudentData([0.0], df=1.0)._model()


def _limits(se: Array, df: Array, collapsed: Array) -> tuple[Array, Array]:
    """Finite stand-ins for `se` 0 and infinite `df`, which give the limits to rounding."""
    normal = (df > 1e30) | ((se == 0) & ~collapsed)
    return jnp.where(se == 0, 1e-100, se), jnp.where(normal, 1e30, df)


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
        unit = stop_gradient(jnp.maximum(jnp.abs(self.scale), se))
        return unit, ((self.x - self.loc) / unit, (self.scale / unit) ** 2, (se / unit) ** 2, df)

    def _observed(self) -> Array:
        return self.se == 0

    def _moments(self) -> tuple[Array, Array]:
        (unit, standard), observed = self._standardised(), self._observed()
        shift, variance = student_normal.signal_moments(*standard)
        mean = jnp.where(observed, self.x, self.loc + unit * shift)
        return mean, jnp.where(observed, 0.0, unit * unit * variance)

    def _support(self) -> tuple[Array, Array]:
        low, high = Normal._unchecked(self.loc, self.scale)._support()
        return jnp.where(self._observed(), self.x, low), jnp.where(self._observed(), self.x, high)

    def _integrated(self) -> Component:
        prior = Normal._unchecked(self.loc, self.scale)
        return integrate_pair(_MODEL, prior, self.x, self.se, self.df)[1]

    def _tails(self, t: Array) -> tuple[Array, Array]:
        low, high = self._support()
        inside = (low < high) & (jnp.abs(t) < 1e150)
        # Harmless values stand in where the answer is a step.
        safe = jax.tree.map(lambda field: jnp.where(inside, field, 1.0), self)
        unit, standard = safe._standardised()
        tails = student_normal.signal_tails(
            (jnp.where(inside, t, 0.0) - safe.loc) / unit, *standard
        )
        step = Atom._unchecked(jnp.where(low < high, 0.0, high))._tails(t)
        return jnp.where(inside, tails[0], step[0]), jnp.where(inside, tails[1], step[1])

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
        return (self.weights * factor) @ jnp.ones(self.weights.size)


def _window(low: Array, high: Array, x: Array, se: Array, df: Array) -> _Window:
    # Splitting a short interval at x would divide by its width, which may be 0.
    split = (x > low) & (x < high) & (high - low > 0.1 * se * jnp.sqrt(df / (df + 1)))
    down = ~split & (x >= high)
    origin = jnp.where(split, x, jnp.where(down, high, low))
    sides = jnp.stack([jnp.where(down, -1.0, 1.0), -1.0])
    lengths = jnp.stack([jnp.where(split, high - x, high - low), jnp.where(split, x - low, 0.0)])
    shares = jnp.where(split, lengths / jnp.where(split, high - low, 1.0), jnp.array([1.0, 0.0]))
    r, weights = jax.vmap(side_rule, (0, 0, None))(sides * (origin - x) / se, lengths / se, df)
    offsets = (sides * se)[:, None] * r
    return _Window(origin, offsets.ravel(), (shares[:, None] * weights).ravel())


class TruncatedStudent(Component):
    """x + se · t(df), restricted to [low, high]. With `se` 0, the point x."""

    low: Array
    high: Array
    x: Array
    se: Array
    df: Array

    def _support(self) -> tuple[Array, Array]:
        x, exact = self.x, self.se == 0
        return jnp.where(exact, x, self.low), jnp.where(exact, x, self.high)

    def _row(self) -> tuple[Array, Array, Array]:
        return self.x, *_limits(jnp.where(self.se == 0, 1.0, self.se), self.df, jnp.array(False))

    def _moments(self) -> tuple[Array, Array]:
        window = _window(*self._support(), *self._row())
        shift = window.sum(window.offsets) / window.sum()
        return window.origin + shift, window.sum((window.offsets - shift) ** 2) / window.sum()

    def _tails(self, t: Array) -> tuple[Array, Array]:
        (low, high), row = self._support(), self._row()
        inside = (t > low) & (t < high)
        at = jnp.where(inside, t, (low + high) / 2)
        cut, hull = stop_gradient((at, jnp.stack([low, high])))

        def density(theta: Array) -> Array:
            return exp(_MODEL._log_kernel_parts(theta, hull, *row)[0])

        def mass(start: Array, end: Array) -> Array:
            window = _window(start, end, *row)
            return (end - start) * window.sum() * density(window.origin)

        below, above = jax.vmap(mass)(jnp.stack([low, cut]), jnp.stack([cut, high]))
        # A panel of no width carries the derivatives in t: the density itself, not a rule's.
        sliver, total = density((at + cut) / 2) * (at - cut), jnp.where(inside, below + above, 1.0)
        tails = (below + sliver) / total, (above - sliver) / total
        step = Atom._unchecked(high)._tails(t)
        return jnp.where(inside, tails[0], step[0]), jnp.where(inside, tails[1], step[1])

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        prior = Uniform._unchecked(self.low, self.high)
        return integrate_pair(_MODEL, prior, self.x, self.se, self.df)[1]._expect(function)


def student_uniform_pair(prior: Uniform, x: Array, se: Array, df: Array) -> tuple[Array, Component]:
    low, high = prior._support()
    posterior = TruncatedStudent._unchecked(low, high, x, se, df)
    se, df = _limits(se, df, low == high)
    near = jnp.where(2 * x > low + high, x - high, low - x)
    log_peak = _MODEL._log_peak(x, 1.0, df)
    return log_mean_density(near / se, (high - low) / se, df, log_peak) - log(se), posterior


PAIRS = {(StudentData, Normal): student_normal_pair, (StudentData, Uniform): student_uniform_pair}
