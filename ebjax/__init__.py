"""Empirical Bayes on JAX: estimate a prior from many noisy units, then each unit's posterior."""

from . import dist, families, solvers
from ._numerics.warning import FitWarning
from .classical import james_stein, moderated_t, moderated_variance, robbins, tweedie
from .data import BinomialData, CustomData, Data, NormalData, PoissonData, StudentData, VarianceData
from .families.linear import Linear
from .fitting import Fit, fit
from .posterior import Posterior, marginal_log_prob, posterior
from .solvers.matrix import MixtureFit, mixture_weights
from .solvers.status import Status

__all__ = [
    "BinomialData",
    "CustomData",
    "Data",
    "Fit",
    "FitWarning",
    "Linear",
    "MixtureFit",
    "NormalData",
    "PoissonData",
    "Posterior",
    "Status",
    "StudentData",
    "VarianceData",
    "dist",
    "families",
    "fit",
    "james_stein",
    "marginal_log_prob",
    "mixture_weights",
    "moderated_t",
    "moderated_variance",
    "posterior",
    "robbins",
    "solvers",
    "tweedie",
]
