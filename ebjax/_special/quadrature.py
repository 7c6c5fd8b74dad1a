"""Adaptive quadrature over the standardised coordinate u of a component.

A mesh is chosen without derivatives: find the modes, find where the mass ends, and bisect the
worst panel until all are good. Panels divide v, where u = centre + scale · sinh(v), so that one
mesh spans a narrow peak and its long tails. The integrand is then evaluated differentiably on it.

A `target` is a pytree with a component's maps to and from u, whose density need not be normalised.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from numpy.polynomial import legendre

from .._numerics.pytree import Array, Tree
from .elementary import exp, log
from .mode import Maximum, local_mode

# Lobatto's nodes leave no gap at a panel's ends for a jump to hide in. The outer two move just
# inside, off any singularity, and the weights are those of the interpolating polynomial.
_ORDER = 16
_INNER_NODES = np.sort(legendre.Legendre.basis(_ORDER - 1).deriv().roots().real)
NODES = np.r_[-1 + 1e-9, _INNER_NODES, 1 - 1e-9]
TO_LEGENDRE = np.linalg.inv(legendre.legvander(NODES, _ORDER - 1))
WEIGHTS = 2 * TO_LEGENDRE[0]

_TOLERANCE = 1e-9
_FARTHEST = 1e7  # in u, from a mode
_DEAD = 690.0  # a log density this far below the top counts as -inf
# Fractions of each side's extent. No edge is at the centre, so a kink there shows as an error.
_SEEDS = np.array([1.0, 0.5437]), np.array([0.2913, 0.7681]), 0.0137
_AROUND_A_MODE = np.array([-6.1, -1.9, 2.1, 5.9])
# A scan for further modes. Out to 1e4 widths, its points are 7% of their distance apart, so it
# tells apart that many evenly spaced ones. It reaches this far in u past the first and its mirror.
MOST_MODES, _SCANNED, _SCAN_REACH = 8, 256, 40.0
# A mode lower than this has under 1e-30 of the mass, unless it is far wider.
_LOW_MODE = 70.0
# One within this of the top may hold 1e-3 of it, and so cannot be left out.
_HIGH_MODE = 7.0


class Plan(NamedTuple):
    """The static choices of an integration."""

    panels: int
    rough: bool  # whether the integrand may have kinks and jumps
    floor: float = 1e-15  # the share of the integral that may be left beyond the ends


class Hint(NamedTuple):
    """A feature in θ that may be far narrower than a unit of u, such as a likelihood."""

    place: Array  # in u
    width: Array  # in u
    drift: Array  # 0, with the derivative of `place` at a fixed map from u


class Mesh(NamedTuple):
    centre: Array
    scale: Array
    edges: Array  # in v, ascending; spare ones repeat the last
    top: Array  # about the largest log density


class Nodes(NamedTuple):
    """The integral of f is `exp(shift) * sum(WEIGHTS * values * f(theta))`."""

    theta: Array
    values: Array
    shift: Array

    def sum(self, factor: Array = 1.0) -> Array:
        return jnp.ones(len(self.values)) @ ((self.values * factor) @ WEIGHTS)


def frozen_unless(condition: Array, tree: Tree) -> Tree:
    """`tree`, with derivatives only under `condition`; otherwise not even NaN passes back."""
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, stop_gradient(leaf)), tree)


@jax.custom_jvp
def change(value: Array) -> Array:
    """0, with the derivatives of `value`, which is computed only if they are wanted."""
    # Under vmap this is batched as its tangent is, which plain zeros would not be.
    return jnp.where(False, value, 0.0)


change.defjvp(lambda primals, tangents: (change(*primals), *tangents))


def position(mesh: Mesh, v: Array) -> tuple[Array, Array]:
    """u and du/dv."""
    growth = exp(v)
    half, decay = mesh.scale / 2, 1 / growth
    return mesh.centre + half * (growth - decay), half * (growth + decay)


def coordinate(mesh: Mesh, u: Array) -> Array:
    """v. Far out it saturates, which keeps derivatives finite."""
    z = (u - mesh.centre) / mesh.scale
    sign = jnp.where(z < 0, -1.0, 1.0)
    size = jnp.where(sign * z < 1e100, sign * z, 1e100)
    return sign * log(size + jnp.sqrt(size * size + 1))


def _visit(target: Any, u: Array) -> tuple[Array, Array]:
    """θ and the log density at `u` of any shape, with -inf where that is undefined."""
    theta, height = jnp.vectorize(target._from_standard)(u)
    return theta, jnp.where(height < jnp.inf, height, -jnp.inf)


def _panel_nodes(mesh: Mesh, edges: Array, ends: Array) -> tuple[Array, Array]:
    """u and du/dx, of shape (panels, nodes), where x spans [-1, 1] in each panel."""
    half = (edges[1:] - edges[:-1])[:, None] / 2
    u, slope = position(mesh, edges[:-1, None] + half * (1 + NODES))
    # Only rounding can leave the range, so the correction has no derivative.
    return u + stop_gradient(jnp.clip(u, ends[0], ends[1]) - u), slope * half


def find_modes(target: Any, ends: Array, hint: Hint | None) -> Maximum:
    """The modes uphill of 0 and of the hint: first the narrower, of those that hold any mass.

    For a `multimodal` target, the highest that a scan finds follow. If those are too few, the
    heights are NaN.
    """
    target, ends, hint = stop_gradient((target, ends, hint))
    starts, steps = jnp.zeros(2), jnp.ones(2)
    if hint is not None:
        starts = jnp.stack([0.0, hint.place])
        steps = jnp.stack([1.0, jnp.minimum(hint.width, 1 + jnp.abs(hint.place) / 2)])

    def from_start(start: Array, step: Array) -> Maximum:
        return local_mode(lambda u: _visit(target, u)[1], start, step, ends[0], ends[1])

    room = jnp.maximum(ends[1] - ends[0], 1e-290)
    modes = jax.vmap(from_start)(jnp.clip(starts, ends[0], ends[1]), jnp.minimum(steps, room))
    if not getattr(target, "multimodal", False):
        return _narrower_first(modes)
    first = jax.tree.map(lambda pair: pair[0], _narrower_first(modes))
    starts, steps, next_height = _scanned_peaks(target, ends, first)
    further = jax.vmap(from_start)(starts, steps)
    best = jax.tree.map(lambda values: values[further.height.argmax()], further)
    modes, further = (
        _where(m.height >= best.height - _LOW_MODE, m, best) for m in (modes, further)
    )
    modes = jax.tree.map(jnp.append, _narrower_first(modes), further)
    too_many = next_height > modes.height.max() - _HIGH_MODE
    return modes._replace(height=jnp.where(too_many, jnp.nan, modes.height))


def _where(condition: Array, modes: Maximum, others: Maximum) -> Maximum:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), modes, others)


def _scanned_peaks(target: Any, ends: Array, first: Maximum) -> tuple[Array, Array, Array]:
    """Starts and steps for the highest peaks of the log density, and the height of the next.

    A narrow mode has a wide peak in the logarithm, whose top is about that of a parabola.
    """
    mesh, reach = Mesh(first.place, 3 * first.width, None, None), jnp.abs(first.place) + _SCAN_REACH
    low, high = coordinate(mesh, jnp.clip(reach * jnp.array([-1.0, 1.0]), ends[0], ends[1]))
    u = jnp.clip(position(mesh, low + (high - low) * np.linspace(0, 1, _SCANNED))[0], *ends)
    heights = _visit(target, u)[1]
    around = jnp.pad(heights, 1, constant_values=-jnp.inf)
    peak = (heights > around[:-2] + 1e-9 * (1 + jnp.abs(heights))) & (heights >= around[2:])
    gaps = jnp.diff(u)
    before, after = jnp.append(gaps[0], gaps), jnp.append(gaps, gaps[-1])
    rise, fall = (heights - around[:-2]) / before, (around[2:] - heights) / after
    slope, bend = (rise * after + fall * before), 2 * (rise - fall)
    move = jnp.where(peak & (bend > 0) & (bend < jnp.inf), slope / bend, 0.0)
    gain = jnp.where(move == 0, 0.0, move * slope / (before + after) / 2)

    def pick(tops: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        index = tops.argmax()
        return jnp.where(np.arange(_SCANNED) == index, -jnp.inf, tops), (index, tops[index])

    tops = jnp.where(peak, heights + gain, -jnp.inf)
    index, tops = jax.lax.scan(pick, tops, length=MOST_MODES + 1)[1]
    found, index = tops[:-1] > -jnp.inf, index[:-1]
    starts = jnp.where(found, jnp.clip((u + move)[index], *ends), first.place)
    return starts, jnp.where(found, after[index] / 4, first.width), tops[-1]


def _narrower_first(modes: Maximum) -> Maximum:
    held = modes.height >= modes.height.max() - _LOW_MODE
    first = held[0] & (~held[1] | (modes.width[0] <= modes.width[1]))
    order = jnp.stack([first, jnp.where(held.all(), ~first, first)])
    return jax.tree.map(lambda pair: jnp.where(order, pair[0], pair[1]), modes)


def _extent(weigh: Callable[[Array], Array], modes: Maximum, ends: Array, floor: float) -> Array:
    """The u on each side beyond which the integrands are negligible."""
    sides = jnp.array([-1.0, 1.0])
    origin = jnp.stack([modes.place.min(), modes.place.max()])

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        distance = jnp.sqrt(bracket[0]) * jnp.sqrt(bracket[1])
        u = origin + sides * distance
        size = jnp.abs(weigh(jnp.clip(u, ends[0], ends[1]))).max(axis=0)
        held = (size * distance > floor * modes.width[0]) & (u > ends[0]) & (u < ends[1])
        return jnp.where(held, distance, bracket[0]), jnp.where(held, bracket[1], distance)

    bracket = jnp.full(2, modes.width[0]), jnp.full(2, _FARTHEST)
    return origin + sides * jax.lax.fori_loop(0, 8, halve, bracket)[1]


def _with_shoulder(modes: Maximum, hint: Hint, extent: Array) -> Maximum:
    """A hint that makes no second mode may still make a bump in a tail, and so takes its place."""
    alone = jnp.abs(modes.place[1] - modes.place[0]) <= 3 * modes.width[1]
    apart = jnp.abs(hint.place - modes.place[0]) > 6 * hint.width
    used = (
        alone
        & apart
        & (hint.place > extent[0])
        & (hint.place < extent[1])
        & np.array([False, True])
    )
    place, width = (
        jnp.where(used, hint.place, modes.place),
        jnp.where(used, hint.width, modes.width),
    )
    return Maximum(place, modes.height, width)


def _around_further(modes: Maximum) -> Array:
    """Edges in u for the modes after the second, or infinity for one that repeats an earlier."""
    index = np.arange(len(modes.place))
    near = jnp.abs(modes.place - modes.place[:, None]) <= 3 * modes.width[:, None]
    repeated = (near & (index < index[:, None])).any(axis=1)
    edges = modes.place[:, None] + modes.width[:, None] * _AROUND_A_MODE
    return jnp.where(repeated[:, None], jnp.inf, edges)[2:].ravel()


def _first_edges(
    mesh: Mesh, modes: Maximum, extent: Array, ends: Array, plan: Plan, further: Array
) -> Array:
    """Those of the `further` edges that are not needed repeat the last."""
    other = jnp.clip(modes.place[1] + modes.width[1] * _AROUND_A_MODE, extent[0], extent[1])
    # A rough integrand may have further modes anywhere in the bulk of u.
    bulk = np.array([-8.3, -2.9, -0.9, 1.1, 3.1, 8.3] if plan.rough else [])
    further = jnp.where(further < extent[1], further, jnp.maximum(extent[1], bulk.max(initial=0)))
    u = jnp.concatenate([extent, other, bulk, further])
    v = coordinate(mesh, jnp.clip(u, ends[0], ends[1]))
    reach, (always, spare, middle) = v[:2, None], _SEEDS
    distinct = jnp.abs(modes.place[1] - modes.place[0]) > 3 * modes.width[1]
    extra = jnp.where(distinct, v[2:6], (reach * spare).ravel())
    seeds = jnp.concatenate([(reach * always).ravel(), middle * v[1:2], extra, v[6:]])
    # Sorting by counting is many times faster than XLA's sort for so few.
    index = np.arange(len(seeds))
    before = jnp.where(index < index[:, None], seeds <= seeds[:, None], seeds < seeds[:, None])
    rank = jnp.where(before, 1.0, 0.0) @ jnp.ones(len(seeds))
    return jnp.where(rank == index[:, None], seeds, 0.0) @ jnp.ones(len(seeds))


def _bisect(
    assess: Callable[[Array], tuple[Array, Array]], edges: Array, panels: int
) -> tuple[Array, Array]:
    """Edges for `panels`, and each panel's size. `assess` gives sizes and errors by integrand."""
    spare, empty = panels + 1 - len(edges), (edges[:-1] == edges[-1]).sum()
    sizes, errors = (jnp.pad(part, ((0, 0), (0, spare))) for part in assess(edges))
    edges = jnp.concatenate([edges, jnp.full(spare, edges[-1])])

    def shares(sizes: Array, errors: Array) -> Array:
        totals = sizes @ jnp.ones(panels)
        return (errors / jnp.where(totals > 0, totals, 1.0)[:, None]).max(axis=0)

    def spliced(old: Array, at: Array, first: Array, second: Array) -> Array:
        index = np.arange(old.shape[-1])
        later = jnp.where(index == at + 1, second, jnp.roll(old, 1, axis=-1))
        return jnp.where(index < at, old, jnp.where(index == at, first, later))

    def split(state: tuple[Array, ...]) -> tuple[Array, ...]:
        edges, sizes, errors, share, count = state
        worst = jnp.argmax(share)
        low, high = edges[worst], edges[worst + 1]
        halves = jnp.stack([low, (low + high) / 2, high])
        sizes, errors = (
            spliced(old, worst, new[:, :1], new[:, 1:])
            for old, new in zip((sizes, errors), assess(halves), strict=True)
        )
        edges = spliced(edges, worst, low, halves[1])
        return edges, sizes, errors, shares(sizes, errors), count + 1

    def unfinished(state: tuple[Array, ...]) -> Array:
        return (state[3] @ jnp.ones(panels) > _TOLERANCE) & (state[4] < spare + empty)

    state = edges, sizes, errors, shares(sizes, errors), jnp.zeros((), int)
    edges, sizes, *_ = jax.lax.while_loop(unfinished, split, state)
    return edges, sizes[0]


