"""Default atoms for a vector θ: observations, moved toward where the prior has its mass.

Most seeds are a random sample of the units. The rest are the units that those serve worst, taken
farthest first, so that outliers and precise units get atoms of their own. An observation lies
about √d standard errors from its θ, so EM steps on a sample then move the seeds. Distances are in
each unit's own standard errors, so the atoms follow any shift or scaling of a coordinate.

Up to two dimensions the aim is the highest likelihood, and each seed moves at its own pace so that
they do not all gather at a few modes. In more, the highest likelihood gives ordinary units atoms of
their own, which do not shrink them. So the steps are fewer and widen the noise, which pulls such
seeds inward, and only clearly remote units become seeds. `_sparsity` goes from one to the other.
"""

import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics import progress
from .._numerics.backend import is_eager, xp
from .._numerics.pytree import Array, Tree
from .._numerics.staging import bincount, compiled, fetch, round_up
from .._numerics.triangular import applied, diagonal, gram, whitener
from .._passes.units import Rows, fold_units, map_units, take_units
from .._reduction.subsample import usable_weights
from .._reduction.weighted_sample import SAMPLE_SIZE, Sample, largest, spread_evenly, typical
from .._special.elementary import exp
from ..data import MultivariateNormalData

DEFAULT_SIZE, MAX_DEFAULT_SIZE = 512, 4096
_POOL = 4096
# EM takes as many steps as fit in this many kernel values, within these bounds.
_EFFORT, _FEWEST_STEPS, _MOST_STEPS, _MOST_SPARSE_STEPS = 2e8, 2, 60, 5
_WIDENING, _MOMENTUM = 0.35, 0.8
_DAMPING = 1e-9


class Seeds(NamedTuple):
    """The discrete choices. Given them, the atoms are a smooth function of the data."""

    sample: Sample
    index: Array  # one row for each atom
    extra: Array  # the rows chosen as seeds for being far from the others
    unsampled: Array  # which of those the sample lacks


def _sparsity(dimension: int) -> float:
    return min(max(dimension - 2, 0) / 4, 1.0)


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
    return weights @ xp.minimum(distances, 2 * _remote(dimension)) / weights.sum()


def _traverse(
    model: MultivariateNormalData, pool: Rows, distances: Array, count: Array, *, room: int
) -> tuple[Array, Array, Array]:
    """The distances left by `count` picks of the farthest row; those rows; how far each was."""
    columns = model._screened(pool).columns
    x, whiteners = columns[0], model._whitener(*columns)

    def pick(step: Array, state: Tree) -> Tree:
        distances, picks, gaps = state
        row = jnp.argmax(distances)
        nearer = jnp.minimum(distances, model._distances(x[row][None], x, whiteners)[:, 0])
        return nearer, picks.at[step].set(row), gaps.at[step].set(distances[row])

    return jax.lax.fori_loop(0, count, pick, (distances, jnp.zeros(room, int), jnp.zeros(room)))


_farthest_first = compiled(_traverse)


def _cycled(sample: Sample, start: int, stop: int) -> Array:
    return sample.index[xp.arange(start, stop) % xp.maximum(sample.usable.sum(), 1)]


def _first_seeds(rows: Rows, sample: Sample, count: int) -> Array:
    return take_units(rows, _cycled(sample, 0, count)).columns[0]


