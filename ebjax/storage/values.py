"""Arrays, coefficients and containers as JSON values."""

import math
from typing import Any

import jax
import numpy as np

from .._numerics.pytree import Array, Record, Tree
from ..dist import Coefficients

Node = dict[str, Any]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_DTYPES = {name: np.dtype(name) for name in ["bool", "float16", "float32", "float64", *_INTEGERS]}
_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}
_ENTRY_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
_LITERALS = type(None), bool, int, str
_SEQUENCES = {"list": list, "tuple": tuple}


class Unstorable(ValueError):
    """A value of a type that the format does not have."""


class Leaves(Record):
    """The storable leaves of a pytree of other types than the format's, by their paths."""

    by_path: dict[str, Any]


def typed(node: Node, key: str, kind: type) -> Any:
    if type(node[key]) is not kind:
        raise ValueError(f"{key} is {node[key]!r:.40}, not of type {kind.__name__}")
    return node[key]


def typed_tuple(node: Node, key: str, kind: type) -> tuple[Any, ...]:
    if any(type(entry) is not kind for entry in typed(node, key, list)):
        raise ValueError(f"{key} holds something that is not of type {kind.__name__}")
    return tuple(node[key])


def write_array(value: Array) -> Node:
    if not isinstance(value, float | int) and str(value.dtype) not in _DTYPES:
        raise Unstorable(f"an array has dtype {value.dtype}")
    array = np.asarray(value)
    entries = array.ravel().tolist()
    for index in np.flatnonzero(~np.isfinite(array)):
        entries[index] = repr(entries[index])
    node = {"kind": "array", "dtype": array.dtype.name, "shape": list(array.shape)}
    return node | {"jax": isinstance(value, jax.Array), "values": entries}


def read_array(node: Node, name: str, rank: int | None = None) -> Array:
    """The array `node[name]`, with `rank` axes if that is given."""
    node = node[name]
    if type(node) is not dict or node["kind"] != "array" or node["dtype"] not in _DTYPES:
        raise ValueError(f"{name} is not an array of a known dtype")
    dtype, shape = _DTYPES[node["dtype"]], typed_tuple(node, "shape", int)
    entries = [_NOT_FINITE.get(v, v) if type(v) is str else v for v in typed(node, "values", list)]
    if not set(map(type, entries)) <= _ENTRY_TYPES[dtype.kind]:
        raise ValueError(f"{name} holds an entry that is not of type {dtype}")
    if min(shape, default=0) < 0 or math.prod(shape) != len(entries):
        raise ValueError(f"{name} has {len(entries)} values for shape {shape}")
    if rank not in (None, len(shape)):
        raise ValueError(f"{name} has shape {shape}; it needs {rank} axes")
    with np.errstate(over="ignore"):
        array = np.array(entries, dtype).reshape(shape)
    # Without jax_enable_x64, only NumPy can hold 64 bits.
    fits = jax.dtypes.canonicalize_dtype(dtype) == dtype
    return jax.device_put(array) if typed(node, "jax", bool) and fits else array[()]


def write_value(value: Tree) -> Any:
    if type(value) in _LITERALS:
        return value
    if isinstance(value, float | np.ndarray | np.generic | jax.Array):
        return write_array(value)
    if type(value) in _SEQUENCES.values():
        return {"kind": type(value).__name__, "values": list(map(write_value, value))}
    if type(value) is dict and all(type(key) in _LITERALS for key in value):
        values = list(map(write_value, value.values()))
        return {"kind": "mapping", "keys": list(value), "values": values}
    if type(value) is Coefficients:
        return {
            "kind": "coefficients",
            "names": list(value.names),
            "columns": list(value.columns),
            "centre": write_array(value.centre),
            "value_at_centre": write_array(value.level),
            "slopes": write_array(value.slopes),
        }
    raise Unstorable(f"a parameter is of type {type(value).__name__}")


def write_tree(tree: Tree) -> Any:
    """Any pytree. If the format lacks one of its types, the leaves that it can hold."""
    try:
        return write_value(tree)
    except Unstorable:
        pairs = jax.tree.leaves_with_path(tree)
        kept = {jax.tree_util.keystr(path): leaf for path, leaf in pairs if _is_storable(leaf)}
        return write_value(kept) | {"kind": "leaves"}


def _is_storable(leaf: Any) -> bool:
    return type(leaf) in (*_LITERALS, float) or str(getattr(leaf, "dtype", "")) in _DTYPES


def read_value(node: Any, name: str) -> Tree:
    if type(node) in _LITERALS:
        return node
    kind = node["kind"]
    if kind == "array":
        return read_array({name: node}, name)
    if kind == "coefficients":
        return _read_coefficients(node, name)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](read_value(entry, name) for entry in typed(node, "values", list))
    if kind not in ("mapping", "leaves"):
        raise ValueError(f"{name} is of the unknown kind {kind!r:.40}")
    pairs = zip(typed(node, "keys", list), typed(node, "values", list), strict=True)
    mapping = {key: read_value(entry, str(key)) for key, entry in pairs}
    return mapping if kind == "mapping" else Leaves(by_path=mapping)


def _read_coefficients(node: Node, name: str) -> Coefficients:
    names, columns = typed_tuple(node, "names", str), typed_tuple(node, "columns", int)
    centre, slopes = read_array(node, "centre", 1), read_array(node, "slopes", 1)
    level = read_array(node, "value_at_centre", 0)
    if not len(names) == len(columns) == len(centre) == len(slopes):
        raise ValueError(f"{name} has names, columns, centre and slopes of different lengths")
    # The level is infinite where all counts are 0.
    if np.isnan(np.asarray(level)) or not np.isfinite([centre, slopes]).all():
        raise ValueError(f"{name} has a coefficient that is not finite")
    return Coefficients(names=names, columns=columns, level=level, slopes=slopes, centre=centre)
