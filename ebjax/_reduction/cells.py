"""Grouping units into cells of nearly equal likelihood, with a hash table that traces under jit.

Each unit has a position and a width, in the same units. Cells divide log width into levels, and
position into steps in proportion to the level's width, so outliers cost one cell each.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._numerics.backend import is_eager, xp
from .._numerics.pytree import Array, Tree
from .._numerics.staging import bincount
from .._passes.units import Rows, fold_units
from .._special.elementary import exp, log, root

_EMPTY = -(2**63)
_MAX_PROBES = 48
_CONTENDED_ROWS = 2**14
# Round numbers in the data stay off cell edges, where rounding would decide their cell.
PHASE = 0.3819660112501051
# Widths are often exactly half a level from the unit, as for counts from 0 to 2.
_HALF = 0.5 + 1e-9

# locate(shared, block) -> (the block with unusable rows weightless, positions, widths, kinds)
# Kinds are whole numbers below 256, and units of different kinds never share a cell.
Locate = Callable[[Tree, Rows], tuple[Rows, Array, Array, Array]]


class Lattice(NamedTuple):
    """Level l holds widths near `unit * 2**(l / levels_per_octave)`, in steps of `step` widths."""

    origin: Array
    unit: Array
    step: Array
    levels_per_octave: Array

    def spacing(self, level: Array) -> Array:
        log_width = level * (math.log(2) / self.levels_per_octave)
        return self.unit * self.step * exp(log_width)


class Cells(NamedTuple):
    """Occupied cells in order of position, followed under `jit` by weightless ones."""

    level: Array
    index: Array
    weight: Array
    member: Tree  # for each column, its value for some unit in the cell
    moments: Array  # weighted sums of a, b, a², ab, b²: the first two columns, less the member's
    overflowed: Array


class _Table(NamedTuple):
    keys: Array
    places: Array
    sums: Array
    member: Tree
    taken: Array  # at least this many slots; all of them if a unit found none


def _once_if(needed: Array, change: Callable[[Tree], Tree], arrays: Tree) -> Tree:
    """As a loop, since XLA updates a loop's arrays in place and copies a branch's."""
    return jax.lax.while_loop(lambda s: s[0], lambda s: (False, change(s[1])), (needed, arrays))[1]


def _claim_slots(table: _Table, key: Array, slot: Array, pending: Array) -> tuple[Array, ...]:
    """Open addressing for a whole block: the largest key takes a free slot, the rest move on.

    Once the crowded cells are in, most blocks find every unit's cell without entering the loop.
    """
    size, patience = table.keys.shape[0], len(key) // 1024 * (len(key) > _CONTENDED_ROWS)

    def probe(state: tuple[Array, ...]) -> tuple[Array, ...]:
        keys, slot, pending, fresh, probes = state
        claiming = pending & (keys[slot] == _EMPTY)
        if patience:  # Writes to one slot queue up on an accelerator, so a few units go first.
            turn = jnp.maximum(patience >> jnp.minimum(3 * probes, 60), 1)
            claiming &= jnp.arange(len(key)) % turn == 0
        keys = keys.at[jnp.where(claiming, slot, size)].max(key, mode="drop")
        found = keys[slot]
        pending &= found != key
        # The stride grows, since a small fixed one could stay inside a run of taken slots.
        stride = (((key ^ (key >> 37)) * 0x2545F4914F6CDD1D) >> 40) | 1
        moving = pending & (found != _EMPTY)
        slot = jnp.where(moving, (slot + stride + 1237 * probes) & (size - 1), slot)
        return keys, slot, pending, fresh | (claiming & ~pending), probes + 1

    keys, slot, pending, fresh, _ = jax.lax.while_loop(
        lambda state: state[2].any() & (state[4] < _MAX_PROBES),
        probe,
        (table.keys, slot, pending & (table.keys[slot] != key), jnp.zeros_like(pending), 0),
    )
    return keys, slot, pending, fresh


def added(sums: Array, slot: Array, terms: Array) -> Array:
    """A large block adds into many copies of the table, so that fewer additions queue up."""
    if is_eager():
        return sums + np.stack([np.bincount(slot, term, len(sums)) for term in terms.T], axis=1)
    if len(slot) <= _CONTENDED_ROWS:
        return sums.at[slot].add(terms, mode="drop")
    copies = max(1, min(len(slot), 2**22) // len(sums))
    spread = jnp.zeros((copies, *sums.shape))
    return sums + spread.at[jnp.arange(len(slot)) % copies, slot].add(terms, mode="drop").sum(
        axis=0
    )


@dataclass(frozen=True)
class _Insert:
    locate: Locate
    portable = True

    def __call__(self, shared: Tree, table: _Table, block: Rows) -> tuple[_Table, None]:
        """Once the table has overflowed, the remaining blocks cost nothing."""
        if is_eager():  # NumPy sorts, so each unit starts as a cell of its own.
            (columns, weights), places, _, key = self._placed(shared, block)
            sums = np.pad(weights[:, None], [(0, 0), (0, 5)])
            own = _Table(np.where(weights > 0, key, _EMPTY), places, sums, columns, table.taken)
            return _united(table, own), None
        room = table.taken <= len(table.keys) // 2
        return _once_if(room, lambda table: self._inserted(shared, table, block), table), None

    def _placed(self, shared: Tree, block: Rows) -> tuple[Rows, Array, Array, Array]:
        """The screened block, and each unit's level and index, level with its kind, and key."""
        context, lattice = shared
        block, position, width, kind = self.locate(context, block)
        width = xp.maximum(width, 2.0**-49 * xp.abs(position))  # A cell spans several floats.
        level = xp.floor(
            log(width / lattice.unit) * (lattice.levels_per_octave / math.log(2)) + _HALF
        )
        index = xp.floor((position - lattice.origin) / lattice.spacing(level) + PHASE)
        whole_level = (level + 4099 * kind).astype(xp.int64)
        key = (index + 0.5).view(xp.int64) + whole_level
        return block, xp.stack([level, index], axis=1), whole_level, key

    def _inserted(self, shared: Tree, table: _Table, block: Rows) -> _Table:
        (columns, weights), places, whole_level, key = self._placed(shared, block)
        size, index = table.keys.shape[0], places[:, 1]
        # Neighbours in one level take neighbouring slots, and so never collide.
        slot = (index.astype(jnp.int64) + whole_level * (int(size * PHASE) | 1)) & (size - 1)
        keys, slot, lost, fresh = _claim_slots(table, key, slot, weights > 0)

        def record(stored: Tree) -> Tree:
            place, values = jnp.where(fresh, slot, size), (columns, places)
            return jax.tree.map(lambda a, new: a.at[place].set(new, mode="drop"), stored, values)

        member, held = _once_if(fresh.any(), record, (table.member, table.places))
        a, b = (columns[i] - member[i][slot] for i in (0, 1))
        terms = jnp.stack([jnp.ones_like(a), a, b, a * a, a * b, b * b], axis=1)
        target = jnp.where(weights > 0, slot, size)
        sums = added(table.sums, target, weights[:, None] * terms)
        taken = _once_if(fresh.any(), lambda _: (keys != _EMPTY).sum(), table.taken)
        return _Table(keys, held, sums, member, jnp.where(lost.any(), size, taken))


