"""Times every family, sampling model and posterior method beside its fastest peer.

A row of `rows.py` is named call/family or prior/input, and `hard_inputs.py` describes the inputs.
Our times run from NumPy arrays to the result, so they include building and checking the data.
Compiled code is dropped before each row, and its sizes then run in rising order. `jit` and `grad`
are float32 programs; `grad` is `jit(grad(...))` with respect to the observations.

A row's peer is the fastest that reaches our log-likelihood. The R peers need Rscript on the path:
  micromamba create -n peers -c conda-forge r-mixsqp r-ashr r-deconvolver r-metafor r-vgam
"""

import argparse
import json
import math
import re
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from peers import ALWAYS_IN_FULL, Timing, leading, time_peer, warm_time
from problems import best_time
from rows import ROWS

import ebjax as eb

LEAST_RATIO, SMALL_ALLOWANCE = 2, 0.002
LEGEND = """\
A cell is the peer's time over our warm time, then our warm time / the peer's, then our first call.
~ scaled linearly from fewer units; > stopped at the budget, so a lower bound; † the peer's
log-likelihood ends clearly lower. The difference is our log-likelihood less the peer's, at the
largest size that both ran. For a posterior it is the largest relative one among 100 units."""


class Rival(NamedTuple):
    name: str
    seconds: float
    mark: str
    difference: float
    lower: bool

    def time(self):
        return f"{self.mark}{duration(self.seconds)}{'†' * self.lower}"


class Cell(NamedTuple):
    units: int
    first: float
    warm: float
    fault: str
    rival: Rival | None = None

    def ratio(self):
        return self.rival.seconds / self.warm if self.rival else math.inf

    def misses(self):
        if self.units >= ALWAYS_IN_FULL:
            return self.ratio() < LEAST_RATIO
        return self.rival is not None and self.warm > self.rival.seconds + SMALL_ALLOWANCE

    def text(self, size):
        if math.isnan(self.warm):
            return self.fault
        times = duration(self.warm)
        if self.rival:
            times = f"**{self.rival.mark}{digits(self.ratio())}×** {times} / {self.rival.time()}"
        notes = [f"at N = {self.units:,}" if self.units != size else "", self.fault]
        return ", ".join(filter(None, [f"{times} ({duration(self.first)})", *notes]))


def digits(value):
    return f"{value:.0f}" if value >= 9.95 else f"{value:.2g}"


def duration(seconds):
    return f"{digits(seconds)} s" if seconds >= 1 else f"{digits(1000 * seconds)} ms"


def fault_in(result):
    if isinstance(result, eb.Fit):
        return "" if result.status == eb.Status.OK else eb.Status(int(result.status)).name
    return "NaN" if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(result)) else ""


def difference(row, result, timing, n):
    """NaN if the two answers cannot be compared."""
    if timing.stopped or row.random:
        return math.nan
    if isinstance(result, eb.Fit):
        return float(result.log_likelihood) - timing.answer if timing.units == n else math.nan
    ours, theirs = np.array(leading(result)), np.array(timing.answer)
    return np.max(abs(ours - theirs) / (abs(theirs) + 1e-6))


class Rivals:
    """A row's peers over rising sizes. Timings that `saved` lacks are measured and added to it."""

    def __init__(self, row, saved, options):
        self.row, self.saved, self.options = row, saved, options
        self.timings, self.verdicts = {}, {}

    def at(self, n, result, warm):
        """Those that ran, best first."""
        # A peer that is stopped must have run long enough for its lower bound to settle the ratio.
        budget = max(self.options.budget, 1.5 * LEAST_RATIO * warm * min(1, ALWAYS_IN_FULL / n))
        rivals = filter(None, (self._rival(peer, n, result, budget) for peer in self.row.peers))
        return sorted(rivals, key=lambda r: (r.lower or r.mark == ">", r.seconds))

    def _rival(self, peer, n, result, budget):
        key = f"{self.row.name} {peer.name} N={n} seed={self.options.seed}"
        earlier = self.timings.get(peer.name)
        if key not in self.saved:
            columns = self.row.columns(n, self.options.seed)
            timing = time_peer(peer, columns, result, budget, earlier)
            if timing is None:
                return None
            self.saved[key] = timing
        timing = self.timings[peer.name] = Timing(*self.saved[key])
        # A timing carried over from a smaller size has answers for other data.
        found = math.nan if timing == earlier else difference(self.row, result, timing, n)
        if not math.isnan(found):
            lower = isinstance(result, eb.Fit) and found > 0.1 + 1e-6 * n
            self.verdicts[peer.name] = found, lower
        mark = ">" if timing.stopped else "~" * (timing.units < n)
        verdict = self.verdicts.get(peer.name, (math.nan, False))
        return Rival(peer.name, timing.seconds * n / timing.units, mark, *verdict)