def _random_seeds(size: int) -> int:
    return size - min(size // 4, _POOL // 4)


def _size_needed(model: MultivariateNormalData, rows: Rows, sample: Sample, limit: int) -> int:
    """Eager only. The first of a few sizes whose random seeds lie close enough to the sample."""
    size, some = DEFAULT_SIZE, sample.rows(rows)
    dimension = some.columns[0].shape[1]
    wanted = min(0.1 * dimension**2, 0.7 * _coarsest(dimension))
    while size < min(limit, sample.usable.sum()):
        distances = _distances(model, some, _first_seeds(rows, sample, _random_seeds(size)))
        if _mean_distance(distances, some.weights, dimension) <= wanted:
            break
        size *= 2
    return min(size, limit)


def choose_seeds(
    model: MultivariateNormalData, rows: Rows, size: int | None
) -> tuple[Seeds, Array]:
    """The seeds, and whether they are too few. With no `size`, concrete data choose it."""
    dimension = rows.columns[0].shape[1]
    progress.begin("placing the atoms", rows.size)
    weights = fetch(usable_weights(model, rows))
    sample = Sample.of(weights, max(SAMPLE_SIZE, size or 0))
    if is_eager():
        needed = _size_needed(model, rows, sample, size or MAX_DEFAULT_SIZE)
    else:
        size = needed = size or DEFAULT_SIZE
    distances = _distances(model, rows, _first_seeds(rows, sample, _random_seeds(needed)))
    pool, random = largest(distances, _POOL), _random_seeds(size or needed)
    count = (size or needed) - random
    if size is None:
        remote = int((distances[pool] > _remote(dimension)).sum())
        count = min(round_up(random + max(count, remote)), MAX_DEFAULT_SIZE) - random
    # Eagerly the pool is repeated to its full size, so that one shape is compiled.
    whole, room = (np.resize(pool, _POOL), _POOL) if is_eager() else (pool, max(count, 1))
    left, picks, gaps = fetch(
        _farthest_first(model, take_units(rows, whole), distances[whole], count, room=room)
    )
    size = size or max(needed, round_up(random + int((gaps > _remote(dimension)).sum())))
    picks, gaps = whole[picks[: size - random]], gaps[: size - random]
    apart = gaps > 2 * dimension * _sparsity(dimension)
    others = xp.where(apart, picks, _cycled(sample, random, size))
    unsampled = apart & ~xp.isin(picks, sample.index)
    seeds = Seeds(sample, xp.append(_cycled(sample, 0, random), others), picks, unsampled)
    gains = bincount(pool, distances[pool] - left[: len(pool)], rows.size)
    return seeds, _mean_distance(distances - gains, weights, dimension) > _coarsest(dimension)


def _add_pulls(shared: Tree, totals: Array, block: Rows) -> tuple[Array, None]:
    """For each atom, sums of 1, precision times x, and precision, by responsibility over mass."""
    model, atoms, masses = shared
    (x, noise), weights = model._screened(block)
    whiteners = model._whitener(x, noise)
    logs = model._distances(atoms, x, whiteners) * (-0.5 / (1 + _WIDENING * _sparsity(x.shape[1])))
    shift = jax.lax.stop_gradient(logs).max(axis=1)[:, None]
    # Huge equal numbers can leave a residue. Others are subtracted, which keeps their derivative.
    kernels = exp(jnp.where((logs >= shift) & (shift < -1e12), 0.0, logs - shift))
    precisions = gram(whiteners)
    features = [jnp.ones((len(x), 1)), applied(precisions, x), precisions.reshape(len(x), -1)]
    shares = weights / (kernels @ masses)
    return totals + (jnp.concatenate(features, axis=1).T * shares) @ kernels, None


class _Swarm(NamedTuple):
    atoms: Array
    masses: Array
    # The last change in each, which the next one partly repeats.
    move: Array
    growth: Array


def _em_step(model: MultivariateNormalData, rows: Rows, pace: Array, state: _Swarm) -> _Swarm:
    (atoms, masses, move, growth), (size, d) = state, state.atoms.shape
    zero, shared = xp.zeros((1 + d + d * d, size)), (model, atoms, masses)
    options = {"merge": operator.add, "width": size, "keep": False, "plain": True}
    sums = fold_units(_add_pulls, shared, zero, rows, **options)[0].T
    gradient, precision = sums[:, 0], sums[:, 1 + d :].reshape(size, d, d)
    pull = sums[:, 1 : 1 + d] - applied(precision, atoms)
    inverse = gram(whitener(precision + _DAMPING * xp.eye(d) * diagonal(precision)[:, None]))
    momentum = _MOMENTUM * (1 - _sparsity(d))
    move = pace[:, None] * applied(inverse, pull) + momentum * move
    growth = xp.log(gradient + 1e-3) - xp.log(1 + 1e-3) + momentum * growth
    masses = masses * xp.exp(growth) + 1e-9 / size
    return _Swarm(atoms + move, masses / masses.sum(), move, growth)


def grow_atoms(model: MultivariateNormalData, rows: Rows, seeds: Seeds) -> Array:
    """The (M, d) atoms, as a differentiable function of the rows."""
    sample, index, extra, unsampled = jax.tree.map(lambda a: xp.asarray(a), seeds)
    sample = sample._replace(index=sample.index.astype(int), runner_up=sample.runner_up.astype(int))
    further = take_units(rows, extra.astype(int))
    further = further._replace(weights=xp.where(unsampled > 0, further.weights, 0.0))
    (x, noise), weights = jax.tree.map(lambda *a: xp.concatenate(a), sample.rows(rows), further)
    origin = typical(model, Rows((x, noise), weights))[0]
    first = take_units(rows, index.astype(int)).columns
    atoms = xp.where(model._errors(*first) < xp.inf, first[0] - origin, 0.0)
    size, some = len(index), Rows((x - origin, noise), weights / weights.sum())
    sparsity = _sparsity(x.shape[1])
    pace = xp.minimum(2 * spread_evenly(xp.arange(size)) ** 2 + sparsity, 1.0)
    most = _MOST_STEPS ** (1 - sparsity) * _MOST_SPARSE_STEPS**sparsity
    steps = round(min(max(_EFFORT / (size * len(x)), _FEWEST_STEPS), most))
    state = _Swarm(atoms, xp.full(size, 1 / size), xp.zeros(atoms.shape), xp.zeros(size))
    if is_eager():
        for _ in range(steps):
            state = _em_step(model, some, pace, state)
    else:
        step = jax.checkpoint(lambda _, state: _em_step(model, some, pace, state))
        state = jax.lax.fori_loop(0, steps, step, state)
    return origin + state.atoms