def choose_mesh(
    target: Any,
    ends: Array,
    modes: Maximum,
    hint: Hint | None,
    plan: Plan,
    watched: Callable[[Array], Array] | None = None,
    probes: Array = (),
) -> tuple[Mesh, Array]:
    """A mesh for the density and its product with `watched(θ)`, and the panels' relative masses.

    `probes` are values of θ that get an edge.
    """
    target, ends = stop_gradient((target, ends))
    top = modes.height.max()
    mesh = Mesh(modes.place[0], modes.width[0], None, top)

    def weigh(u: Array) -> Array:
        theta, height = _visit(target, u)
        density = jnp.where(height > top - _DEAD, exp(jnp.minimum(height - top, 300.0)), 0.0)
        if watched is None:
            return density[None]
        factors = stop_gradient(jax.vmap(watched, out_axes=-1)(theta.ravel()))
        factors = jnp.where(jnp.isfinite(factors), factors, 0.0).reshape(-1, *u.shape)
        return jnp.concatenate([density[None], density * factors])

    def assess(edges: Array) -> tuple[Array, Array]:
        u, slope = _panel_nodes(mesh, edges, ends)
        values = weigh(u) * slope
        size = jnp.abs(values) @ WEIGHTS
        residue = jnp.abs(values @ TO_LEGENDRE[-3:].T) @ jnp.ones(3)
        if plan.rough:
            return size, residue
        # The rule is exact to twice the degree of these coefficients, which fall geometrically.
        return size, residue * jnp.sqrt(residue / jnp.where(size > 0, size, 1.0))

    extent = _extent(weigh, modes, ends, plan.floor)
    further = _around_further(modes)
    if len(probes):
        probed = jax.vmap(target._to_standard)(stop_gradient(probes))
        further = jnp.append(further, jnp.where(probed > extent[0], probed, jnp.inf))
    modes = jax.tree.map(lambda values: values[:2], modes)
    if hint is not None:
        modes = _with_shoulder(modes, stop_gradient(hint), extent)
    edges = _first_edges(mesh, modes, extent, ends, plan, further)
    edges, masses = _bisect(assess, edges, plan.panels)
    return mesh._replace(edges=edges), masses


