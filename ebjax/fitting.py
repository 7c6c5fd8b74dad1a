"""Estimating a prior."""

from typing import Any

from ._numerics import progress as progress_bar
from ._numerics.pytree import Array, Record, Tree
from .data.base import Data, check_data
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
    """

    prior: Distribution
    parameters: Tree
    log_likelihood: Array
    gap: Array
    converged: Array
    status: Array
    steps: Array
    boundary: Flags
    unidentified: Flags

    def _shown(self) -> dict[str, Any]:
        optional = "parameters", "boundary", "unidentified"
        fields = super()._shown().items()
        return {
            name: value
            for name, value in fields
            if name not in optional or repr(value) not in ("{}", "()")
        }

    def posterior(self, data: Data) -> Posterior:
        """The posterior of fitted or new units: `ebjax.posterior(self.prior, data)`."""
        return Posterior(self.prior, data, _fitted=True)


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
        prior, parameters, total, report = family._estimate(data, start, checked_tol(tol), solver)
    report = report._replace(status=announce(report.status, report.gap))
    return Fit._unchecked(prior, parameters, total, *report)
