"""Each unit's mean, interval and error rates, all from one posterior."""

import math
from typing import Any, NamedTuple

import jax

from .._numerics.backend import where, xp
from .._numerics.pytree import Array, Tree
from .._special.elementary import exp, root
from ..bayes.checked import summarise
from ..bayes.list_rates import list_rates
from ..bayes.mapping import FromUnit
from ..bayes.posterior import interval
from ..bayes.update import Unit
from ..data.base import Data, ScaledData
from ..data.maximum_likelihood import maximum_likelihood
from ..dist import Distribution
from ..dist.base import moments
from ..dist.law import Law
from ..dist.mixture_law import MixtureLaw
from ..dist.predictive import components_of

# Errors stated 10% too low look like effects with an sd of 0.48 standard errors.
MARGIN = 0.5
# By 1.6 times the margin a component is no longer null. A step would make the rates jump.
_FADED = 1.6
# A bias that varies with precision looks like a trend. So a null component stays null when the
# trend moves it by up to this many margins.
_MOVED = 2.0


class Question(NamedTuple):
    """What is None is not asked."""

    null: Array | None = None
    above: Array | None = None
    below: Array | None = None
    margin: Array | None = None
    noise: Array = None  # the fit's typical standard error
    spiked: Array = None  # whether θ ≠ t can be claimed without a sign


def _distance(component: Any, t: Array) -> Array:
    """Its root mean square distance from `t`."""
    mean, variance = component._moments()
    return root((mean - t) ** 2 + variance)


def _nullness(component: Any, t: Array, reach: Array) -> Array:
    """1 within `reach` of `t`, and fading to 0."""
    distance = _distance(component, t) / where(reach > 0, reach, 1.0)
    return where(reach > 0, xp.clip((_FADED - distance) / (_FADED - 1), 0.0, 1.0), 0.0)


def _reach(model: Data, t: Array, width: Array) -> Array:
    """A `width` on the model's scale, as a distance in θ from `t`."""
    if not isinstance(model, ScaledData):
        return width
    low, high = (model._from_scale(model._to_scale(t) + side * width) for side in (-1, 1))
    return (xp.abs(low - t) + xp.abs(high - t)) / 2


def _cluster(law: Law, t: Array, reach: Array) -> tuple[Array, Array]:
    """The mass within twice `reach` of `t`; and from 0 to 1, how far understated errors explain it.

    They do if it is most of `law`, with an sd over half of `reach` and a distance under 1.5 times.
    """

    unit = where(reach > 0, reach, 1.0)

    def near(component: Any) -> Tree:
        share, offset = _nullness(component, t, 2 * reach), (component._moments()[0] - t) / unit
        square = xp.minimum(_distance(component, t) / unit, 4.0) ** 2
        return share, share * xp.clip(offset, -4.0, 4.0), share * square

    mass, *sums = MixtureLaw._unchecked(components_of(law))._average(near)
    offset, square = (total / xp.maximum(mass, 0.5) for total in sums)
    width = xp.minimum(4 * root(xp.maximum(square - offset**2, 0.0)) - 2, 6 - 4 * root(square))
    return mass, xp.clip(4 * mass - 2, 0.0, 1.0) * xp.clip(width, 0.0, 1.0)


def _chances(unit: Unit, laws: list[Law], thresholds: list[Array], reaches: list[Array]) -> Tree:
    """The mass of the null components, and the others' P(θ <= t), P(θ > t) and P(θ = t).

    `laws` are the unit's prior, and that of a unit of typical precision.
    """

    def one(posterior: Any, own: Any = None, typical: Any = None) -> Tree:
        null = xp.zeros(())
        for t, reach in zip(thresholds, reaches, strict=False):
            moved = xp.minimum(_nullness(typical, t, reach), _nullness(own, t, _MOVED * reach))
            null = xp.maximum(null, xp.maximum(_nullness(own, t, reach), moved))
        sides = [(*posterior._tails(t), posterior._mass_at(t)) for t in thresholds]
        return null, jax.tree.map(lambda side: (1 - null) * side, sides)

    if not reaches:
        return one(unit.posterior)
    groups = []
    for new, index in zip(components_of(unit.posterior), unit.origins, strict=True):
        together: Any = new.components, *(components_of(law)[index].components for law in laws)
        groups.append(new._replace(components=together))
    return MixtureLaw._unchecked(tuple(groups))._average(lambda together: one(*together))


