"""Choosing between families by how well their fits predict units that they have not seen."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ._numerics.arrays import as_count
from ._numerics.backend import is_traced
from ._numerics.precision import in_float64
from ._numerics.pytree import Array
from ._numerics.status import Status
from ._numerics.warning import warn
from ._reduction.subsample import usable_weights
from .bayes.mapping import FAR, for_each_unit
from .data.base import Data, check_data
from .data.examining import examined
from .dist import Distribution
from .families import Family
from .solvers.base import DEFAULT_TOL, checked_tol

# Up to this many units are dealt out like cards. With more, chance evens the folds out.
_DEALT = 2**22
_MOST_UNITS = 2**53


def compare(
    data: Data,
    families: Sequence[Family] | Mapping[Any, Family],
    *,
    folds: int = 5,
    seed: int = 0,
) -> dict[str, Any]:
    """Rank `families`, a list or a dict by label, by cross-validated marginal log-likelihood.

    The units are split at random, from `seed`, into `folds` groups. Each group is scored under the
    prior fitted to the rest. A row of weight w is w units, which are split one by one.

    Returns a dict of columns with one entry a family, best first:

    - `family`: its label.
    - `log_likelihood`: the total over all held-out units.
    - `difference`: that total less the best one.
    - `se`: the standard error of the difference, paired by unit.
    - `converged`: whether all of its fits did.

    Nothing is clipped: a held-out unit far from a fitted prior costs its whole log density, with a
    warning. Not for use under `jit`, `vmap` or `grad`.

    >>> import ebjax as eb
    >>> claims = eb.PoissonData(range(8), weights=[7840, 1317, 239, 42, 14, 4, 4, 1])
    >>> compare(claims, {"wrong": eb.families.Gamma(mean=1), "free": eb.families.Gamma()})["family"]
    ['free', 'wrong']
    """
    check_data(data)
    labelled = _labelled(families)
    folds, seed = as_count("folds", folds, 2), as_count("seed", seed, 0)
    if is_traced(data, list(labelled.values())):
        raise ValueError("compare needs concrete input; call it outside jit, vmap and grad")
    data, coarse = examined(data, ())
    data = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), data)
    data._raise_for_bad_rows(fitting=True)
    if coarse:
        warn(Status.COARSE_INPUT.message)
    weights = in_float64(_usable_weights, data, like=data)
    units = np.ceil(weights).sum()
    if units < folds:
        raise ValueError(f"folds is {folds}, but data has only {units:.0f} units to fit")
    if units > _MOST_UNITS:
        raise ValueError(f"weights: {units:.3g} units are past the limit of 2**53")

    trials = [_Trial(label, family) for label, family in labelled.items()]
    counts = []
    for held in _held_out(weights, folds, np.random.default_rng(seed)):
        rows = np.flatnonzero(held)
        counts.append(held[rows])
        for trial in trials:
            trial.score(data._replace(weights=weights - held), rows)
    for trial in trials:
        trial.warn_of_trouble()
    return _table(trials, np.concatenate(counts), units)


def _labelled(families: Any) -> dict[str, Family]:
    if isinstance(families, Mapping):
        labels, members = [str(label) for label in families], list(families.values())
    elif isinstance(families, list | tuple):
        members = list(families)
        kinds = Counter(map(type, members))
        labels = [type(f).__name__ if kinds[type(f)] == 1 else repr(f) for f in members]
    else:
        raise ValueError(f"families must be a list or a dict of families, not {families!r}")
    if not members:
        raise ValueError("families is empty")
    for index, family in enumerate(members):
        if not isinstance(family, Family):
            raise ValueError(
                f"families: entry {index} must be like families.NPMLE(), not {family!r}"
            )
    uses = Counter(labels)
    unique = (label if uses[label] == 1 else f"{label} [{i}]" for i, label in enumerate(labels))
    return dict(zip(unique, members, strict=True))


def _usable_weights(data: Data) -> Array:
    """The frequencies, with 0 for the omitted and uninformative rows."""
    return usable_weights(data._model(), data._rows())


def _held_out(weights: Array, folds: int, rng: np.random.Generator) -> Iterator[Array]:
    """Each fold's part of every weight. What is left of one after its whole units is one more."""
    whole = np.floor(weights).astype(np.int64)
    if whole.sum() > _DEALT:
        fraction, place = weights - whole, rng.integers(folds, size=len(weights))
        for fold in range(folds):
            taken = rng.binomial(whole, 1 / (folds - fold))
            whole -= taken
            yield taken + fraction * (place == fold)
        return
    partial = np.flatnonzero(weights > whole)
    rows = np.append(np.repeat(np.arange(len(weights)), whole), partial)
    sizes = np.append(np.ones(whole.sum()), (weights - whole)[partial])
    order = rng.permutation(len(rows))
    for fold in range(folds):
        yield np.bincount(rows[order[fold::folds]], sizes[order[fold::folds]], len(weights))


def _log_densities(prior: Distribution, data: Data) -> tuple[Array, Array]:
    summaries = for_each_unit(None, prior, data)
    return summaries.values, summaries.flagged(FAR)


class _Trial:
    """One family's results, fold by fold."""

    def __init__(self, label: str, family: Family) -> None:
        self.label, self._family, self.converged = label, family, True
        self.scores: list[Array] = []
        self._statuses: list[Status] = []
        self._strays: list[Array] = []

    def score(self, training: Data, rows: Array) -> None:
        """Fit to `training`, in which held-out units have no weight, and score `rows`."""
        try:
            fitted = examined(training, self._family._covariates(training))[0]
            found = self._family._estimate(fitted, None, checked_tol(DEFAULT_TOL), None)
            scores, far = in_float64(_log_densities, found.prior, training, like=training)
        except ValueError as error:
            where = f"{self.label!r} fails on these data, with fold {len(self.scores)} held out"
            raise ValueError(f"families: {where}: {error}") from error
        self.scores.append(scores[rows])
        self._strays.append(rows[far[rows] | ~np.isfinite(scores[rows])])
        self._statuses.append(Status(int(found.report.status)))
        self.converged &= bool(found.report.converged)

    def warn_of_trouble(self) -> None:
        for status, count in Counter(self._statuses).items():
            if status != Status.OK:
                warn(f"{self.label!r}, in {count} of {len(self.scores)} folds: {status.message}")
        strays = np.unique(np.concatenate(self._strays))
        if len(strays):
            warn(
                f"{self.label!r}: {len(strays)} of the rows, first row {strays[0]}, lie far "
                "outside the prior fitted without them; their very low or zero density may decide "
                "this family's place"
            )


def _table(trials: list[_Trial], counts: Array, units: float) -> dict[str, Any]:
    scores = [np.concatenate(trial.scores) for trial in trials]
    # A total of −inf leaves its differences without a standard error.
    with np.errstate(invalid="ignore", over="ignore"):
        totals = np.array([counts @ own for own in scores])
        order = np.argsort(-totals, kind="stable")
        gaps = (scores[index] - scores[order[0]] for index in order)
        squares = np.array([counts @ (gap - counts @ gap / counts.sum()) ** 2 for gap in gaps])
        difference = totals[order] - totals[order[0]]
    return {
        "family": [trials[index].label for index in order],
        "log_likelihood": totals[order],
        "difference": difference,
        "se": np.sqrt(squares * units / (units - 1)),
        "converged": np.array([trials[index].converged for index in order]),
    }
