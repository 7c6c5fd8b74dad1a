"""Each unit's chances of lying on either side of a threshold, safe to report as error rates."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from .._numerics.arrays import as_number
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Tree
from .._numerics.staging import fetch
from ..data.base import Data, ScaledData
from ..dist import Conditional, Discrete, Normal
from ..dist.base import moments
from ..families.pilot import usable_weights
from ..posterior.bayes import for_each_unit
from ..solvers.status import Status
from .cautious import Cautious, cautious_prior, chances
from .intervals import WIDENED_TAILS, Evidence, evidence_of

# In log-likelihood: what a prior that favours the null may lose and still be used, and what one
# with covariates must gain beyond its number of parameters.
_ALLOWED_LOSS, _NEEDED_GAIN = 8.0, 4.0
_STACKED_ROWS, _STACKING_STEPS, _EXTRA_NULLS = 2**16, 100, 5.0


class Basis(NamedTuple):
    data: Data  # the units that the rates learn from
    favours_null: bool  # whether the fit had a strong penalty toward its spike
    priors: dict[Any, Any]  # what they have already taught, by threshold


class Rates(NamedTuple):
    error: Array  # the chance that the claim fails; for `null`, the false sign rate
    at_null: Array | None  # if the prior has a spike there


class _Question(NamedTuple):
    """A claim about θ, with its thresholds in increasing order."""

    kind: str  # "null", "above", "below", "between" or "outside"
    thresholds: tuple[float, ...]
    spiked: bool

    def events(self, atoms: Array) -> list[Array]:
        low, high = self.thresholds[0], self.thresholds[-1]
        if self.kind == "outside":
            return [(atoms >= low) & (atoms <= high)]
        events = {"above": [atoms <= low], "below": [atoms >= high]}
        both = [atoms <= low, atoms >= high]
        return events.get(self.kind, both + [atoms == low] * self.spiked * (self.kind == "null"))

    def from_tails(self, below: Array, above: Array, at: Array) -> list[Array]:
        """The chances of `events` from P(θ <= t), P(θ >= t) and P(θ = t) at each threshold."""
        if self.kind == "outside":
            return [np.clip(below[:, -1] + above[:, 0] - 1, at.sum(axis=1), 1.0)]
        found = {"above": [below[:, 0]], "below": [above[:, -1]]}
        both = [below[:, 0], above[:, -1]]
        return found.get(self.kind, both + [at[:, 0]] * self.spiked * (self.kind == "null"))

    def rates(self, found: list[Array]) -> Rates:
        if self.kind == "null":
            return Rates(np.minimum(*found[:2]), found[2] if self.spiked else None)
        return Rates(np.minimum(sum(found), 1.0), None)


def _question(fit: Any, data: Data, given: dict[str, Any]) -> _Question:
    values = {name: float(as_number(name, value)) for name, value in given.items()}
    for name, value in values.items():
        check = data._unsuitable(np.float64(value), name)
        if check.failed or (value == 0 and not _reaches_zero(data)):
            raise ValueError(f"{name} is {value}, outside the range of θ for {type(data).__name__}")
    kind = next(iter(values))
    if len(values) == 2:
        kind = "between" if values["above"] < values["below"] else "outside"
    thresholds = tuple(sorted(set(values.values())))
    posterior = fit.posterior(data)
    spiked = (kind == "outside" and len(thresholds) == 1) or (
        len(thresholds) == 1
        and not isinstance(fit.prior, Normal)
        and posterior._has_spike(np.asarray(thresholds[0]))
    )
    return _Question(kind, thresholds, spiked)


def _reaches_zero(data: Data) -> bool:
    return not isinstance(data, ScaledData) or bool(
        in_float64(_zero_on_scale, data._model(), like=())
    )


def _zero_on_scale(model: ScaledData) -> Array:
    return np.isfinite(model._to_scale(np.zeros(())))


def _own(prior: Any, evidence: Evidence, data: Data, question: _Question) -> Tree:
    shared = evidence, np.asarray(question.thresholds)
    *tails, marginal = fetch(for_each_unit(WIDENED_TAILS, prior, data, None, shared).values)
    return question.from_tails(*tails), marginal


def _plain(prior: Any, data: Data, question: _Question) -> list[Array]:
    shared = np.asarray(question.thresholds)
    return question.from_tails(*fetch(for_each_unit(_tails, prior, data, None, shared).values))


def _tails(law: Any, _: None, thresholds: Array) -> Tree:
    (below, above), at = jax.vmap(law._tails)(thresholds), jax.vmap(law._mass_at)(thresholds)
    return below, above + at, at


def _candidates(
    prior: Any, evidence: Evidence, cautious: Cautious, data: Data, question: _Question
) -> Tree:
    """Chances and log marginals under the fitted prior, the cautious one, and its atoms alone."""
    events = question.events(cautious.atoms)
    marked = np.isin(cautious.atoms, question.thresholds)
    pooled, marginal = chances(cautious, data, [*events, marked], marginal=True)
    own, own_marginal = _own(prior, evidence, data, question)
    on_atoms = [np.full(len(data), 1.0 * event[marked].any()) for event in events]
    at_atoms = marginal + np.log(pooled[-1] / cautious.masses[marked].sum())
    return np.array([own, pooled[:-1], on_atoms]), np.stack([own_marginal, marginal, at_atoms])


def _stacked(logs: Array, weights: Array, parameters: float) -> Array | None:
    """The best mixture of the candidates, if the fitted prior earns a place in it."""
    stride = max(1, logs.shape[1] // _STACKED_ROWS)
    logs, weights = logs[:, ::stride], weights[::stride]
    ratios, shares = np.exp(np.minimum(logs - logs[1], 300.0)), np.full(3, 1 / 3)
    for _ in range(_STACKING_STEPS):
        shares = shares * (ratios @ (weights / (shares @ ratios))) + [0.0, 0.0, _EXTRA_NULLS]
        shares /= shares.sum()
    return shares if weights @ np.log(shares @ ratios) > parameters + _NEEDED_GAIN else None


def _search_range(prior: Any, data: Data) -> Array:
    """For a model without a scale: where the fitted units' θ can be."""
    if isinstance(data, ScaledData):
        return np.asarray(data._domain)
    mean, sd = fetch(for_each_unit(moments, prior, data).values)
    reach = max(6 * sd.max(), np.ptp(mean), 1e-3 * np.abs(mean).max(), 1e-300)
    return np.array([mean.min() - reach, mean.max() + reach])


