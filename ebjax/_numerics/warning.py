"""The library's one warning class."""

import inspect
import itertools
import traceback
import warnings


class FitWarning(UserWarning):
    """A fit ended with a status other than OK, or units lie far outside their prior."""


def warn(message: str) -> None:
    """Warn at the line of the caller's own code."""
    stack = traceback.walk_stack(inspect.currentframe())
    modules = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    inside = list(itertools.takewhile(lambda name: name.startswith("ebjax."), modules))
    warnings.warn(message, FitWarning, stacklevel=len(inside) + 1)
