"""The normal prior."""

from typing import Any, ClassVar

import jax.numpy as jnp

from .. import dist
from .._numerics.arrays import Check
from .._numerics.pytree import Array, Tree
from .._numerics.staging import is_eager, namespace
from .._numerics.units import Rows, fold_units
from ..data import Data, NormalData
from ..solvers.base import Solver
from ..solvers.gradient import Gradient
from ..solvers.objective import Objective
from ..solvers.search import Starts
from .links import Link, Location, Scale
from .parametric import Parametric, ParametricTerms, Values
from .pilot import RUNGS, Pilot
from .smooth import Plan
from .survey import Survey


class Normal(Parametric):
    """θ ~ N(loc, scale²). A parameter that is None is estimated.

    With `reml`, `scale` maximises the restricted likelihood, which allows for `loc` having been
    estimated; `log_likelihood` is still the ordinary one. Normal data with one common standard
    error is fitted in closed form.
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

    def _law(self, loc: Array, scale: Array) -> dist.Normal:
        return dist.Normal._unchecked(loc, scale)

    def _prior(self, loc: Array, scale: Array) -> dist.Normal:
        return dist.Normal._unchecked(loc, abs(scale))

    def _parameters_of(self, prior: Any) -> Values | None:
        return {"loc": prior.loc, "scale": prior.scale} if isinstance(prior, dist.Normal) else None

    def _scaled_links(self, guide: Pilot) -> dict[str, Link]:
        centre = guide.centre()
        return {"loc": Location(centre, guide.reach(centre)), "scale": Scale(unit=guide.noise)}

    def _candidates(self, guide: Pilot) -> Values:
        spreads = guide.spreads(guide.centre() if self.loc is None else self.loc, RUNGS)
        return {"loc": guide.centres(spreads), "scale": spreads[:, None]}

    def _model_checks(self, model: Data) -> list[Check]:
        if self.reml and not isinstance(model, NormalData):
            raise ValueError(f"reml needs NormalData, not {type(model).__name__}")
        return super()._model_checks(model)

    def _terms(self, model: Data, links: dict[str, Link]) -> ParametricTerms:
        if self.reml and self.loc is None:
            return _Restricted._unchecked(model, 1, self, links)
        return super()._terms(model, links)

    def _plan(self, data: Data, rows: Rows, seen: Survey, init: Tree, solver: Solver) -> Plan:
        plain = isinstance(data, NormalData) and self.scale is None and solver == Gradient()
        if not (
            plain and (data.columns[1].ndim == 0 or (is_eager() and seen.finest == seen.widest))
        ):
            return super()._plan(data, rows, seen, init, solver)
        xp, model, count, se = namespace(), data._model(), seen.total_weight, seen.finest
        nothing = xp.zeros(()), xp.zeros(()), xp.zeros(())
        origin = xp.clip(0.0, seen.low, seen.high)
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
        terms = self._terms(model, links)
        optimum = terms.coordinates({"loc": mean, "scale": scale})
        # Two rows with the data's variance have exactly its likelihood, measured from its mean.
        x = se * xp.sqrt(squares / count) * xp.asarray([-1.0, 1.0])
        pair = Rows((x, xp.full(2, se)), xp.full(2, count / 2))
        family = self if self.loc is None else self._replace(loc=xp.asarray(self.loc - mean))
        centred = family._terms(model, links | {"loc": Location(0.0, se + scale)})
        starts = Starts(optimum[None, None], 0)
        return Plan(terms, Objective(centred, pair, count), pair, starts, None, self._checks())


class _Restricted(ParametricTerms):
    """The log-likelihood with `loc` integrated out, at the `loc` that maximises it."""

    count, finished = 2, True

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        weights, values = super().by_unit(coordinates, block)
        se, unit = self.model._screened(block).columns[1], self.links["scale"].unit
        precision = 1 / ((se / unit) ** 2 + (self.inner(coordinates)["scale"] / unit) ** 2)
        return weights, jnp.concatenate([values, precision[None]])

    def finish(self, coordinates: Array, sums: Array) -> Array:
        return sums[0] - jnp.log(sums[1]) / 2


def _pooled(a: Tree, b: Tree) -> Tree:
    """Two counts, means and sums of squared deviations, as one."""
    count, shift = a[0] + b[0], b[1] - a[1]
    share = b[0] / namespace().where(count > 0, count, 1.0)
    return count, a[1] + share * shift, a[2] + b[2] + a[0] * share * shift * shift


def _add_moments(shared: Tree, totals: Tree, block: Rows) -> tuple[Tree, None]:
    model, origin, se = shared
    (x, _), weights = model._screened(block)
    z, count = (x - origin) / se, weights.sum()
    mean = weights @ z / jnp.where(count > 0, count, 1.0)
    return _pooled(totals, (count, mean, weights @ (z - mean) ** 2)), None
