"""How an optimum moves with its inputs, for every family: the implicit function theorem.

The objective's gradient in the free coordinates stays 0, so they move by −H⁻¹ times the change in
that gradient. Coordinates on a boundary, and weights off the support, stay where they are.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ..._numerics.backend import is_eager
from ..._numerics.pytree import Array, Record, Tree
from ..._numerics.staging import round_up, with_capacity
from .objective import Objective

# Picks a solution where the optimum is not unique, and is too small to bias any other.
_RIDGE, _ITERATIVE_RIDGE = 1e-13, 1e-9
_TRACED_CAPACITY = 64


class Solved(NamedTuple):
    """What has a derivative."""

    coordinates: Array
    log_likelihood: Array
    results: Tree  # from `Terms.results`


class Optimum(Record):
    """What a derivative needs from a solve, besides the coordinates."""

    _static = ("capacity",)
    free: Array
    context: Tree  # constants that the family chose on the way
    converged: Array
    # For mixture weights, room for the free coordinates; 0 if that is known only at run time.
    capacity: int | None

    def __init__(
        self, free: Array, context: Tree, converged: Array, *, sparse: bool = False
    ) -> None:
        capacity = (
            min(round_up(int(free[1:].sum()), 8) + 1, len(free)) if sparse and is_eager() else 0
        )
        super().__init__(
            free=free, context=context, converged=converged, capacity=capacity if sparse else None
        )


def _dense_move(objective: Objective, at: Array, sums: Tree, free: Array, change: Array) -> Array:
    expansion = objective.expansion(at, sums)
    hessian = expansion.hessian - jnp.diag(objective.terms.stiffness(at, expansion.gradient))
    hessian = jnp.where(free & free[:, None], -hessian, jnp.eye(len(at)))
    size = jax.lax.stop_gradient(jnp.abs(jnp.diagonal(hessian)))
    scale = jnp.where(size > 1e-30, size, 1.0) ** -0.5 * (free & (size > 1e-30))
    matrix = hessian * scale * scale[:, None] + jnp.diag(jnp.where(scale > 0, _RIDGE, 1.0))
    return scale * jnp.linalg.solve(matrix, scale * jnp.where(free, change, 0.0))


def _iterative_move(objective: Objective, at: Array, change: Array) -> Array:
    def bend(move: Array) -> Array:
        return _ITERATIVE_RIDGE * move - jax.jvp(objective.gradient, (at,), (move,))[1]

    return jax.scipy.sparse.linalg.cg(bend, change, tol=1e-10)[0]


def _moved(
    objective_at: Callable[[Tree], Objective],
    coordinates: Array,
    optimum: Optimum,
    moving: Tree,
    tangents: Tree,
) -> Solved:
    free = optimum.free > 0

    def solve(index: Array | None) -> tuple[Array, Array]:
        at, movable = (coordinates, free) if index is None else (coordinates[index], free[index])

        def narrowed(moving: Tree) -> Objective:
            objective = objective_at(moving)
            return (
                objective
                if index is None
                else objective._replace(terms=objective.terms.narrowed(index))
            )

        objective = narrowed(moving)
        dense = objective.terms.has_hessian(len(at))
        sums = objective.sums(at, 1 + dense)
        # Only the tangents of this pass are used, so a backward pass never runs it forward.
        moved = jax.jvp(lambda moving: narrowed(moving).sums(at, 1), (moving,), (tangents,))[1]
        change = jax.jvp(
            lambda moving, sums: narrowed(moving).gradient(at, sums),
            (moving, sums[:2]),
            (tangents, moved),
        )[1]
        if dense:
            move = _dense_move(objective, at, sums, movable, change) if len(at) else at * 0
        else:
            # Away from a maximum conjugate gradients give a number that means nothing.
            move = _iterative_move(objective, at, change)
            move *= jnp.where(optimum.converged > 0, 1.0, jnp.nan)
        total = moved[0][0] + jnp.where(movable, sums[1][0], 0.0) @ move
        return move if index is None else jnp.zeros_like(coordinates).at[index].set(move), total

    def solve_within(capacity: int) -> tuple[Array, Array]:
        return solve(jnp.argsort((~free).at[0].set(False), stable=True)[:capacity])

    def results(moving: Tree, coordinates: Array) -> Tree:
        return objective_at(moving).terms.results(coordinates)

    if optimum.capacity is None:
        move, total = solve(None)
    elif optimum.capacity:
        move, total = solve_within(optimum.capacity)
    else:
        held, width = free[1:].sum(), len(free) - 1
        move, total = with_capacity(
            held, _TRACED_CAPACITY, width, lambda size: solve_within(size + 1)
        )
    return Solved(move, total, jax.jvp(results, (moving, coordinates), (tangents, move))[1])


def tangents_of(
    objective_at: Callable[[Tree], Objective],
    solved: Solved,
    optimum: Optimum,
    moving: Tree,
    tangents: Tree,
) -> Solved:
    """A failed fit has derivative 0, so that its NaN cannot reach inputs shared with other fits."""
    return jax.lax.cond(
        jnp.isnan(solved.log_likelihood),
        lambda: jax.tree.map(jnp.zeros_like, solved),
        lambda: _moved(objective_at, solved.coordinates, optimum, moving, tangents),
    )
