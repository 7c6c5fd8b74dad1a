"""Observations with their known sampling model."""

from .base import Data
from .binomial import BinomialData
from .custom import CustomData
from .multivariate import MultivariateNormalData
from .normal import NormalData
from .poisson import PoissonData
from .student import StudentData
from .variance import VarianceData

__all__ = [
    "BinomialData",
    "CustomData",
    "Data",
    "MultivariateNormalData",
    "NormalData",
    "PoissonData",
    "StudentData",
    "VarianceData",
]
