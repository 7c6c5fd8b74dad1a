"""Mixture weights: EM, and constrained Newton steps with a certificate."""
