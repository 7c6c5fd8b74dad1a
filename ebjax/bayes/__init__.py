"""Bayes' rule and what follows from it."""

from .checked import marginal_log_prob
from .posterior import Posterior, posterior

__all__ = ["Posterior", "marginal_log_prob", "posterior"]
