"""The binomial sampling model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._numerics.arrays import Check
from .._numerics.backend import where, xp
from .._numerics.broadcasting import for_each
from .._numerics.pytree import Array
from .._special.elementary import angle, floored_log, log_likelihood_ratio, relative_to, root
from .._special.log_gamma import log_poisson_peak
from .base import Display, Missing, ScaledData, count_checks


class BinomialData(ScaledData):
    """successes ~ Binomial(trials, θ), with `trials` a number or of shape (N,).

    Booleans count as 0 and 1. A unit with no trials gets the prior. See `Data` for the other
    arguments.

    >>> import ebjax as eb
    >>> eb.posterior(eb.dist.Beta(1, 1), eb.BinomialData([0, 6], trials=8)).mean()
    array([0.1, 0.7])
    """

    _domain = (0.0, 1.0)
    _counts = ("successes", "trials")
    _display = Display(
        "successes / trials",
        np.divide,
        lambda rng, theta, trials: rng.binomial(trials.astype(np.int64), theta),
        counts=True,
    )
    successes = property(lambda self: self.columns[0])
    trials = property(lambda self: self.columns[1])

    def __init__(
        self,
        successes: Any,
        trials: Any,
        *,
        weights: Any = None,
        covariates: Any = None,
        missing: Missing = "raise",
    ) -> None:
        super().__init__({"successes": successes, "trials": trials}, weights, covariates, missing)

    def _checks(self, *row: Array) -> Iterator[Check]:
        successes, trials = row
        yield from count_checks(successes, "successes")
        yield from count_checks(trials, "trials")
        yield Check(successes > trials, "successes", "is too large: successes exceed trials")

    def _informative(self, *row: Array) -> Array:
        return row[1] > 0

    def _shows_spread(self, finest: Array) -> Array:
        return finest < 0.9  # One trial has a standard error of 1, and two of 0.71.

    def _log_kernel(self, theta: Array, *row: Array) -> Array:
        successes, trials = row
        failures = _failures(*row)
        p, q = successes / trials, failures / trials
        direct = successes * (floored_log(theta) - floored_log(p, q))
        direct = direct + failures * (floored_log(1 - theta, theta) - floored_log(q, p))
        rarer = xp.minimum(p, q)
        terms = [(successes, relative_to(p, rarer)), (failures, -relative_to(q, rarer))]
        return log_likelihood_ratio(direct, relative_to(rarer, theta - p), terms)

    def _log_peak(self, *row: Array) -> Array:
        successes, trials = row
        peaks = for_each(log_poisson_peak, [successes, trials - successes, trials])
        return peaks[0] + peaks[1] - peaks[2]

    def _locate(self, *row: Array) -> tuple[Array, Array]:
        successes, trials = row
        return 2 * angle(root(successes), root(_failures(*row))), 1 / xp.sqrt(trials)

    def _from_scale(self, position: Array) -> Array:
        return xp.sin(position / 2) ** 2

    def _to_scale(self, theta: Array) -> Array:
        return 2 * angle(root(theta), root(xp.maximum(1 - theta, 0.0)))

    def _slope(self, theta: Array) -> Array:
        return root(xp.maximum(theta * (1 - theta), 0.0))


def _failures(successes: Array, trials: Array) -> Array:
    # Cell averages of rows without failures may leave a rounding residue.
    return where(trials - successes < 0.25, 0.0, trials - successes)
