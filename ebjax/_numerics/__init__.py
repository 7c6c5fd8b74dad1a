"""Numerical plumbing that knows no statistics."""
