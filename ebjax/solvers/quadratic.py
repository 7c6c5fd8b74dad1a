"""A concave quadratic maximised over the nonnegative orthant, by an active-set method."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.pytree import Array
from .._numerics.staging import compiled, namespace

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


def _maximise(
    curvature: Array, slope: Array, origin: Array, guess: Array, allowed: Array, tol: Array
) -> Array:
    """Approach max over z >= 0 of slope·d − d·curvature·d / 2, where d = z − origin.

    Only `allowed` coordinates may be positive, and those in `guess` are tried first. All that go
    negative are dropped together, so the cost hardly depends on how many change. That can
    overshoot; if it does, they are dropped one at a time, which cannot.
    """
    size = slope.shape[0]
    diagonal = jnp.diagonal(curvature)
    scale = jax.lax.rsqrt(jnp.maximum(diagonal, 1e-3))
    identity = jnp.eye(size)
    curvature = curvature * scale * scale[:, None] + _RIDGE * identity
    slope, origin = slope * scale, origin / scale

    def step(state: _State) -> _State:
        free = state.free
        factor = jax.lax.linalg.cholesky(
            jnp.where(free & free[:, None], curvature, identity), symmetrize_input=False
        )
        pull = jnp.where(free, slope + curvature @ jnp.where(free, 0.0, origin), 0.0)
        move = jnp.where(free, jax.scipy.linalg.cho_solve((factor, True), pull), -origin)
        target = origin + move
        negative = free & (target <= 0)
        feasible = ~negative.any()

        reach = jnp.where(negative, state.point / (state.point - target + 1e-300), 1.0)
        blocked = negative & (~state.careful | (reach == reach.min()))
        partway = jnp.where(blocked, 0.0, state.point + reach.min() * (target - state.point))
        partway = jnp.where(state.careful, jnp.maximum(partway, 0.0), state.point)

        residual = slope - curvature @ move
        gain = (move * (slope + residual)).sum() / 2
        better = feasible & (gain > state.gain)
        residual = residual / scale
        entering = allowed & ~free & (residual > tol) & local_peaks(residual)
        finished = jnp.where(better, ~entering.any(), state.careful)
        retry = (state.point > 0) | (guess & (state.expansions == 0))
        return _State(
            point=jnp.where(better, target, jnp.where(feasible, state.point, partway)),
            gain=jnp.where(better, gain, state.gain),
            free=jnp.where(feasible, jnp.where(better, free | entering, retry), free & ~blocked),
            careful=state.careful | (feasible & ~better),
            expansions=state.expansions + feasible * jnp.where(finished, _MAX_EXPANSIONS, 1),
        )

    start = _State(origin, jnp.zeros(()), guess, jnp.array(False), jnp.zeros((), int))
    end = jax.lax.while_loop(lambda state: state.expansions < _MAX_EXPANSIONS, step, start)
    return end.point * scale


maximise = compiled(_maximise)
