"""How many units lie beyond each of some thresholds: a sum of independent Bernoulli variables.

Its distribution comes from its characteristic function, on a circle about 12 standard deviations
round. However many units there are, only the first few frequencies are not negligible.
"""

import numpy as np

from ..._numerics.pytree import Array

_FREQUENCIES = 16
# Chances up to 1/2, closer towards 0. A larger chance is a certain unit less its complement.
_STEPS = 512
_CHANCES = 0.5 * np.linspace(0, 1, _STEPS + 1) ** 2


def _located(chances: Array) -> tuple[Array, Array]:
    """For chances of shape (n, K), a cell in a (K, 2, steps) table and the next cell's share."""
    likely = chances > 0.5
    position = np.maximum(np.minimum(chances, 1 - chances), 0.0) * (2 * _STEPS**2)
    step = np.minimum(np.sqrt(position).astype(np.intp), _STEPS - 1)
    side = 2 * np.arange(chances.shape[1]) + likely
    return side * (_STEPS + 1) + step, (position - step * step) / (2 * step + 1)


class PoissonBinomial:
    """A row of weight w is floor(w) units, and one more with the fraction left as its chance."""

    def __init__(self, thresholds: int) -> None:
        self._units = np.zeros((thresholds, 2, _STEPS + 1))

    def add(self, chances: Array, weights: Array) -> None:
        whole = np.floor(weights)
        self._add(chances, whole[:, None])
        partial = weights > whole
        self._add(chances[partial] * (weights - whole)[partial, None], 1.0)

    def _add(self, chances: Array, counts: Array) -> None:
        cell, share = _located(chances)
        for offset, units in enumerate([(1 - share) * counts, share * counts]):
            np.add.at(self._units.reshape(-1), cell.ravel() + offset, units.ravel())

    def fewer_than(self, k: int) -> Array:
        """P(count < k) at each threshold, leaving out one unit of each chance in the table.

        Entry [:, 0, 0] leaves out nothing, and [:, 1, 0] a certain unit: it is P(count <= k).
        """
        units = self._units
        certain = np.round(units[:, 1].sum(axis=1))
        mean = certain + (units[:, 0] - units[:, 1]) @ _CHANCES
        sd = np.sqrt(units.sum(axis=1) @ (_CHANCES * (1 - _CHANCES)))
        # An odd period has no frequency at which a chance of 1/2 makes the function vanish.
        half = np.maximum(np.ceil(6 * sd + 4), _FREQUENCIES)
        period, least = 2 * half + 1, np.round(mean) - half
        table = np.empty_like(units)
        for length in np.unique(period):
            at = period == length
            angles = 2 * np.pi * np.arange(1, _FREQUENCIES + 1) / length
            factors = 1 + _CHANCES[:, None] * np.expm1(1j * angles)
            logs = np.log(factors)
            phases = 1j * angles * (certain - least)[at, None]
            function = np.exp(units[at, 0] @ logs + units[at, 1] @ logs.conj() + phases)
            for side, without in enumerate([1 / factors, 1 / factors.conj()]):
                counted = np.clip(k + side - least[at], 0, length)[:, None]
                window = np.expm1(-1j * angles * counted) / np.expm1(-1j * angles)
                table[at, side] = (counted + 2 * ((function * window) @ without.T).real) / length
        return np.clip(table, 0.0, 1.0)


def leaving_out(table: Array, chances: Array) -> Array:
    """The entries of `PoissonBinomial.fewer_than` for units with these chances, of shape (n, K)."""
    (cell, share), flat = _located(chances), table.ravel()
    return flat[cell] * (1 - share) + flat[cell + 1] * share
