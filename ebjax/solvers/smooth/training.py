"""An optax optimiser's own loop, on all the data or in minibatches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._numerics import progress
from ..._numerics.backend import is_eager, xp
from ..._numerics.devices import by_unit
from ..._numerics.pytree import Array, Record, Tree
from ..._numerics.staging import compiled, fetch, while_loop
from .objective import Objective

# Eagerly, Python sees the loop this often, to show progress and to allow an interrupt.
_STEPS_AT_ONCE = 200


class Whitened(Record):
    start: Array
    whitening: Array

    def coordinates(self, point: Array) -> Array:
        return self.start + self.whitening @ point


class _State(NamedTuple):
    point: Tree
    memory: Tree
    steps: Array
    done: Array


def _transformation(optimizer: Any) -> Any:
    import optax  # Only these fits pay for the import.

    return optax.with_extra_args_support(optimizer or optax.lbfgs())


@compiled
def _first_state(point: Tree, *, optimizer: Any) -> _State:
    state = _State(
        point, _transformation(optimizer).init(point), jnp.zeros((), int), jnp.asarray(False)
    )
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)


def _minibatch(objective: Objective, size: int, seed: Array, step: Array) -> Objective:
    rows, key = objective.rows, jax.random.fold_in(jax.random.key(seed), step.astype(jnp.uint32))
    chosen = jax.random.randint(key, (size,), 0, rows.size)
    batch = jax.tree.map(lambda column: column[chosen], rows)
    return objective._replace(rows=batch, total_weight=objective.total_weight * size / rows.size)


@compiled
def _advance(
    objective: Objective,
    transform: Any,
    state: _State,
    until: Array,
    aim: Array,
    seed: Array,
    *,
    optimizer: Any,
    batch_size: int | None,
) -> _State:
    def step(state: _State) -> _State:
        seen = _minibatch(objective, batch_size, seed, state.steps) if batch_size else objective

        @jax.jit
        def loss(point: Tree) -> Array:
            return -seen.value(transform.coordinates(point))

        value, slope = jax.value_and_grad(loss)(state.point)
        updates, memory = _transformation(optimizer).update(
            slope, state.memory, state.point, value=value, grad=slope, value_fn=loss
        )
        point = jax.tree.map(jnp.add, state.point, updates)
        gap = sum((leaf * leaf).sum() for leaf in jax.tree.leaves(slope)) / 2
        done = ((gap <= aim) & (batch_size is None)) | ~jnp.isfinite(
            value + transform.coordinates(point).sum()
        )
        point = jax.tree.map(lambda old, new: jnp.where(done, old, new), state.point, point)
        return _State(point, memory, state.steps + ~done, done)

    return jax.lax.while_loop(lambda state: ~state.done & (state.steps < until), step, state)


def descend(
    objective: Objective, transform: Any, start: Tree, aim: Array, budget: int, solver: Any
) -> tuple[Array, Array]:
    """The coordinates reached, and the steps taken. `transform.coordinates` reads a point."""
    optimizer = solver.optimizer
    batch_size = solver.batch_size if (solver.batch_size or 2**63) < objective.rows.size else None
    aim = xp.asarray(aim, float)
    objective = (
        jax.device_put(objective) if is_eager() and not by_unit(objective.rows) else objective
    )
    progress.begin("optimiser steps")

    def advance(state: _State) -> _State:
        until = min(int(state.steps) + _STEPS_AT_ONCE, budget) if is_eager() else budget
        progress.advance(_STEPS_AT_ONCE * (batch_size or objective.rows.size))
        return _advance(
            objective,
            transform,
            state,
            until,
            aim,
            solver.seed,
            optimizer=optimizer,
            batch_size=batch_size,
        )

    first = _first_state(start, optimizer=optimizer)
    end = while_loop(
        lambda state: xp.logical_not(state.done) & (fetch(state.steps) < budget), advance, first
    )
    point, steps = fetch((end.point, end.steps))
    return transform.coordinates(point), steps
