"""The global maximum of a smooth objective: a scan, then Newton steps from its peaks."""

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
from .newton import Maximum, newton_ascent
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
    peaks: int  # how many local peaks over the other places to start from
    always: tuple[int, ...] = ()  # places to start from whatever the scan says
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


def _best_maximum(
    sample: Objective, points: Array, wanted: Array, aim: float, solver: Solver
) -> Maximum:
    points, count = points[xp.argsort(~wanted, stable=True)], wanted.sum()
    options = _first_steps(sample, solver)

    def attempt(state: tuple[Array, Maximum]) -> tuple[Array, Maximum]:
        index, best = state
        found = newton_ascent(
            sample, points[index], aim, 0, solver.max_steps, incumbent=best, **options
        )
        better = (found.at.value > best.at.value + _TIE) | ~xp.isfinite(best.at.value)
        return index + 1, found.or_else(better, best)

    first = xp.zeros((), int), Maximum.nowhere(sample, points[0])
    return while_loop(lambda state: state[0] < count, attempt, first)[1]


def maximise(
    objective: Objective,
    subsample: Reduced,
    starts: Starts,
    init: Array | None,
    tol: Array,
    solver: Solver,
) -> Maximum:
    sample, cells = objective._replace(rows=subsample.rows, cells=None), objective.cells
    progress.begin("searching")
    exact = subsample.exact
    maximum = _best_maximum(
        sample,
        *_chosen(sample, starts, init),
        0.0 if exact else _ROUGH_GAP if starts.open_ended else _SAMPLE_GAP,
        solver,
    )
    if exact:
        return maximum
    # Newton steps do not rescue a user's optimiser that ended far from the optimum.
    stranded = isinstance(solver, Gradient) and solver.optimizer is not None
    max_steps = xp.where(stranded & ~(maximum.gap <= NEAR_GAP), 0, solver.max_steps)
    progress.begin("Newton steps")
    large = objective.rows.size >= MANY_ROWS
    aim = tol * large

    def resumed(stage: Objective, maximum: Maximum, aim: Array, steps: int) -> Maximum:
        limit = xp.minimum(max_steps, maximum.steps + steps)
        return newton_ascent(stage, maximum.coordinates, aim, maximum.steps, limit)

    if cells is not None and cells.size > subsample.rows.size:
        maximum = resumed(sample._replace(rows=cells), maximum, _SAMPLE_GAP, solver.max_steps)
    if cells is not None and large:
        # The cells' Hessian serves unless the likelihood is a ridge, which a few steps show.
        maximum = resumed(objective, maximum, aim, 2)
        if maximum.gap <= aim:
            return maximum
    return resumed(objective._replace(cells=None), maximum, aim, solver.max_steps)


def _ascend_in_stages(objective: Objective, start: Array, solver: Solver) -> Maximum:
    """With many rows, steps run on a sample first, until the gap is within its noise."""
    budget = solver.max_steps
    if is_eager() and objective.rows.size >= 4 * _REHEARSED_ROWS:
        sample = objective._replace(rows=evenly_spread(objective.rows, _REHEARSED_ROWS))
        noise = len(start) / _REHEARSED_ROWS
        near = newton_ascent(sample, start, noise, 0, budget // 2, **_first_steps(sample, solver))
        if near.gap <= noise and near.steps > 0:
            found = newton_ascent(objective, near.coordinates, 0.0, near.steps, budget)
            if found.gap <= _SAMPLE_GAP:
                return found
    return newton_ascent(objective, start, 0.0, 0, budget, **_first_steps(objective, solver))


def train(
    objective: Objective, params: Tree, transform: Any, tol: Array, solver: Solver
) -> Maximum:
    """A local maximum near `params`, a pytree that `transform.coordinates` reads."""
    start = transform.coordinates(params)
    dense, by_optax = objective.terms.has_hessian(len(start)), isinstance(solver, Gradient)
    if not (dense or by_optax):
        raise ValueError(
            f"solver: Newton() takes at most {DENSE_COORDINATES} parameters, not {len(start)}"
        )
    if not isinstance(solver, Gradient) or (dense and solver.optimizer is None):
        return _ascend_in_stages(objective, start, solver)
    aim = xp.maximum(tol, NEAR_GAP / 1000) if dense else tol
    # The optimiser's loop is compiled whole, and its minibatches are drawn from anywhere.
    objective = (
        objective._replace(rows=fetch(objective.rows)) if is_streamed(objective.rows) else objective
    )
    end, steps = descend(objective, transform, params, aim, solver._budget, solver)
    if dense:
        return newton_ascent(objective, end, 0.0, steps, solver.max_steps, patience=NEAR_GAP)
    total, gradient, score = fetch(_slopes(objective, end))
    at = Expansion(total / objective.total_weight, gradient, xp.zeros((0, 0)), total, score)
    return Maximum(end, at, gradient @ gradient / 2, steps)


@compiled
def _slopes(objective: Objective, at: Array) -> tuple[Array, Array, Array]:
    sums = objective.sums(at, 1)
    return sums[0][0], objective.gradient(at, sums), sums[1][0]
