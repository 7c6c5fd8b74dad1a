"""Turning what users pass into arrays, and naming the first bad entry."""

import contextlib
import contextvars
import math
import numbers
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .backend import is_eager, is_traced
from .columns import aligned, is_mapped
from .labels import column_labels
from .pytree import Array


class Check(NamedTuple):
    """`failed` marks the entries of `argument` that have the fault `cause`."""

    failed: Array
    argument: str
    cause: str
    values: Array = None  # to quote the entry


# By the names of NumPy, pandas and Polars; then Arrow's.
_FRACTION_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "halffloat": 10, "float": 23}
_FIRST_ROW = contextvars.ContextVar("first_row", default=0)


@contextlib.contextmanager
def rows_from(start: int) -> Iterator[None]:
    """Errors count rows from `start`, where the enclosed arrays begin in a larger data set."""
    token = _FIRST_ROW.set(_FIRST_ROW.get() + start)
    try:
        yield
    finally:
        _FIRST_ROW.reset(token)


def raise_first(checks: Iterable[Check], position: str = "row") -> None:
    """Raise for the earliest entry that fails a check. The arrays must be concrete."""
    found = [
        (np.argwhere(np.atleast_1d(c.failed))[0], c) for c in checks if np.count_nonzero(c.failed)
    ]
    if found:
        index, check = min(found, key=lambda pair: pair[0][0])
        row = index[0] + _FIRST_ROW.get() * (position == "row")
        where = f"row {row}, column {index[1]}" if len(index) > 1 else f"{position} {row}"
        quoted = ""
        if check.values is not None and np.shape(check.values) == np.shape(check.failed):
            quoted = f" (it is {np.atleast_1d(check.values)[tuple(index)].item()!r})"
        raise ValueError(f"{check.argument}: {where} {check.cause}{quoted}")


def passes(checks: Iterable[Check], position: str = "entry") -> Array:
    """Whether nothing fails. When running eagerly, a failure raises."""
    checks = list(checks)
    if is_eager():
        raise_first(checks, position)
        return np.True_
    return ~jnp.any(jnp.asarray([False, *(jnp.any(check.failed) for check in checks)]))


def as_array(name: str, values: Any, *, boolean: bool = True, copy: bool = True) -> Array:
    """A JAX array as it is; anything else as read-only NumPy float64, with NaN where missing."""
    if isinstance(values, list | tuple) and any(isinstance(v, jax.Array) for v in values[:64]):
        values = jnp.asarray(values)
    array = values if isinstance(values, jax.Array) else _unconverted(name, values)
    if array.dtype.kind == "b" and not boolean:
        raise ValueError(f"{name} must be numeric, not boolean")
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    if isinstance(array, jax.Array):
        return array
    if array.dtype.kind in "OSUT":
        # NumPy turns the numbers of a mixed list into text too, which would hide the bad row.
        entries = enumerate(
            (np.asarray(values, object) if array.dtype.kind != "O" else array).ravel()
        )
        array = np.reshape([_number(name, *entry, boolean) for entry in entries], array.shape)
    array = _aligned_copy(array) if copy else np.asarray(array, np.float64).view()
    array.flags.writeable = False
    return array


def as_column(name: str, values: Any, *, boolean: bool = True) -> Array:
    """`as_array`, except that a memory-mapped array stays on disk."""
    if not is_mapped(values) or values.dtype.kind not in "bfiu":
        return as_array(name, values, boolean=boolean)
    as_array(name, values[:0], boolean=boolean)
    return values


def as_table(name: str, values: Any) -> tuple[Array, tuple[str, ...] | None]:
    """An N by p array from an array, a series, a data frame or a dict; and its column names."""
    labels = column_labels(values)
    if labels is None:
        array, label = as_column(name, values), getattr(values, "name", None)
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} has shape {array.shape}; it needs (N, p)")
        named = isinstance(label, str) and label
        return array if array.ndim == 2 else array[:, None], (str(label),) if named else None
    names = tuple(map(str, labels))
    if not names or len(set(names)) < len(names):
        raise ValueError(f"{name} needs columns with different names, not {names}")
    columns = [as_array(f"{name} column {str(label)!r}", values[label]) for label in labels]
    if len({column.shape for column in columns}) > 1 or columns[0].ndim != 1:
        raise ValueError(
            f"{name} needs columns of one shape (N,), not {[c.shape for c in columns]}"
        )
    on_device = any(isinstance(column, jax.Array) for column in columns)
    return (
        jnp.stack(columns, axis=1)
        if on_device
        else as_array(name, np.stack(columns, axis=1), copy=False)
    ), names


