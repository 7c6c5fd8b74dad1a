"""Bayes' rule and what follows from it."""

from .summaries import Posterior, marginal_log_prob, posterior

__all__ = ["Posterior", "marginal_log_prob", "posterior"]
