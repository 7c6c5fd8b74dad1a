"""Bayes' rule and what follows from it."""

from .passes import marginal_log_prob
from .summaries import Posterior, posterior

__all__ = ["Posterior", "marginal_log_prob", "posterior"]