def as_number(name: str, value: Any) -> Array:
    array = as_array(name, value, boolean=False)
    if array.ndim:
        raise ValueError(f"{name} has shape {array.shape}; it needs one number")
    return array


def as_count(name: str, value: Any, least: int) -> int:
    """An option that is a whole number, of any numeric type."""
    concrete = isinstance(value, np.ndarray | jax.Array) and not is_traced(value)
    number = value.item() if concrete and not value.ndim else value
    if isinstance(number, numbers.Real) and not isinstance(number, bool | numbers.Integral):
        number = float(made_whole(np.float64(number)))
        number = int(number) if number.is_integer() else None
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or int(number) < least:
        raise ValueError(f"{name} must be a whole number >= {least}, not {value!r}")
    return int(number)


def made_whole(array: Array) -> Array:
    """With whole numbers for entries within four float32 roundings of one, such as 0.29 * 100."""
    if not jnp.issubdtype(array.dtype, jnp.floating) or is_mapped(array):
        return array
    xp = jnp if isinstance(array, jax.Array) else np
    # A concrete array stays so inside `jit`.
    scope = contextlib.nullcontext() if is_traced(array) else jax.core.eval_context()
    with scope, np.errstate(invalid="ignore"):
        nearest = array.round()
        if xp is np and (nearest == array).all():
            return array
        near = abs(array - nearest) <= xp.clip(2.0**-21 * abs(nearest), 2.0**-21, 0.25)
        if xp is jnp:  # The derivative stays that of the entry.
            return array + jax.lax.stop_gradient(jnp.where(near, nearest - array, 0))
    return as_array("", np.where(near, nearest + 0.0, array))


def resolution(values: Any) -> float:
    """The relative spacing of the coarsest float type in an array or frame; at least float64's."""
    kinds = getattr(values, "dtypes", None) if hasattr(values, "columns") else None
    kinds = [getattr(values, "dtype", getattr(values, "type", ""))] if kinds is None else kinds
    names = [str(kind).lower().removesuffix("[pyarrow]") for kind in kinds]
    return max([2.0**-52, *(2.0 ** -_FRACTION_BITS.get(name, 52) for name in names)])


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned(array.shape)
    copy[...] = array
    return copy


def _unconverted(name: str, values: Any) -> np.ndarray:
    try:
        return np.asarray(_unwrapped(values))
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular: {error}") from None


def _unwrapped(values: Any) -> Any:
    """As arrays and lists with None or NaN for missing entries.

    `np.asarray` drops a mask, and reads the nulls of some Arrow types as other entries.
    """
    if isinstance(values, np.ma.MaskedArray):
        return np.where(values.mask, np.nan, values.data) if values.mask.any() else values.data
    if hasattr(values, "column_names"):
        return np.stack([_unwrapped(column) for column in values.columns], axis=-1)
    if hasattr(values, "as_py"):
        return values.as_py()
    if hasattr(getattr(values, "type", None), "value_type"):
        values = values.to_pylist()
    if not isinstance(values, list | tuple):
        values = np.asarray(values)
        if values.dtype != object or values.ndim != 1:
            return values
    if not any(hasattr(kind, "__len__") or hasattr(kind, "as_py") for kind in _types(values)):
        return values
    rows = [None if row is None else _unwrapped(row) for row in values]
    shape = next((np.shape(row) for row in rows if row is not None), ())
    return [np.full(shape, None) if shape and row is None else row for row in rows]


def _types(values: Any) -> set[type]:
    return {kind for kind in set(map(type, values)) if not issubclass(kind, str | bytes)}


def _number(name: str, row: int, entry: Any, boolean: bool) -> float:
    if entry is None or type(entry).__name__ == "NAType":
        return math.nan
    if isinstance(entry, bool | np.bool_) and not boolean:
        raise ValueError(f"{name} must be numeric, not boolean")
    if isinstance(entry, str | bytes | complex) or not hasattr(entry, "__float__"):
        raise ValueError(f"{name}: row {row + _FIRST_ROW.get()} is {entry!r}, not a number")
    return float(entry)