def follow(mesh: Mesh, target: Any, ends: Array, hint: Hint | None, plan: Plan) -> Mesh:
    """The same mesh, with the derivatives that keep it on the integrand's sharp features.

    Any motion gives the same integral. But a narrow peak that slid across the nodes would magnify
    the rule's error, and a kink or jump would lose a term. Those stay put in θ, so the mesh does
    too where it has any. Otherwise it stays put in u, which holds as the component collapses.
    """
    widths = mesh.edges[1:] - mesh.edges[:-1]
    kinked = plan.rough & ((widths > 1e-13) & (widths < 0.02)).any()
    # A kink in a tail draws few bisections, so a rough hint is followed unless it is far wider.
    narrow = False if hint is None else hint.width < (30 if plan.rough else 0.3)
    still, fixed_ends = stop_gradient((target, ends))
    u, slope = position(mesh, jnp.append(mesh.edges, 0.0))
    theta = _visit(still, u)[0]
    # θ cannot stand for u where the map saturates, or is cut off.
    tied = jnp.abs(jax.vmap(still._to_standard)(theta) - u) < 1e-4 * slope
    tied &= (theta == 0) | ((jnp.abs(theta) > 1e-60) & (jnp.abs(theta) < 1e60))
    margin = 1e-12 * slope + 1e-15 * jnp.abs(u)
    at_low, at_high = u <= fixed_ends[0] + margin, u >= fixed_ends[1] - margin
    tied &= (kinked | narrow) & ~at_low & ~at_high
    theta = jnp.where(tied, theta, theta[jnp.argmax(tied)])
    motion = jnp.where(tied, jax.vmap(frozen_unless(tied.any(), target)._to_standard)(theta), 0.0)
    if hint is not None:
        motion += jnp.where(narrow & ~kinked, hint.drift, 0.0)
    motion = change(jnp.where(at_low, ends[0], jnp.where(at_high, ends[1], motion)))
    moved = mesh._replace(centre=mesh.centre + motion[-1])
    return moved._replace(edges=mesh.edges + change(coordinate(moved, (u + motion)[:-1])))


