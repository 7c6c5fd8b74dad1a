"""A concave quadratic maximised over the nonnegative orthant, by an active-set method."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._numerics.backend import is_eager, xp
from ..._numerics.pytree import Array
from ..._numerics.staging import branch, while_loop

# Neighbouring atoms have nearly equal columns. The ridge is centred on the current point, so it
# damps a step and moves no optimum.
_RIDGE = 1e-11
_MAX_EXPANSIONS = 4
_PANEL = 128
# Of the negative coordinates that correlate above this, only the first to reach 0 is dropped.
_COUPLING = (1.0, 0.3, -1.0)
_RIVALRY = 0.9


def local_peaks(values: Array) -> Array:
    padded = xp.concatenate([xp.full(1, -xp.inf), values, xp.full(1, -xp.inf)])
    return (values > padded[:-2]) & (values >= padded[2:])


def _best_of_rivals(values: Array, contending: Array, correlation: Array) -> Array:
    """Peaks among columns in no order: those that no nearly equal column beats."""
    place = xp.argsort(xp.argsort(-values))
    return ~((correlation > _RIVALRY) & contending & (place < place[:, None])).any(axis=1)


class _State(NamedTuple):
    best: Array  # the last optimum over a free set that improved on those before
    gain: Array
    point: Array  # feasible, on the way from `best` to the next
    free: Array
    caution: Array  # an index into _COUPLING
    expansions: Array


def maximise(
    curvature: Array,
    slope: Array,
    origin: Array,
    guess: Array,
    allowed: Array,
    tol: Array,
    *,
    ordered: bool = True,
) -> Array:
    """Approach max over z >= 0 of slope·d − d·curvature·d / 2, where d = z − origin.

    Only `allowed` coordinates may be positive, and those in `guess` are tried first. All that go
    negative are dropped together, so the cost hardly depends on how many change. If that
    overshoots, they are dropped one in each neighbourhood, and then one at a time, which cannot.
    Coordinates are `ordered` if those next to each other are alike.
    """
    scale = xp.maximum(xp.diagonal(curvature), 1e-3) ** -0.5
    curvature = curvature * scale * scale[:, None] + _RIDGE * xp.eye(len(slope))
    slope, origin, tol = slope * scale, origin / scale, tol * scale

    def drop(state: _State, target: Array, negative: Array) -> _State:
        def drop_first() -> _State:
            reach = xp.where(negative, state.point / (state.point - target + 1e-300), 1.0)
            rows = negative if is_eager() else slice(None)  # The other rows do not limit a step.
            coupled = curvature[rows] > xp.asarray(_COUPLING)[state.caution]
            length = xp.minimum(xp.where(coupled, reach[rows, None], 1.0).min(axis=0), reach)
            free = state.free & ~(negative & (reach == length))
            point = xp.maximum(state.point + length * (target - state.point), 0.0) * free
            return state._replace(point=point, free=free)

        return branch(
            state.caution > 0, drop_first, lambda: state._replace(free=state.free & ~negative)
        )

    def expand(state: _State, target: Array) -> _State:
        move = target - origin
        residual = slope - curvature @ move
        gain = move @ (slope + residual) / 2
        better = gain > state.gain
        best = xp.where(better, target, state.best)
        entering = allowed & ~state.free & (residual > tol)
        if ordered:
            entering &= local_peaks(residual / scale)
        else:
            entering &= _best_of_rivals(residual / scale, entering, curvature)
        # One at a time is slow, and so is kept for when nothing else has made progress.
        exhausted = state.caution + (state.gain > 0) >= len(_COUPLING) - 1
        finished = xp.where(better, ~entering.any(), exhausted)
        return _State(
            best=best,
            gain=xp.where(better, gain, state.gain),
            point=best,
            free=xp.where(better, state.free | entering, (best > 0) | (guess & (state.gain == 0))),
            caution=state.caution + ~better,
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

    zero = xp.zeros((), int)
    start = _State(origin, xp.zeros(()), origin, guess, zero, zero)
    return while_loop(lambda state: state.expansions < _MAX_EXPANSIONS, step, start).best * scale


def _solve_on(free: Array, matrix: Array, vector: Array) -> Array:
    """Solve the positive definite system on the `free` coordinates, with zeros elsewhere."""
    if is_eager():
        solution = np.zeros_like(vector)
        solution[free] = _eliminate(matrix[np.ix_(free, free)], vector[free])
        return solution
    masked = jnp.where(free & free[:, None], matrix, jnp.eye(len(free)))
    factor = jax.lax.linalg.cholesky(masked, symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), jnp.where(free, vector, 0.0))


def _eliminate(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Block elimination in place. Far-apart atoms do not interact, so most updates are skipped."""
    panels = []
    for start in range(0, len(vector), _PANEL):
        own = slice(start, start + _PANEL)
        linked: Any = own.stop + (np.abs(matrix[own, own.stop :]) > 1e-15).any(axis=0).nonzero()[0]
        corner: Any = np.ix_(linked, linked)
        if 3 * len(linked) > len(vector) - own.stop:  # A slice is updated several times faster.
            linked = slice(own.stop, None)
            corner = linked, linked
        link = matrix[own, linked]
        solved = np.linalg.solve(matrix[own, own], np.column_stack([link, vector[own]]))
        matrix[corner] -= link.T @ solved[:, :-1]
        vector[linked] -= link.T @ solved[:, -1]
        panels.append((own, linked, solved))
    for own, linked, solved in reversed(panels):
        vector[own] = solved[:, -1] - solved[:, :-1] @ vector[linked]
    return vector
