"""A concave quadratic maximised over the nonnegative orthant, by an active-set method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.pytree import Array
from .._numerics.staging import branch, is_eager, namespace, while_loop

# Neighbouring atoms have nearly equal columns. The ridge is centred on the current point, so it
# damps a step and moves no optimum.
_RIDGE = 1e-11
_MAX_EXPANSIONS = 4


def local_peaks(values: Array) -> Array:
    xp = namespace()
    padded = xp.concatenate([xp.full(1, -xp.inf), values, xp.full(1, -xp.inf)])
    return (values > padded[:-2]) & (values >= padded[2:])


class _State(NamedTuple):
    point: Array  # always feasible, and no worse than the origin
    gain: Array  # at the last optimum over a free set
    free: Array
    careful: Array
    expansions: Array


def maximise(
    curvature: Array, slope: Array, origin: Array, guess: Array, allowed: Array, tol: Array
) -> Array:
    """Approach max over z >= 0 of slope·d − d·curvature·d / 2, where d = z − origin.

    Only `allowed` coordinates may be positive, and those in `guess` are tried first. All that go
    negative are dropped together, so the cost hardly depends on how many change. That can
    overshoot; if it does, they are dropped one at a time, which cannot.
    """
    xp = namespace()
    scale = xp.maximum(xp.diagonal(curvature), 1e-3) ** -0.5
    curvature = curvature * scale * scale[:, None] + _RIDGE * xp.eye(len(slope))
    slope, origin, tol = slope * scale, origin / scale, tol * scale

    def drop(state: _State, target: Array, negative: Array) -> _State:
        def drop_first() -> _State:
            reach = xp.where(negative, state.point / (state.point - target + 1e-300), 1.0)
            blocked = negative & (reach == reach.min())
            partway = xp.maximum(state.point + reach.min() * (target - state.point), 0.0)
            return state._replace(point=xp.where(blocked, 0.0, partway), free=state.free & ~blocked)

        return branch(
            state.careful, drop_first, lambda: state._replace(free=state.free & ~negative)
        )

    def expand(state: _State, target: Array) -> _State:
        move = target - origin
        residual = slope - curvature @ move
        gain = move @ (slope + residual) / 2
        better = gain > state.gain
        entering = allowed & ~state.free & (residual > tol) & local_peaks(residual / scale)
        finished = xp.where(better, ~entering.any(), state.careful)
        retry = (state.point > 0) | (guess & (state.expansions == 0))
        return _State(
            point=xp.where(better, target, state.point),
            gain=xp.where(better, gain, state.gain),
            free=xp.where(better, state.free | entering, retry),
            careful=state.careful | ~better,
            expansions=state.expansions + xp.where(finished, _MAX_EXPANSIONS, 1),
        )

    def step(state: _State) -> _State:
        free = state.free
        move = _solve_on(free, curvature, slope + curvature @ (origin * ~free))
        target = (origin + move) * free
        negative = free & (target <= 0)
        return branch(
            negative.any(), lambda: drop(state, target, negative), lambda: expand(state, target)
        )

    start = _State(origin, xp.zeros(()), guess, xp.asarray(False), xp.zeros((), int))
    return while_loop(lambda state: state.expansions < _MAX_EXPANSIONS, step, start).point * scale


def _solve_on(free: Array, matrix: Array, vector: Array) -> Array:
    """Solve the positive definite system on the `free` coordinates, with zeros elsewhere."""
    if is_eager():
        solution = np.zeros_like(vector)
        solution[free] = np.linalg.solve(matrix[free][:, free], vector[free])
        return solution
    masked = jnp.where(free & free[:, None], matrix, jnp.eye(len(free)))
    factor = jax.lax.linalg.cholesky(masked, symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), jnp.where(free, vector, 0.0))
