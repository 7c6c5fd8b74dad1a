"""Fit 2,000 random problems at default settings, and recompute every certificate independently.

    python benchmarks/sweep.py                  # all of them
    python benchmarks/sweep.py 17 400-420       # some, by index
    python benchmarks/sweep.py --pairs poisson --each 5
    python benchmarks/sweep.py --executors      # the largest differences between NumPy and XLA

A problem depends only on the seed and its index. Indices run pair by pair, to share compiled
code. The exit status is 1 after any crash, NaN or false `converged`, or if under 99.5% of
the fits converge. Data that are refused as past the grid's limit count as not converged. At seed 0,
it is also 1 if a status or a log-likelihood differs from that in `sweep_baseline.csv`.
"""

import argparse
import csv
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import certificates as check
import jax
import jax.numpy as jnp
import numpy as np
from likelihoods import Units
from scipy import special

import ebjax as eb
from ebjax import families as fam
from ebjax._numerics import executor

TOL, REQUIRED_SHARE = 1e-8, 0.995
FAULTS = "crash", "NaN", "false converged", "changed"
BASELINE = list(
    csv.DictReader(Path(__file__).with_name("sweep_baseline.csv").read_text().splitlines())
)
OUTCOMES = "converged", "not converged", "refused", *FAULTS

# Ranges of N with their chances. Each range past 512 is compiled afresh.
TINY = {(2, 60): 1.0}
SMALL = {(2, 12): 0.25, (12, 512): 0.75}
ANY = {(2, 12): 0.22, (12, 512): 0.7, (513, 2048): 0.05, (8193, 30_000): 0.03}

