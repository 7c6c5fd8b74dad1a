"""Times gradients through fits, and many fits at once. `--help` lists the parts."""

import itertools
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import baselines
import jax
import jax.numpy as jnp
import numpy as np
from problems import best_time, make_data, simulate
from running import has_r_package, numbers_from, run_parts

import ebjax as eb
from ebjax import families

CASES = {
    "NPMLE": ("normal", families.NPMLE()),
    "ScaleMixture": ("normal", families.ScaleMixture(loc=0)),
    "Normal": ("normal", families.Normal()),
    "Gamma": ("poisson", families.Gamma()),
}


def _gradient_row(name, jitted, n, seed):
    model, family = CASES[name]
    columns = list(map(jnp.asarray, simulate(model, "sparse", n, seed)))
    moving = int(model == "poisson")

    def loss(*columns):
        data = make_data(model, columns)
        return (eb.fit(data, family).posterior(data).mean() ** 2).mean()

    wrap = jax.jit if jitted else lambda function: function
    both = wrap(jax.value_and_grad(loss, moving))
    with_gradient = best_time(lambda: both(*columns), 4)[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    alone = wrap(loss)
    plain = best_time(lambda: alone(*columns), 4)[0]
    return f"{plain:.2f} | {with_gradient:.2f} | {with_gradient / plain:.1f} | {peak:.2f} |"


def gradient(options):
    """Value and gradient of a loss on posterior means, beside the fit and posterior alone."""
    print("| Family | call | alone, s | with gradient, s | ratio | peak GB |")
    print("|---|---|---|---|---|---|")
    for name, jitted in itertools.product(options.families.split(","), (True, False)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            row = fresh.submit(_gradient_row, name, jitted, int(options.units), options.seed)
            print(f"| {name} | {'jit' if jitted else 'eager'} |", row.result(), flush=True)


def mixsqp_loop(x, se, grid):
    if not has_r_package("mixsqp"):
        return np.nan, np.nan
    runs = []
    for columns in zip(x, se, strict=True):
        with tempfile.NamedTemporaryFile() as file:
            np.concatenate([*columns, grid]).tofile(file.name)
            script = Path(__file__).with_name("mixsqp.R")
            runs.append(min(numbers_from("Rscript", script, file.name, x.shape[1], len(grid))))
    seconds, totals = np.transpose(runs)
    return seconds.mean(), totals


def scipy_loop(baseline, x, se):
    seconds, totals = best_time(lambda: [baseline(*columns) for columns in zip(x, se, strict=True)])
    return seconds / len(x), np.array(totals)


def many(options):
    """1,000 fits of 1,000 units under one vmap, beside a sample of a loop over a peer."""
    x, se = (a.reshape(1000, 1000) for a in simulate("normal", "sparse", 10**6, options.seed))
    grid = np.linspace(-10, 10, 100)
    rows = {
        "NPMLE, 100 points | mixsqp": (
            families.NPMLE(grid),
            lambda: mixsqp_loop(x[:8], se[:8], grid),
        ),
        "Normal | SciPy": (
            families.Normal(),
            lambda: scipy_loop(baselines.normal, x[:100], se[:100]),
        ),
        "PointNormal | SciPy": (
            families.PointNormal(loc=0),
            lambda: scipy_loop(baselines.point_normal, x[:100], se[:100]),
        ),
    }
    print("| Family | Peer | first call, s | ms a fit | peer, ms | ratio | least gain |")
    print("|---|---|---|---|---|---|---|")
    for name, (family, peer) in rows.items():
        with jax.enable_x64(True):
            fits = jax.jit(
                jax.vmap(lambda x, se, family=family: eb.fit(eb.NormalData(x, se), family))
            )
            inputs = jnp.asarray(x), jnp.asarray(se)
            first, (warm, found) = (best_time(lambda f=fits, a=inputs: f(*a), k) for k in (1, 2))
        assert np.all(found.converged)
        seconds, totals = peer()
        gain = np.min(np.asarray(found.log_likelihood)[: np.size(totals)] - totals)
        print(
            f"| {name} | {first[0]:.1f} | {warm:.3f} "
            f"| {1e3 * seconds:.2f} | {1e3 * seconds / warm:.1f} | {gain:.0e} |",
            flush=True,
        )


if __name__ == "__main__":
    run_parts(__doc__, [gradient, many], units=1e6, families=",".join(CASES))