def measure(row, mode, saved, options):
    """A cell for each size."""
    jax.clear_caches()
    cells, rivals = [], Rivals(row, saved, options)
    for size in options.sizes:
        n, last = size, cells[-1] if cells else None
        if last and last.units >= ALWAYS_IN_FULL and last.warm * n / last.units > options.longest:
            n = max(size // 10, last.units)
        call = row.call(n, mode, options.seed)
        try:
            first, (warm, result) = best_time(call, 1)[0], warm_time(call)
        except ValueError as error:
            print(f"{row.name} {mode} N={size}: {error}", flush=True)
            cells.append(Cell(n, math.nan, math.nan, "refused"))
            continue
        found = rivals.at(n, result, warm) if mode == "eager" else []
        cells.append(Cell(n, first, warm, fault_in(result), *found[:1]))
        peers = "".join(f"; {r.name} {r.time()}, difference {r.difference:.2g}" for r in found)
        print(f"{row.name} {mode} N={size}: {cells[-1].text(size)}{peers}", flush=True)
    return cells


def print_table(headings, lines):
    print()
    for line in headings, ["---"] * len(headings), *lines:
        print("|", " | ".join(line), "|")


def report(mode, results, sizes):
    headings = [f"N = {size:,}" for size in sizes]
    texts = {name: list(map(Cell.text, cells, sizes)) for name, cells in results.items()}
    if mode != "eager":
        lines = ([name, *cells] for name, cells in texts.items())
        print_table([f"{mode}: warm (first call)", *headings], lines)
        return

    def worst_ratio(name):
        large = [cell for cell in results[name] if cell.units >= ALWAYS_IN_FULL]
        return min(cell.ratio() for cell in large or results[name])

    ranked, lines = sorted(results, key=worst_ratio), []
    for name in ranked:
        rivals = [cell.rival for cell in results[name] if cell.rival]
        peers = ", ".join(dict.fromkeys(rival.name for rival in rivals))
        known = [f"{r.difference:.1g}" for r in rivals if not math.isnan(r.difference)]
        lines.append([name, peers or "none", *texts[name], known[-1] if known else ""])
    print_table(["Row", "Peer", *headings, "Difference"], lines)
    print(f"\n{LEGEND}\n")
    missed = [
        f"- {name}, N = {size:,}: {cell.text(size)}"
        for name in ranked
        for size, cell in zip(sizes, results[name], strict=True)
        if cell.misses()
    ]
    print(
        f"{len(missed)} cells are under {LEAST_RATIO} times the peer's speed at N ≥ "
        f"{ALWAYS_IN_FULL:,}, or over {duration(SMALL_ALLOWANCE)} slower below that.",
        *missed,
        sep="\n",
    )


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", default="", help="a regular expression to search for in the rows' names")
    add("--list", action="store_true", help="print the rows' names and stop")
    add("--sizes", nargs="+", type=float, default=[100, 1e4, 1e6])
    add("--modes", nargs="+", choices=["eager", "jit", "grad"], default=["eager"])
    add("--peers", type=Path, help="a JSON file of peers' timings: reused, and filled in if absent")
    add("--budget", type=float, default=2.0, help="seconds for one call of a peer")
    add(
        "--longest",
        type=float,
        default=15.0,
        help="run a tenth of the units where linear scaling predicts more seconds for our call",
    )
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    options.sizes = sorted({int(size) for size in options.sizes})
    options.rows = [row for name, row in ROWS.items() if re.search(options.rows, name)]
    if not options.rows:
        parser.error("--rows matches no row; see --list")
    return options


def main():
    options, start = parse_options(), time.perf_counter()
    if options.list:
        print(*(row.name for row in options.rows), sep="\n")
        return
    warnings.simplefilter("ignore", eb.FitWarning)  # A cell shows the status.
    cache = options.peers
    saved = json.loads(cache.read_text()) if cache and cache.exists() else {}
    results = {mode: {} for mode in options.modes}
    for mode, by_row in results.items():
        for row in options.rows:
            by_row[row.name] = measure(row, mode, saved, options)
            if cache:
                cache.write_text(json.dumps(saved))
    for mode, by_row in results.items():
        report(mode, by_row, options.sizes)
    print(f"\nThe run took {duration(time.perf_counter() - start)}.")


if __name__ == "__main__":
    main()
