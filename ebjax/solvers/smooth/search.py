"""The global maximum of a smooth objective: scan, climb from the best peaks, finish on all data."""

from typing import Any, NamedTuple

from ..._numerics import progress
from ..._numerics.backend import is_eager, xp
from ..._numerics.pytree import Array, Tree
from ..._numerics.staging import compiled, fetch, while_loop
from ..._passes.threads import is_streamed
from ..._passes.units import MANY_ROWS, evenly_spread
from ..._reduction.subsample import Reduced
from ..base import Solver
from ..mixture.quadratic import local_peaks
from .gradient import NEAR_GAP, Gradient
from .newton import Summit, climb
from .objective import DENSE_COORDINATES, Expansion, Objective
from .training import descend

# A boundary wins a tie, which is a difference this small for each unit.
_TIE, _CONTENDING = 1e-11, 1e-3
_SAMPLE_GAP, _ROUGH_GAP = 1e-11, 1e-5
_REHEARSED_ROWS = 2**15


class Starts(NamedTuple):
    """Candidates of shape (places, variants, coordinates). Neighbouring places are alike.

    The first place holds the simplest model, on a boundary, which wins a tie.
    """

    candidates: Array
    peaks: int  # how many local peaks over the other places to climb from
    always: tuple[int, ...] = ()  # places to climb from whatever the scan says
    # Whether a limit lies at infinite coordinates, from which the slope cannot lead back.
    open_ended: bool = False


def _chosen(sample: Objective, starts: Starts, init: Array | None) -> tuple[Array, Array]:
    """Starting points, and which of them to use."""
    places, variants, size = starts.candidates.shape
    if places * variants == 1:
        return starts.candidates[0], xp.ones(1, bool)
    flat = starts.candidates.reshape(places * variants, size)
    values = sample.values(xp.concatenate([flat, flat[:1] if init is None else init[None]]))
    table = values[:-1].reshape(places, variants)
    profile, best = table.max(axis=1), starts.candidates[xp.arange(places), table.argmax(axis=1)]
    peaks = local_peaks(profile)[1:] & (profile[1:] > -xp.inf)
    order = 1 + xp.argsort(xp.where(peaks, -profile[1:], xp.inf), stable=True)[: starts.peaks]
    points = xp.concatenate([best[:1], best[order]])
    hopeless = (profile[0] < profile[1]) & (profile[0] < profile.max() - _CONTENDING)
    wanted = xp.append(~hopeless, peaks[order - 1])
    if starts.always:
        extra = xp.asarray(starts.always)
        points = xp.concatenate([points[1:], best[extra]])
        wanted = wanted[1:] & (order[:, None] != extra).all(axis=1)
        wanted = xp.append(wanted, xp.ones(len(extra), bool))
        points, wanted = xp.roll(points, len(extra), axis=0), xp.roll(wanted, len(extra))
    if init is None:
        return points, wanted
    # A start that beats the whole scan replaces it. Any other is no guide to the global maximum.
    warm = values[-1] > profile.max() + _TIE
    return xp.where(warm, init, points), xp.where(warm, xp.arange(len(points)) == 0, wanted)


def _first_steps(objective: Objective, solver: Solver) -> dict[str, Any]:
    return solver._first_steps(objective) if isinstance(solver, Gradient) else {}


def _best_summit(
    sample: Objective, points: Array, wanted: Array, aim: float, solver: Solver
) -> Summit:
    points, count = points[xp.argsort(~wanted, stable=True)], wanted.sum()
    options = _first_steps(sample, solver)

    def attempt(state: tuple[Array, Summit]) -> tuple[Array, Summit]:
        index, best = state
        found = climb(sample, points[index], aim, 0, solver.max_steps, rival=best, **options)
        better = (found.at.value > best.at.value + _TIE) | ~xp.isfinite(best.at.value)
        return index + 1, found.or_else(better, best)

    first = xp.zeros((), int), Summit.nowhere(sample, points[0])
    return while_loop(lambda state: state[0] < count, attempt, first)[1]


