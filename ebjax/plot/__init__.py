"""Plots of a fit. They need matplotlib, which `pip install "ebjax[plot]"` installs.

Each draws on `ax`, or else on a new figure, and returns the Axes. None works under `jit`.
"""

from .marginals import marginal
from .priors import prior
from .units import intervals, shrinkage

__all__ = ["intervals", "marginal", "prior", "shrinkage"]
