"""The multivariate NPMLE: its cost in dense passes, its squared error, and the package npeb."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from problems import best_time
from running import numbers_from, run_parts

import ebjax as eb


def ring(rng, n, d):
    angle = rng.uniform(0, 2 * np.pi, n)
    return np.pad(4 * np.stack([np.cos(angle), np.sin(angle)], axis=1), [(0, 0), (0, d - 2)])


def clusters(rng, n, d):
    return np.random.default_rng(5).normal(0, 1.5, (6, d))[rng.integers(6, size=n)]


def normal(rng, n, d):
    return rng.normal(size=(n, d))


def simulate(prior, n, d, seed):
    """θ, x and a covariance for each unit."""
    rng = np.random.default_rng(seed)
    theta = prior(rng, n, d)
    factors = np.tril(rng.normal(size=(n, d, d)), -1) * 0.4 / np.sqrt(d) + np.eye(d)
    factors *= np.exp(0.3 * rng.normal(size=(n, d, 1)))
    x = theta + np.einsum("nij,nj->ni", factors, rng.normal(size=(n, d)))
    return theta, x, factors @ factors.swapaxes(1, 2)


def dense_pass_seconds(x, cov, atoms):
    """log(exp(shifted) @ w) over all rows of data in two dimensions, compiled, in blocks."""
    block = 64 if jax.default_backend() == "cpu" else min(2**14, len(x))

    @jax.jit
    def dense_pass(blocks, atoms, weights):
        def total(rows):
            first, second, a, b, c = (column[:, None] for column in rows)
            u, v = first - atoms[0], second - atoms[1]
            matrix = -0.5 * (a * u * u + 2 * b * u * v + c * v * v)
            shift = matrix.max(axis=1)
            return (jnp.log(jnp.exp(matrix - shift[:, None]) @ weights) + shift).sum()

        return jax.lax.map(total, blocks).sum()

    precision, n = np.linalg.inv(cov), len(x) - len(x) % block
    columns = *x.T, precision[:, 0, 0], precision[:, 0, 1], precision[:, 1, 1]
    with jax.enable_x64(True):
        blocks = [jnp.asarray(column[:n]).reshape(-1, block) for column in columns]
        arguments = blocks, jnp.asarray(atoms.T), jnp.full(len(atoms), 1 / len(atoms))
        return best_time(lambda: dense_pass(*arguments), 2)[0] * len(x) / n


def passes(options):
    """d = 2 with unequal covariances, certified at tol=1e-6, atoms placed by the data."""
    _, x, cov = simulate(ring, options.units, 2, options.seed)

    def run():
        return eb.fit(eb.MultivariateNormalData(x, cov), eb.families.NPMLE(options.atoms), tol=1e-6)

    first, (warm, fit) = best_time(run, 1)[0], best_time(run, 1)
    floor = dense_pass_seconds(x, cov, fit.prior.atoms)
    print(f"N = {options.units}, {options.atoms} atoms: {fit.status.name}, gap {fit.gap:.2g}")
    print(f"one dense pass {floor:.2f} s")
    for name, seconds in ("first call", first), ("warm", warm):
        print(f"{name} {seconds:.2f} s, or {seconds / floor:.1f} passes")


def error(options):
    """Mean squared error for each coordinate, with default atoms."""
    print("| prior | d | N | raw | NPMLE | normal prior | oracle | NPMLE's seconds |")
    for prior, d in (ring, 2), (normal, 2), (ring, 5), (ring, 10), (clusters, 10), (normal, 10):
        theta, x, cov = simulate(prior, options.error_units, d, options.seed)
        data = eb.MultivariateNormalData(x, cov)
        truth = eb.dist.Discrete(prior(np.random.default_rng(9), 4096, d), np.full(4096, 1 / 4096))
        if prior is normal:
            truth = eb.dist.MultivariateNormal(0, np.eye(d))
        seconds, fit = best_time(lambda data=data: eb.fit(data), 1)
        priors = fit.prior, eb.fit(data, eb.families.MultivariateNormal()).prior, truth
        estimates = [x, *(eb.posterior(known, data).mean() for known in priors)]
        errors = " | ".join(f"{((estimate - theta) ** 2).mean():.4f}" for estimate in estimates)
        print(f"| {prior.__name__} | {d} | {len(x)} | {errors} | {seconds:.1f} |", flush=True)


def npeb(options):
    """The ring against npeb, which --peer-python must have: pip install npeb cvxpy."""
    peer = Path(__file__).with_name("npeb_peer.py")
    print("| N | npeb, s | ebjax first call, s | warm, s | ebjax's log-likelihood less npeb's |")
    for n in map(int, options.peer_units.split(",")):
        _, x, cov = simulate(ring, n, 2, options.seed)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "data.npz"
            np.savez(path, x=x, cov=cov)
            try:
                ((seconds, total),) = numbers_from(
                    options.peer_python, peer, path, options.peer_solver
                )
            except subprocess.CalledProcessError as failure:
                print(f"| {n} | failed: {failure.stderr.splitlines()[-1]} |", flush=True)
                continue

        def run(x=x, cov=cov):
            return eb.fit(eb.MultivariateNormalData(x, cov))

        jax.clear_caches()
        first, (warm, fit) = best_time(run, 1)[0], best_time(run)
        lead = fit.log_likelihood - total
        print(f"| {n} | {seconds:.1f} | {first:.2f} | {warm:.2f} | {lead:+.2f} |", flush=True)


if __name__ == "__main__":
    run_parts(
        __doc__,
        [passes, error],
        [npeb],
        units=100_000,
        atoms=10_000,
        error_units=20_000,
        peer_python=sys.executable,
        peer_solver="CLARABEL",
        peer_units="300,1000",
    )
