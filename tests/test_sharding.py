"""Data sharded over virtual devices and over processes; and programs for accelerators."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from oracle import exhaustive, thorough

import ebjax as eb


def start(*arguments):
    program = Path(__file__).with_name("sharded_program.py")
    command = [sys.executable, "-W", "error::DeprecationWarning", program, *map(str, arguments)]
    # A program from the cache is not dumped, and so would go unchecked.
    env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env
    )


def assert_agreed(*processes):
    try:
        for process in processes:
            output = process.communicate(timeout=600)[0]
            assert process.returncode == 0 and "agreed" in output, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    "task", ["fits", "shard_map", *map(thorough, ["gradient", "traced", "explicit", "families"])]
)
def test_four_devices_match_one_and_none_gathers_the_data(task, tmp_path):
    assert_agreed(start(task, tmp_path))


@pytest.mark.parametrize("task", ["fits", thorough("gradient"), exhaustive("families")])
def test_two_processes_match_one(task, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    assert_agreed(*(start(task, tmp_path / str(rank), address, rank) for rank in range(2)))


@pytest.mark.parametrize(
    ("shape", "family"),
    [
        ((300_000,), eb.families.NPMLE()),
        thorough((300_000,), eb.families.PointNormal(loc=0)),
        thorough((300_000, 2), eb.families.NPMLE(2000)),
    ],
    ids=["NPMLE", "PointNormal", "multivariate"],
)
def test_fits_lower_for_cuda_with_float64_products(shape, family, monkeypatch):
    from ebjax._passes import units

    monkeypatch.setattr(units, "_sizes", lambda: units._ACCELERATOR)

    def means(x, se):
        data = eb.NormalData(x, se) if x.ndim == 1 else eb.MultivariateNormalData(x, se=se)
        return eb.fit(data, family).posterior(data).mean()

    spec = jax.ShapeDtypeStruct(shape, np.float32)
    module = jax.export.export(jax.jit(means), platforms=["cuda"])(spec, spec).mlir_module()
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    # TF32 replaces float32 products alone.
    assert products and not any("f32>" in line for line in products)
    assert "callback" not in module
