"""Any optax optimiser, for the parameters of a smooth family."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.pytree import Array, Tree
from .._numerics.staging import compiled, fetch, namespace
from .ascent import Leap
from .base import Solver
from .lbfgs import HANDOVER_GAP, lbfgs
from .objective import Expansion, Objective

NEAR_GAP = 1e-5
_LBFGS_STEPS = 12


@dataclasses.dataclass(frozen=True, init=False)
class Gradient(Solver):
    """An optax `optimizer`, L-BFGS by default, then Newton steps that polish and check its result.

    The optimiser minimises the negative log-likelihood for each unit, in coordinates whose
    curvature at the start is about 1, so learning rates from 0.01 to 1 suit any data. It must come
    near the optimum by itself. `max_steps` bounds both kinds of step together.
    """

    optimizer: Any

    def __init__(self, optimizer: Any = None, max_steps: int = 5000) -> None:
        if not (optimizer is None or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
            raise ValueError(f"optimizer must be like optax.adam(0.1), not {optimizer!r}")
        object.__setattr__(self, "optimizer", optimizer)
        super().__init__(max_steps)

    def __repr__(self) -> str:
        name = "L-BFGS" if self.optimizer is None else "<optax optimiser>"
        return f"Gradient({name}, max_steps={self.max_steps})"

    def _status(self, converged: Array, steps: Array) -> Array:
        return super()._status(converged, steps + self.max_steps // 10)

    def _leap(self, objective: Objective) -> Leap:
        xp, budget = namespace(), self.max_steps - self.max_steps // 10

        def leap(start: Array, at: Expansion, whitening: Array) -> tuple[Array, Array, Array]:
            if self.optimizer is None:
                found = lbfgs(objective, start, at, whitening, min(budget, _LBFGS_STEPS))
                return *found, xp.full((), xp.inf, float)
            found = _descend(objective, start, whitening, budget, optimizer=self.optimizer)
            return *fetch(found), xp.full((), NEAR_GAP, float)

        return leap


class _State(NamedTuple):
    point: Array
    memory: Tree
    steps: Array
    done: Array


@functools.partial(compiled, static_argnames="optimizer")
def _descend(
    objective: Objective, start: Array, whitening: Array, budget: Array, *, optimizer: Any
) -> tuple[Array, Array]:
    import optax  # Only these fits pay for the import.

    transformation = optax.with_extra_args_support(optimizer)

    @jax.jit
    def loss(point: Array) -> Array:
        return -objective.value(start + whitening @ point)

    def step(state: _State) -> _State:
        value, slope = jax.value_and_grad(loss)(state.point)
        updates, memory = transformation.update(
            slope, state.memory, state.point, value=value, grad=slope, value_fn=loss
        )
        point = optax.apply_updates(state.point, updates)
        done = ~(slope @ slope / 2 > HANDOVER_GAP / 10) | ~jnp.isfinite(point).all()
        return _State(jnp.where(done, state.point, point), memory, state.steps + ~done, done)

    origin = jnp.zeros_like(start)
    first = _State(origin, transformation.init(origin), jnp.zeros((), int), jnp.asarray(False))
    end = jax.lax.while_loop(lambda state: ~state.done & (state.steps < budget), step, first)
    return start + whitening @ end.point, end.steps
