"""Data that starts on the default device: answers against the CPU's, and times beside the floor.

It needs no R and no network. The floor is one plain dense pass over the same rows and atoms.
"""

import jax
import jax.numpy as jnp
import numpy as np
from problems import GRID_SIZE, best_time, dense_pass_seconds, simulate
from running import run_parts

import ebjax as eb

F = eb.families
CHECKED_UNITS = 20_000


def moments(fit, data):
    post = fit.posterior(data)
    return post.mean(), post.sd()


def vectors(n, seed):
    rng = np.random.default_rng(seed)
    angle, se = rng.uniform(0, 2 * np.pi, n), np.exp(0.3 * rng.normal(size=(n, 2)))
    return rng.normal(3 * np.stack([np.cos(angle), np.sin(angle)], axis=1), se), se


def vector_data(x, se):
    return eb.MultivariateNormalData(x, se=se)


def answers(options):
    """The largest differences from the same fit on the CPU."""
    print(f"{jax.devices()[0].device_kind}\n| Family | Log-likelihood a unit | Means and sds |")
    scalars = eb.NormalData, simulate("normal", "sparse", CHECKED_UNITS, options.seed)
    counts = eb.PoissonData, simulate("poisson", None, CHECKED_UNITS, options.seed)
    for family, (model, columns) in [
        (F.Adaptive(), scalars),
        (F.Adaptive(), counts),
        (F.NPMLE(), scalars),
        (F.ScaleMixture(loc=0), scalars),
        (F.PointNormal(loc=0), scalars),
        (F.Gamma(), counts),
        (F.NPMLE(500), (vector_data, vectors(CHECKED_UNITS, options.seed))),
    ]:
        results = []
        for device in jax.devices()[0], jax.devices("cpu")[0]:
            data = model(*jax.device_put(columns, device))
            fit = eb.fit(data, family)
            assert fit.converged
            results.append((float(fit.log_likelihood), np.asarray(moments(fit, data))))
        total, each = (np.abs(a - b).max() for a, b in zip(*results, strict=True))
        print(f"| {fit.family} | {total / CHECKED_UNITS:.1e} | {each:.1e} |", flush=True)
        assert total < 1e-6 * CHECKED_UNITS and each < 1e-2


def npmle(options):
    """300 grid points, warm, in seconds."""
    print("| N | Fit | Floor | Passes | Means and sds |")
    for n in int(options.units) // 10, int(options.units):
        columns = tuple(map(jnp.asarray, simulate("normal", "sparse", n, options.seed)))
        data = eb.NormalData(*columns)
        seconds, fit = best_time(lambda data=data: eb.fit(data, F.NPMLE(GRID_SIZE)))
        assert fit.converged
        summarising = best_time(lambda fit=fit, data=data: moments(fit, data))[0]
        floor = dense_pass_seconds("normal", columns, fit.prior.atoms)
        print(
            f"| {n:.0e} | {seconds:.3f} | {floor:.4f} | {seconds / floor:.1f} | {summarising:.4f} |"
        )


def multivariate(options):
    """d = 2 with 10,000 atoms at tol=1e-6, warm, in seconds."""
    x, se = map(jnp.asarray, vectors(int(options.units) // 100, options.seed))
    seconds, fit = best_time(lambda: eb.fit(vector_data(x, se), F.NPMLE(10_000), tol=1e-6), 2)
    assert fit.converged
    # As many kernel values, each of one coordinate.
    floor = dense_pass_seconds("normal", (x[:, 0], se[:, 0]), fit.prior.atoms[:, 0])
    print(
        "| N | Fit | Floor | Passes |\n"
        f"| {len(x):.0e} | {seconds:.2f} | {floor:.3f} | {seconds / floor:.1f} |"
    )


if __name__ == "__main__":
    units = 1e6 if jax.default_backend() == "cpu" else 1e8
    run_parts(__doc__, [answers, npmle, multivariate], units=units)