def _united(first: _Table, second: _Table) -> _Table:
    """Two tables as one list of their cells, which is no longer a hash table.

    Traced, it keeps its size, and cells beyond that are an overflow which `group` sees.
    """
    size = {} if is_eager() else {"size": len(first.keys), "fill_value": _EMPTY}
    held = [table.keys != _EMPTY if is_eager() else slice(None) for table in (first, second)]
    keys, places, sums, member = jax.tree.map(
        lambda a, b: xp.concatenate([a[held[0]], b[held[1]]]), first[:-1], second[:-1]
    )
    keys, kept, cell = xp.unique(keys, return_index=True, return_inverse=True, **size)
    # Moments are moved to the member that is kept.
    (n, a, b, aa, ab, bb), (u, v) = sums.T, (column - column[kept][cell] for column in member[:2])
    moved = (
        n,
        a + n * u,
        b + n * v,
        aa + u * (2 * a + n * u),
        ab + u * b + v * (a + n * u),
        bb + v * (2 * b + n * v),
    )
    sums = xp.stack([bincount(cell, moment, len(keys)) for moment in moved], axis=1)
    member = jax.tree.map(lambda column: column[kept], member)
    return _Table(keys, places[kept], sums, member, xp.maximum(first.taken, second.taken))


def group(
    locate: Locate,
    shared: Tree,
    rows: Rows,
    lattice: Lattice,
    slots: int,
    max_slots: int,
) -> Cells:
    """Group `rows` in one pass. More than `slots / 2` cells (a power of two) is an overflow.

    Eagerly, a table that overflows is tried again at eight times the size, up to `max_slots`.
    """
    table = _Table(
        keys=xp.full(slots, _EMPTY),
        places=xp.zeros((slots, 2)),
        sums=xp.zeros((slots, 6)),
        member=jax.tree.map(lambda a: xp.zeros(slots, a.dtype), rows.columns),
        taken=xp.zeros((), int),
    )
    insert = _Insert(locate)
    table, _ = fold_units(
        insert, (shared, lattice), table, rows, merge=_united, keep=False, plain=True
    )
    occupied = table.keys != _EMPTY
    overflowed = xp.maximum(table.taken, occupied.sum()) > slots // 2
    if is_eager() and overflowed and slots < max_slots:
        return group(locate, shared, rows, lattice, 8 * slots, max_slots)
    kept = nonzero(occupied, slots // 2)
    real = xp.arange(len(kept)) < occupied.sum()
    level, index = table.places[kept].T
    order = xp.argsort(xp.where(real, index * lattice.spacing(level), xp.inf))
    kept, real = kept[order], real[order]
    sums = table.sums[kept] * real[:, None]
    return Cells(
        level=level[order],
        index=index[order],
        weight=sums[:, 0],
        member=jax.tree.map(lambda a: a[kept], table.member),
        moments=sums[:, 1:],
        overflowed=overflowed,
    )


def nonzero(mask: Array, capacity: int) -> Array:
    """At most `capacity` indices where `mask` holds; under `jit`, padded to it with zeros."""
    return mask.nonzero()[0][:capacity] if is_eager() else jnp.nonzero(mask, size=capacity)[0]


def moment_matched_rows(cells: Cells) -> Rows:
    """Up to four rows a cell, with its weight and its first two columns' means and covariance."""
    a, b, aa, ab, bb = (cells.moments / xp.where(cells.weight > 0, cells.weight, 1.0)[:, None]).T

    def spread(variance: Array, mean_square: Array) -> Array:
        return root(xp.where(variance > 1e-12 * mean_square, variance, 0.0))

    sd_b = spread(bb - b * b, bb)
    slope = xp.where(sd_b > 0, (ab - a * b) / xp.where(sd_b > 0, sd_b, 1.0), 0.0)
    sd_a = spread(aa - a * a - slope * slope, aa)
    u, v = xp.asarray([[1.0], [1.0], [-1.0], [-1.0]]), xp.asarray([[1.0], [-1.0], [1.0], [-1.0]])
    # Where a direction has no spread its two rows coincide, and the first takes both weights.
    share = xp.where(sd_b > 0, 0.5, u > 0) * xp.where(sd_a > 0, 0.5, v > 0)
    first = cells.member[0] + a + slope * u + sd_a * v
    second = cells.member[1] + b + sd_b * u
    others = (xp.broadcast_to(column, first.shape) for column in cells.member[2:])
    rows = Rows((first, second, *others), share * cells.weight)
    rows = jax.tree.map(lambda array: array.T.ravel(), rows)
    kept = nonzero(rows.weights > 0, rows.size)
    columns, weights = jax.tree.map(lambda array: array[kept], rows)
    return Rows(columns, weights * (xp.arange(len(kept)) < (rows.weights > 0).sum()))