def evaluate(target: Any, mesh: Mesh, ends: Array, plan: Plan) -> Nodes:
    """The integrand on the mesh. With no mass at all, `shift` is -inf and the rest is harmless."""
    u, slope = _panel_nodes(mesh, mesh.edges, ends)
    shift, defined = mesh.top, True
    if plan.rough:  # Where the density is undefined, a mask would not keep NaN out of derivatives.
        height = _visit(stop_gradient(target), stop_gradient(u))[1]
        shift = jnp.where(jnp.isnan(mesh.top), jnp.nan, height.max())
        defined = (height >= shift - _DEAD) & (height > -jnp.inf)
        u = jnp.where(defined, u, stop_gradient(jnp.where(height == shift, u, -jnp.inf).max()))
    possible = shift > -jnp.inf
    theta, height = jnp.vectorize(frozen_unless(possible, target)._from_standard)(u)
    excess = jnp.where(defined & (height - shift >= -_DEAD), height - shift, -jnp.inf)
    # Beyond 1e17, rounding alone could overflow the exponential.
    return Nodes(theta, exp(jnp.where(jnp.abs(shift) < 1e17, excess, 0.0)) * slope, shift)


def chart_ends(target: Any) -> Array:
    return jnp.stack([jnp.asarray(end, float) for end in target._standard_range])