def _learned(
    prior: Any, evidence: Evidence, source: Data, question: _Question, favours_null: bool
) -> Tree:
    """The cautious prior; and "own", None, or the shares of a mixture with the fitted prior."""
    thresholds = np.asarray(question.thresholds)
    cautious = cautious_prior(
        source, thresholds, _search_range(prior, source), spiked=question.spiked
    )
    varies = isinstance(prior, Conditional) or prior._units() is not None
    if not (varies or (favours_null and question.spiked)):
        return cautious, None
    weights = fetch(usable_weights(source._model(), source._rows()))
    if varies:
        logs = _candidates(prior, evidence, cautious, source, question)[1]
        return cautious, _stacked(logs, weights, evidence.parameters)
    gain = (
        fetch(for_each_unit(None, prior, source).values)
        - chances(cautious, source, [], marginal=True)[1]
    )
    return cautious, "own" if weights @ np.where(weights > 0, gain, 0.0) > -_ALLOWED_LOSS else None


def _rates(
    prior: Any, evidence: Evidence, data: Data, source: Data, *, question: _Question, basis: Any
) -> Rates:
    prior, evidence = fetch((prior, evidence))
    key = question.thresholds, question.spiked
    if key not in basis.priors:
        basis.priors[key] = _learned(prior, evidence, source, question, basis.favours_null)
    cautious, shares = basis.priors[key]
    if shares is None and isinstance(data, ScaledData):  # Its likelihood is defined at every atom.
        return question.rates(_plain(Discrete._unchecked(*cautious[:2]), data, question))
    if shares is None:
        return question.rates(chances(cautious, data, question.events(cautious.atoms))[0])
    if isinstance(shares, str):
        return question.rates(_plain(prior, data, question))
    found, logs = _candidates(prior, evidence, cautious, data, question)
    parts = shares[:, None] * np.exp(logs - logs.max(axis=0))
    return question.rates(list(np.einsum("cen,cn->en", found, parts / parts.sum(axis=0))))


def error_rates(fit: Any, data: Data, thresholds: dict[str, Any], basis: Basis) -> Rates:
    """For a claim given as `null`, or as `above`, `below` or both. Results are on the host."""
    question = _question(fit, data, thresholds)
    if math.isnan(fit.log_likelihood):
        raise ValueError(f"fit has no prior: {Status(int(fit.status)).message}")
    if not len(data):
        return Rates(np.zeros(0), np.zeros(0) if question.spiked else None)
    inputs = fit.prior, evidence_of(fit), data, basis.data
    return in_float64(_rates, *inputs, like=(), question=question, basis=basis)
