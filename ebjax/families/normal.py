"""The normal prior."""

from typing import Any, ClassVar

from .. import dist
from .._numerics.arrays import Check
from .._numerics.backend import is_eager, where, xp
from .._numerics.executor import portable
from .._numerics.pytree import Array, Tree
from .._passes.units import Rows, fold_units
from .._reduction.estimates import SPREADS, UnitEstimates
from .._reduction.subsample import Reduced
from .._reduction.summary import DataSummary
from ..data import Data, MultivariateNormalData, NormalData
from ..solvers.base import Solver
from ..solvers.smooth.gradient import Gradient
from ..solvers.smooth.objective import Objective, Terms
from ..solvers.smooth.search import Starts
from ._base import Estimate
from ._links import Link, Location, Scale
from ._parametric import Parametric
from ._smooth import Setup
from ._terms import ParametricTerms, Restricted, Values
from .linear import Linear
from .multivariate import MultivariateNormal


class Normal(Parametric):
    """θ ~ N(loc, scale²). A parameter that is None is estimated.

    With `reml`, `scale` maximises the restricted likelihood, which allows for `loc` having been
    estimated; `log_likelihood` is still the ordinary one. Normal data with one common standard
    error is fitted in closed form. For `MultivariateNormalData`, this is `MultivariateNormal(loc)`.

    >>> import ebjax as eb
    >>> data = eb.NormalData([-5, 5], se=3)
    >>> fit = eb.fit(data, eb.families.Normal())
    >>> print(fit.parameters["scale"].round(3))
    4.0
    """

    _static = ("reml",)
    _links: ClassVar = {"loc": Location, "scale": Scale}
    _centre, _spread, _component = "loc", "scale", dist.Normal
    loc: Array | None
    scale: Array | None
    reml: bool

    def __init__(self, loc: Any = None, scale: Any = None, reml: bool = False) -> None:
        if not isinstance(reml, bool):
            raise ValueError(f"reml must be True or False, not {reml!r}")
        super().__init__(loc=loc, scale=scale, reml=reml)

    def _estimate(self, data: Data, init: Any, tol: Array, solver: Any) -> Estimate:
        if not isinstance(data, MultivariateNormalData):
            return super()._estimate(data, init, tol, solver)
        if self.reml or self.scale is not None or isinstance(self.loc, Linear):
            raise ValueError(
                "family: for MultivariateNormalData, Normal takes no scale, reml or Linear; "
                "use families.MultivariateNormal(loc, cov)"
            )
        return MultivariateNormal(self.loc)._estimate(data, init, tol, solver)

    def _law(self, loc: Array, scale: Array) -> dist.Normal:
        return dist.Normal._unchecked(loc, scale)

    def _prior(self, loc: Array, scale: Array) -> dist.Normal:
        return dist.Normal._unchecked(loc, abs(scale))

    def _parameters_of(self, prior: Any) -> Values | None:
        return {"loc": prior.loc, "scale": prior.scale} if isinstance(prior, dist.Normal) else None

    def _scaled_links(self, rough: UnitEstimates) -> dict[str, Link]:
        centre = rough.centre()
        return {"loc": Location(centre, rough.reach(centre)), "scale": Scale(unit=rough.noise)}

    def _candidates(self, rough: UnitEstimates) -> Values:
        spreads = rough.spreads(rough.centre() if self.loc is None else self.loc, SPREADS)
        return {"loc": rough.centres(spreads), "scale": spreads[:, None]}

    def _model_checks(self, model: Data) -> list[Check]:
        if self.reml and not model._is(NormalData):
            raise ValueError(f"reml needs NormalData, not {type(model).__name__}")
        return super()._model_checks(model)

    def _maximand(self, terms: ParametricTerms) -> Terms:
        return Restricted._unchecked(terms) if self.reml and "loc" in self._free() else terms

    def _setup(
        self, data: Data, rows: Rows, summary: DataSummary, init: Tree, solver: Solver
    ) -> Setup:
        common = self.scale is None and not (self._linear() or self._varying())
        equal = data.columns[-1].ndim == 0 or (is_eager() and summary.finest == summary.widest)
        normal = data._is(NormalData) and type(self)._law is Normal._law
        if not (normal and common and equal and solver == Gradient()):
            return super()._setup(data, rows, summary, init, solver)
        model, count, se = data._model(), summary.total_weight, summary.finest
        nothing = xp.zeros(()), xp.zeros(()), xp.zeros(())
        origin = xp.clip(0.0, summary.low, summary.high)
        shared = model, origin, se
        _, offset, squares = fold_units(
            _add_moments, shared, nothing, rows, merge=_pooled, keep=False
        )[0]
        mean = origin + se * offset
        loc = mean if self.loc is None else self.loc
        freedom = count - (self.reml and self.loc is None)
        excess = (squares + count * ((mean - loc) / se) ** 2) / freedom - 1
        scale = se * xp.sqrt(xp.where((excess > 0) & (freedom > 0), excess, 0.0))
        links = {"loc": Location(mean, se + scale), "scale": Scale(unit=se)}
        context: Tree = links, {}, None
        terms = self._terms(model, context)
        optimum = terms.coordinates({"loc": mean, "scale": scale})
        # Two rows with the data's variance have exactly its likelihood, measured from its mean.
        x = se * xp.sqrt(squares / count) * xp.asarray([-1.0, 1.0])
        pair = Rows((x, xp.full(2, se)), xp.full(2, count / 2))
        family = self if self.loc is None else self._replace(loc=xp.asarray(self.loc - mean))
        centred = family._terms(model, (links | {"loc": Location(0.0, se + scale)}, {}, None))
        starts = Starts(optimum[None, None], 0)
        objective = Objective(self._maximand(centred), pair, count)
        return Setup(terms, context, objective, Reduced(pair, True), starts, None, self._checks())


def _pooled(a: Tree, b: Tree) -> Tree:
    """Two counts, means and sums of squared deviations, as one."""
    count, shift = a[0] + b[0], b[1] - a[1]
    share = b[0] / xp.where(count > 0, count, 1.0)
    return count, a[1] + share * shift, a[2] + b[2] + a[0] * share * shift * shift


@portable
def _add_moments(shared: Tree, totals: Tree, block: Rows) -> tuple[Tree, None]:
    model, origin, se = shared
    (x, _), weights = model._screened(block)
    z, count = (x - origin) / se, weights.sum()
    mean = weights @ z / where(count > 0, count, 1.0)
    return _pooled(totals, (count, mean, weights @ (z - mean) ** 2)), None
