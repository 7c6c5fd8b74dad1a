"""Simulated units with known θ, under five shapes of prior and three sampling models."""

from typing import NamedTuple

import numpy as np
from scipy import special, stats

import ebjax as eb

# Each gives effects u in about one standard error, with 0 as the null.
SHAPES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "nearly degenerate": lambda rng, n: 0.1 * rng.normal(size=n),
    "two-point": lambda rng, n: 2.5 * (rng.random(n) < 0.3),
    "t, 3 df": lambda rng, n: 0.8 * rng.standard_t(3, n),
    "90% null": lambda rng, n: 3 * rng.normal(size=n) * (rng.random(n) < 0.1),
    "pure noise": lambda rng, n: np.zeros(n),
}


class Model(NamedTuple):
    theta: object  # from u
    draw: object  # data from (rng, θ, relative precision)
    conjugate: object
    likelihood: object  # of (data, a row of θ)
    unshrunk: object  # the ends of a unit's own 95% interval


def _normal(rng, theta, precision):
    se = precision**-0.5
    return eb.NormalData(rng.normal(theta, se), se)


def _poisson(rng, theta, precision):
    return eb.PoissonData(rng.poisson(theta * 8 * precision), 8 * precision)


def _binomial(rng, theta, precision):
    trials = np.ceil(30 * precision)
    return eb.BinomialData(rng.binomial(trials.astype(int), theta), trials)


ENDS = np.array([[0.025], [0.975]])
MODELS = {
    "normal": Model(
        lambda u: u,
        _normal,
        eb.families.Normal(),
        lambda d, t: stats.norm.logpdf(d.x[:, None], t, d.se[:, None]),
        lambda d: stats.norm.ppf(ENDS, d.x, d.se),
    ),
    # Rates saturate, since the exponential of a t has no mean.
    "Poisson": Model(
        lambda u: np.exp(4 * np.tanh(0.35 * u / 4)),
        _poisson,
        eb.families.Gamma(),
        lambda d, t: special.xlogy(d.counts[:, None], t) - d.exposure[:, None] * t,
        lambda d: stats.gamma.ppf(ENDS, d.counts + 0.5) / d.exposure,
    ),
    "binomial": Model(
        lambda u: special.expit(0.4 * u - 1),
        _binomial,
        eb.families.Beta(),
        lambda d, t: stats.binom.logpmf(d.successes[:, None], d.trials[:, None], t),
        lambda d: stats.beta.ppf(ENDS, d.successes + 0.5, d.trials - d.successes + 0.5),
    ),
}


def simulate(rng, shape, model, units, scale=1.0):
    """θ and its data. Standard errors are log-normal with sd 0.3."""
    theta = MODELS[model].theta(scale * SHAPES[shape](rng, units))
    return theta, MODELS[model].draw(rng, theta, np.exp(0.6 * rng.normal(size=units)))


def oracle_weights(shape, model, data, scale=1.0):
    """Values of θ that stand for the true prior, and each unit's posterior on them."""
    draws = np.sort(scale * SHAPES[shape](np.random.default_rng(0), 400_000))
    cuts = np.unique((len(draws) * special.expit(np.linspace(-12, 12, 400))).astype(int))
    atoms = MODELS[model].theta(draws[(cuts[1:] + cuts[:-1]) // 2])
    logs = MODELS[model].likelihood(data, atoms) + np.log(np.diff(cuts))
    return atoms, special.softmax(logs, axis=1)
