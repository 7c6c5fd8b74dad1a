"""Classical empirical Bayes rules, for use and for comparison."""

from typing import Any, NamedTuple

import jax
import numpy as np

from ._numerics.arrays import Check, as_array, passes
from ._numerics.backend import is_eager, where, xp
from ._numerics.derivatives import with_slope
from ._numerics.executor import portable
from ._numerics.labels import shared_labels
from ._numerics.precision import in_float64
from ._numerics.pytree import Array, Tree
from ._numerics.staging import bincount, fetch
from ._special.incomplete import student_tails
from .bayes.checked import check_pair, summarise
from .bayes.mapping import FromMarginal
from .data import Data, NormalData, PoissonData, VarianceData
from .dist import Distribution, ScaledInvChi2
from .families import ScaledInvChi2 as ScaledInvChi2Family
from .fitting import fit


def james_stein(x: Any, se: Any = 1.0, loc: Any = 0.0, positive_part: bool = True) -> Array:
    """Shrink `x` toward `loc` by the factor 1 − (N − 2) / Σ ((x − loc) / se)².

    With `loc=None` it shrinks toward the precision-weighted mean, and N − 3 replaces N − 2. With
    too few units for that to be positive, it returns `x`. `positive_part` keeps the factor from
    going below 0. Unequal standard errors share one factor; `families.Normal` gives each its own.

    >>> import ebjax as eb
    >>> eb.james_stein([-2, -1, 0, 1, 4], loc=None).round(3)
    array([-1.774, -0.868,  0.038,  0.943,  3.66 ])
    """
    data = NormalData(x, se)
    if loc is not None:
        shared_labels({"x": data, "loc": loc})
        loc = as_array("loc", loc, boolean=False)
        if loc.shape not in ((), (len(data),)):
            raise ValueError(f"loc has shape {loc.shape}; it needs (), ({len(data)},) or None")
    return in_float64(_james_stein, data, loc, like=data, positive_part=bool(positive_part))


def _james_stein(data: NormalData, loc: Array | None, *, positive_part: bool) -> Array:
    rows, loc = fetch((data._rows(), loc))
    x, se = rows.columns
    checks = [Check((se == 0) | (se == xp.inf), "se", "is 0 or infinite")]
    checks += [] if loc is None else [Check(~xp.isfinite(loc), "loc", "is not finite")]
    valid = passes(checks, "row") & ~data._invalid(rows, fitting=False).any()
    count = len(x) - 2 - (loc is None)
    if count <= 0:
        return xp.where(valid, x, xp.nan)
    if loc is None:
        precision = (se.min() / se) ** 2
        loc = x[0] + precision @ (x - x[0]) / precision.sum()
    squares = (((x - loc) / se) ** 2).sum()
    collapsed = squares <= (count if positive_part else 0)
    factor = xp.where(collapsed, 0.0, 1 - count / xp.where(collapsed, 1.0, squares))
    return xp.where(valid, loc + factor * (x - loc), xp.nan)


def robbins(counts: Any, weights: Any = None) -> Array:
    """Robbins' estimate (k + 1) · n(k + 1) / n(k) of each Poisson mean, with no prior fitted.

    n(k) is the total of `weights`, which are frequencies, over rows with count k. The estimate is
    noisy where n is small, 0 where n(k + 1) is 0, and NaN for a weightless row whose n(k) is 0.

    >>> import ebjax as eb
    >>> eb.robbins([0, 1, 2], weights=[10, 4, 1])
    array([0.4, 0.5, 0. ])
    """
    data = PoissonData(counts, weights=weights)
    return in_float64(_robbins, data, like=data)


def _robbins(data: PoissonData) -> Array:
    rows = fetch(data._rows())
    counts, weights = rows.columns[0], rows.weights
    if is_eager() and counts.max(initial=0) < len(counts):
        places, following = counts.astype(int), counts.astype(int) + 1
    else:
        ordered = xp.sort(counts)
        places, following = (xp.searchsorted(ordered, counts + step) for step in (0, 1))
        found = xp.append(ordered, -1.0)[following] == counts + 1
        following = xp.where(found, following, len(counts))
    totals = bincount(places, weights, len(counts) + 1)
    estimates = (counts + 1) * totals[following] / totals[places]
    return xp.where(data._invalid(rows, fitting=False).any(), xp.nan, estimates)


def tweedie(prior: Distribution, data: Data) -> Array:
    """Posterior means from the marginal density m alone.

    For `NormalData` this is Tweedie's formula x + se² · d log m / dx, by autodiff. For
    `PoissonData` it is the ratio (k + 1) · m(k + 1) / (exposure · m(k)). Both equal
    `posterior(prior, data).mean()`.

    >>> import ebjax as eb
    >>> eb.tweedie(eb.dist.Normal(0, 1), eb.NormalData([1.0, 3.0]))
    array([0.5, 1.5])
    """
    check_pair(prior, data)
    if not data._is(NormalData, PoissonData):
        raise ValueError(f"data must be NormalData or PoissonData, not {type(data).__name__}")
    return in_float64(_tweedie, prior, data, like=data)


