"""Estimating a prior."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from ._numerics import progress as progress_bar
from ._numerics.pytree import Array, Record, Tree
from ._numerics.staging import is_traced
from .data.base import Data, check_data
from .decisions.intervals import WIDENED, Evidence
from .describing import described
from .dist import Distribution
from .families import NPMLE, Custom, Family
from .families.base import Flags
from .posterior import Posterior
from .solvers.base import Solver, announce, checked_tol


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

    def posterior(self, data: Data) -> Posterior:
        """The posterior of fitted or new units: `ebjax.posterior(self.prior, data)`."""
        return Posterior(self.prior, data, _fitted=True)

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
        return self._widened(data, level)[2:]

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
        posterior = self.posterior(data)
        level = posterior._argument("level", level, probability=True)
        shared = (a for a in jax.tree.leaves(self.parameters) if np.shape(a) != (len(data),))
        evidence = Evidence(self.units, self.noise, max(2.0, float(sum(map(np.size, shared)))))
        return posterior._run(WIDENED, level, evidence)  # type: ignore[arg-type]


class _Source(NamedTuple):
    data: Data
    family: Family
    errors: Callable[[], Tree]


def fit(
    data: Data,
    family: Family = NPMLE(),  # noqa: B008 (immutable)
    *,
    init: Any = None,
    solver: Solver | None = None,
    tol: float = 1e-8,
    progress: bool | None = None,
) -> Fit:
    """Estimate the prior G of θ by maximising the marginal likelihood of `data` over `family`.

    Args:
        data: The units, with their sampling model.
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
    check_data(data)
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
    return Fit(**fields, family=type(family).__name__, _source=_Source(data, family, errors))
