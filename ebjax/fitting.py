"""Estimating a prior."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from ._numerics import progress as progress_bar
from ._numerics.arrays import as_number
from ._numerics.backend import is_traced
from ._numerics.devices import to_host
from ._numerics.labels import check_coordinates, shared_labels
from ._numerics.precision import in_float64
from ._numerics.pytree import Array, Record, Tree
from ._numerics.staging import either
from ._numerics.status import Status
from .bayes import Posterior, posterior
from .bayes.checked import check_pair
from .data import MultivariateNormalData
from .data.base import Data
from .data.batches import from_batches
from .data.examining import examined
from .decisions.predictive import SPIKE_FAMILIES, predictive_of
from .decisions.tables import MARGIN, Question, selected, tabulated
from .describing import described
from .dist import Distribution, Normal
from .families import NPMLE, Adaptive, Custom, Family
from .families._base import Flags, Unavailable
from .solvers.base import DEFAULT_TOL, Solver, announce, checked_tol

_COLUMNS = "mean", "sd", "lower", "upper", "lfsr", "lfdr", "svalue", "qvalue", "error_rate"
_DATA_FREE = (
    "which this fit lacks, since it was stored in format 1, has been through jit, vmap or "
    "jax.tree.map, or had data beyond 1e±140; fit again, and pass fit.detached() into or out of "
    "any transformation"
)


class Fit(Record):
    """An estimated prior with its diagnostics.

    - `parameters`: the family's parameters by name, estimated or fixed.
    - `log_likelihood`: the weighted sum of log marginal densities, with all constants and without
      any penalty.
    - `gap`: for mixture weights, the most that any other weights on the same components could add
      to the objective; otherwise, what a Newton step predicts. Computed on all the data in float64.
    - `converged`: whether `gap <= tol * N`, where N is the total weight of the fitted units.
    - `status`: a `Status`, or its integer after a transformation. Anything but 0 needs attention.
    - `steps`: the solver's steps.
    - `boundary`: the estimated parameters that lie exactly on an end of their range.
    - `unidentified`: those that the likelihood does not depend on, whose values mean nothing.
    - `family`: the family's name.
    - `units`: N, the total weight of the fitted units.
    - `noise`: their typical standard error, on the model's variance-stabilised scale; or 0.

    `print(fit)` shows these for a reader.

    >>> import ebjax as eb
    >>> fit = eb.fit(eb.NormalData([-1, 3], se=1), eb.families.Normal())
    >>> print(fit.converged, fit.parameters["loc"].round(3), fit.parameters["scale"].round(3))
    True 1.0 1.732
    """

    _static = ("family",)
    prior: Distribution
    parameters: Tree
    log_likelihood: Array
    gap: Array
    converged: Array
    status: Array
    steps: Array
    boundary: Flags
    unidentified: Flags
    family: str
    units: Array
    noise: Array
    # What `detached` has computed from the data, or None.
    _predictive: Distribution | None
    _errors: Tree

    # Kept out of the pytree, so that no transformation copies the data.
    _source: ClassVar["_Source | None"] = None
    _coordinate_labels: ClassVar[list[Any] | None] = None

    def _shown(self) -> dict[str, Any]:
        optional = "parameters", "boundary", "unidentified"
        fields = super()._shown().items()
        return {
            name: value
            for name, value in fields
            if name not in ("noise", "_predictive", "_errors")
            and (name not in optional or repr(value) not in ("{}", "()"))
        }

    def __str__(self) -> str:
        return repr(self) if is_traced(self) or np.ndim(self.gap) else described(self)

    def __getstate__(self) -> dict[str, Any]:
        return self.detached().__dict__

    def detached(self) -> "Fit":
        """A fit that gives the same answers and holds no reference to the data.

        It computes `predictive` and the standard errors now. Saving, pickling and copying do this.
        """
        if self._source is None:
            return self._replace(_coordinate_labels=self._coordinate_labels)
        errors = predictive = None
        with contextlib.suppress(Unavailable):
            errors = self.standard_errors()
        with contextlib.suppress(Unavailable):  # The rates raise either way.
            predictive = None if self.family == "Adaptive" else self.predictive
        return self._replace(
            _predictive=predictive, _errors=errors, _coordinate_labels=self._coordinate_labels
        )

    @property
    def predictive(self) -> Distribution:
        """The distribution of a new unit's θ, allowing for the prior having been estimated.

        For `Adaptive` it is `prior`. A named family is widened by its parameters' uncertainty, and
        gives way to the adaptive prior as far as the data reject it. That is computed on first use.
        """
        if self.family == "Adaptive":
            return self.prior
        if self._predictive is not None:
            return self._predictive
        found = self.__dict__.get("_found")
        if found is None:
            found = predictive_of(self, self._source and self._source.data)
            if not is_traced(found):
                self.__dict__["_found"] = found
        return found

    @property
    def _lacks_data(self) -> bool:
        return self.family != "Adaptive" and self._predictive is None and self._source is None

    def posterior(self, data: Any) -> Any:
        """The posterior of fitted or new units: `ebjax.posterior(self.prior, data)`."""
        self._check_coordinates(data)
        return posterior(self.prior, data, _fitted=True)

    def interval(self, data: Data, level: Any = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)` for each unit's θ: its posterior's equal tails under `predictive`.

        On average over units they cover θ with about the probability `level`, a number or of shape
        (N,), even where the fitted prior has collapsed to a point or has the wrong shape.

        >>> import ebjax as eb
        >>> data = eb.NormalData([28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18])
        >>> fit = eb.fit(data, eb.families.Normal())
        >>> lower, upper = fit.interval(data)
        >>> print(fit.posterior(data).sd()[1], lower[1] < 0 < 15 < upper[1])
        0.0 True
        """
        return self._reported(data).interval(level)

    def summary(
        self,
        data: Data,
        level: Any = 0.95,
        *,
        null: Any = None,
        above: Any = None,
        below: Any = None,
        margin: Any = MARGIN,
    ) -> dict[str, Array]:
        """Each unit's posterior under `predictive`, as columns for `pandas.DataFrame` or Polars.

        - `mean`, `sd`, and `lower`, `upper` as from `interval`.
        - `lfsr`: the chance that θ is not strictly on its likelier side of `null`.
        - `lfdr`: the chance that θ is `null`, if the fitted prior has a spike there.
        - `svalue`, `qvalue`: their means over all units with a rate no larger than this one's.
        - `error_rate`: given `above` or `below`, the chance that the claim of `select` is wrong.

        `null` is 0 for normal and Student data. Other data get its rates only if it is given.
        `margin` is as in `select`.
        """
        post = self._reported(data)
        data, level = post.data, post._argument("level", level, probability=True)
        null = data._null if null is None else null
        if null is None and above is None and below is None:
            if isinstance(data, MultivariateNormalData):
                parts = dict(
                    zip(_COLUMNS, (post.mean(), post.sd(), *post.interval(level)), strict=False)
                )
                columns = itertools.product(range(data.x.shape[1]), parts)
                parts = parts if is_traced(parts) else jax.tree.map(_as_column, parts)
                return {f"{name}_{j}": parts[name][:, j] for j, name in columns}
            own, asked, lfdr = None, Question(), False
        else:
            given = {"null": null, "above": above, "below": below, "margin": margin}
            own, asked, lfdr = self._question(data, **given)
        table = in_float64(
            tabulated, post.prior, own, data, level, asked, like=_like(data), lfdr=lfdr
        )
        return {name: table[name] for name in _COLUMNS if name in table}

    def select(
        self,
        data: Data,
        *,
        above: Any = None,
        below: Any = None,
        fdr: Any = 0.1,
        margin: Any = MARGIN,
    ) -> Array:
        """A mask of the largest set of units whose expected share of errors is at most `fdr`.

        The claim about each unit is θ > `above`, or θ < `below`. With both, it is that θ lies
        between them if `above < below`, and otherwise that one of the two holds. Units with equal
        data are taken or left together, and rows without data are left.

        A narrow cluster of the prior within `margin` of a unit's standard errors from a threshold
        counts against the claim, since a small bias or an understated error would look the same.
        A `margin` of 0 trusts the stated errors exactly.

        >>> import ebjax as eb
        >>> data = eb.NormalData([0.3, -0.8, 0.1, 1.1, -0.2, -1.4, 0.6, 6.0, 7.5, -0.5])
        >>> eb.fit(data).select(data, above=0, fdr=0.1).nonzero()[0]
        array([7, 8])
        """
        if above is None and below is None:
            raise ValueError("select needs a threshold: above=, below= or both")
        post, fdr = self._reported(data), as_number("fdr", fdr)
        if not is_traced(fdr) and not 0 <= fdr <= 1:
            raise ValueError(f"fdr must be a number from 0 to 1, not {fdr}")
        own, asked, _ = self._question(
            post.data, null=None, above=above, below=below, margin=margin
        )
        return in_float64(
            selected, fdr, post.prior, own, post.data, None, asked, like=_like(post.data)
        )

    def standard_errors(self) -> Tree:
        """The standard error of each estimated parameter, from the objective's Hessian.

        They are shaped like `parameters`, with a dict for coefficients. A parameter on its boundary
        or unidentified gets NaN.
        """
        if self._source is not None:
            return self._source.errors()
        if self._lacks_data:
            raise ValueError(f"standard errors need the fitted data, {_DATA_FREE}")
        if self._errors is None:
            raise ValueError(f"this {self.family} fit has no standard errors")
        return self._errors

    def _check_coordinates(self, data: Any) -> None:
        if isinstance(data, MultivariateNormalData):
            check_coordinates({"the fitted data": self, "data": data})

    def _reported(self, data: Data) -> Posterior:
        data = from_batches(data)
        self._check_coordinates(data)
        check_pair(self.prior, data)
        return Posterior(self.predictive, data, _fitted=True)

    def _question(self, data: Data, **given: Any) -> tuple[Distribution | None, Question, bool]:
        """The prior whose rates are the least allowed, the question, and if `null` is a spike."""
        if isinstance(data, MultivariateNormalData):
            raise ValueError(
                "data: error rates need a θ that is one number; fit that coordinate alone"
            )
        if self._lacks_data:
            raise ValueError(f"error rates need a check of the family on its data, {_DATA_FREE}")
        if given["margin"] is None:
            raise ValueError("margin must be a number >= 0, not None")
        values = {name: v if v is None else as_number(name, v) for name, v in given.items()}
        for name, value in values.items():
            if value is None or is_traced(value):
                continue
            if name == "margin" and not 0 <= value < np.inf:
                raise ValueError(f"margin must be a number >= 0, not {value}")
            if name != "margin" and data._unsuitable(np.float64(value), name).failed:
                kind = type(data).__name__
                raise ValueError(f"{name} is {value}, outside the range of θ for {kind}")

        def has_spike(at: Array | None) -> bool:
            if at is None or self.family == "Adaptive" or isinstance(self.prior, Normal):
                return False
            known = self.family in SPIKE_FAMILIES or not is_traced(self.prior, at, data.covariates)
            return known and self.posterior(data)._has_spike(at)

        spikes = {name: has_spike(values[name]) for name in ("null", "above", "below")}
        own = self.prior if self.family in SPIKE_FAMILIES or any(spikes.values()) else None
        return (
            own,
            Question(**values, noise=self.noise, spiked=np.asarray(spikes["above"])),
            spikes["null"],
        )


