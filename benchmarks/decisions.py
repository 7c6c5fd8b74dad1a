"""Coverage of intervals, errors of selections, and the cost of summaries and ranks."""

import itertools
import warnings
from functools import partial

import numpy as np
from problems import best_time
from running import run_parts
from scipy import special, stats
from simulations import MODELS, SHAPES, oracle_weights, simulate

import ebjax as eb

PRIORS = list(SHAPES)[:5]
RUNS = {20: 150, 200: 25, 10_000: 2}


def families(model):
    return MODELS[model].conjugate, eb.families.NPMLE()


def score(ends, theta):
    return np.mean((ends[0] <= theta) & (theta <= ends[1])), np.mean(ends[1] - ends[0])


def coverage(options):
    """Percent covered by fit.interval (by post.interval), and length over the unshrunk length."""
    rng = np.random.default_rng(options.seed)
    print("| Data | Prior | Conjugate: 20 | 200 | 1e4 | Length | NPMLE: 20 | 200 | 1e4 | Length |")
    for model, shape in itertools.product(MODELS, PRIORS):
        cells = [], []
        for units, runs in RUNS.items():
            scores = []
            for _ in range(runs):
                theta, data = simulate(rng, shape, model, units, options.scale)
                raw = score(MODELS[model].unshrunk(data), theta)[1]
                for family in families(model):
                    fit = eb.fit(data, family)
                    covered, length = score(fit.interval(data), theta)
                    plug_in = score(fit.posterior(data).interval(), theta)[0]
                    scores.append([100 * covered, 100 * plug_in, length / raw])
            for row, mean in zip(cells, np.reshape(scores, (-1, 2, 3)).mean(axis=0), strict=True):
                row += [f"{mean[0]:.1f} ({mean[1]:.0f})", *[f"{mean[2]:.2f}"] * (units == 10_000)]
        print("|", " | ".join([model, shape, *cells[0], *cells[1]]), "|", flush=True)


def oracle_list(chances, fdr=0.1):
    order, chosen = np.argsort(chances), np.zeros(len(chances), bool)
    chosen[order] = np.cumsum(chances[order]) / np.arange(1, len(order) + 1) <= fdr
    return chosen


def selection(options):
    """At N = 10,000 and a rate of 10%: percent errors, and true effects found over the oracle's."""
    rng = np.random.default_rng(options.seed)
    print("| Data | Prior | Above the null | Above one error more | s-value |")
    for model, shape in itertools.product(MODELS, SHAPES):
        null, beyond = MODELS[model].theta(np.array([0.0, 1.0]))
        results = []
        for run in range(options.runs):
            theta, data = simulate(rng, shape, model, 10_000, options.scale)
            atoms, weights = oracle_weights(shape, model, data, options.scale)
            fit = eb.fit(data, families(model)[run % 2])
            table, below = fit.summary(data, null=null), weights @ (atoms <= null)
            above = weights @ (atoms >= null)
            lists = [
                (
                    fit.select(data, above=t),
                    theta > t,
                    oracle_list(weights @ (atoms <= t)),
                    theta > t,
                )
                for t in (null, beyond)
            ]
            signs = [
                np.where(up, theta > null, theta < null)
                for up in (table["mean"] > null, below < above)
            ]
            lists.append(
                (table["svalue"] <= 0.1, signs[0], oracle_list(np.minimum(below, above)), signs[1])
            )
            results.append(
                [
                    [
                        (ours & ~right).sum() / max(ours.sum(), 1),
                        (ours & right).sum(),
                        (best & true).sum(),
                        ours.any(),
                    ]
                    for ours, right, best, true in lists
                ]
            )
        cells = [
            f"{100 * errors:.1f}, {found / oracle:.2f}"
            if oracle >= 100
            else f"{100 * errors:.1f}, any in {some:.0%}"
            for errors, found, oracle, some in np.mean(results, axis=0)
        ]
        print("|", " | ".join([model, shape, *cells]), "|", flush=True)


def plug_in(options):
    """Percent errors at a stated 10%, straight from the posterior and then from the fit."""
    rng, F = np.random.default_rng(options.seed), eb.families
    print("| Family | Null share | Effects' sd | N | Claim | Posterior | Fit |")
    for family, share, sd, units, above in [
        (F.NPMLE(), 0.9, 3, 10_000, 0),
        (F.NPMLE(), 0.6, 2, 200_000, 1),
        (F.Normal(), 0.9, 3, 10_000, 0),
        (F.ScaleMixture(loc=0), 0.9, 3, 10_000, None),
        (F.ScaleMixture(loc=0), 0.5, 1.5, 2000, None),
        (F.PointLaplace(loc=0), 0.5, 1.5, 2000, None),
    ]:
        errors = []
        for _ in range(options.runs if units < 10**5 else 3):
            theta = sd * rng.normal(size=units) * (rng.random(units) > share)
            data = eb.NormalData(rng.normal(theta))
            fit = eb.fit(data, family)
            post, wrong = fit.posterior(data), theta == 0 if above is None else theta <= above
            if above is None:
                lists = post.qvalue() <= 0.1, fit.summary(data)["qvalue"] <= 0.1
            else:
                lists = oracle_list(post.cdf(above)), fit.select(data, above=above)
            errors.append([(chosen & wrong).sum() / max(chosen.sum(), 1) for chosen in lists])
        claim = "θ ≠ 0" if above is None else f"θ > {above}"
        cells = [f"{100 * rate:.1f}" for rate in np.mean(errors, axis=0)]
        print(f"| {fit.family} | {share} | {sd} | {units:,} | {claim} |", " | ".join(cells), "|")


