"""Any optax optimiser, for the parameters of a smooth family."""

import dataclasses
import numbers
from typing import Any

from ..._numerics.arrays import as_count
from ..._numerics.backend import xp
from ..._numerics.pytree import Array
from ..base import Solver
from .objective import Expansion, Objective
from .training import Whitened, descend

# Newton steps do not rescue a user's optimiser that ends further than this from the optimum.
NEAR_GAP = 1e-5


@dataclasses.dataclass(frozen=True, init=False)
class Gradient(Solver):
    """An optax `optimizer`, then Newton steps that polish and check its result.

    Without an optimiser, up to 64 parameters get Newton steps alone, and more get optax's L-BFGS.

    The optimiser minimises the negative log-likelihood for each unit, and must come near the
    optimum by itself. For a built-in family it sees coordinates whose curvature at the start is
    about 1, so learning rates from 0.01 to 1 suit any data; for `Custom` it sees `params`.
    `max_steps` bounds both kinds of step together. With a `batch_size`, each step takes that many
    rows at random, drawn from `seed`.

    >>> import ebjax as eb
    >>> import optax
    >>> data, solver = eb.NormalData([-5, 5], se=3), eb.solvers.Gradient(optax.adam(0.1))
    >>> print(eb.fit(data, eb.families.Normal(), solver=solver).prior.scale.round(3))
    4.0
    """

    optimizer: Any
    batch_size: int | None
    seed: int

    def __init__(
        self,
        optimizer: Any = None,
        max_steps: int = 5000,
        *,
        batch_size: int | None = None,
        seed: int = 0,
    ) -> None:
        if not (optimizer is None or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
            raise ValueError(f"optimizer must be like optax.adam(0.1), not {optimizer!r}")
        batch_size = None if batch_size is None else as_count("batch_size", batch_size, 1)
        if batch_size and optimizer is None:
            raise ValueError(
                "batch_size needs an optimizer for noisy gradients, like optax.adam(0.01)"
            )
        if not isinstance(seed, numbers.Integral):
            raise ValueError(f"seed must be a whole number, not {seed!r}")
        self.__dict__.update(optimizer=optimizer, batch_size=batch_size, seed=seed)
        super().__init__(max_steps)

    def __repr__(self) -> str:
        name = "None" if self.optimizer is None else "<optax optimiser>"
        batches = f", batch_size={self.batch_size}, seed={self.seed}" if self.batch_size else ""
        return f"Gradient({name}, max_steps={self.max_steps}{batches})"

    @property
    def _budget(self) -> int:
        """The optimiser's steps, which leave a few for Newton's."""
        return self.max_steps - (0 if self.batch_size else min(self.max_steps // 10, 10))

    def _status(self, converged: Array, steps: Array) -> Array:
        return super()._status(converged, steps + self.max_steps - self._budget)

    def _first_steps(self, objective: Objective) -> dict[str, Any]:
        """As options of `newton_ascent`."""

        def leap(start: Array, at: Expansion, whitening: Array) -> tuple[Array, Array, Array]:
            transform = Whitened._unchecked(start, whitening)
            origin = xp.zeros_like(start)
            found = descend(objective, transform, origin, NEAR_GAP / 100, self._budget, self)
            return *found, xp.full((), NEAR_GAP, float)

        return {} if self.optimizer is None else {"leap": leap}
