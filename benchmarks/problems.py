"""Simulated problems, and the plain dense pass that is the unit of cost."""

import time

import jax
import jax.numpy as jnp
import numpy as np

import ebjax as eb

GRID_SIZE = 300

PRIORS = {
    "sparse": lambda rng, n: np.where(rng.random(n) < 0.6, 0, 2 * rng.standard_t(8, n)),
    "two-point": lambda rng, n: rng.choice([-1.0, 2.0], n),
    "uniform": lambda rng, n: rng.uniform(-20, 20, n),
    "log-normal": lambda rng, n: rng.lognormal(0, 0.8, n),
}


def laplace(theta, x, scale):
    return -jnp.abs(x - theta) / scale - jnp.log(2 * scale)


# The textbook formulas, without any term that is constant in θ.
LOG_LIKELIHOODS = {
    "normal": lambda theta, x, se: -0.5 * ((x - theta) / se) ** 2,
    "poisson": lambda theta, k, exposure: k * jnp.log(theta + 1e-300) - theta * exposure,
    "binomial": lambda p, k, n: k * jnp.log(p + 1e-300) + (n - k) * jnp.log(1 - p + 1e-300),
    "variance": lambda theta, s2, df: -0.5 * df * (s2 / theta + jnp.log(theta)),
    "custom": lambda theta, x, scale: -jnp.abs(x - theta) / scale,
}


def simulate(model, prior, n, seed=0):
    """The two columns of `model`. `prior` applies to normal and custom data."""
    rng = np.random.default_rng(seed)
    noise = np.exp(0.4 * rng.normal(size=n))
    if model == "poisson":
        return rng.poisson(rng.gamma(2, 2, n) * noise).astype(float), noise
    if model == "binomial":
        trials = rng.integers(5, 200, n)
        return rng.binomial(trials, rng.beta(2, 5, n)).astype(float), trials.astype(float)
    if model == "variance":
        df = rng.integers(3, 30, n).astype(float)
        return rng.lognormal(0, 0.8, n) * rng.chisquare(df) / df, df
    error = rng.normal(size=n) if model == "normal" else rng.laplace(size=n)
    return PRIORS[prior](rng, n) + noise * error, noise


def make_data(model, columns):
    if model == "custom":
        return eb.CustomData(laplace, *columns)
    return getattr(eb, f"{model.title()}Data")(*columns)


def even_grid(x):
    return np.linspace(float(x.min()), float(x.max()), GRID_SIZE)


def best_time(function, repeats=3):
    """The shortest of `repeats` calls, in seconds, and the result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return min(times), result


def dense_pass_seconds(model, columns, grid):
    """log(exp(shifted) @ w) over all rows in float64, compiled, in blocks."""
    elements = 300 * (1024 if jax.default_backend() == "cpu" else 2**19)
    block = min(elements // len(grid), len(columns[0]))

    @jax.jit
    def dense_pass(blocks, grid, weights):
        def total(rows):
            matrix = LOG_LIKELIHOODS[model](grid, *(column[:, None] for column in rows))
            shift = matrix.max(axis=1)
            return (jnp.log(jnp.exp(matrix - shift[:, None]) @ weights) + shift).sum()

        return jax.lax.map(total, blocks).sum()

    n = len(columns[0])
    with jax.enable_x64(True):
        blocks = [jnp.asarray(c[: n - n % block], float).reshape(-1, block) for c in columns]
        arguments = blocks, jnp.asarray(grid, float), jnp.full(len(grid), 1 / len(grid))
        return best_time(lambda: dense_pass(*arguments))[0] * n / blocks[0].size
