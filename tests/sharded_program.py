"""Fits on four devices against one, in a process of its own or as one of two.

Arguments: what to check, a folder for XLA's programs, and perhaps the coordinator and a rank.
"""

import os
import re
import sys
from pathlib import Path

TASK, DUMP, *CLUSTER = sys.argv[1:]
os.environ["XLA_FLAGS"] = f"--xla_dump_to={DUMP} --xla_dump_hlo_as_text"

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jax.sharding import AxisType, NamedSharding, PartitionSpec  # noqa: E402
from numpy.testing import assert_allclose  # noqa: E402

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", TASK != "explicit")
jax.config.update("jax_num_cpu_devices", 2 if CLUSTER else 4)
if CLUSTER:
    address, rank = CLUSTER
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

import ebjax as eb  # noqa: E402
from ebjax._numerics import staging  # noqa: E402

F, N = eb.families, 40_036
rng = np.random.default_rng(0)
se, z = np.exp(0.3 * rng.normal(size=N)), rng.normal(size=(N, 2))
x = rng.normal(2 * rng.standard_t(8, N) * (rng.random(N) < 0.4), se)
x, se, z = (a.astype(np.float32).astype(float) for a in (x, se, z))
kind = AxisType.Explicit if TASK == "explicit" else AxisType.Auto
mesh = jax.make_mesh((4,), ("units",), axis_types=(kind,))
by_unit = NamedSharding(mesh, PartitionSpec("units"))


def shard(array):
    return jax.make_array_from_callback(array.shape, by_unit, lambda index: array[index])


def assert_shards(found, expected, **tolerance):
    assert found.sharding.is_equivalent_to(by_unit, found.ndim)
    for part in found.addressable_shards:
        assert_allclose(part.data, expected[part.index], **tolerance)


def small_only(array, to_host=staging.to_host):
    assert not (isinstance(array, jax.Array) and array.shape[:1] == (N,)), "gathered on the host"
    return to_host(array)


def assert_nothing_gathered():
    """Partitioned programs hold each device's own shapes. Clears those checked."""
    programs = list(Path(DUMP).glob("*after_optimizations.txt"))
    assert programs
    for program in programs:
        text = program.read_text()
        whole = re.search(rf"= \(?\w+\[({N}|{N + 1})[],].*", text)
        assert not ("num_partitions=4" in text and whole), (program.name, whole[0][:300])
        program.unlink()


def fits(*families, **extra):
    for family in families:
        plain = eb.NormalData(x, se, **extra)
        expected = eb.fit(plain, family)
        data = eb.NormalData(shard(x), shard(se), **jax.tree.map(shard, extra))
        fit = eb.fit(data, family)
        assert fit.converged and fit.status == 0
        assert_allclose(
            fit.log_likelihood,
            expected.log_likelihood,
            rtol=1e-7 * (TASK == "explicit"),
            atol=1e-8 * N,
        )
        assert_shards(fit.posterior(data).mean(), expected.posterior(plain).mean(), atol=2e-3)
    return fit, data, expected, plain


def gradients(family, transform):
    def loss(x, se):
        data = eb.NormalData(x, se)
        return (eb.fit(data, family, tol=1e-11).posterior(data).mean() ** 2).mean()

    found = transform(jax.grad(loss))(shard(x), shard(se))
    assert found.sharding.is_equivalent_to(by_unit, 1)
    direction = np.sin(x)
    expected = (loss(x + 1e-5 * direction, se) - loss(x - 1e-5 * direction, se)) / 2e-5
    assert_allclose((found * shard(direction)).sum(), expected, rtol=1e-3)


def inside_shard_map():
    """Each device fits its own units, with a standard error that all share."""

    def means(x, se):
        data = eb.NormalData(x, se)
        return eb.fit(data, F.Normal()).posterior(data).mean()

    def exact(se):
        parts = x[:400].reshape(4, -1)
        centres, variances = parts.mean(axis=1, keepdims=True), parts.var(axis=1, keepdims=True)
        return (centres + (1 - se**2 / variances) * (parts - centres)).ravel()

    spec, some = by_unit.spec, jax.device_put(x[:400], by_unit)
    mapped = jax.shard_map(means, mesh=mesh, in_specs=(spec, jax.P()), out_specs=spec)
    assert_allclose(mapped(some, 0.5), exact(0.5), atol=1e-5)
    slope = jax.jit(jax.grad(lambda se: (mapped(some, se) ** 2).sum()))(0.5)
    assert_allclose(slope, (exact(0.5001) ** 2 - exact(0.4999) ** 2).sum() / 2e-4, rtol=1e-4)


staging.to_host = small_only
if TASK == "fits":
    fits(F.NPMLE(), F.Normal(), F.Adaptive())
elif TASK == "gradient":
    gradients(F.Normal(), lambda f: f)
elif TASK == "shard_map":
    inside_shard_map()
elif TASK == "traced":
    gradients(F.NPMLE(100), jax.jit)
elif TASK == "explicit":
    fits(F.NPMLE())
    with jax.set_mesh(mesh):
        fits(F.Normal())
        gradients(F.Normal(), jax.jit)
elif TASK == "families":
    fits(
        F.ScaleMixture(loc=0, null_weight=10), F.SmoothNPMLE(), F.LogSpline(), F.PointNormal(loc=0)
    )
    fit, data, expected, plain = fits(
        F.Adaptive(), F.LocationScale(F.NPMLE()), F.Normal(eb.Linear()), covariates=z
    )
    assert_shards(fit.interval(data)[0], expected.interval(plain)[0], atol=1e-4)
assert_nothing_gathered()
print("agreed")
