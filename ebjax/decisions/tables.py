"""From each unit's error rate to the columns and masks that users act on."""

import numpy as np

from .._numerics.pytree import Array
from ..data.base import Data
from ..posterior.running import list_weights, running_means
from .rates import Rates


def sign_columns(rates: Rates, data: Data) -> dict[str, Array]:
    weights = list_weights(data)
    columns = {"lfsr": rates.error, "svalue": running_means(rates.error, weights)}
    if rates.at_null is not None:
        columns |= {"lfdr": rates.at_null, "qvalue": running_means(rates.at_null, weights)}
    return columns


def selected(errors: Array, data: Data, fdr: Array) -> Array:
    weights = list_weights(data)
    chosen = running_means(errors, weights) <= fdr
    return chosen if weights is None else chosen & ~np.isnan(weights)
