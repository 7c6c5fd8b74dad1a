"""Empirical Bayes on JAX: estimate a prior from many noisy units, then each unit's posterior."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from . import dist, extend, families, solvers
from ._numerics.status import Status
from ._numerics.warning import FitWarning
from .bayes import Posterior, marginal_log_prob, posterior
from .classical import james_stein, moderated_t, moderated_variance, robbins, tweedie
from .data import BinomialData, CustomData, Data, NormalData, PoissonData, StudentData, VarianceData
from .data.batches import from_batches
from .data.multivariate import MultivariateNormalData
from .families.linear import Linear
from .fitting import Fit, fit
from .solvers.mixture.matrix import MixtureFit, mixture_weights

if TYPE_CHECKING:
    from . import plot as plot
    from .comparing import compare
    from .decisions.ranking import expected_ranks, top_probability
    from .storage import load, save

__version__ = "0.3.0"

_ON_FIRST_USE = {
    "compare": "comparing",
    "expected_ranks": "decisions.ranking",
    "load": "storage",
    "plot": "plot",
    "save": "storage",
    "top_probability": "decisions.ranking",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'ebjax' has no attribute {name!r}")
    module = importlib.import_module(f".{_ON_FIRST_USE[name]}", __name__)
    return module if name == "plot" else getattr(module, name)


def __dir__() -> list[str]:
    """`help` reads every name listed, and `plot` needs matplotlib."""
    optional = ["plot"] if importlib.util.find_spec("matplotlib") else []
    return sorted([*__all__, *optional, "__version__"])


__all__ = [
    "BinomialData",
    "CustomData",
    "Data",
    "Fit",
    "FitWarning",
    "Linear",
    "MixtureFit",
    "MultivariateNormalData",
    "NormalData",
    "PoissonData",
    "Posterior",
    "Status",
    "StudentData",
    "VarianceData",
    "compare",
    "dist",
    "expected_ranks",
    "extend",
    "families",
    "fit",
    "from_batches",
    "james_stein",
    "load",
    "marginal_log_prob",
    "mixture_weights",
    "moderated_t",
    "moderated_variance",
    "posterior",
    "robbins",
    "save",
    "solvers",
    "top_probability",
    "tweedie",
]
