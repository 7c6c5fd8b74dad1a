"""The global maximum of a smooth objective: scan, climb from the best peaks, finish on all data."""

from typing import NamedTuple

from .._numerics import progress
from .._numerics.pytree import Array
from .._numerics.staging import namespace, while_loop
from .._numerics.units import MANY_ROWS, Rows
from .ascent import Summit, climb
from .base import Solver
from .gradient import NEAR_GAP, Gradient
from .objective import Objective
from .quadratic import local_peaks

# A boundary wins a tie, which is a difference this small for each unit.
_TIE, _CONTENDING = 1e-11, 1e-3
_SAMPLE_GAP = 1e-11


class Starts(NamedTuple):
    """Candidates of shape (places, variants, coordinates). Neighbouring places are alike.

    The first place holds the simplest model, on a boundary, which wins a tie.
    """

    candidates: Array
    peaks: int  # how many local peaks over the other places to climb from


def _chosen(sample: Objective, starts: Starts, init: Array | None) -> tuple[Array, Array]:
    """Starting points, and which of them to use."""
    xp = namespace()
    places, variants, size = starts.candidates.shape
    if places * variants == 1:
        return starts.candidates[0], xp.ones(1, bool)
    flat = starts.candidates.reshape(places * variants, size)
    values = sample.values(xp.concatenate([flat, flat[:1] if init is None else init[None]]))
    table = values[:-1].reshape(places, variants)
    profile, points = table.max(axis=1), starts.candidates[xp.arange(places), table.argmax(axis=1)]
    peaks = local_peaks(profile)[1:] & (profile[1:] > -xp.inf)
    order = 1 + xp.argsort(xp.where(peaks, -profile[1:], xp.inf), stable=True)[: starts.peaks]
    points = xp.concatenate([points[:1], points[order]])
    hopeless = (profile[0] < profile[1]) & (profile[0] < profile.max() - _CONTENDING)
    wanted = xp.append(~hopeless, peaks[order - 1])
    if init is None:
        return points, wanted
    # A start that beats the whole scan replaces it. Any other is no guide to the global maximum.
    warm = values[-1] > profile.max() + _TIE
    return xp.where(warm, init, points), xp.where(warm, xp.arange(len(points)) == 0, wanted)


def _best_summit(
    sample: Objective, points: Array, wanted: Array, aim: float, solver: Solver
) -> Summit:
    xp = namespace()
    points, count = points[xp.argsort(~wanted, stable=True)], wanted.sum()
    leap = solver._leap(sample) if isinstance(solver, Gradient) else None

    def attempt(state: tuple[Array, Summit]) -> tuple[Array, Summit]:
        index, best = state
        found = climb(sample, points[index], aim, 0, solver.max_steps, leap)
        better = (found.at.value > best.at.value + _TIE) | ~xp.isfinite(best.at.value)
        return index + 1, found.or_else(better, best)

    first = xp.zeros((), int), Summit.nowhere(points[0])
    return while_loop(lambda state: state[0] < count, attempt, first)[1]


def maximise(
    objective: Objective,
    stand_in: Rows,
    starts: Starts,
    init: Array | None,
    tol: Array,
    solver: Solver,
) -> Summit:
    """`stand_in` has about the same objective as all the rows, or exactly if it is no smaller."""
    xp = namespace()
    sample, cells = objective._replace(rows=stand_in, cells=None), objective.cells
    progress.begin("searching")
    exact = sample.rows.size >= objective.rows.size
    summit = _best_summit(
        sample, *_chosen(sample, starts, init), 0.0 if exact else _SAMPLE_GAP, solver
    )
    if exact:
        return summit
    # Newton steps do not rescue a user's optimiser that ended far from the optimum.
    stranded = isinstance(solver, Gradient) and solver.optimizer is not None
    max_steps = xp.where(stranded & ~(summit.gap <= NEAR_GAP), 0, solver.max_steps)
    thinned = cells is not None and cells.size > stand_in.size
    for stage in [sample._replace(rows=cells)] * thinned + [objective]:
        progress.begin("Newton steps")
        aim = _SAMPLE_GAP if stage is not objective else tol * (stage.rows.size >= MANY_ROWS)
        summit = climb(stage, summit.coordinates, aim, summit.steps, max_steps)
    return summit
