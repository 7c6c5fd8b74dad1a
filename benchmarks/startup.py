"""What small problems pay for imports and compilation. `--help` lists the parts."""

import re
import subprocess
import sys
import time

from running import numbers_from, run_parts

FLOOR = """
import jax, optax
jax.jit(lambda x: x + 1)(1.0).block_until_ready()
"""

ANALYSIS = """
import numpy as np
import ebjax as eb
from ebjax.families import *

rng = np.random.default_rng(%(seed)d)

def analyse(n):
    noise, size = rng.lognormal(0, 0.4, n), rng.integers(3, 60, n)
    effects = np.where(rng.random(n) < 0.6, 0, 2 * rng.standard_t(8, n))
    data = %(data)s
    return np.asarray(eb.fit(data, %(family)s).posterior(data).mean())
"""

FORTY_SIZES = """
import jax

events, calls = [], 0
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
for n in rng.choice(np.arange(600, 3001), 40, replace=False):
    events.clear()
    analyse(n)
    calls += "/jax/core/compile/backend_compile_duration" in events
print(calls)
"""

NORMAL = "eb.NormalData(rng.normal(effects, noise), noise)"
POISSON = "eb.PoissonData(rng.poisson(rng.gamma(2, 2, n) * noise), noise)"
CASES = {
    "NPMLE": ("NPMLE()", NORMAL),
    "NPMLE, counts": ("NPMLE()", POISSON),
    "ScaleMixture": ("ScaleMixture(loc=0)", NORMAL),
    "Unimodal": ("Unimodal(loc=0)", NORMAL),
    "Normal": ("Normal()", NORMAL),
    "PointNormal": ("PointNormal(loc=0)", NORMAL),
    "PointLaplace": ("PointLaplace(loc=0)", NORMAL),
    "Gamma": ("Gamma()", POISSON),
    "Beta": ("Beta()", "eb.BinomialData(rng.binomial(size, rng.beta(2, 5, n)), size)"),
    "ScaledInvChi2": (
        "ScaledInvChi2()",
        "eb.VarianceData(noise * rng.gamma(size / 2, 2 / size), size)",
    ),
}


def programs(options):
    for name, (family, data) in CASES.items():
        if re.search(options.rows, name):
            yield name, ANALYSIS % {"seed": options.seed, "family": family, "data": data}


def process_seconds(program, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", program], check=True)
        times.append(time.perf_counter() - start)
    return min(times)


def process(options):
    """A new process that fits 1,000 units and gets their posterior means; the aim is 4 times."""
    floor = process_seconds(FLOOR, options.repeats)
    print(f"Importing jax and optax and running one trivial jit takes {floor:.2f} s.\n")
    print("| Family | seconds | times that |\n|---|---|---|")
    for name, program in programs(options):
        seconds = process_seconds(program + "analyse(1000)", options.repeats)
        print(f"| {name} | {seconds:.2f} | {seconds / floor:.1f} |", flush=True)


def compilations(options):
    """The analyses that compile, among forty of sizes from 600 to 3,000; the aim is at most 6."""
    print("| Family | calls that compile |\n|---|---|")
    for name, program in programs(options):
        [(calls,)] = numbers_from(sys.executable, "-c", program + FORTY_SIZES)
        print(f"| {name} | {calls:.0f} |", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, [process, compilations], rows="", repeats=3)