def _with_margin(
    unit: Unit,
    prior: Any,
    model: Data,
    row: Tree,
    informative: Array,
    at: list[Array],
    asked: Question,
) -> Tree:
    """`_chances` for the thresholds `at`, allowing for understated errors."""
    if asked.margin is None:
        return _chances(unit, [], at, [])
    if isinstance(model, ScaledData):
        (peak, error), typical = model._locate(*row), asked.noise
    else:
        peak, error = maximum_likelihood(model, model._domain, *row)
        typical = error
    laws = [p._law_for(model, row, informative) for p in (prior, prior._without_se_trend())]
    reaches = [where(informative, _reach(model, t, asked.margin * error), 0.0) for t in at]
    null, sides = _chances(unit, laws, at, reaches)
    # Data cannot split a cluster into narrower and wider components. So it is also taken as one
    # null, whose errors have the model's shape and (1 + margin²) times its variance.
    raised, variance, pooled = null, 1 + asked.margin**2, prior._law_for(model, row, False)
    for t in at:
        mass, likeness = _cluster(pooled, t, _reach(model, t, asked.margin * typical))
        nearer = model._from_scale(peak + (model._to_scale(t) - peak) / xp.sqrt(variance))
        height = model._log_kernel(nearer, *row) + model._log_peak(*row)
        ratio = where(informative & (height > -xp.inf), height - unit.log_marginal, -xp.inf)
        chance = xp.minimum(mass * exp(xp.minimum(ratio, 100.0)) / xp.sqrt(variance), 1.0)
        raised = xp.maximum(raised, null + likeness * (chance - null))
    rest = (1 - raised) / where(null < 1, 1 - null, 1.0)
    return raised, jax.tree.map(lambda side: rest * side, sides)


def _row(
    unit: Unit, prior: Any, model: Data, row: Tree, informative: Array, level: Any, asked: Question
) -> Tree:
    def chances(*given: Array | None) -> Tree:
        thresholds = [t for t in given if t is not None]
        null, sides = _with_margin(unit, prior, model, row, informative, thresholds, asked)
        low, high, at = zip(*sides, strict=True)
        return null, low, list(map(xp.add, high, at)), at

    columns, rates = {}, {}
    if level is not None:
        values = *moments(unit.posterior, None, None), *interval(unit.posterior, level, None)
        columns = dict(zip(("mean", "sd", "lower", "upper"), values, strict=True))
    if asked.null is not None:
        null, low, high, at = chances(asked.null)
        rates = {"lfsr": null + xp.minimum(low[0], high[0]), "lfdr": null + at[0]}
    if asked.above is not None or asked.below is not None:
        null, low, high, at = chances(asked.above, asked.below)
        error = low[0] * (asked.above is not None) + high[-1] * (asked.below is not None)
        if asked.above is not None and asked.below is not None:
            unequal = where(asked.spiked, at[0], xp.minimum(low[0], high[0]))
            outside = where(asked.above == asked.below, unequal, error - (1 - null))
            error = where(asked.above < asked.below, error, outside)
        rates["error_rate"] = null + error
    return columns | {name: xp.clip(rate, 0.0, 1.0) for name, rate in rates.items()}


_ROW = FromUnit(_row)


def _columns(
    predictive: Distribution, own: Distribution | None, data: Data, level: Any, asked: Question
) -> dict[str, Array]:
    """No rate is below that under `own`."""
    table = summarise(predictive, data, level, asked, summary=_ROW, search=True, fitted=True)
    if own is None:
        return table
    least = summarise(own, data, None, asked._replace(margin=None), summary=_ROW, fitted=True)
    return table | {name: xp.maximum(table[name], rate) for name, rate in least.items()}


def tabulated(*inputs: Any, lfdr: bool) -> dict[str, Array]:
    """`_columns`, with the rates of lists."""
    table, data = _columns(*inputs), inputs[2]
    if not lfdr:
        table.pop("lfdr", None)
    lists = {"lfsr": "svalue", "lfdr": "qvalue"}
    return table | {lists[name]: list_rates(table[name], data) for name in lists if name in table}


def selected(fdr: Array, *inputs: Any) -> Array:
    return list_rates(_columns(*inputs)["error_rate"], inputs[2], outside=math.inf) <= fdr
