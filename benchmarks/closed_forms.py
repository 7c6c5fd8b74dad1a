"""Numerical fits beside their closed forms, and the risk of each rule beside the oracle's."""

import jax
import numpy as np
import optax
from running import run_parts

import ebjax as eb
from ebjax import dist, families
from ebjax.solvers import Gradient


def agreement(options):
    """The largest difference between a numerical answer and its closed form, on 10,000 units."""
    rng, n = np.random.default_rng(options.seed), 10_000
    x, se = rng.normal(1, 2, n), np.exp(0.4 * rng.normal(size=n))
    k, exposure = rng.negative_binomial(2, 0.3, n), np.exp(0.4 * rng.normal(size=n))
    equal, normal, counts = eb.NormalData(x), eb.NormalData(x, se), eb.PoissonData(k, exposure)
    by_optax = Gradient(optax.lbfgs())
    ml, reml = (eb.fit(equal, families.Normal(reml=r), solver=by_optax) for r in (False, True))
    precision = 1 / (se**2 + 4)
    gamma = eb.fit(counts, families.Gamma()).prior
    spiked, npmle = (
        eb.fit(normal, families.PointLaplace(loc=0)).prior,
        eb.fit(counts, eb.families.NPMLE()).prior,
    )
    james_stein = dist.Normal(x.mean(), np.sqrt(x.var() * n / (n - 3) - 1))
    custom = eb.CustomData(lambda t, x, se: -((x - t) ** 2) / (2 * se**2), x, se)
    pairs = {
        "optax normal fit, equal se | mean and √(variance − 1)": (
            [ml.prior.loc, ml.prior.scale],
            [x.mean(), np.sqrt(x.var() - 1)],
        ),
        "the same by REML | the variance with N − 1": (
            reml.prior.scale,
            np.sqrt(x.var(ddof=1) - 1),
        ),
        "normal fit with its scale fixed | the weighted mean": (
            eb.fit(normal, families.Normal(scale=2)).prior.loc,
            precision @ x / precision.sum(),
        ),
        "gamma fit, equal exposure | the mean count": (
            eb.fit(eb.PoissonData(k), families.Gamma()).prior.mean(),
            k.mean(),
        ),
        "gamma posterior mean | (shape + k) / (rate + exposure)": (
            eb.posterior(gamma, counts).mean(),
            (gamma.shape + k) / (gamma.rate + exposure),
        ),
        "normal posterior mean | James–Stein": (
            eb.posterior(james_stein, equal).mean(),
            eb.james_stein(x, loc=None),
        ),
        "posterior mean by quadrature | linear shrinkage": (
            eb.posterior(dist.Normal(0, 2), custom).mean(),
            4 * precision * x,
        ),
        "point-Laplace posterior mean | Tweedie's formula": (
            eb.posterior(spiked, normal).mean(),
            eb.tweedie(spiked, normal),
        ),
        "Poisson NPMLE posterior mean | the ratio formula": (
            eb.posterior(npmle, counts).mean(),
            eb.tweedie(npmle, counts),
        ),
    }
    print("| Numerical | Closed form | Difference |\n|---|---|---|")
    for name, (numerical, closed) in pairs.items():
        print(f"| {name} | {np.abs(np.subtract(numerical, closed)).max():.0e} |")


TRUTHS = {
    "normal, N(0, 2²)": ("normal", dist.Normal(0, 2)),
    "normal, 90% at 0 and 10% at 4": ("normal", dist.Discrete([0, 4], [0.9, 0.1])),
    "Poisson, Gamma(2, 1)": ("poisson", dist.Gamma(2, 1)),
    "Poisson, 80% at 1 and 20% at 8": ("poisson", dist.Discrete([1, 8], [0.8, 0.2])),
}


def risk(options):
    """Mean squared error. Classic is James–Stein or Robbins; parametric is normal or gamma."""
    print("| Data and true prior | N | raw | classic | parametric | NPMLE | oracle |")
    print("|---|---|---|---|---|---|---|")
    rng = np.random.default_rng(options.seed)
    for name, (model, truth) in TRUTHS.items():
        for n, repeats in (30, 300), (1000, 30), (100_000, 2):
            errors = []
            for _ in range(repeats):
                theta = truth.sample(jax.random.key(rng.integers(2**31)), n)
                if model == "normal":
                    raw = theta + rng.normal(size=n)
                    data, classic = eb.NormalData(raw), eb.james_stein(raw, loc=None)
                else:
                    raw = rng.poisson(theta)
                    data, classic = eb.PoissonData(raw), eb.robbins(raw)
                conjugate = families.Normal() if model == "normal" else families.Gamma()
                priors = (
                    eb.fit(data, conjugate).prior,
                    eb.fit(data, eb.families.NPMLE()).prior,
                    truth,
                )
                estimates = raw, classic, *(eb.posterior(p, data).mean() for p in priors)
                errors.append([np.mean((estimate - theta) ** 2) for estimate in estimates])
            print(f"| {name} | {n:,} |", *(f"{error:.3f} |" for error in np.mean(errors, axis=0)))


if __name__ == "__main__":
    run_parts(__doc__, [agreement, risk])
