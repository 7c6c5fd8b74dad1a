"""One use of each dependency, for environments that hold only their lowest or newest versions."""

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import ebjax as eb

rng = np.random.default_rng(0)
se = rng.uniform(0.5, 1.5, 200)
data = eb.NormalData(rng.normal(0, np.hypot(2, se)), se)
solvers = None, eb.solvers.Gradient(optax.adam(0.1))
fits = [eb.fit(data, eb.families.Normal(), solver=solver, progress=True) for solver in solvers]
np.testing.assert_allclose(*(fit.log_likelihood for fit in fits))
fit = eb.fit(data)
table = fit.summary(data)
assert (table["lower"] < table["upper"]).all()
assert eb.plot.marginal(fit, data, Figure().subplots()).get_xlabel() == "x"
print("JAX", jax.__version__, "NumPy", np.__version__, "optax", optax.__version__)
