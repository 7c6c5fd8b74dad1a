"""Times the NPMLE and its posterior. `python benchmarks/npmle.py --help` lists the parts."""

import copy
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from problems import (
    GRID_SIZE,
    PRIORS,
    best_time,
    dense_pass_seconds,
    even_grid,
    make_data,
    simulate,
)
from running import has_r_package, numbers_from, run_parts

import ebjax as eb
from ebjax.families import NPMLE

FIRST_CALL = """
import sys, time
import numpy as np
n, values = int(sys.argv[2]), np.fromfile(sys.argv[1])
start = time.perf_counter()
import ebjax as eb
imported = time.perf_counter()
eb.fit(eb.NormalData(values[:n], values[n : 2 * n]), eb.families.NPMLE(values[2 * n :]))
print(time.perf_counter() - start, imported - start)
"""


def peer(options):
    """ebjax beside mixsqp, from NumPy arrays to the result, on the same evenly spaced grid."""
    n = int(options.peer_units)
    x, se = simulate("normal", "sparse", n, options.seed)
    grid = even_grid(x)
    warm, fit = best_time(lambda: eb.fit(eb.NormalData(x, se), NPMLE(grid)), 8)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "problem")
        np.concatenate([x, se, grid]).tofile(file)
        cold, importing = min(
            numbers_from(sys.executable, "-c", FIRST_CALL, file, n)[0] for _ in range(3)
        )
        print(
            f"ebjax:  {warm:.3f} s warm, {cold:.2f} s in a new process "
            f"({importing:.2f} s of import), log-likelihood {fit.log_likelihood:.4f}"
        )
        if not has_r_package("mixsqp"):
            return
        seconds, value = min(
            numbers_from("Rscript", Path(__file__).with_name("mixsqp.R"), file, n, GRID_SIZE)
        )
    print(f"mixsqp: {seconds:.2f} s, log-likelihood {value:.4f}")
    print(f"ratio:  {seconds / warm:.0f} warm, {seconds / cold:.1f} in a new process")


def _large_row(model, prior, n, seed):
    columns = simulate(model, prior, n, seed)
    family = NPMLE(even_grid(columns[0]) if model == "custom" else GRID_SIZE)
    # A copy lets go of the data, which would otherwise count twice toward the peak.
    seconds, fit = best_time(lambda: copy.copy(eb.fit(make_data(model, columns), family)), 2)
    post = fit.posterior(make_data(model, columns))
    post.mean(), post.sd()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e6
    )
    unit = dense_pass_seconds(model, columns, fit.prior.atoms)
    label = model if model != "normal" else f"normal, {prior}"
    atoms = np.count_nonzero(fit.prior.weights)
    return (
        f"| {label} | {n:.0e} | {seconds:.2f} | {unit:.2f} | {seconds / unit:.1f} "
        f"| {atoms} | {fit.gap / n:.0e} | {peak:.2f} |"
    )


def large(options):
    """The certified fit in dense passes, and the peak memory of fit plus posterior."""
    n = int(options.units)
    cases = [("normal", "sparse", n // 100), ("normal", "sparse", n // 10)]
    cases += [("normal", prior, n) for prior in PRIORS]
    cases += [(model, "sparse", n) for model in ("poisson", "binomial", "variance", "custom")]
    print(
        "| data | N | fit, s | dense pass, s | passes | atoms | gap / N | peak GB |\n"
        + "|---" * 8
        + "|"
    )
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for case in cases:
            print(pool.submit(_large_row, *case, options.seed).result(), flush=True)


def numpy_moments(x, se, atoms, weights, block=1024):
    mean, sd = np.empty_like(x), np.empty_like(x)
    for start in range(0, len(x), block):
        rows = slice(start, start + block)
        joint = np.log(weights) - 0.5 * ((x[rows, None] - atoms) / se[rows, None]) ** 2
        joint = np.exp(joint - joint.max(axis=1, keepdims=True))
        total = joint.sum(axis=1)
        mean[rows] = joint @ atoms / total
        sd[rows] = np.sqrt(np.maximum(joint @ atoms**2 / total - mean[rows] ** 2, 0))
    return mean, sd


def posterior(options):
    """Posterior mean and sd beside blocked NumPy on the same support."""
    x, se = simulate("normal", "sparse", int(options.units), options.seed)
    prior = eb.fit(eb.NormalData(x, se), NPMLE(GRID_SIZE)).prior
    held = prior.weights > 0

    def moments():
        post = eb.posterior(prior, eb.NormalData(x, se))
        return post.mean(), post.sd()

    ours, result = best_time(moments)
    theirs, expected = best_time(
        lambda: numpy_moments(x, se, prior.atoms[held], prior.weights[held]), 2
    )
    np.testing.assert_allclose(result, expected, atol=1e-5)
    print(
        f"{held.sum()} atoms: ebjax {ours:.2f} s, NumPy {theirs:.2f} s, ratio {theirs / ours:.1f}"
    )


def interfaces(options):
    """First and warm calls on JAX arrays of the default float type, on the default device."""

    def fit(x, se):
        return eb.fit(eb.NormalData(x, se), NPMLE(GRID_SIZE))

    def mean(x, se, prior):
        return eb.posterior(prior, eb.NormalData(x, se)).mean()

    gradient = jax.grad(lambda *arguments: mean(*arguments).sum())
    print("| call | N | first, s | warm, ms |\n" + "|---" * 4 + "|")
    for n in 1000, int(options.units) // 10:
        columns = tuple(map(jnp.asarray, simulate("normal", "sparse", n, options.seed)))
        given = (
            *columns,
            jax.tree.map(
                jnp.asarray,
                eb.fit(eb.NormalData(*map(np.asarray, columns)), eb.families.NPMLE()).prior,
            ),
        )
        jax.clear_caches()
        calls = [("fit", fit, columns), ("jit(fit)", jax.jit(fit), columns)]
        calls += [
            ("mean", mean, given),
            ("jit(mean)", jax.jit(mean), given),
            ("jit(grad(mean))", jax.jit(gradient), given),
        ]
        if n == 1000:
            batch = [jnp.reshape(c, (100, n)) for c in simulate("normal", "sparse", 100 * n)]
            calls.append(("vmap(fit), 100 problems", jax.vmap(fit), batch))
        for name, function, arguments in calls:
            first, warm = (
                best_time(partial(function, *arguments), repeats)[0] for repeats in (1, 3)
            )
            print(f"| {name} | {n:.0e} | {first:.2f} | {1000 * warm:.1f} |", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, [peer, large, posterior, interfaces], units=1e7, peer_units=1e5)
