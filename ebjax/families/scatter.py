"""Default atoms for a vector θ: observations, moved toward where the prior has its mass.

Most seeds are a random sample of the units. The rest are the units that those serve worst, taken
farthest first, so that outliers and precise units get atoms of their own. An observation lies
about √d standard errors from its θ, so EM steps on a sample then move the seeds. Each moves at its
own pace, which keeps them from all gathering at a few modes. Distances are in each unit's own
standard errors, so the atoms follow any shift or scaling of a coordinate.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics import progress
from .._numerics.pytree import Array, Tree
from .._numerics.special import shifted_exp
from .._numerics.staging import compiled, fetch, is_eager, namespace, round_up
from .._numerics.triangular import applied, diagonal, gram, whitener
from .._numerics.units import Rows, fold_units, map_units
from ..data import MultivariateNormalData
from .sample import SAMPLE_SIZE, Sample, draw_sample, largest, spread_evenly, taken, typical

DEFAULT_SIZE, MAX_DEFAULT_SIZE = 512, 4096
_POOL = 4096
# EM takes as many steps as fit in this many kernel values, within these bounds.
_EFFORT, _FEWEST_STEPS, _MOST_STEPS = 2e8, 3, 24
_DAMPING = 1e-9


class Seeds(NamedTuple):
    """The discrete choices. Given them, the atoms are a smooth function of the data."""

    sample: Sample
    index: Array  # one row for each atom
    extra: Array  # the rows chosen as seeds for being far from the others
    unsampled: Array  # which of those the sample lacks


def _remote(dimension: int) -> float:
    """A squared distance from its own θ that about one unit in 10,000 exceeds."""
    return dimension + 4 * (2 * dimension) ** 0.5 + 8


def _coarsest(dimension: int) -> float:
    """The mean squared distance to the nearest seed at which shrinkage begins to do harm."""
    return 0.4 * dimension**1.6


def _nearest_distance(shared: Tree, block: Rows) -> Array:
    model, atoms = shared
    columns, weights = model._screened(block)
    return jnp.where(weights > 0, -2 * model._log_kernels(atoms, *columns).max(axis=1), 0.0)


def _distances(model: MultivariateNormalData, rows: Rows, atoms: Array) -> Array:
    return fetch(map_units(_nearest_distance, (model, atoms), rows, len(atoms), plain=True))


def _mean_distance(distances: Array, weights: Array, dimension: int) -> Array:
    xp = namespace()
    weights = xp.where(weights > 0, weights, 0.0)
    return weights @ xp.minimum(distances, 2 * _remote(dimension)) / weights.sum()


def _traverse(
    model: MultivariateNormalData, pool: Rows, distances: Array, count: Array, *, room: int
) -> tuple[Array, Array]:
    """`count` rows, each the farthest from all seeds before it; and how far each was."""
    columns = model._screened(pool).columns
    x, whiteners = columns[0], model._whitener(*columns)

    def pick(step: Array, state: Tree) -> Tree:
        distances, picks, gaps = state
        row = jnp.argmax(distances)
        nearer = jnp.minimum(distances, model._distances(x[row][None], x, whiteners)[:, 0])
        return nearer, picks.at[step].set(row), gaps.at[step].set(distances[row])

    return jax.lax.fori_loop(0, count, pick, (distances, jnp.zeros(room, int), jnp.zeros(room)))[1:]


_farthest_first = compiled(_traverse, static_argnames="room")


def _cycled(sample: Sample, start: int, stop: int) -> Array:
    xp = namespace()
    return sample.index[xp.arange(start, stop) % xp.maximum(sample.usable.sum(), 1)]


def _size_from_data(model: MultivariateNormalData, rows: Rows, sample: Sample) -> int:
    size, some = DEFAULT_SIZE, sample.rows(rows)
    dimension = some.columns[0].shape[1]
    wanted = min(0.1 * dimension**2, 0.7 * _coarsest(dimension))
    while size < MAX_DEFAULT_SIZE:
        distances = _distances(model, some, taken(rows, _cycled(sample, 0, size * 3 // 4))[0][0])
        if _mean_distance(distances, some.weights, dimension) <= wanted:
            break
        size *= 2
    return size


def choose_seeds(
    model: MultivariateNormalData, rows: Rows, size: int | None
) -> tuple[Seeds, Array]:
    """The seeds, and whether they are too few. With no `size`, concrete data choose it."""
    xp, dimension = namespace(), rows.columns[0].shape[1]
    progress.begin("placing the atoms", rows.size)
    sample = draw_sample(model, rows, max(SAMPLE_SIZE, size or 0))
    growing = size is None and is_eager()
    size = _size_from_data(model, rows, sample) if growing else size or DEFAULT_SIZE
    random = size - min(size // 4, _POOL // 4)
    distances = _distances(model, rows, taken(rows, _cycled(sample, 0, random)).columns[0])
    pool = largest(distances, _POOL)
    if is_eager():  # One shape is compiled.
        pool = np.resize(pool, _POOL)
    room = _POOL if is_eager() else max(size - random, 1)
    remote = (distances[pool] > _remote(dimension)).sum()
    count = min(max(size - random, remote), MAX_DEFAULT_SIZE - random) if growing else size - random
    picks, gaps = fetch(
        _farthest_first(model, taken(rows, pool), distances[pool], count, room=room)
    )
    if growing:
        size = max(size, round_up(random + int((gaps > _remote(dimension)).sum())))
    picks, gaps = pool[picks[: size - random]], gaps[: size - random]
    # Once every row of the pool is a seed, further seeds go on through the sample.
    index = xp.append(
        _cycled(sample, 0, random), xp.where(gaps > 0, picks, _cycled(sample, random, size))
    )
    ordered = xp.sort(sample.index)
    sampled = ordered[xp.minimum(xp.searchsorted(ordered, picks), len(ordered) - 1)] == picks
    seeds = Seeds(sample, index, picks, (gaps > 0) & ~sampled)
    some = sample.rows(rows) if rows.size <= len(sample.index) else rows
    served = _distances(model, some, taken(rows, index).columns[0])
    return seeds, _mean_distance(served, fetch(some.weights), dimension) > _coarsest(dimension)


def _add_pulls(shared: Tree, totals: Array, block: Rows) -> tuple[Array, None]:
    """For each atom over its mass, sums of 1, precision times x, and precision, by responsibility."""
    model, atoms, masses = shared
    (x, noise), weights = model._screened(block)
    whiteners = model._whitener(x, noise)
    logs = -0.5 * model._distances(atoms, x, whiteners)
    kernels = shifted_exp(logs, jax.lax.stop_gradient(logs.max(axis=1))[:, None])
    precisions = gram(whiteners)
    features = [jnp.ones((len(x), 1)), applied(precisions, x), precisions.reshape(len(x), -1)]
    shares = weights / (kernels @ masses)
    return totals + (jnp.concatenate(features, axis=1).T * shares) @ kernels, None


def _em_step(
    model: MultivariateNormalData, rows: Rows, pace: Array, atoms: Array, masses: Array
) -> tuple[Array, Array]:
    xp, (size, d) = namespace(), atoms.shape
    zero, shared = xp.zeros((1 + d + d * d, size)), (model, atoms, masses)
    options = {"merge": operator.add, "width": size, "keep": False, "plain": True}
    sums = fold_units(_add_pulls, shared, zero, rows, **options)[0].T  # type: ignore[arg-type]
    gradient, precision = sums[:, 0], sums[:, 1 + d :].reshape(size, d, d)
    pull = sums[:, 1 : 1 + d] - applied(precision, atoms)
    inverse = gram(whitener(precision + _DAMPING * xp.eye(d) * diagonal(precision)[:, None]))
    masses = masses * gradient / (masses @ gradient) + 1e-12 / size
    return atoms + pace[:, None] * applied(inverse, pull), masses


def grow_atoms(model: MultivariateNormalData, rows: Rows, seeds: Seeds) -> Array:
    """The (M, d) atoms, as a differentiable function of the rows."""
    xp = namespace()
    sample, index, extra, unsampled = jax.tree.map(lambda a: xp.asarray(a), seeds)
    sample = sample._replace(index=sample.index.astype(int), runner_up=sample.runner_up.astype(int))
    further = taken(rows, extra.astype(int))
    further = further._replace(weights=xp.where(unsampled > 0, further.weights, 0.0))
    (x, noise), weights = jax.tree.map(lambda *a: xp.concatenate(a), sample.rows(rows), further)
    observed = (weights[:, None] > 0) & (model._errors(x, noise) < xp.inf)
    origin = typical(x, observed, 0.0)
    first = taken(rows, index.astype(int)).columns
    atoms = xp.where(model._errors(*first) < xp.inf, first[0] - origin, 0.0)
    size, some = len(index), Rows((x - origin, noise), weights / weights.sum())
    pace = xp.minimum(2 * spread_evenly(xp.arange(size)) ** 2, 1.0)
    steps = int(min(max(_EFFORT / (size * len(x)), _FEWEST_STEPS), _MOST_STEPS))
    state = atoms, xp.full(size, 1 / size)
    if is_eager():
        for _ in range(steps):
            state = _em_step(model, some, pace, *state)
    else:
        step = jax.checkpoint(lambda _, state: _em_step(model, some, pace, *state))
        state = jax.lax.fori_loop(0, steps, step, state)
    return origin + state[0]
