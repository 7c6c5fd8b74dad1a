"""Distributions of θ: known priors and fitted ones."""

from .base import Distribution
from .discrete import Discrete, PointMass

__all__ = ["Discrete", "Distribution", "PointMass"]
