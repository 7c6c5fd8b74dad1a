"""Any family of priors, moved and stretched by each unit's covariates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from .._numerics.arrays import Check, raise_first
from .._numerics.backend import is_eager, is_traced, where, xp
from .._numerics.executor import portable
from .._numerics.labels import shared_labels
from .._numerics.precision import in_float64
from .._numerics.pytree import Array, Tree
from .._numerics.staging import either, fetch
from .._numerics.status import Status
from .._passes.units import Rows, map_lazily, reduce_units
from .._reduction.summary import summarise_data
from ..data import Data
from ..dist import Conditional, Distribution, Shifted
from ..dist.conditional import Coefficients, Rule
from ._base import Estimate, Family, Report
from ._links import Location, Positive
from ._parametric import check_lengths, checked_parameter
from ._smooth import SmoothFamily
from .adaptive import Adaptive
from .conjugate import Gamma, ScaledInvChi2
from .linear import Linear
from .normal import Normal


class LocationScale(Family):
    """θ = loc + scale · u, with u from the family `base`.

    `loc` and `scale` are each `Linear()`, None for one estimated number, or held at a number or an
    array of N. They are fitted first, as the mean and sd of a normal prior, and then held while
    `base` is fitted to the standardised data (Chen's CLOSE). With log se as a covariate, the prior
    depends on each unit's precision. Poisson and variance data need `loc=0`, and take `scale` from
    their conjugate family. `solver`, `init` and `gap` belong to the second stage.

    >>> import ebjax as eb
    >>> data = eb.NormalData([9, 9, 9, 11], se=0.01)
    >>> fit = eb.fit(data, eb.families.LocationScale(eb.families.NPMLE([-1, 1]), loc=10, scale=1))
    >>> print(fit.prior.base.weights)
    [0.75 0.25]
    """

    base: Family
    loc: Array | Linear | None
    scale: Array | Linear | None

    def __init__(self, base: Family, loc: Any = Linear(), scale: Any = Linear()) -> None:  # noqa: B008 (immutable)
        if not isinstance(base, Family) or isinstance(base, LocationScale | Adaptive):
            raise ValueError(f"base must be like families.NPMLE(), not {base!r}")
        labels = shared_labels({"loc": loc, "scale": scale})
        loc, scale = checked_parameter("loc", loc), checked_parameter("scale", scale)
        super().__init__(base=base, loc=loc, scale=scale, _labels=labels)

    def _covariates(self, data: Data) -> tuple[int, ...]:
        return self._first_stage(data)[0]._covariates(data)

    def _first_stage(self, data: Data) -> tuple[Family, dict[str, str]]:
        """A family, and which of its parameters give ours."""
        kind = getattr(data._conjugate(), "name", "beta")
        if type(data)._standardised is Data._standardised or kind == "beta":
            raise ValueError(f"data: LocationScale cannot standardise {type(data).__name__}")
        if kind == "normal":
            return Normal(self.loc, self.scale), {"loc": "loc", "scale": "scale"}
        if isinstance(self.loc, Linear | None) or (
            not is_traced(self.loc) and (self.loc != 0).any()
        ):
            raise ValueError(f"loc must be 0 for {type(data).__name__}, whose θ can only be scaled")
        if kind == "gamma":
            return Gamma(mean=self.scale), {"scale": "mean"}
        return ScaledInvChi2(scale=self.scale), {"scale": "scale"}

    def _estimate(self, data: Data, init: Any, tol: Array, solver: Any) -> Estimate:
        family, sources = self._first_stage(data)
        values, frame, first = {name: getattr(self, name) for name in sources}, None, None
        if any(isinstance(value, Linear | None) for value in values.values()):
            first = family._estimate(data, None, tol, None)
            values = {name: first.parameters[source] for name, source in sources.items()}
            frame = (
                first.prior._replace(rule=None) if isinstance(first.prior, Conditional) else None
            )
        else:
            check_lengths(
                {name: value for name, value in values.items() if value.ndim}, False, data
            )
        rule = _Shifting._unchecked(None, values.get("loc"), values["scale"])
        options: Any = {"like": data, "wide": True, "estimated": self.scale is None}
        rule, standard, change, noise = in_float64(_standardised, rule, frame, data, **options)

        if isinstance(init, Conditional) and isinstance(init.rule, _Shifting):
            init = init.rule
        init = init.base if isinstance(init, Shifted | _Shifting) else init
        base, parameters, total, report, base_errors = self.base._estimate(
            standard, init, tol, solver
        )
        if isinstance(base, Conditional) or base._units() is not None:
            raise ValueError("base must give one prior for all units, without Linear() or arrays")
        rule = rule._replace(base=base)
        prior = rule._at(None) if frame is None else frame._replace(rule=rule)
        if first is not None:
            report = _combined(first.report, report)
        own = {"loc": self.loc if rule.loc is None else rule.loc, "scale": rule.scale}

        def errors() -> Tree:
            found = {} if first is None else first.errors()
            named = {name: found[source] for name, source in sources.items() if source in found}
            return named | ({"base": base_errors()} if isinstance(self.base, SmoothFamily) else {})

        report = report._replace(noise=noise)
        return Estimate(prior, own | {"base": parameters}, total + change, report, errors)


class _Shifting(Rule):
    base: Distribution | None
    loc: Array | Coefficients | None
    scale: Array | Coefficients

    def _at(self, covariates: Array) -> Shifted:
        loc, scale = self.loc, self.scale
        loc = loc._at(covariates) if isinstance(loc, Coefficients) else loc
        scale = xp.exp(scale._at(covariates)) if isinstance(scale, Coefficients) else scale
        return Shifted._unchecked(self.base, loc, scale)

    __call__ = _at

    def _with_core(self, change: Callable[[Any], Any]) -> Rule:
        return self._replace(base=self.base._with_core(change))  # type: ignore[union-attr]


def _standardised(
    rule: _Shifting, frame: Conditional | None, data: Data, *, estimated: bool
) -> Tree:
    """The rule as used, the data about u, the change in log-likelihood, and the noise."""
    (rule, frame), model, rows = fetch((rule, frame)), data._model(), data._rows()
    summary = summarise_data(
        data, rows if is_eager() else jax.lax.stop_gradient(rows), constants=False
    )
    if estimated:  # A normal prior may collapse where the base would not, and any unit serves then.
        rule = rule._replace(
            scale=xp.where(
                rule.scale == 0, summary.finest if rule.loc is not None else 1.0, rule.scale
            )
        )
    given = {name: getattr(rule, name) for name in ("loc", "scale")}
    varying = {n: v for n, v in given.items() if not isinstance(v, Coefficients | None) and v.ndim}
    shared = model, rule._replace(**dict.fromkeys(varying)), frame
    every = Rows(
        (rows, None if frame is None else data.covariates, varying), xp.broadcast_to(1.0, len(data))
    )
    columns, changes, loc, scale = map_lazily(_standard_rows, shared, every)
    change, invalid = reduce_units(_totals, partial(jax.tree.map, np.add), (changes, loc, scale))
    if is_eager() and invalid:
        raise_first(_checks(*fetch((loc, scale))))
    return rule, data._replace(columns=(*columns, *data.columns[2:])), change, summary.noise


def _checks(loc: Array, scale: Array) -> list[Check]:
    return [Location.check("loc", loc), Positive.check("scale", scale)]


def _totals(columns: Tree) -> Tree:
    return columns[0].sum(), sum(check.failed.sum() for check in _checks(*columns[1:]))


@portable
def _standard_rows(shared: Tree, block: Rows) -> Tree:
    (model, rule, frame), (rows, covariates, varying) = shared, block.columns
    rule = rule._replace(**varying)
    moved: Any = rule._at(None) if frame is None else frame._replace(rule=rule)._given(covariates)
    loc, given = (
        xp.broadcast_to(0.0 if a is None else a, block.size) for a in (moved.loc, moved.scale)
    )
    checks = _checks(loc, given)
    failed = checks[0].failed | checks[1].failed
    # Missing and infinite values pass by, so that they do not reach the derivative.
    finite = [xp.isfinite(column) for column in rows.columns]
    safe = (where(*pair, 1.0) for pair in zip(finite, rows.columns, strict=True))
    *new, change = model._standardised(where(failed, 0.0, loc), where(failed, 1.0, given), *safe)
    first, second = map(where, finite, new, rows.columns)
    # Every model refuses an infinite observation, where a NaN could pass for a row to omit.
    columns = where(failed, xp.inf, first), second
    return columns, model._screened(rows).weights * change, loc, given


def _combined(first: Report, second: Report) -> Report:
    """The status is the first stage's if that failed, or if the second has none to report."""
    earlier = either(first.converged, second.status == Status.OK.value, True)
    return second._replace(
        converged=first.converged & second.converged,
        status=either(earlier, first.status, second.status),
        steps=first.steps + second.steps,
    )