# Effects in about one standard error, with 0 as the null.
SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "heavy tails": lambda rng, n: rng.standard_t(rng.choice([1, 2, 3]), n),
    "nearly all null": lambda rng, n: 4 * rng.normal(size=n) * (rng.random(n) < 0.03),
    "half null": lambda rng, n: 2 * rng.laplace(size=n) * (rng.random(n) < 0.5),
    "one point": lambda rng, n: np.zeros(n),
    "points": lambda rng, n: rng.choice(3 * rng.normal(size=rng.integers(2, 6)), n),
    "skewed": lambda rng, n: rng.lognormal(0, 1.2, n),
    "outliers": lambda rng, n: (
        rng.normal(size=n) * np.where(np.arange(n) < min(n // 2, 3), 10 ** rng.uniform(1, 5), 1)
    ),
}


def _laplace_errors(theta, x, scale):
    return -jnp.abs(x - theta) / scale - jnp.log(2 * scale)


def _normal_prior(params, _):
    return eb.dist.Normal(params["loc"], jnp.exp(params["log_scale"]))


class Pair(NamedTuple):
    model: str
    name: str
    family: Callable  # of the units and the null value of θ
    certify: Callable
    count: int
    sizes: dict = SMALL
    covariate: bool = False

    @property
    def title(self):
        return f"{self.model} {self.name}"


def _plain(model, family, certify, *rest, **options):
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    name = f"{family.__name__}({arguments})"
    linear = any(isinstance(value, eb.Linear) for value in options.values())
    pair = Pair(model, name, lambda *_: family(**options), certify, *rest)
    return pair._replace(covariate=linear)


def _at_null(model, family, certify, *rest):
    name = f"{family.__name__}(loc=null)"
    return Pair(model, name, lambda _, null: family(loc=null), certify, *rest)


def _on_ladder(model, family, *rest, free=False, **options):
    """With 15 given scales, since the default ones are compiled afresh for each number of them."""

    def make(units, null):
        estimates, errors = units.estimates()
        widest = 2 * np.abs(estimates - (np.median(estimates) if free else null)).max()
        scales = np.geomspace(errors.min() / 3, max(widest, errors.min()), 15)
        return family(loc=None if free else null, scales=scales, **options)

    given = [f"loc={None if free else 'null'}", "scales", *(f"{n}={v}" for n, v in options.items())]
    return Pair(model, f"{family.__name__}({', '.join(given)})", make, check.mixture, *rest)


def _on_quantiles(family, certify, count):
    def make(units, _):
        ends = np.linspace(units.observed.min(), units.observed.max(), 42)[1:-1]
        return family(np.sort(np.append(np.quantile(units.observed, np.linspace(0, 1, 60)), ends)))

    return Pair("custom", f"{family.__name__}(grid)", make, certify, count)


def _from_moments(units, _):
    start = {"loc": units.observed.mean(), "log_scale": np.log(units.observed.std())}
    return fam.Custom(_normal_prior, start)


PAIRS = [
    _plain("normal", fam.NPMLE, check.discrete, 200, ANY),
    _plain("normal", fam.Normal, check.normal, 100, ANY),
    _plain("normal", fam.Normal, check.normal, 40, reml=True),
    _plain("normal", fam.Normal, check.normal, 40, loc=eb.Linear()),
    _at_null("normal", fam.PointNormal, check.spiked, 80),
    _plain("normal", fam.PointNormal, check.spiked, 50, loc=None),
    _at_null("normal", fam.PointLaplace, check.spiked, 50),
    _plain("normal", fam.PointLaplace, check.spiked, 40, loc=None),
    _at_null("normal", fam.PointExponential, check.spiked, 40),
    _plain("normal", fam.PointExponential, check.spiked, 40, loc=None),
    _at_null("normal", fam.ScaleMixture, check.mixture, 12, TINY),
    _on_ladder("normal", fam.ScaleMixture, 88, null_weight=10),
    _on_ladder("normal", fam.ScaleMixture, 25, free=True),
    _at_null("normal", fam.Unimodal, check.mixture, 3, TINY),
    _on_ladder("normal", fam.Unimodal, 37),
    _on_ladder("normal", fam.Unimodal, 20, TINY, free=True),
    _plain("normal", fam.SmoothNPMLE, check.mixture, 50),
    _plain("normal", fam.LogSpline, check.log_spline, 50),
    Pair(
        "normal",
        "LocationScale(NPMLE())",
        lambda *_: fam.LocationScale(fam.NPMLE()),
        check.location_scale,
        30,
        covariate=True,
    ),
    Pair("normal", "Custom(normal)", _from_moments, check.normal, 25),
    _plain("poisson", fam.NPMLE, check.discrete, 110, ANY),
    _plain("poisson", fam.Gamma, check.conjugate, 100, ANY),
    _plain("poisson", fam.Gamma, check.conjugate, 30, mean=eb.Linear()),
    _plain("poisson", fam.LogSpline, check.log_spline, 35),
    _plain("binomial", fam.NPMLE, check.discrete, 100),
    _plain("binomial", fam.Beta, check.conjugate, 100),
    _plain("binomial", fam.LogSpline, check.log_spline, 35),
    _plain("variance", fam.NPMLE, check.discrete, 80),
    _plain("variance", fam.ScaledInvChi2, check.conjugate, 80),
    _plain("variance", fam.LogSpline, check.log_spline, 30),
    _plain("student", fam.NPMLE, check.discrete, 70),
    _plain("student", fam.LogSpline, check.log_spline, 20),
    _on_quantiles(fam.NPMLE, check.discrete, 60),
    _on_quantiles(fam.LogSpline, check.log_spline, 20),
    _plain("vector", fam.NPMLE, check.discrete, 30),
    _plain("vector", fam.MultivariateNormal, check.vector_normal, 40),
    # These need quadrature.
    _at_null("student", fam.PointNormal, check.spiked, 10, TINY),
    _on_ladder("student", fam.ScaleMixture, 8, TINY),
    _on_ladder("poisson", fam.Unimodal, 8, TINY),
    _plain("custom", fam.Normal, check.normal, 8, TINY),
]
PAIRS[0] = PAIRS[0]._replace(count=2000 - sum(pair.count for pair in PAIRS[1:]))
PAIR_OF = [pair for pair in PAIRS for _ in range(pair.count)]


class Problem(NamedTuple):
    units: Units
    weights: np.ndarray
    dose: np.ndarray | None  # a covariate
    family: fam.Family
    description: str

    def total(self, values):
        return self.weights @ np.where(self.weights > 0, values, 0.0)

    def data(self):
        model, observed, known, df = self.units
        options = {
            "weights": None if (self.weights == 1).all() else self.weights,
            "covariates": None if self.dose is None else {"dose": self.dose},
        }
        if model == "custom":
            return eb.CustomData(_laplace_errors, observed, known, **options)
        if model == "vector":
            return eb.MultivariateNormalData(observed, cov=known, **options)
        options |= {"df": df} if model == "student" else {}
        return getattr(eb, f"{model.title()}Data")(observed, known, **options)


def _draw_units(model, rng, effects, noise):
    """The units and the null value of θ, from effects and standard errors of about 1."""
    n, scale = len(noise), 10 ** rng.uniform(-8, 8) if rng.random() < 0.6 else 1.0
    # Rates saturate, since the exponential of a heavy tail overflows.
    natural, precision = 9 * np.tanh(effects / 27), noise**-2
    information = 10 ** (rng.uniform(-1, 2.5) if rng.random() < 0.75 else rng.uniform(3, 10))
    if model == "poisson":
        exposure = information / scale / noise
        counts = rng.poisson(scale * np.exp(natural) * exposure)
        return Units(model, counts.astype(float), exposure), scale
    if model == "binomial":
        centre = rng.choice([rng.normal(), rng.uniform(-14, 14)])
        trials = np.ceil(4 * information / noise)
        successes = rng.binomial(trials.astype(int), special.expit(centre + natural))
        return Units(model, successes.astype(float), trials), special.expit(centre)
    if model == "variance":
        df = np.clip(np.ceil(information**0.6 * precision**0.5), 1, 1e8)
        return Units(model, scale * np.exp(natural) * rng.chisquare(df) / df, df), scale
    null = scale * rng.choice([-1, 1]) * 10 ** rng.uniform(0, 6) if rng.random() < 0.3 else 0.0
    if model == "vector":
        size = 2  # Each dimension is compiled afresh.
        axes = scale * 10 ** rng.uniform(-2, 2, size)
        theta = np.stack([effects, rng.permutation(effects)], axis=1) @ rng.normal(size=(2, size))
        factor = noise[:, None, None] * (
            np.eye(size) + np.tril(rng.normal(size=(n, size, size)), -1)
        )
        x = theta + (factor @ rng.normal(size=(n, size, 1)))[..., 0]
        factor *= axes[:, None]
        return Units(model, null + axes * x, factor @ factor.swapaxes(1, 2)), null
    df = rng.choice([1.0, 2.5, 4.0, 10.0, 30.0]) if model == "student" else np.inf
    draw = {"normal": rng.normal, "custom": rng.laplace}.get(model)
    errors = draw(size=n) if draw else rng.standard_t(df, n)
    return Units(model, null + scale * (effects + noise * errors), scale * noise, df), null


def _draw_weights(rng, n):
    kind = rng.choice(["none", "whole", "wide"], p=[0.7, 0.18, 0.12])
    if kind == "none":
        return kind, np.ones(n)
    weights = rng.geometric(0.2, n) if kind == "whole" else np.round(10 ** rng.uniform(0, 6, n))
    return kind, weights * ((rng.random(n) > 0.1) | (np.arange(n) >= n - 2)).astype(float)


def problem(index, seed=0):
    pair, rng = PAIR_OF[index], np.random.default_rng([seed, index])
    sizes = list(pair.sizes)[rng.choice(len(pair.sizes), p=list(pair.sizes.values()))]
    n, shape = round(np.exp(rng.uniform(*np.log(sizes)))), rng.choice(list(SHAPES))
    effects = SHAPES[shape](rng, n) * 10 ** rng.uniform(-1, 1.3)
    decades = rng.choice([0, 0.5, 1, 2, 4])
    noise = 10 ** (decades * rng.uniform(-0.5, 0.5, n))
    dose = rng.normal(size=n) if pair.covariate else None
    effects = effects if dose is None else effects + rng.normal() * dose
    units, null = _draw_units(pair.model, rng, effects, noise)
    kind, weights = _draw_weights(rng, n)
    description = (
        f"{pair.title}, N={n}, {shape}, noise over {decades:g} decades, "
        f"largest value {np.abs(units.observed).max():.1e}, weights {kind}"
    )
    return Problem(units, weights, dose, pair.family(units, null), description)


def _rounding(case, marginals):
    """In the recomputed total: that of the log marginals, and of θ beside a standard error."""
    estimates, errors = case.units.estimates()
    resolution = np.spacing(np.abs(estimates)) / errors
    return case.total(
        1e-13 * np.abs(marginals) + resolution.reshape(len(marginals), -1).sum(axis=1)
    )


def verdict(case, fit, certify):
    """Why the fit's claim to have converged is false, or an empty string."""
    with np.errstate(all="ignore"):
        marginals, gain = certify(case, fit)
        allowed = TOL * case.weights.sum() + _rounding(case, marginals)
        error = fit.log_likelihood - case.total(marginals)
    if abs(error) <= allowed and gain <= allowed:
        return ""
    return f"log-likelihood off by {error:.2g}, {gain:.2g} to gain, {allowed:.2g} allowed"


def maximum(case, fit):
    """The log-likelihood that was maximised. `LocationScale` holds its first stage's parameters,
    which rounding moves along a flat ridge, so only that stage's maximum can be reproduced."""
    if isinstance(case.family, fam.LocationScale):
        fit = eb.fit(case.data(), fam.Normal(case.family.loc, case.family.scale))
    return float(fit.log_likelihood)


def change(index, case, fit, found):
    """How the fit differs from the baseline, or an empty string. A stalled fit may go further."""
    status, total = BASELINE[index]["status"], float(BASELINE[index]["log_likelihood"])
    same = fit.status.name == status or (status == "STALLED" and fit.converged)
    difference = total - found if status == "STALLED" else abs(total - found)
    if same and difference <= 2 * TOL * case.weights.sum() + 1e-12 * abs(total):
        return ""
    return f"{fit.status.name} at {found!r}, from {status} at {total!r}"


def outcome(index, seed=0, *, intervals=True):
    """One of `OUTCOMES`, and a remark."""
    case = problem(index, seed)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", eb.FitWarning)
            data = case.data()
            fit = eb.fit(data, case.family)
            post, found = fit.posterior(data), maximum(case, fit)
            results = {"log_likelihood": fit.log_likelihood, "mean": post.mean(), "sd": post.sd()}
            results["prior"] = np.concatenate([np.ravel(a) for a in jax.tree.leaves(fit.prior)])
            if intervals and case.units.model != "vector":
                results["interval"] = fit.interval(data)
    except Exception as error:
        if isinstance(error, ValueError) and "no grid within the limit" in str(error):
            return "refused", ""
        return "crash", "".join(traceback.format_exception(error, limit=-2))
    if undefined := [name for name, values in results.items() if np.isnan(values).any()]:
        return "NaN", ", ".join(undefined)
    if seed == 0 and (remark := change(index, case, fit, found)):
        return "changed", remark
    if not fit.converged:
        return "not converged", f"{fit.status!r}, gap {fit.gap / fit.units:.2g} a unit"
    remark = verdict(case, fit, PAIR_OF[index].certify)
    return "false converged" if remark else "converged", remark


def sweep(indices, seed=0):
    """Counts of the outcomes. Prints a line for each pair and for each fit that failed."""
    counts = Counter()
    for name, group in groupby(indices, lambda index: PAIR_OF[index].title):
        own, start = Counter(), time.process_time()
        for index in group:
            result, remark = outcome(index, seed)
            own[result] += 1
            if result != "converged":
                print(f"  {index}: {result}: {problem(index, seed).description}. {remark}")
        seconds, counts = time.process_time() - start, counts + own
        print(f"{name}: {own['converged']} of {own.total()}, {seconds:.0f} s", flush=True)
    return counts


def executors(indices, seed=0):
    """Whether NumPy and XLA agree to 1e-10, in log-likelihood and in posteriors under one prior."""
    usual, agree = executor.MOST_ROWS, True
    warnings.simplefilter("ignore", eb.FitWarning)
    for name, group in groupby(indices, lambda index: PAIR_OF[index].title):
        worst = np.zeros(2)
        for index in group:
            case, fits, totals, moments = problem(index, seed), [], [], []
            data = case.data()
            for executor.MOST_ROWS in usual, 0:
                fits.append(eb.fit(data, case.family))
                post = fits[0].posterior(data)
                moments.append(np.array([post.mean(), post.sd()]))
                totals.append(maximum(case, fits[-1]))
            executor.MOST_ROWS = usual
            size = np.abs(moments[0]).sum(axis=0)
            with np.errstate(invalid="ignore"):
                apart = np.nan_to_num(np.abs(moments[0] - moments[1]) / size).max()
            found = np.ptp(totals) / max(abs(totals[0]), fits[0].units), apart
            if max(found) > 1e-10:
                agree = False
                print(f"  {index}: {found[0]:.1e} {found[1]:.1e} {fits[0].status.name}")
            worst = np.maximum(worst, found)
        print(f"{name}: log-likelihood {worst[0]:.0e}, means and sds {worst[1]:.0e}", flush=True)
    return agree


def chosen(pattern="", each=None):
    """The indices of the first `each` problems of the pairs whose names hold `pattern`."""
    starts = np.cumsum([0, *(pair.count for pair in PAIRS)]).tolist()
    return [
        index
        for pair, start in zip(PAIRS, starts, strict=False)
        if pattern in pair.title
        for index in range(start, start + pair.count)[:each]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("indices", nargs="*", help="numbers, or ranges such as 400-420")
    parser.add_argument("--pairs", default="", help="only the pairs whose names hold this")
    parser.add_argument("--each", type=int, help="at most this many problems of each pair")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--executors", action="store_true", help="compare NumPy with XLA instead")
    args = parser.parse_args()
    ranges = [[int(end) for end in text.split("-")] for text in args.indices]
    indices = [index for ends in ranges for index in range(ends[0], ends[-1] + 1)]
    indices = indices or chosen(args.pairs, args.each)
    if args.executors:
        return int(not executors(indices, args.seed))
    counts = sweep(indices, args.seed)
    print(", ".join(f"{counts[name]} {name}" for name in OUTCOMES), f"of {counts.total()}")
    too_few = counts["converged"] < REQUIRED_SHARE * counts.total()
    return int(too_few or any(counts[name] for name in FAULTS))


if __name__ == "__main__":
    sys.exit(main())
