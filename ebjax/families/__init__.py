"""Families of priors: what `fit` searches."""

from .base import Family
from .npmle import NPMLE

__all__ = ["NPMLE", "Family"]
