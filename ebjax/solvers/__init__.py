"""Values for `solver=`. Solvers know no particular model."""

from .em import EM
from .newton import Newton

__all__ = ["EM", "Newton"]
