"""Arguments are matched by position. Where their labels contradict that, it is an error."""

import itertools
from typing import Any

import numpy as np

from .pytree import Record


def _row_labels(values: Any) -> Any:
    index = values._labels if isinstance(values, Record) else getattr(values, "index", None)
    return index if hasattr(index, "isin") else None


def _are_positions(labels: Any) -> bool:
    return labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))


def shared_labels(arguments: dict[str, Any]) -> Any:
    """The row labels of the arguments that have any, or None. A dict stands for its columns.

    Labels 0, 1, 2, ... may be mere positions, so they contradict only their own reordering.
    """
    found = {}
    for name, values in arguments.items():
        parts = values if isinstance(values, dict) else {None: values}
        for key, part in parts.items():
            if (labels := _row_labels(part)) is not None:
                found[name if key is None else f"{name} column {key!r}"] = labels
    if not found:
        return None
    first = next((name for name in found if not _are_positions(found[name])), next(iter(found)))
    ours = found.pop(first)
    for name, theirs in found.items():
        if len(ours) != len(theirs) or ours.equals(theirs):
            continue
        ours_flat, theirs_flat = ours.to_flat_index(), theirs.to_flat_index()
        shared = theirs_flat.isin(ours_flat)
        moved = shared & (np.asarray(ours_flat, object) != np.asarray(theirs_flat, object))
        if moved.any() and (shared.all() or not _are_positions(theirs)):
            row = int(moved.argmax())
            raise ValueError(
                f"{name}: row {row} has the label {theirs_flat[row : row + 1].tolist()[0]!r} in "
                f"its index, where {first} has {ours_flat[row : row + 1].tolist()[0]!r}; put them "
                "in the same order with reindex, or pass .to_numpy() to match by position"
            )
    return ours


def column_labels(values: Any) -> list[Any] | None:
    """Of a dict or a data frame."""
    if isinstance(values, dict):
        return list(values)
    labels = getattr(values, "column_names", getattr(values, "columns", None))
    return None if labels is None else list(labels)


def check_coordinates(arguments: dict[str, Any], square: str = "") -> list[Any] | None:
    """The labels of a vector's coordinates, or None; from frames' columns and series' indexes.

    Both axes of the `square` argument are coordinates.
    """
    found = []
    for name, values in arguments.items():
        columns = getattr(values, "_coordinate_labels", None) or column_labels(values)
        rows = _row_labels(values) if name == square or getattr(values, "ndim", 0) == 1 else None
        found += [(name, list(labels)) for labels in (columns, rows) if labels is not None]
    for (first, ours), (name, theirs) in itertools.combinations(found, 2):
        for index, (expected, label) in enumerate(zip(ours, theirs, strict=False)):
            if label != expected and label in ours:
                raise ValueError(
                    f"{name}: coordinate {index} is labelled {label!r}, where {first} has "
                    f"{expected!r}; put the columns in the same order"
                )
    return found[0][1] if found else None
