"""Fits of data on disk, against the same fit in memory. Reads /proc, so it needs Linux."""

import contextlib
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from problems import simulate
from running import run_parts

import ebjax as eb

BATCH = 10**6
FAMILIES = {"NPMLE": eb.families.NPMLE(300), "PointNormal": eb.families.PointNormal(loc=0)}


def write(folder, units, seed):
    files = [
        np.lib.format.open_memmap(folder / f"{name}.npy", "w+", float, (units,))
        for name in ("x", "se")
    ]
    schema = pa.schema({"x": pa.float64(), "se": pa.float64()})
    with pq.ParquetWriter(folder / "units.parquet", schema, use_dictionary=False) as writer:
        for start in range(0, units, BATCH):
            columns = simulate("normal", "sparse", min(BATCH, units - start), [seed, start])
            writer.write_table(pa.table(list(columns), schema=schema))
            for file, column in zip(files, columns, strict=True):
                file[start : start + BATCH] = column


def opened(folder, kind, units):
    def batches():
        with pq.ParquetFile(folder / "units.parquet", pre_buffer=False) as file:
            for _, batch in zip(range(0, units, BATCH), file.iter_batches(BATCH), strict=False):
                yield eb.NormalData(batch["x"], batch["se"])

    if kind == "Parquet":
        return batches
    columns = (np.load(folder / f"{name}.npy", mmap_mode="r")[:units] for name in ("x", "se"))
    return eb.NormalData(*(map(np.asarray, columns) if kind == "in memory" else columns))


@contextlib.contextmanager
def watching_memory(gigabytes):
    """The resident set counts mapped pages of the page cache; its anonymous part does not."""
    done = threading.Event()

    def watch():
        while not done.wait(0.02):
            status = Path("/proc/self/status").read_text()
            gigabytes.append(int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024 / 1e9)

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()


def measure(folder, kind, units):
    gigabytes, results = [], {}
    for name, family in FAMILIES.items():
        eb.fit(opened(folder, kind, min(units, 2 * BATCH)), family)
        with watching_memory(gigabytes):
            start = time.perf_counter()
            fit = eb.fit(opened(folder, kind, units), family)
            results[name] = time.perf_counter() - start, float(fit.log_likelihood)
        assert fit.converged
    return results, max(gigabytes)


def disk(options):
    """Seconds (and their ratio to the fit in memory), and peak memory, each in a new process."""
    print("| Source |", " | ".join(FAMILIES), "| Peak, GB |")
    with tempfile.TemporaryDirectory() as name:
        write(Path(name), int(options.units), options.seed)
        first = None
        for kind in "in memory", "memory map", "Parquet":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results, peak = pool.submit(measure, Path(name), kind, int(options.units)).result()
            first, cells = first or results, []
            for family, (seconds, total) in results.items():
                assert abs(total - first[family][1]) < 1e-8 * options.units
                cells.append(f"{seconds:.1f} ({seconds / first[family][0]:.2f})")
            print("|", " | ".join([kind, *cells, f"{peak:.2f}"]), "|", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, [disk], units=1e8)
