"""From each unit's error rate to the columns and masks that users act on."""

import numpy as np

from .._numerics.pytree import Array
from ..data.base import Data
from ..posterior.running import list_rates, list_weights, running_means
from .rates import Rates


def sign_columns(rates: Rates, data: Data) -> dict[str, Array]:
    columns = {"lfsr": rates.error, "svalue": list_rates(rates.error, data)}
    if rates.at_null is not None:
        columns |= {"lfdr": rates.at_null, "qvalue": list_rates(rates.at_null, data)}
    return columns


def selected(errors: Array, data: Data, fdr: Array) -> Array:
    weights = list_weights(data)
    chosen = running_means(errors, weights) <= fdr
    return chosen if weights is None else chosen & ~np.isnan(weights)
