"""Runs and times the peers of `interface.py`, in this process or in R."""

import functools
import math
import select
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from problems import best_time

REPEAT_FOR = 0.3  # seconds, as in peers.R
ALWAYS_IN_FULL = 10_000  # units; below this, fixed costs would spoil linear scaling


class Timing(NamedTuple):
    seconds: float
    units: int  # that the peer ran on; its seconds are scaled from there
    stopped: bool = False  # at the budget, so its seconds are a lower bound
    answer: Any = None  # a log-likelihood, or the first units' results


def warm_time(function):
    """The best of as many calls as `REPEAT_FOR` allows, and the result."""
    seconds, result = best_time(function, 1)
    repeats = min(int(REPEAT_FOR / seconds), 30)
    return min(seconds, best_time(function, repeats)[0]) if repeats else seconds, result


def leading(result):
    """A log-likelihood, or the first 100 units of each array in a tuple, as plain numbers."""
    if isinstance(result, tuple):
        return [np.asarray(part)[..., :100].tolist() for part in result]
    return float(result)


def nothing(result):
    return ()


@dataclass(frozen=True)
class PythonPeer:
    name: str
    function: Callable
    extras: Callable = nothing  # of our result, such as its grid; passed after the columns
    most_units: float = math.inf

    def time(self, arrays, budget):
        with np.errstate(all="ignore"):
            seconds, result = warm_time(lambda: self.function(*arrays))
        return Timing(seconds, len(arrays[0]), answer=leading(result))


@functools.cache
def _r_process():
    command = ["Rscript", Path(__file__).with_name("peers.R")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, text=True, **pipes)


def _ask_r(*words, patience):
    """Two numbers, which are NaN if R failed, or None if it was stopped."""
    process = _r_process()
    print(*words, sep="\t", file=process.stdin, flush=True)
    answered = select.select([process.stdout], [], [], patience)[0]
    if answered and (line := process.stdout.readline()):
        return tuple(map(float, line.split()))
    process.kill()
    process.communicate()
    _r_process.cache_clear()
    return (math.nan, math.nan) if answered else None


@dataclass(frozen=True)
class RPeer:
    name: str  # of the package
    function: str  # in peers.R
    extras: Callable = nothing
    most_units: float = math.inf

    def time(self, arrays, budget):
        """None if the package is missing or fails."""
        if not shutil.which("Rscript") or _ask_r("load", self.name, patience=60) != (0, 0):
            print(f"  {self.name} is missing: install r-{self.name.lower()} from conda-forge")
            return None
        with tempfile.NamedTemporaryFile() as file:
            np.concatenate([np.ravel(array, "F") for array in arrays]).tofile(file.name)
            shapes = ("x".join(map(str, np.shape(array))) for array in arrays)
            reply = _ask_r(self.function, file.name, *shapes, patience=budget + 2 * REPEAT_FOR)
        if reply is None:
            return Timing(budget, len(arrays[0]), stopped=True)
        if math.isnan(reply[0]):
            print(f"  {self.name} failed on {len(arrays[0])} units")
            return None
        return Timing(reply[0], len(arrays[0]), answer=reply[1])


def time_peer(peer, columns, result, budget, earlier=None):
    """On all units if that fits the budget, or else scaled linearly from 1e5 or 1e4 of them.

    `earlier` is the peer's unscaled timing at a smaller size, and the result is unscaled too.
    """
    n = len(columns[0])

    def on_first(units):
        return peer.time([*(column[:units] for column in columns), *peer.extras(result)], budget)

    if n > peer.most_units:
        return None
    if n <= ALWAYS_IN_FULL:
        return on_first(n)
    if earlier is None or not ALWAYS_IN_FULL <= earlier.units < n:
        earlier = on_first(ALWAYS_IN_FULL)
    if earlier is None:
        return None
    for units in n, n // 10:
        if units > earlier.units and earlier.seconds * units / earlier.units <= budget:
            timing = on_first(units)
            return earlier if timing is None or timing.stopped else timing
    return earlier
