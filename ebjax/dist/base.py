"""What every distribution offers."""

from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import numpy as np

from .._numerics.arrays import Check, as_array, raise_first
from .._numerics.pytree import Array, Record
from .._numerics.staging import is_traced


class Distribution(Record):
    """A distribution of θ. A parameter with a leading axis of size N varies by unit.

    The underscored methods define a distribution. They are written for one unit, in float64.
    """

    # The number of axes that each parameter has for one unit.
    _rank: ClassVar[int] = 0

    def __init__(self, **parameters: Any) -> None:
        arrays = {name: as_array(name, value) for name, value in parameters.items()}
        for name, array in arrays.items():
            if array.ndim - self._rank not in (0, 1):
                needed = "(M,) or (N, M)" if self._rank else "() or (N,)"
                raise ValueError(f"{name} has shape {array.shape}; it needs {needed}")
        super().__init__(**arrays)
        if not is_traced(self):
            concrete = jax.tree.map(lambda array: np.asarray(array, np.float64), self)
            raise_first(concrete._checks(), "entry")

    @classmethod
    def _unchecked(cls, *parameters: Array) -> Self:
        distribution = object.__new__(cls)
        Record.__init__(distribution, **dict(zip(cls._fields, parameters, strict=True)))
        return distribution

    def _per_unit(self) -> dict[str, Array]:
        parameters = {name: getattr(self, name) for name in self._fields}
        return {name: array for name, array in parameters.items() if array.ndim > self._rank}

    def _checks(self) -> Iterator[Check]:
        """Faults in the parameters. Runs on NumPy and JAX arrays."""
        raise NotImplementedError