def _tweedie(prior: Distribution, data: Data) -> Array:
    return summarise(prior, data, None, None, summary=FromMarginal(_mean_from_marginal))


def _mean_from_marginal(log_marginal: Any, model: Data, first: Array, second: Array) -> Array:
    if isinstance(model, NormalData):
        return first + second * (second * with_slope(lambda x: log_marginal(x, second), first)[1])
    ratio = xp.exp(log_marginal(first + 1, second) - log_marginal(first, second))
    return (first + 1) * ratio / second


def moderated_variance(data: VarianceData, prior: ScaledInvChi2 | None = None) -> Array:
    """limma's moderated variances (df · s2 + df₀ · s₀²) / (df + df₀), which are 1 / E[1/θ | s2].

    By default the prior is fitted to `data` by maximum likelihood.

    >>> import ebjax as eb
    >>> eb.moderated_variance(eb.VarianceData([0, 4], df=4), eb.dist.ScaledInvChi2(4, 2))
    array([1., 3.])
    """
    return in_float64(_moderated, _variance_prior(data, prior), data, like=data)[0]


class ModeratedT(NamedTuple):
    t: Array
    df: Array
    p_value: Array  # two-sided
    se: Array  # with `df`, ready for `StudentData`


def moderated_t(
    effects: Any, data: VarianceData, prior: ScaledInvChi2 | None = None, *, unscaled_se: Any = 1.0
) -> ModeratedT:
    """limma's moderated t-statistics, for effects whose standard error is `unscaled_se` · √θ.

    For a difference of two group means, `unscaled_se` is √(1/n₁ + 1/n₂). By default the prior is
    fitted to `data` by maximum likelihood, and `df` is then at most the total of all the rows' own.

    >>> import ebjax as eb
    >>> found = eb.moderated_t([3, 4], eb.VarianceData([1, 7], df=4), eb.dist.ScaledInvChi2(4, 1))
    >>> found.t, found.df
    (array([3., 2.]), array([8., 8.]))
    """
    fitted, prior = prior is None, _variance_prior(data, prior)
    given = {"effects": effects, "unscaled_se": unscaled_se}
    shared_labels({"data": data} | given)
    arrays = {name: as_array(name, value, boolean=False) for name, value in given.items()}
    for name, array in arrays.items():
        if array.shape not in ((), (len(data),)):
            raise ValueError(f"{name} has shape {array.shape}; it needs () or ({len(data)},)")
    return in_float64(
        _moderated_t, prior, data, *arrays.values(), like=(data, arrays), fitted=fitted
    )


def _variance_prior(data: Any, prior: Any) -> ScaledInvChi2:
    if not (isinstance(data, VarianceData) and data._is(VarianceData)):
        raise ValueError(f"data must be VarianceData(s2, df), not {type(data).__name__}")
    if prior is None:  # A constant sample has no density under any prior, and is still moderated.
        s2 = data.s2 if isinstance(data.s2, jax.Array) else np.asarray(data.s2)
        prior = fit(data._replace(_kept=s2 != 0), ScaledInvChi2Family()).prior
    if not isinstance(prior, ScaledInvChi2):
        raise ValueError(f"prior must be a dist.ScaledInvChi2, not {type(prior).__name__}")
    check_pair(prior, data)
    return prior


@portable
def _scale_and_df(law: Any, _: None, __: None) -> tuple[Array, Array]:
    posterior = law._published()
    return posterior.scale, posterior.df


def _moderated(prior: ScaledInvChi2, data: VarianceData) -> tuple[Array, Array]:
    return summarise(prior, data, None, None, summary=_scale_and_df)


@portable
def _test(law: Any, own: Tree, _: None) -> ModeratedT:
    variance, df = _scale_and_df(law, None, None)
    df = where(df > own[2], own[2], df)
    se = own[1] * xp.sqrt(variance)
    t = own[0] / se
    return ModeratedT(t, df, 2 * student_tails(xp.abs(t), df)[1], se)


def _moderated_t(
    prior: ScaledInvChi2, data: VarianceData, effects: Array, unscaled_se: Array, *, fitted: bool
) -> ModeratedT:
    effects, unscaled_se, rows = fetch((effects, unscaled_se, data._rows()))
    usable = (unscaled_se > 0) & (unscaled_se < xp.inf)
    bad, omitted = ~xp.isfinite(effects), xp.asarray(False)
    if data.missing == "omit":
        bad, omitted = xp.isinf(effects), xp.isnan(effects + unscaled_se + sum(rows.columns))
    checks = (
        Check(bad, "effects", "is not finite"),
        Check(~usable & ~omitted, "unscaled_se", "is not a finite number > 0"),
    )
    passes(checks, "row")
    most = xp.asarray(xp.inf)
    if fitted:  # An estimated prior holds no more degrees of freedom than the rows behind it.
        df = xp.where(data._observed(*rows.columns), rows.columns[1], 0.0)
        most = xp.maximum(xp.where(rows.weights > 0, rows.weights, 0.0) @ df, df)
    own = effects, xp.where(usable, unscaled_se, xp.nan), most
    return summarise(prior, data, own, None, summary=_test, width=32)
