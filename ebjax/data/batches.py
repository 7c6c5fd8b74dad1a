"""Data that arrives in batches, from any source that can be read more than once."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import rows_from
from .._numerics.backend import is_traced
from .._numerics.columns import Stream
from .base import Data, check_data


def is_source(source: Any) -> bool:
    """Arrays, tables and text can be iterated too, and are surely a mistake."""
    if isinstance(source, list | tuple):
        return all(isinstance(batch, Data) for batch in source[:1])
    tabular = hasattr(source, "shape") or isinstance(source, str | bytes | dict | type)
    return not tabular and (callable(source) or isinstance(source, Iterable))


def numbered(source: Any) -> Iterator[tuple[int, Data]]:
    """Each batch with the position of its first row, which errors in making it count from."""
    batches, start = iter(source if isinstance(source, Iterable) else source()), 0
    while True:
        with rows_from(start):
            try:
                batch = next(batches)
            except StopIteration:
                return
        check_data(batch)
        yield start, batch
        start += len(batch)


def _layout(batch: Data) -> dict[str, Any]:
    """What every batch must share."""
    return {
        "model": (type(batch).__name__, batch.names, [c.shape[1:] for c in batch.columns]),
        "missing": batch.missing,
        "covariates": None if batch.covariates is None else batch.covariates.shape[1],
        "covariate names": batch.covariate_names,
        "weights": "none" if batch.weights is None else "given",
    }


def from_batches(source: Any) -> Data:
    """One data set from batches such as `NormalData(...)`, read afresh for each pass over it.

    `source` is a list, any other iterable that starts again each time, or a function that returns
    an iterator. It is read once here, to count and check its rows; a later pass that gives any
    others is an error. `fit` calls this itself when it is given such a source.

    >>> import ebjax as eb
    >>> len(eb.from_batches(lambda: (eb.NormalData([i, -i]) for i in range(3))))
    6
    """
    if not is_source(source):
        check_data(source)
        return source
    if isinstance(source, Iterator):
        raise ValueError(
            "data is an iterator, which one pass would use up; a fit reads it several times, so "
            "pass a list, or a function that starts a new iterator"
        )
    template: list[Any] = []
    resolutions = set()

    def read() -> Iterator[list[np.ndarray]]:
        for start, batch in numbered(source):
            if is_traced(batch):
                raise ValueError(
                    "data in batches cannot be traced; join them for jit, vmap and grad"
                )
            if not template:
                template.extend([batch._model(), _layout(batch)])
            for name, value in _layout(batch).items():
                if value != template[1][name]:
                    raise ValueError(
                        f"data: the batch at row {start} has {name} {value}, "
                        f"where the first has {template[1][name]}"
                    )
            if (model := template[0]._joined_with(batch._model())) is None:
                raise ValueError(f"data: the batch at row {start} has another log_likelihood")
            template[0] = model
            resolutions.add(batch._resolution)
            arrays = map(
                np.asarray, jax.tree.leaves((batch.columns, batch.weights, batch.covariates))
            )
            yield [np.broadcast_to(a, (len(batch), *a.shape[1:])) for a in arrays]

    columns = Stream(read).columns()
    if not columns:
        raise ValueError("data has no observations: its source gave no rows, or is used up")
    model, layout = template
    count = len(model.names)
    return model._replace(
        columns=tuple(columns[:count]),
        weights=columns[count] if layout["weights"] == "given" else None,
        covariates=None if layout["covariates"] is None else columns[-1],
        covariate_names=layout["covariate names"],
        _resolution=max(resolutions),
    )