def integrated(data, rng):
    """A normal prior whose mean and sd have flat priors, by draws."""
    scales = np.linspace(0, 2 * data.x.std() + 1, 200)[:, None]
    weights = 1 / (data.se**2 + scales**2)
    total = weights.sum(axis=1)
    means = weights @ data.x / total
    logs = (np.log(weights) - weights * (data.x - means[:, None]) ** 2).sum(axis=1) - np.log(total)
    drawn = rng.choice(200, 1000, p=special.softmax(logs / 2))
    mean, kept = (
        rng.normal(means[drawn], total[drawn] ** -0.5)[:, None],
        (scales**2 * weights)[drawn],
    )
    return np.quantile(
        rng.normal(mean + kept * (data.x - mean), kept**0.5 * data.se), [0.025, 0.975], axis=0
    )


def robust(data, _):
    """Armstrong, Kolesár and Plagborg-Møller's, from the second moment, with their truncation."""
    mean, size = data.x.mean(), len(data)
    least = 2 * (data.se**4).sum() / (size * (data.se**2).sum())
    variance = max(np.mean((data.x - mean) ** 2 - data.se**2), least)
    kept, bias = variance / (variance + data.se**2), data.se**2 / variance
    low, high, worst = 0 * bias, 5 * np.sqrt(1 + bias), bias * np.geomspace(1, 1e3, 60)[:, None]
    for _ in range(20):
        z = (low + high) / 2
        missed = stats.norm.sf(z - worst**0.5) + stats.norm.sf(z + worst**0.5)
        short = (bias / worst * missed + (1 - bias / worst) * 2 * stats.norm.sf(z)).max(
            axis=0
        ) > 0.05
        low, high = np.where(short, z, low), np.where(short, high, z)
    return mean + kept * (data.x - mean + np.array([[-1], [1]]) * high * data.se)


def bootstrap(data, rng):
    """Posteriors pooled over 10 smooth NPMLEs, each fitted to data drawn from the first."""
    family = eb.families.SmoothNPMLE(np.linspace(data.x.min(), data.x.max(), 64))
    fit = eb.fit(data, family, tol=1e-4)
    bumps, weights = fit.prior.components, []
    for _ in range(10):
        theta = rng.normal(rng.choice(bumps.loc, len(data), p=fit.prior.weights), bumps.scale)
        weights.append(
            eb.fit(
                eb.NormalData(rng.normal(theta, data.se), data.se), family, tol=1e-4
            ).prior.weights
        )
    return eb.posterior(eb.dist.Mixture(np.mean(weights, axis=0), bumps), data).interval()


def candidates(options):
    """Other intervals, on normal data: the lowest coverage over the priors, and the mean length."""
    methods = {
        "fit.interval, Normal": lambda data, _: eb.fit(data, eb.families.Normal()).interval(data),
        "fit.interval, NPMLE": lambda data, _: eb.fit(data).interval(data),
        "Integrated hyperparameters": integrated,
        "Robust": robust,
        "Smoothed bootstrap": bootstrap,
    }
    print("| Method | N = 20 | 200 | 10,000 |")
    for name, method in methods.items():
        rng, cells = np.random.default_rng(options.seed), []
        for units, runs in (20, 30), (200, 5), (10_000, 1):
            scores = []
            for shape, scale, _ in itertools.product(PRIORS, (0.5, 1.0), range(runs)):
                theta, data = simulate(rng, shape, "normal", units, scale)
                covered, length = score(method(data, rng), theta)
                scores.append([covered, length / 3.92 / data.se.mean()])
            covered, length = np.reshape(scores, (-1, runs, 2)).mean(axis=1).T
            cells.append(f"{100 * covered.min():.1f}, {length.mean():.2f}")
        print("|", " | ".join([name, *cells]), "|", flush=True)


def speed(options):
    """At N = 1e6, warm: seconds, and the ratio to the fit with its posterior means."""
    rng = np.random.default_rng(options.seed)
    print("| Data | Family | Fit and means | summary | expected_ranks | top_probability |")
    for model in MODELS:
        data = simulate(rng, "t, 3 df", model, 10**6)[1]
        for family in families(model):
            fit = eb.fit(data, family)

            def summary(fit=fit, data=data):
                fit._source.priors.clear()  # Each call learns its cautious prior afresh.
                return fit.summary(data)

            base = best_time(lambda d=data, f=family: eb.fit(d, f).posterior(d).mean())[0]
            ranks = [
                partial(eb.expected_ranks, fit.prior, data),
                partial(eb.top_probability, fit.prior, data, 1000),
            ]
            times = map(best_time, (summary, *ranks))
            cells = [f"{seconds:.2f} ({seconds / base:.1f})" for seconds, _ in times]
            print("|", " | ".join([model, fit.family, f"{base:.2f}", *cells]), "|", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", eb.FitWarning)
    run_parts(__doc__, [coverage, selection, plug_in, speed], [candidates], scale=1.0, runs=20)
