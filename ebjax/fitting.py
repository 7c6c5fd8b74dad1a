"""Estimating a prior."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ._numerics import progress as progress_bar
from ._numerics.arrays import as_number
from ._numerics.precision import in_float64
from ._numerics.pytree import Array, Record, Tree
from ._numerics.staging import is_traced
from .data import MultivariateNormalData, NormalData, StudentData
from .data.base import Data
from .data.batches import from_batches
from .decisions.intervals import WIDENED, evidence_of
from .decisions.rates import Basis, Rates, error_rates
from .decisions.tables import selected, sign_columns
from .describing import described
from .dist import Distribution
from .families import NPMLE, Custom, Family
from .families.base import Flags
from .posterior import Posterior, posterior
from .posterior.passes import check_pair
from .solvers.base import Solver, announce, checked_tol

_ASH_NULL_WEIGHT = 10
_COLUMNS = "mean", "sd", "lower", "upper", "lfsr", "lfdr", "svalue", "qvalue"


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
    - `noise`: their typical standard error, on the model's variance-stabilised scale.

    `print(fit)` shows these for a reader.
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

    # Kept out of the pytree, so that no transformation copies the data.
    _source: ClassVar["_Source | None"] = None

    def _shown(self) -> dict[str, Any]:
        optional = "parameters", "boundary", "unidentified"
        fields = super()._shown().items()
        return {
            name: value
            for name, value in fields
            if name != "noise" and (name not in optional or repr(value) not in ("{}", "()"))
        }

    def __str__(self) -> str:
        return repr(self) if is_traced(self) or np.ndim(self.gap) else described(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def posterior(self, data: Any) -> Any:
        """The posterior of fitted or new units: `ebjax.posterior(self.prior, data)`."""
        return posterior(self.prior, data, _fitted=True)

    def interval(self, data: Data, level: Any = 0.95) -> tuple[Array, Array]:
        """`(lower, upper)` for each unit's θ, allowing for the prior having been estimated.

        On average over units they cover θ with about the probability `level`, or more, even where
        the prior has collapsed to a point or has the wrong shape. `level` is a number or has shape
        (N,). Works under `jit`, `vmap` and `grad`.

        >>> import ebjax as eb
        >>> data = eb.NormalData([28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18])
        >>> fit = eb.fit(data, eb.families.Normal())
        >>> lower, upper = fit.interval(data)
        >>> print(fit.posterior(data).sd()[1], lower[1] < 0 < 15 < upper[1])
        0.0 True
        """
        return self._widened(from_batches(data), level)[2:]

    def summary(self, data: Data, level: Any = 0.95, *, null: Any = None) -> dict[str, Array]:
        """A table with one row a unit, in input order, for `pandas.DataFrame` or Polars.

        - `mean`, `sd`: of the posterior. `lower`, `upper`: from `interval`.
        - `lfsr`: the chance that θ is not strictly on its likelier side of `null`.
        - `lfdr`: the chance that θ is `null`, if the prior has a spike there.
        - `svalue`, `qvalue`: their means over all units with a rate no larger than this one's.

        `null` is 0 for normal and Student data. Other data get rates only if it is given. The rates
        allow for the prior having been estimated, as in `select`. Needs concrete input.
        """
        data = from_batches(data)
        table = dict(zip(_COLUMNS[:4], self._widened(data, level), strict=True))
        if isinstance(data, MultivariateNormalData) and null is None:
            return {
                f"{name}_{j}": part[:, j]
                for j in range(data.x.shape[1])
                for name, part in table.items()
            }
        if null is None and not isinstance(data, NormalData | StudentData):
            return table
        thresholds = {"null": 0.0 if null is None else null}
        rates = self._rates(data, thresholds)
        table |= in_float64(sign_columns, rates, data, like=data)
        return {name: table[name] for name in _COLUMNS if name in table}

    def select(self, data: Data, *, above: Any = None, below: Any = None, fdr: Any = 0.1) -> Array:
        """A mask of the largest set of units whose expected share of errors is at most `fdr`.

        The claim about each unit is θ > `above`, or θ < `below`. With both, it is that θ lies
        between them if `above < below`, and otherwise that one of the two holds. Units with equal
        data are taken or left together, and omitted rows are left.

        The chance of an error comes from the fitted units through a prior that is free to put an
        atom at each threshold, so the family need not be right. Needs concrete input.

        >>> import ebjax as eb
        >>> data = eb.NormalData([0.3, -0.8, 0.1, 1.1, -0.2, -1.4, 0.6, 6.0, 7.5, -0.5])
        >>> eb.fit(data).select(data, above=0, fdr=0.1).nonzero()[0]
        array([7, 8])
        """
        given = {name: t for name, t in [("above", above), ("below", below)] if t is not None}
        if not given:
            raise ValueError("select needs a threshold: above=, below= or both")
        data, fdr = from_batches(data), as_number("fdr", fdr)
        rates = self._rates(data, given)
        if not 0 <= fdr <= 1:
            raise ValueError(f"fdr must be a number from 0 to 1, not {fdr}")
        return in_float64(selected, rates.error, data, fdr, like=data)

    def standard_errors(self) -> Tree:
        """The standard error of each estimated parameter, from the objective's Hessian.

        They are shaped like `parameters`, with a dict for coefficients. A parameter on its boundary
        or unidentified gets NaN. Under `jit` and `vmap`, call this inside the transformation.
        """
        if self._source is None:
            raise ValueError(
                "standard errors need the fit's data, which a loaded, copied or transformed fit "
                "does not keep; call standard_errors() on the result of eb.fit itself"
            )
        return self._source.errors()

    def _widened(self, data: Data, level: Any) -> tuple[Array, ...]:
        post = Posterior(self.prior, data, _fitted=True)
        level = post._argument("level", level, probability=True)
        own, shared = (level, None) if level.ndim else (None, level)
        return post._run(WIDENED, own, (evidence_of(self), shared))

    def _rates(self, data: Data, thresholds: dict[str, Any]) -> Rates:
        check_pair(self.prior, data)
        if isinstance(data, MultivariateNormalData):
            raise ValueError(
                "data: error rates need a θ that is one number; fit that coordinate alone"
            )
        if is_traced(self, data, thresholds):
            raise ValueError(
                "select and summary choose among models, which cannot be traced; call them outside "
                "jit, vmap and grad, where fit.interval and the posterior's methods do work"
            )
        source = self._source
        if source is None or type(source.data) is not type(data):
            return error_rates(self, data, thresholds, Basis(data, False, {}))
        favours_null = bool(np.all(getattr(source.family, "null_weight", 1) >= _ASH_NULL_WEIGHT))
        basis = Basis(source.data, favours_null, source.priors)
        return error_rates(self, data, thresholds, basis)


class _Source(NamedTuple):
    data: Data
    family: Family
    errors: Callable[[], Tree]
    priors: dict[Any, Any]


def fit(
    data: Data | Iterable[Data] | Callable[[], Iterable[Data]],
    family: Family = NPMLE(),  # noqa: B008 (immutable)
    *,
    init: Any = None,
    solver: Solver | None = None,
    tol: float = 1e-8,
    progress: bool | None = None,
) -> Fit:
    """Estimate the prior G of θ by maximising the marginal likelihood of `data` over `family`.

    Args:
        data: The units, with their sampling model; or a source of such batches, as for
            `from_batches`.
        family: The priors to search.
        init: Where to start: an earlier `Fit`, its prior, or for a mixture one weight a component.
        solver: For mixture weights, `solvers.Newton()` (the default) or `solvers.EM()`; for other
            families, `solvers.Gradient(optimizer)` (the default, with L-BFGS) or `Newton()`.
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
    if not isinstance(family, Family):
        raise ValueError(f"family must be like families.NPMLE(), not {family!r}")
    if not len(data):
        raise ValueError("data has no observations to fit")
    start = init
    if isinstance(init, Fit):
        start = init.parameters if isinstance(family, Custom) else init.prior
    with progress_bar.shown(progress):
        *found, report, errors = family._estimate(data, start, checked_tol(tol), solver)
    report = report._replace(status=announce(report.status, report.gap))
    fields = dict(zip(Fit._fields[:3], found, strict=True)) | report._asdict()
    return Fit(**fields, family=type(family).__name__, _source=_Source(data, family, errors, {}))
