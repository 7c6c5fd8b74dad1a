"""A fit as text for a reader."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from .dist import Coefficients
from .solvers.status import Status

_MOST_PARAMETERS = 24


def _entries(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | Coefficients):
        for key, entry in value.items():
            yield from _entries(f"{name}[{key}]" if name else str(key), entry)
    elif isinstance(value, list | tuple):
        yield from _entries(name, dict(enumerate(value)))
    elif not isinstance(value, float | int | np.ndarray | np.generic | jax.Array):
        yield name or "parameters", type(value).__name__
    elif np.size(value) > 6:
        yield name or "parameters", f"{np.size(value):,} values"
    else:
        yield name or "parameters", ", ".join(f"{entry:.6g}" for entry in np.ravel(value).tolist())


def described(fit: Any) -> str:
    notes = dict.fromkeys(fit.boundary, " (on its boundary)")
    notes |= dict.fromkeys(fit.unidentified, " (not identified)")
    lines = [(name, text + notes.get(name, "")) for name, text in _entries("", fit.parameters)]
    if len(lines) > _MOST_PARAMETERS:
        lines[_MOST_PARAMETERS:] = [("...", f"{len(lines) - _MOST_PARAMETERS} more")]
    weights = np.asarray(getattr(fit.prior, "weights", ()))
    if weights.ndim == 1 and len(weights) > 2:
        parts = "atoms" if hasattr(fit.prior, "atoms") else "components"
        lines.append(("support", f"{np.count_nonzero(weights)} of {len(weights)} {parts}"))
    status = Status(int(fit.status))
    lines += [
        ("log-likelihood", f"{float(fit.log_likelihood):,.4f}"),
        ("gap", f"{float(fit.gap):.2g} after {int(fit.steps)} steps"),
        ("status", f"{status.name}: {status.message}"),
    ]
    width = max(len(name) for name, _ in lines)
    title = f"{fit.family} prior, fitted to {float(fit.units):,.10g} units"
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in lines)])
