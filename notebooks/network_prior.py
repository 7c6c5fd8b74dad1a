"""A small network outputs each unit's prior, and beats the covariate-free NPMLE on new units."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ebjax as eb

rng = np.random.default_rng(0)


def simulate(n):
    """The covariates set how often a unit has an effect, and how large it is."""
    z, se = rng.uniform(-2, 2, (n, 2)), rng.lognormal(0, 0.3, n)
    active = rng.random(n) < 1 / (1 + np.exp(3 - 2 * z[:, 0] ** 2))
    theta = active * rng.normal(3 * np.sin(2 * z[:, 1]), 0.5)
    return theta, eb.NormalData(rng.normal(theta, se), se, covariates=z)


def make_prior(params, z):
    hidden = jnp.tanh(z @ params["first"] + params["bias"])
    logit, loc, log_scale = hidden @ params["second"] + params["level"]
    weights = jax.nn.softmax(jnp.array([0.0, logit]))
    return eb.dist.Mixture(weights, [eb.dist.PointMass(0), eb.dist.Normal(loc, jnp.exp(log_scale))])


params = {
    "first": rng.normal(size=(2, 24)),
    "bias": rng.normal(size=24),
    "second": 0.1 * rng.normal(size=(24, 3)),
    "level": np.zeros(3),
}
(_, training), (theta, held_out) = simulate(20_000), simulate(5_000)

steps = 3000
optimizer = optax.adam(optax.cosine_decay_schedule(0.02, steps))
with warnings.catch_warnings():
    # A network is trained for a set number of steps, and judged on held-out units.
    warnings.filterwarnings("ignore", "the fit did not converge", eb.FitWarning)
    network = eb.fit(
        training,
        eb.families.Custom(make_prior, params),
        solver=eb.solvers.Gradient(optimizer, max_steps=steps, batch_size=256),
    )

scores = {}
for name, fit in {"NPMLE": eb.fit(training, eb.families.NPMLE()), "network": network}.items():
    log_likelihood = eb.marginal_log_prob(fit.prior, held_out).mean()
    error = np.mean((fit.posterior(held_out).mean() - theta) ** 2)
    scores[name] = log_likelihood, error
    print(
        f"{name:8} held-out log-likelihood {log_likelihood:.3f} a unit, squared error {error:.3f}"
    )