def maximise(
    objective: Objective,
    stand_in: Reduced,
    starts: Starts,
    init: Array | None,
    tol: Array,
    solver: Solver,
) -> Summit:
    sample, cells = objective._replace(rows=stand_in.rows, cells=None), objective.cells
    progress.begin("searching")
    exact = stand_in.exact
    summit = _best_summit(
        sample,
        *_chosen(sample, starts, init),
        0.0 if exact else _ROUGH_GAP if starts.open_ended else _SAMPLE_GAP,
        solver,
    )
    if exact:
        return summit
    # Newton steps do not rescue a user's optimiser that ended far from the optimum.
    stranded = isinstance(solver, Gradient) and solver.optimizer is not None
    max_steps = xp.where(stranded & ~(summit.gap <= NEAR_GAP), 0, solver.max_steps)
    progress.begin("Newton steps")
    large = objective.rows.size >= MANY_ROWS
    aim = tol * large

    def resumed(stage: Objective, summit: Summit, aim: Array, steps: int) -> Summit:
        limit = xp.minimum(max_steps, summit.steps + steps)
        return climb(stage, summit.coordinates, aim, summit.steps, limit)

    if cells is not None and cells.size > stand_in.rows.size:
        summit = resumed(sample._replace(rows=cells), summit, _SAMPLE_GAP, solver.max_steps)
    if cells is not None and large:
        # The cells' Hessian serves unless the likelihood is a ridge, which a few steps show.
        summit = resumed(objective, summit, aim, 2)
        if summit.gap <= aim:
            return summit
    return resumed(objective._replace(cells=None), summit, aim, solver.max_steps)


def _climb_in_stages(objective: Objective, start: Array, solver: Solver) -> Summit:
    """Many rows are first stood in for by a sample, until the climb is within its noise."""
    budget = solver.max_steps
    if is_eager() and objective.rows.size >= 4 * _REHEARSED_ROWS:
        sample = objective._replace(rows=evenly_spread(objective.rows, _REHEARSED_ROWS))
        noise = len(start) / _REHEARSED_ROWS
        near = climb(sample, start, noise, 0, budget // 2, **_first_steps(sample, solver))
        if near.gap <= noise and near.steps > 0:
            found = climb(objective, near.coordinates, 0.0, near.steps, budget)
            if found.gap <= _SAMPLE_GAP:
                return found
    return climb(objective, start, 0.0, 0, budget, **_first_steps(objective, solver))


def train(objective: Objective, params: Tree, chart: Any, tol: Array, solver: Solver) -> Summit:
    """A local maximum near `params`, a pytree that `chart.coordinates` reads."""
    start = chart.coordinates(params)
    dense, by_optax = objective.terms.has_hessian(len(start)), isinstance(solver, Gradient)
    if not (dense or by_optax):
        raise ValueError(
            f"solver: Newton() takes at most {DENSE_COORDINATES} parameters, not {len(start)}"
        )
    if not isinstance(solver, Gradient) or (dense and solver.optimizer is None):
        return _climb_in_stages(objective, start, solver)
    aim = xp.maximum(tol, NEAR_GAP / 1000) if dense else tol
    # The optimiser's loop is compiled whole, and its minibatches are drawn from anywhere.
    objective = (
        objective._replace(rows=fetch(objective.rows)) if is_streamed(objective.rows) else objective
    )
    end, steps = descend(objective, chart, params, aim, solver._budget, solver)
    if dense:
        return climb(objective, end, 0.0, steps, solver.max_steps, patience=NEAR_GAP)
    total, gradient, score = fetch(_slopes(objective, end))
    at = Expansion(total / objective.total_weight, gradient, xp.zeros((0, 0)), total, score)
    return Summit(end, at, gradient @ gradient / 2, steps)


@compiled
def _slopes(objective: Objective, at: Array) -> tuple[Array, Array, Array]:
    sums = objective.sums(at, 1)
    return sums[0][0], objective.gradient(at, sums), sums[1][0]
