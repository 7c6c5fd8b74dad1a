"""Learn an upstream parameter by gradient descent through an NPMLE fit.

Each measurement is off by an unknown multiple of a known nuisance, such as a batch's temperature.
The pipeline subtracts a multiple, fits the NPMLE to what is left, and shrinks. Exact values for a
few units then say how to change the multiple, by way of the fitted prior.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ebjax as eb

rng, n, true_slope = np.random.default_rng(0), 4000, 1.5
theta, nuisance = rng.choice([0.0, 3.0], n, p=[0.7, 0.3]), rng.normal(size=n)
measured = jnp.asarray(theta + true_slope * nuisance + rng.normal(size=n))
labelled = np.arange(400)


def loss(slope):
    data = eb.NormalData(measured - slope * nuisance)
    means = eb.fit(data, eb.families.NPMLE(60)).posterior(data).mean()
    return jnp.mean((means[labelled] - theta[labelled]) ** 2)


optimizer, slope = optax.sgd(0.4), jnp.asarray(0.0)
state = optimizer.init(slope)
for step in range(21):
    error, gradient = jax.value_and_grad(loss)(slope)
    if step % 5 == 0:
        print(f"step {step:2}: slope {slope:.3f} (truth {true_slope}), squared error {error:.3f}")
    update, state = optimizer.update(gradient, state)
    slope = optax.apply_updates(slope, update)
