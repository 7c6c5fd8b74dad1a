"""Distributions of θ: known priors and fitted ones."""

from .adaptive import Trended
from .base import Distribution
from .beta import Beta
from .conditional import Coefficients, Conditional
from .discrete import Discrete, PointMass
from .exponential import Exponential, Laplace
from .gamma import Gamma
from .inverse_chi2 import ScaledInvChi2
from .mixture import Mixture
from .multivariate import MultivariateNormal, NormalMixture
from .normal import Normal
from .predictive import Predictive
from .shifted import Shifted
from .uniform import Uniform

__all__ = [
    "Beta",
    "Coefficients",
    "Conditional",
    "Discrete",
    "Distribution",
    "Exponential",
    "Gamma",
    "Laplace",
    "Mixture",
    "MultivariateNormal",
    "Normal",
    "NormalMixture",
    "PointMass",
    "Predictive",
    "ScaledInvChi2",
    "Shifted",
    "Trended",
    "Uniform",
]
