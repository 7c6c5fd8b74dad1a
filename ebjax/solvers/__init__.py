"""Values for `solver=`. Solvers know no particular model."""

from .em import EM
from .gradient import Gradient
from .newton import Newton

__all__ = ["EM", "Gradient", "Newton"]
