"""What a long-running process holds, and what a busy machine costs. `--help` lists the parts."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from running import run_parts

import ebjax as eb

SMALL_FIT = """
import time
import numpy as np, threadpoolctl
import ebjax as eb

rng = np.random.default_rng(0)
se = rng.uniform(0.5, 2, 20_000)
data = eb.NormalData(rng.normal(3 * rng.normal(size=20_000) * (rng.random(20_000) < 0.3), se), se)
for family in None, eb.families.NPMLE():
    times, before = [], threadpoolctl.threadpool_info()
    for _ in range(31):
        start = time.perf_counter()
        eb.fit(data, family).summary(data)
        times.append(time.perf_counter() - start)
    assert threadpoolctl.threadpool_info()[: len(before)] == before
    print(np.median(times[1:]))
"""


def held():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    maps = len(Path("/proc/self/maps").read_text().splitlines())
    return f"{pages * os.sysconf('SC_PAGE_SIZE') / 1e6:.0f} MB, {maps} memory maps"


def memory(_):
    """5,000 calls that each bring a new function, with a number of its own. Linux only."""
    x = np.random.default_rng(0).normal(0, 2, 200)
    data, grid = eb.NormalData(x), eb.families.NPMLE(np.linspace(-6, 6, 25))
    post = eb.posterior(eb.dist.Normal(0, 2), data)
    calls = {
        "expect": lambda c: post.expect(lambda t: c * t**2),
        "CustomData": lambda c: eb.fit(eb.CustomData(lambda t, x: -c * (x - t) ** 2, x), grid),
        "Custom": lambda c: eb.fit(
            data, eb.families.Custom(lambda p, _: eb.dist.Normal(p, c), 0.0)
        ),
    }
    for name, call in calls.items():
        for count, c in enumerate(np.linspace(0.6, 0.9, 5000).tolist(), 1):
            call(c)
            if count in (100, 1000, 5000):
                print(f"{name}, after {count} calls: {held()}", flush=True)


def busy(_):
    """A fit of 20,000 units with its summary, beside two busy processes."""
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    plain = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    try:
        ratios = []
        for _ in range(2):
            usual, single = (
                np.array(
                    subprocess.check_output([sys.executable, "-c", SMALL_FIT], env=env).split()
                )
                for env in (plain, plain | {"OPENBLAS_NUM_THREADS": "1"})
            )
            ratios.append(usual.astype(float) / single.astype(float))
            print("seconds:", usual.astype(float).round(3), single.astype(float).round(3))
    finally:
        for process in others:
            process.kill()
    for name, own in zip(["default", "NPMLE"], zip(*ratios, strict=True), strict=True):
        print(f"{name}: {statistics.mean(own):.2f} times the time with one BLAS thread")


if __name__ == "__main__":
    run_parts(__doc__, [memory, busy])