def _like(data: Data) -> Data | None:
    """Tables and masks are for data frames, so concrete ones are NumPy arrays."""
    return data if is_traced(data) else None


def _as_column(values: Array) -> Array:
    return np.asarray(to_host(values), np.float64)


class _Source(NamedTuple):
    data: Data
    errors: Callable[[], Tree]


def fit(
    data: Data | Iterable[Data] | Callable[[], Iterable[Data]],
    family: Family | None = None,
    *,
    init: Any = None,
    solver: Solver | None = None,
    tol: float = DEFAULT_TOL,
    progress: bool | None = None,
) -> Fit:
    """Estimate the prior G of θ by maximising the marginal likelihood of `data` over `family`.

    Args:
        data: The units, with their sampling model; or a source of such batches, as for
            `from_batches`.
        family: The priors to search. The default is `Adaptive()`; for a vector θ or `CustomData`,
            which that does not suit, it is `NPMLE()`.
        init: Where to start: an earlier `Fit`, its prior, or for a mixture one weight a component.
        solver: For mixture weights, `solvers.Newton()` (the default) or `solvers.EM()`; for other
            families, Newton steps (the default), or `solvers.Gradient(optimizer)` for optax.
        tol: The gap in log-likelihood, for each unit, at which to stop.
        progress: Whether to show a progress bar. By default a long eager fit on a terminal does.

    With concrete input, bad data raises `ValueError` and a status other than OK warns. Under `jit`
    and `vmap`, `status` reports both, and invalid input gives NaN. The prior, parameters and
    log-likelihood are differentiable, to any order, in the data and the family's arrays.

    >>> import ebjax as eb
    >>> data = eb.NormalData([-2, -1, 0, 1, 4], se=1)
    >>> fit = eb.fit(data, eb.families.NPMLE([-2, 0, 2, 4]))
    >>> fit.prior.weights.round(3)
    array([0.205, 0.594, 0.   , 0.201])
    """
    data = from_batches(data)
    if family is None:
        family = Adaptive() if Adaptive._suits(data) else NPMLE()
    if not isinstance(family, Family):
        raise ValueError(f"family must be like families.NPMLE(), not {family!r}")
    if not len(data):
        raise ValueError("data has no observations to fit")
    start = init
    if isinstance(init, Fit):
        start = init.parameters if isinstance(family, Custom) else init.prior
    shared_labels({"data": data, "family": family})
    labels = getattr(data, "_coordinate_labels", None)
    with progress_bar.shown(progress):
        data, coarse = examined(data, family._covariates(data))
        *found, report, errors = family._estimate(data, start, checked_tol(tol), solver)
    status = either(
        either(report.converged, coarse, False), Status.COARSE_INPUT.value, report.status
    )
    report = report._replace(status=announce(status, report.gap))
    fields = dict(zip(Fit._fields[:3], found, strict=True)) | report._asdict()
    fields |= {"family": type(family).__name__, "_predictive": None, "_errors": None}
    return Fit(**fields, _source=_Source(data, errors), _coordinate_labels=labels)
