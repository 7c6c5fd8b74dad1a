"""optax's L-BFGS directions, in coordinates whitened at the start of a climb.

The line search is the climb's own. So every family shares one small compiled update, and no
likelihood is compiled a second time.
"""

from typing import Any, NamedTuple

from .._numerics.pytree import Array, Tree
from .._numerics.staging import compiled, fetch, is_eager, namespace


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


class Course(NamedTuple):
    """Where L-BFGS stands, and where it heads."""

    active: Array
    whitening: Array
    point: Array
    heading: Array
    memory: Tree

    @classmethod
    def blank(cls, size: int) -> "Course":
        xp = namespace()
        origin = xp.zeros(size)
        memory = None if is_eager() else _blank_memory(origin)
        return cls(xp.asarray(False), xp.zeros((size, size)), origin, origin, memory)

    def continued(self, share: Array, gradient: Array, whitening: Array) -> "Course":
        """After this share of its step. Only the first call's `whitening` is kept."""
        xp = namespace()
        whitening = xp.where(self.active, self.whitening, whitening)
        point, slope = self.point + share * self.heading, gradient @ whitening
        memory = _blank_memory(point) if self.memory is None else self.memory
        direction, memory = _direction(memory, point, -slope)
        heading = -fetch(direction)
        return Course(heading @ slope > 0, whitening, point, heading, memory)

    @property
    def step(self) -> Array:
        return self.whitening @ self.heading
