"""Bayes' rule by quadrature, for any sampling model and any standardised component."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from numpy.polynomial import legendre

from .._numerics.pytree import Array, Record
from .._special import quadrature
from .._special.elementary import exp
from .._special.quadrature import Hint, Mesh, Nodes, Plan, change, chart_ends, frozen_unless
from ..data.base import Data
from ..data.maximum_likelihood import maximum_likelihood
from ..data.normal import NormalData
from ..data.student import StudentData
from ..dist.law import Atom, Component
from .normal_pairs import without_density

_LIGHT_TAILED, _HEAVY_TAILED = Plan(14, rough=False), Plan(20, rough=False)
_ROUGH = Plan(64, rough=True)
# From a panel's values to the powers of x in their integral from -1.
_TO_PRIMITIVE = np.array(
    [legendre.leg2poly(legendre.legint(c, lbnd=-1)) for c in quadrature.TO_LEGENDRE.T]
)


class _Joint(Record):
    """Prior density times likelihood, less a constant, in the prior's standardised coordinate."""

    model: Data
    prior: Component
    row: tuple[Array, ...]
    hull: Array

    _standard_range = property(lambda self: self.prior._standard_range)

    def _from_standard(self, u: Array) -> tuple[Array, Array]:
        theta, height = self.prior._from_standard(u)
        at = theta
        if not _is_location_model(self.model):
            # An open range rounds to the ends 0 and 1, where a logarithm or its derivatives fail.
            open_ended = jnp.isinf(self._standard_range[0]) & (self.hull[0] < self.hull[1])
            floor = jnp.where(open_ended & (self.hull[0] == 0), 1e-100, -jnp.inf)
            ceiling = jnp.where(open_ended & (self.hull[1] == 1), 1 - 2.0**-53, jnp.inf)
            at = jnp.where(theta < floor, floor, jnp.where(theta > ceiling, ceiling, theta))
        return theta, height + self.model._log_kernel_parts(at, self.hull, *self.row)[0]

    def _to_standard(self, theta: Array) -> Array:
        return self.prior._to_standard(theta)

    def log_constant(self) -> Array:
        offset = self.model._log_kernel_parts(jnp.zeros(()), self.hull, *self.row)[1]
        return offset + self.model._log_peak(*self.row)

    @property
    def plan(self) -> Plan:
        if self.model._is(StudentData):
            return _HEAVY_TAILED
        return _LIGHT_TAILED if self.model._regular else _ROUGH

    @property
    def multimodal(self) -> bool:
        return not self.model._regular


