"""Saving and loading priors and fits. docs/storage.md defines the format."""

import os
from collections.abc import Callable
from typing import Any

import jax

from .._numerics.backend import is_traced
from .._numerics.pytree import Tree
from ..dist import Distribution
from ..fitting import Fit
from . import document
from .custom import CustomPrior
from .kinds import from_version_1, read, write

__all__ = ["load", "save"]

# What a well-formed JSON value of the wrong type, size or depth can raise.
_MALFORMED = ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError


def save(path: str | os.PathLike[str], prior_or_fit: Distribution | Fit) -> None:
    """Write a distribution, or a whole `Fit`, to a JSON file. No units' data are stored.

    A fit is stored `detached`. The file appears complete or not at all. Call this outside `jit`,
    `vmap` and `grad`, on one fit.

    >>> import pathlib, tempfile
    >>> import ebjax as eb
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     eb.save(pathlib.Path(folder, "prior.json"), eb.dist.Gamma(2.0, 0.1))
    ...     eb.load(pathlib.Path(folder, "prior.json"))
    Gamma(shape=2, rate=0.1)
    """
    _check_path(path)
    if not isinstance(prior_or_fit, Distribution | Fit):
        kind = type(prior_or_fit).__name__
        raise ValueError(f"prior_or_fit must be a Fit or from ebjax.dist, not {kind}")
    if is_traced(prior_or_fit):
        raise ValueError("prior_or_fit is traced; save it outside jit, vmap and grad")
    with jax.core.eval_context():
        try:
            content = write(prior_or_fit)
            read(content)  # No file is written that `load` would refuse.
        except ValueError as error:
            raise ValueError(f"prior_or_fit cannot be saved: {error}") from None
    document.write(path, content)


def load(
    path: str | os.PathLike[str],
    *,
    make_prior: Callable[..., Distribution] | None = None,
    params: Tree = None,
) -> Any:
    """The distribution or `Fit` that `save` wrote, which gives the same posteriors to the last bit.

    Args:
        path: The file. One that is damaged, foreign or of a newer format raises `ValueError`.
        make_prior: For `families.Custom` with covariates, its function, since no code is stored.
        params: For `families.Custom`, a pytree like its `params`. It is needed only if that holds
            what the file cannot, such as named tuples or functions. Stored values replace its own.
    """
    _check_path(path)
    version, content = document.read(path)
    with jax.core.eval_context():
        try:
            stored = read(content if version > 1 else from_version_1(content))
        except _MALFORMED as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise document.damaged(path, cause) from None
        return CustomPrior(make_prior, params).restored(stored)


def _check_path(path: Any) -> None:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path must be a file name, not {type(path).__name__}")
