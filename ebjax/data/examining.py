"""What a fit must know of its data as a whole: rows to leave out, and input that is too coarse."""

import functools
import operator
from typing import TypeVar

import jax
import numpy as np

from .._numerics.arrays import resolution
from .._numerics.backend import is_eager, is_traced, xp
from .._numerics.columns import derived
from .._numerics.precision import in_float64
from .._numerics.pytree import Array
from .._passes.threads import is_streamed
from .._passes.units import Rows, evenly_spread
from .base import Data

D = TypeVar("D", bound=Data)

_SAMPLED_ROWS = 4096
# A log-uniform sample reaches 6 times the distance between its 75% and 90% points below the latter,
# and a normal one of 1e9 rows 12 times.
_REACH = 20.0
# Floats one standard error apart add a twelfth to the variance. Under a tenth of the units cannot
# pass that on to the prior, and neither can a single one.
_COARSE_SHARE = 0.1


def examined(data: D, covariates: tuple[int, ...]) -> tuple[D, Array]:
    """The data as a fit takes them, and whether their float type is coarser than their noise.

    A fit leaves out rows that miss one of these `covariates`, and those whose variance or standard
    error is the rounding error of 0, as that of a constant sample is.
    """
    still = jax.tree.map(lambda a: jax.lax.stop_gradient(a) if is_traced(a) else a, data)
    needed = covariates if data.missing == "omit" else ()
    spacing = max(data._resolution, resolution(data.columns[0]))
    kept, coarse = in_float64(_examine, still, like=still, covariates=needed, spacing=spacing)
    return data._replace(_kept=kept), coarse


def _examine(data: Data, *, covariates: tuple[int, ...], spacing: float) -> tuple[Array, Array]:
    rows, masks, coarse = data._rows(), [], False
    masks += [] if data._kept is None else [data._kept]
    if covariates:
        masks.append(
            derived(functools.partial(_complete, covariates), (len(data),), data.covariates)
        )
    if data._has_errors or _varies(data):
        some = evenly_spread(rows, _SAMPLED_ROWS)
        some = some._replace(weights=xp.where(data._observed(*some.columns), some.weights, 0.0))
        coarse = data._has_errors and _is_coarse(data, some, spacing)
        if _varies(data):
            above = functools.partial(_above_rounding, data._model(), *_usual_size(data, some))
            masks.append(derived(above, (len(data),), *rows.columns))
    if is_eager():
        masks = [mask for mask in masks if is_streamed(mask) or not mask.all()]
    both = functools.partial(derived, operator.mul, (len(data),))
    return functools.reduce(both, masks) if masks else None, xp.asarray(coarse)


def _complete(covariates: tuple[int, ...], table: Array) -> Array:
    chosen = table[:, list(covariates)]
    return (chosen == chosen).all(axis=1)


def _varies(data: Data) -> bool:
    """Whether the column that cannot be 0 has one entry a unit."""
    spread = data._spread(*(np.ones((1,) * min(column.ndim, 1)) for column in data.columns))
    return spread is not None and spread[0].ndim > 0


def _usual_size(data: Data, some: Rows) -> tuple[Array, Array]:
    """The spreads' 90% point, which many zeros leave alone, and the least ratio to it that is real.

    Without a usable row they are NaN, and no row is left out.
    """
    spread, _ = data._spread(*some.columns)  # type: ignore[misc]
    usable = (some.weights > 0) & (spread > 0)
    logs = xp.sort(xp.where(usable, xp.log(spread), xp.inf))
    places = (usable.sum() - 1) * xp.asarray([0.75, 0.9])
    lower, upper = (logs[index.astype(int)] for index in (xp.floor(places), xp.ceil(places)))
    quartile, usual = lower + places % 1 * (upper - lower)
    return xp.exp(usual), xp.exp(-_REACH * (usual - quartile))


def _above_rounding(model: Data, usual: Array, explained: Array, *row: Array) -> Array:
    """An exact 0 is kept, for the fit to refuse."""
    spread, ratio = model._spread(*row)  # type: ignore[misc]
    return ~((spread > 0) & (spread < usual * explained) & (spread < usual * ratio))


def _is_coarse(data: Data, some: Rows, spacing: float) -> Array:
    errors = data._errors(*some.columns)
    # Floats of this size lie from a half to the whole of `spacing` times it apart.
    rounded = (errors > 0) & (abs(some.columns[0]) * (spacing / 2) > errors)
    rounded = rounded.reshape(len(rounded), -1).any(axis=1) & (some.weights > 0)
    weights = xp.where(some.weights > 0, some.weights, 0.0)
    return (rounded.sum() > 1) & (weights @ rounded > _COARSE_SHARE * weights.sum())
