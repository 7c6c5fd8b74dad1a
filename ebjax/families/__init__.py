"""Families of priors: what `fit` searches."""

from ._base import Family
from .adaptive import Adaptive
from .conjugate import Beta, Gamma, ScaledInvChi2
from .custom import Custom
from .location_scale import LocationScale
from .log_spline import LogSpline
from .multivariate import MultivariateNormal
from .normal import Normal
from .npmle import NPMLE, SmoothNPMLE
from .spike import PointExponential, PointLaplace, PointNormal
from .unimodal import ScaleMixture, Unimodal

__all__ = [
    "NPMLE",
    "Adaptive",
    "Beta",
    "Custom",
    "Family",
    "Gamma",
    "LocationScale",
    "LogSpline",
    "MultivariateNormal",
    "Normal",
    "PointExponential",
    "PointLaplace",
    "PointNormal",
    "ScaleMixture",
    "ScaledInvChi2",
    "SmoothNPMLE",
    "Unimodal",
]
