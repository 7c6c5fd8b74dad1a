"""The base class of every public object: an immutable pytree with a readable repr."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax
import numpy as np

# A NumPy array, a JAX array or a tracer. The library's code runs on all three.
Array = Any
Tree = Any


class Record:
    """Attributes annotated in the class body are its fields; those in `_static` are not leaves.

    Unflattening bypasses `__init__`, so constructors may validate. Records with equal concrete
    values are equal.
    """

    _static: ClassVar[tuple[str, ...]] = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    # The row labels of the arguments, if they had any. No transformation keeps them.
    _labels: ClassVar[Any] = None

    # Whether its methods run on NumPy too. Those written outside the package may use JAX freely.
    _portable: ClassVar[Any] = True

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("ebjax."):
            cls._portable = False
        own = [name for name, kind in cls.__annotations__.items() if "ClassVar" not in str(kind)]
        cls._fields = tuple(dict.fromkeys([*cls._fields, *own]))
        dynamic = [name for name in cls._fields if name not in cls._static]

        def flatten(record: Record) -> tuple[list[Any], tuple[Any, ...]]:
            values = record.__dict__
            return [values[n] for n in dynamic], tuple(values[n] for n in cls._static)

        def unflatten(static: tuple[Any, ...], children: Iterable[Any]) -> Record:
            record = object.__new__(cls)
            record.__dict__.update(zip([*cls._static, *dynamic], [*static, *children], strict=True))
            return record

        jax.tree_util.register_pytree_node(cls, flatten, unflatten)

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    @classmethod
    def _unchecked(cls, *values: Any) -> Self:
        """From every field's value, in order."""
        record = object.__new__(cls)
        record.__dict__.update(zip(cls._fields, values, strict=True))
        return record

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable")

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        (ours, structure), (theirs, another) = jax.tree.flatten(self), jax.tree.flatten(other)
        return len({structure, another}) == 1 and all(map(_same, ours, theirs))

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    def _replace(self, **changes: Any) -> Self:
        record = object.__new__(type(self))
        record.__dict__.update({name: getattr(self, name) for name in self._fields}, **changes)
        return record

    def _shown(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def __repr__(self) -> str:
        shown = (f"{name}={_describe(value)}" for name, value in self._shown().items())
        return f"{type(self).__name__}({', '.join(shown)})"


def _same(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    a, b = np.asarray(a), np.asarray(b)
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key!r}: {_describe(entry)}' for key, entry in value.items())}}}"
    if isinstance(value, jax.core.Tracer):
        return f"<traced {value.dtype}{list(value.shape)}>"
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        return repr(value)
    if value.size > 6:
        return f"<{value.dtype}{list(value.shape)}>"
    text = np.array2string(np.asarray(value), separator=", ", formatter={"float": "{:.8g}".format})
    return text.replace("\n", "")