class NumericalPosterior(Component):
    """A posterior known through a mesh. Where `pinned` is 1, all its mass is at `point`."""

    joint: _Joint
    hint: Hint
    mesh: Mesh
    masses: Array  # of the panels, roughly and without derivatives
    log_total: Array
    mean: Array
    variance: Array
    pinned: Array
    point: Array

    def _moments(self) -> tuple[Array, Array]:
        return self.mean, self.variance

    def _support(self) -> tuple[Array, Array]:
        low, high = self.joint.prior._support()
        pinned = self.pinned > 0
        return jnp.where(pinned, self.point, low), jnp.where(pinned, self.point, high)

    def _tails(self, t: Array) -> tuple[Array, Array]:
        """The smaller tail gets a mesh of its own, and so keeps its relative accuracy."""
        low, high = self._support()
        inside = (t > low) & (t < high) & (self.log_total > -jnp.inf)
        joint, hint = frozen_unless(inside, (self.joint, self.hint))
        ends = chart_ends(joint)
        middle = stop_gradient(joint._from_standard(jnp.clip(0.5, ends[0], ends[1] - 0.5))[0])
        at = jnp.where(inside, t, middle)
        cut, moved = jax.vmap(joint._to_standard)(jnp.stack([stop_gradient(at), at]))
        remote = ~(jnp.abs(cut) < 1e100)
        cut, moved = (jnp.where(remote, jnp.sign(cut) * 1e100, u) for u in (cut, moved))
        left = self._share_before(stop_gradient(cut)) < 0.5
        ends = jnp.where(left, jnp.stack([ends[0], cut]), jnp.stack([cut, ends[1]]))
        modes = quadrature.find_modes(joint, ends, hint)
        mesh, _ = quadrature.choose_mesh(joint, ends, modes, hint, joint.plan)
        mesh = quadrature.follow(mesh, joint, ends, hint, joint.plan)
        nodes = quadrature.evaluate(joint, mesh, ends, joint.plan)
        log_total = jnp.where(inside, self.log_total, 0.0)
        held = inside & (nodes.shift - log_total > -700)
        tail = nodes.sum() * exp(jnp.where(held, nodes.shift - log_total, -jnp.inf))
        # A panel of no width carries the derivatives in t: the density itself, not a rule's.
        dense = held & (stop_gradient(joint._from_standard(cut)[1]) - log_total > -700)
        sliver, between = frozen_unless(dense, (joint, (cut + moved) / 2))
        density = exp(jnp.where(dense, sliver._from_standard(between)[1] - log_total, -jnp.inf))
        tail += jnp.where(left, 1.0, -1.0) * change(density * change(moved - cut))
        lower = left == _is_increasing(stop_gradient(joint))
        below, above = jnp.where(lower, tail, 1 - tail), jnp.where(lower, 1 - tail, tail)
        step_below, step_above = Atom._unchecked(high)._tails(t)
        return jnp.where(inside, below, step_below), jnp.where(inside, above, step_above)

    def _share_before(self, u: Array) -> Array:
        mesh = stop_gradient(self.mesh)
        widths = mesh.edges[1:] - mesh.edges[:-1]
        passed = (quadrature.coordinate(mesh, u) - mesh.edges[:-1]) / jnp.maximum(widths, 1e-300)
        return jnp.clip(passed, 0, 1) @ self.masses / self.masses.sum()

    def _expect(self, function: Callable[[Array], Array]) -> Array:
        value = quadrature.expectation(self.joint, function, self.hint, self.joint.plan.panels)
        observed = self._is_observed()
        return jnp.where(observed, function(jnp.where(observed, self.point, self.mean)), value)

    def _is_observed(self) -> Array:
        low, high = self.joint.prior._support()
        return (self.pinned > 0) & ((low < high) | (self.point != low))

    def _sample(self, key: Array, n: int) -> Array:
        """Inverts the integral of the polynomials that interpolate the density in each panel."""
        ends, edges = chart_ends(self.joint), self.mesh.edges
        nodes = quadrature.evaluate(self.joint, self.mesh, ends, self.joint.plan)
        masses, primitives = nodes.values @ quadrature.WEIGHTS, nodes.values @ _TO_PRIMITIVE
        before = jnp.cumsum(masses) - masses

        def draw(q: Array) -> Array:
            mass = q * masses.sum()
            panel = jnp.where((before <= mass) & (masses > 0), jnp.arange(len(masses)), 0).max()
            x = _solve(primitives[panel, ::-1], mass - before[panel])
            v = edges[panel] + (edges[panel + 1] - edges[panel]) * (1 + x) / 2
            u = jnp.clip(quadrature.position(self.mesh, v)[0], ends[0], ends[1])
            return self.joint.prior._from_standard(u)[0]

        draws = jax.vmap(draw)(jax.random.uniform(key, (n,)))
        return jnp.where(self.pinned > 0, self.point, draws)


def _is_increasing(joint: _Joint) -> Array:
    first, second = jax.vmap(joint._to_standard)(joint.hull)
    return first <= second


