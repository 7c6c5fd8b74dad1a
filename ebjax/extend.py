"""The pieces for writing a sampling model, a distribution or a closed-form pair.

docs/extending.md lists the methods to define, and works through a model.
"""

from ._numerics.arrays import Check
from .bayes.conjugate_pairs import binomial_beta, poisson_gamma, variance_inverse_chi2
from .bayes.normal_pairs import normal_normal
from .bayes.update import register_pair
from .data.base import Display, ScaledData
from .dist.base import Distribution
from .dist.beta import BetaByMean
from .dist.exponential import HalfLine
from .dist.gamma import GammaByMean
from .dist.inverse_chi2 import InverseChi2BySpread
from .dist.law import Component

__all__ = [
    "BetaByMean",
    "Check",
    "Component",
    "Display",
    "Distribution",
    "GammaByMean",
    "HalfLine",
    "InverseChi2BySpread",
    "ScaledData",
    "binomial_beta",
    "normal_normal",
    "poisson_gamma",
    "register_pair",
    "variance_inverse_chi2",
]
