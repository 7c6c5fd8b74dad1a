"""Values for `solver=`. Solvers know no particular model."""

from .mixture.em import EM
from .mixture.newton import Newton
from .smooth.gradient import Gradient

__all__ = ["EM", "Gradient", "Newton"]