def expectation(
    target: Any, function: Callable[[Array], Array], hint: Hint | None = None, panels: int = 32
) -> Array:
    """The mean of `function(θ)`. Beyond `panels`, there is room for about one jump an entry."""

    def flat(theta: Array) -> Array:
        return jnp.ravel(jnp.asarray(function(theta), float))

    result = jax.eval_shape(lambda theta: jnp.asarray(function(theta)), jnp.zeros(()))
    # A function may grow, or vanish outside a far tail, so all representable mass is covered.
    plan = Plan(panels + 32 * min(result.size + 1, 16), rough=True, floor=1e-280)
    ends, probes = chart_ends(target), getattr(function, "probes", ())
    mesh, _ = choose_mesh(target, ends, find_modes(target, ends, hint), hint, plan, flat, probes)
    nodes = evaluate(target, follow(mesh, target, ends, hint, plan), ends, plan)
    theta, weights = nodes.theta.ravel(), (nodes.values * WEIGHTS).ravel() / nodes.sum()
    # Where θ has rounded to an end of the support, the function may be infinite.
    usable = jnp.isfinite(jax.vmap(flat)(stop_gradient(theta))).all(axis=1) | (weights > 1e-13)
    heaviest = theta[jnp.argmax(weights)]
    values = jax.vmap(flat)(jnp.append(jnp.where(usable, theta, heaviest), heaviest))
    # Measured from one of its values, a constant comes out exactly.
    origin = stop_gradient(jnp.where(jnp.isfinite(values[-1]), values[-1], 0.0))
    origin = jnp.where((values == origin).all(axis=0), origin, 0.0)
    return (origin + weights @ (values[:-1] - origin)).reshape(result.shape)
