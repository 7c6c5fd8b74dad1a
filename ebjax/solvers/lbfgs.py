"""optax's L-BFGS directions, with a line search that stays outside compiled code when eager.

So every family shares one small compiled update, and no likelihood is compiled a second time.
"""

from typing import Any, NamedTuple

from .._numerics.pytree import Array, Tree
from .._numerics.staging import branch, compiled, fetch, is_eager, namespace, while_loop
from .objective import Expansion, Objective

# From a gap this small Newton steps converge quadratically, at the same cost for each.
_HANDOVER_GAP = 1e-3
_LONGEST_STEP = 3.0


def _preconditioner() -> Any:
    import optax  # Only these fits pay for the import.

    # The coordinates already have unit curvature, which optax's own first scaling would undo.
    return optax.scale_by_lbfgs(memory_size=4, scale_init_precond=False)


@compiled
def _direction(memory: Tree, point: Array, slope: Array) -> tuple[Array, Tree]:
    return _preconditioner().update(slope, memory, point)


@compiled
def _blank_memory(point: Array) -> Tree:
    return _preconditioner().init(point)


class _State(NamedTuple):
    point: Array
    loss: Array
    slope: Array
    memory: Tree
    steps: Array
    done: Array


def lbfgs(
    objective: Objective, start: Array, at: Expansion, whitening: Array, budget: int
) -> tuple[Array, Array]:
    """Coordinates nearer to the maximum than `start`, and the number of steps taken."""
    xp = namespace()

    def step(state: _State) -> _State:
        direction, memory = _direction(state.memory, state.point, state.slope)
        direction = fetch(direction)
        fall = state.slope @ direction

        def attempt(trial: tuple[Array, _State]) -> tuple[Array, _State]:
            point = state.point - trial[0] * direction
            at = objective.expansion(start + whitening @ point)
            slope = -at.gradient @ whitening
            good = (state.loss + at.value > 1e-4 * trial[0] * fall) & xp.isfinite(slope).all()
            # Without curvature along the step the update is undefined, and Newton steps take over.
            curved = (slope - state.slope) @ (point - state.point) > 0
            done = (slope @ slope / 2 < _HANDOVER_GAP) | ~curved
            moved = _State(point, -at.value, slope, memory, state.steps + 1, done)
            return branch(good, lambda: (0 * trial[0], moved), lambda: (trial[0] / 4, trial[1]))

        length = _LONGEST_STEP / xp.maximum(xp.abs(whitening @ direction).max(), _LONGEST_STEP)
        failed = state._replace(done=xp.asarray(True))
        return while_loop(lambda trial: trial[0] > length / 100, attempt, (length, failed))[1]

    origin, slope = xp.zeros_like(start), -at.gradient @ whitening
    done = ~(slope @ slope / 2 >= _HANDOVER_GAP)
    if is_eager() and done:
        return start, xp.zeros((), int)
    first = _State(origin, -at.value, slope, _blank_memory(origin), xp.zeros((), int), done)
    end = while_loop(lambda state: ~state.done & (state.steps < budget), step, first)
    return start + whitening @ end.point, end.steps