def _solve(coefficients: Array, value: Array) -> Array:
    """Where in [-1, 1] a rising polynomial takes `value`, with its first derivatives."""
    fixed, goal = stop_gradient((coefficients, value))

    def halve(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, step = state
        return jnp.where(jnp.polyval(fixed, x, unroll=32) < goal, x + step, x - step), step / 2

    x, _ = jax.lax.fori_loop(0, 40, halve, (jnp.zeros(()), jnp.full((), 0.5)))
    slope, miss = jnp.polyval(jnp.polyder(fixed), x), jnp.polyval(coefficients, x) - value
    return x - change(miss) / jnp.where(slope > 0, slope, jnp.inf)


def _is_location_model(model: Data) -> bool:
    """Whether rows begin with an estimate of θ and its standard error."""
    return model._is(NormalData, StudentData)


def _likelihood_hint(joint: _Joint) -> Hint:
    still = stop_gradient(joint)
    low, high = still.hull
    peak, width = maximum_likelihood(still.model, still.hull, *still.row)
    around = jnp.clip(peak + width * jnp.array([-1.0, 0.0, 1.0]), low, high)
    below, place, above = jax.vmap(still._to_standard)(around)
    spans = jnp.abs(jnp.stack([place - below, above - place]))
    span = jnp.where((spans > 0) & (low < high), spans, jnp.inf).min()
    # A peak at an open end of the range is approached from one width inside.
    inner = jnp.where(peak == low, above, below)
    place, span = jnp.where(jnp.isfinite(place), jnp.stack([place, span]), jnp.stack([inner, 1.0]))
    # A smooth likelihood far wider than the prior makes no mode of its own.
    useful = (low < high) & (jnp.abs(place) < 1e15) & ((span < 30) | joint.plan.rough)
    drift = jnp.zeros(())
    if _is_location_model(joint.model):
        rate = jnp.where((peak > low) & (peak < high) & (span < 0.01), span / width, 0.0)
        drift = jnp.where(_is_increasing(still), rate, -rate) * change(joint.row[0])
    return Hint(jnp.where(useful, place, 0.0), jnp.where(useful, span, jnp.inf), drift)


def _moments(nodes: Nodes, origin: Array, unit: Array) -> tuple[Array, Array]:
    """A moment that comes largely from beyond 1e60 widths of the mode diverges."""
    total, offset = nodes.sum(), (nodes.theta - origin) * (1 / unit)
    offset = jnp.where(jnp.abs(offset) < 1e120, offset, 0.0)
    remote = stop_gradient(jnp.where(jnp.abs(offset) > 1e60, offset, 0.0))
    shift, remote_shift = nodes.sum(offset) / total, nodes.sum(remote) / total
    no_mean = (jnp.abs(remote_shift) > jnp.abs(shift) / 4) & (jnp.abs(shift) > 1)
    variance = nodes.sum((offset - shift) ** 2) / total
    no_variance = no_mean | (nodes.sum(remote * remote) > variance * total / 4)
    mean = jnp.where(no_mean, jnp.where(shift > 0, jnp.inf, -jnp.inf), origin + unit * shift)
    return mean, jnp.where(no_variance, jnp.inf, unit * unit * variance)


def _exact_observation(joint: _Joint, observed: Array) -> Array:
    """The prior's log density at x, or a finite stand-in outside its support."""
    prior, x = frozen_unless(observed, (joint.prior, joint.row[0]))
    low, high = prior._support()
    inside = observed & (x >= low) & (x <= high)
    prior, at = frozen_unless(inside, (prior, x))
    (_, height), (slope, _) = jax.jvp(
        prior._from_standard, (prior._to_standard(at),), (jnp.ones(()),)
    )
    density = height - 0.5 * jnp.log(slope * slope)
    nearest = jnp.where(x < low, low, jnp.where(x > high, high, x))
    return jnp.where(
        inside & (density > -jnp.inf), density, without_density(jnp.abs(x - nearest) + 1e-300)
    )


def integrate_pair(
    model: Data, component: Component, *row: Array
) -> tuple[Array, NumericalPosterior]:
    """The log marginal density of one row under `component`, and the posterior."""
    model, component, row = jax.tree.map(lambda a: jnp.asarray(a, float), (model, component, row))
    low, high = (jnp.asarray(end, float) for end in component._support())
    collapsed, observed = low == high, False
    if _is_location_model(model):
        exact = row[1] == 0
        observed = exact & ~collapsed
        row = row[0], jnp.where(observed, 1.0, row[1]), *row[2:]
    joint = _Joint._unchecked(model, component, row, stop_gradient(jnp.stack([low, high])))
    hint, ends = _likelihood_hint(joint), chart_ends(joint)
    modes = quadrature.find_modes(joint, ends, hint)
    # About the heavier mode, the square gives the other its true weight in the variance.
    heavier = jnp.argmax(modes.height + jnp.log(modes.width))
    near = jnp.clip(
        modes.place[heavier] + modes.width[heavier] * jnp.array([-1.0, 0, 1]), ends[0], ends[1]
    )
    below, origin, above = stop_gradient(jax.vmap(component._from_standard)(near)[0])
    unit = jnp.where(above == below, 1.0, jnp.abs(above - below))
    mesh, masses = quadrature.choose_mesh(
        joint, ends, modes, hint, joint.plan, lambda theta: ((theta - origin) / unit) ** 2
    )
    mesh = quadrature.follow(mesh, joint, ends, hint, joint.plan)
    nodes = quadrature.evaluate(joint, mesh, ends, joint.plan)
    log_total = jnp.log(nodes.sum()) + nodes.shift
    mean, variance = _moments(nodes, origin, unit)
    # At a point the hull leaves nothing of the kernel or all of it; the rule's error is removed.
    at_point = model._log_kernel_parts(stop_gradient(low), joint.hull, *row)[0]
    rounding = jnp.where(collapsed & (log_total > -jnp.inf), at_point - log_total, 0.0)
    log_marginal, point = log_total + stop_gradient(rounding) + joint.log_constant(), low
    if _is_location_model(model):
        log_marginal = jnp.where(observed, _exact_observation(joint, observed), log_marginal)
        point = jnp.where(exact, row[0], low)
        mean, variance = jnp.where(exact, point, mean), jnp.where(exact, 0.0, variance)
    pinned = jnp.where(collapsed | observed, 1.0, 0.0)
    fields = joint, hint, mesh, masses, log_total, mean, variance, pinned, point
    return log_marginal, NumericalPosterior._unchecked(*fields)
