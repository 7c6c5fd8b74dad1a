"""Simulated units with known θ, and their posteriors under the true prior."""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

import ebjax as eb


def mixed(share, slab, rest=lambda rng, n: 0.0):
    return lambda rng, n: np.where(rng.random(n) < share, slab(rng, n), rest(rng, n))


def normal(mean, sd):
    return lambda rng, n: rng.normal(mean, sd, n)


# Each gives effects u in about one standard error, with 0 as the null. The adaptive prior's
# constants were chosen on `TUNING`, with seeds under 1000. `HELD_OUT` was fixed before that, and
# serves only to report, with seeds from 1000.
TUNING = {
    "smooth: normal": normal(0, 1),
    "smooth: shifted": normal(1, 0.5),
    "smooth: wide": normal(1, 5),
    "smooth: t(3)": lambda rng, n: 0.8 * rng.standard_t(3, n),
    "smooth: gamma": lambda rng, n: rng.gamma(2, 1, n) - 1.5,
    "other: uniform": lambda rng, n: rng.uniform(-3, 3, n),
    "other: narrow": normal(0, 0.15),
    "other: two points": mixed(0.3, normal(2.5, 0)),
    "sparse: 10%": mixed(0.1, normal(0, 3)),
    "sparse: 50%": mixed(0.5, normal(0, 2)),
    "sparse: none": normal(0, 0),
}
HELD_OUT = {
    "smooth: sd 0.7": normal(0, 0.7),
    "smooth: sd 2": normal(0.5, 2),
    "smooth: Laplace": lambda rng, n: rng.laplace(0, 1.2, n),
    "smooth: log-normal": lambda rng, n: rng.lognormal(0.3, 0.6, n) - 1,
    "smooth: two bumps": mixed(0.4, normal(2, 0.8), normal(-1.5, 0.8)),
    "other: three points": lambda rng, n: rng.choice([-2.0, 0.5, 3.5], n, p=[0.2, 0.5, 0.3]),
    "other: narrow bulk": mixed(0.05, normal(0, 3), normal(0, 0.15)),
    "sparse: 5% Laplace": mixed(0.05, lambda rng, n: rng.laplace(0, 3, n)),
    "sparse: 20% positive": mixed(0.2, normal(3, 1)),
    "sparse: 30% t(4)": mixed(0.3, lambda rng, n: 2 * rng.standard_t(4, n)),
}
SHAPES = TUNING | HELD_OUT


class Model(NamedTuple):
    theta: object  # from u
    draw: object  # data from (rng, θ, relative precision)
    conjugate: object
    likelihood: object  # of (data, a row of θ)
    raw: object  # each unit's own estimate


def _normal(rng, theta, precision):
    se = precision**-0.5
    return eb.NormalData(rng.normal(theta, se), se)


def _poisson(rng, theta, precision):
    return eb.PoissonData(rng.poisson(theta * 8 * precision), 8 * precision)


def _binomial(rng, theta, precision):
    trials = np.ceil(30 * precision)
    return eb.BinomialData(rng.binomial(trials.astype(int), theta), trials)


MODELS = {
    "normal": Model(
        lambda u: u,
        _normal,
        eb.families.Normal(),
        lambda d, t: -(((d.x[:, None] - t) / d.se[:, None]) ** 2) / 2,
        lambda d: d.x,
    ),
    # Rates saturate, since the exponential of a t has no mean.
    "Poisson": Model(
        lambda u: np.exp(4 * np.tanh(0.35 * u / 4)),
        _poisson,
        eb.families.Gamma(),
        lambda d, t: special.xlogy(d.counts[:, None], t) - d.exposure[:, None] * t,
        lambda d: d.counts / d.exposure,
    ),
    "binomial": Model(
        lambda u: special.expit(np.clip(0.4 * u - 1, -30, 30)),
        _binomial,
        eb.families.Beta(),
        lambda d, t: d.successes[:, None] * special.logit(t) + d.trials[:, None] * np.log1p(-t),
        lambda d: d.successes / d.trials,
    ),
}
MODELS["equal se"] = MODELS["normal"]._replace(draw=lambda rng, t, p: _normal(rng, t, p**0))


def simulate(rng, shape, model, units):
    """θ and its data. Standard errors are log-normal with sd 0.5."""
    theta = MODELS[model].theta(SHAPES[shape](rng, units))
    return theta, MODELS[model].draw(rng, theta, np.exp(rng.normal(size=units)))


@cache
def _quantiles(shape):
    draws = np.sort(SHAPES[shape](np.random.default_rng(0), 2_000_000))
    cuts = np.unique((len(draws) * special.expit(np.linspace(-12, 12, 1000))).astype(int))
    return draws[(cuts[1:] + cuts[:-1]) // 2], np.diff(cuts)


def oracle_weights(shape, model, data):
    """Values of θ that stand for the true prior, and each unit's posterior on them."""
    effects, counts = _quantiles(shape)
    atoms = MODELS[model].theta(effects)
    return atoms, special.softmax(MODELS[model].likelihood(data, atoms) + np.log(counts), axis=1)
