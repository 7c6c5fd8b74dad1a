"""A smooth objective in a few coordinates, and the passes over units that evaluate it."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from ..._numerics.backend import is_eager, where, xp
from ..._numerics.derivatives import FEW_VARIABLES, expanded
from ..._numerics.executor import portable, runs_on_host
from ..._numerics.pytree import Array, Record, Tree
from ..._numerics.staging import compiled, fetch
from ..._passes.units import MANY_ROWS, Rows, fold_units

# The most coordinates whose Hessian is formed by autodiff.
DENSE_COORDINATES = 64


class Terms(Record):
    """The objective, as `finish` of `count` sums over units. The first sum is the log-likelihood.

    Coordinates are scaled so that a step of 1 is large, and the objective is even about each
    boundary of a parameter. So an optimum on a boundary is an ordinary stationary point.
    """

    _portable: ClassVar[Any] = False
    count = 1
    width = 1  # about how many values one unit holds
    usual_rows = 4096  # those of a sample, whose compiled passes then serve for more rows too
    generic = True  # whether `derivatives` are left to autodiff
    plain = False  # whether a unit's formulas are short
    finished = False  # whether `finish` does more than take the first sum

    def by_unit(self, coordinates: Array, block: Rows) -> tuple[Array, Array]:
        """Row weights, and finite terms of shape (count, rows)."""
        raise NotImplementedError

    def finish(self, coordinates: Array, sums: Array) -> Array:
        return sums[0]

    def results(self, coordinates: Array) -> Tree:
        """What users get."""
        raise NotImplementedError

    def nearest_boundary(self, coordinates: Array) -> Array:
        """For each coordinate, NaN if it has none."""
        return math.nan * coordinates

    def sums(self, coordinates: Array, block: Rows) -> Array:
        weights, values = self.by_unit(coordinates, block)
        return where(weights > 0, values, 0.0) @ weights

    def sums_at(self, candidates: Array, block: Rows) -> Array:
        """`sums` for each row of `candidates`."""
        return _for_rows(lambda at: self.sums(at, block), candidates)

    def derivatives(self, coordinates: Array, block: Rows, order: int) -> Tree:
        """`sums` and their derivatives up to `order`, which is 1 or 2."""
        return expanded(functools.partial(self.sums, block=block), coordinates, order)

    def has_hessian(self, size: int) -> bool:
        return size <= DENSE_COORDINATES or not self.generic

    def stiffness(self, coordinates: Array, gradient: Array) -> Array:
        """Curvature that holds coordinates in place, beyond the objective's own."""
        return xp.zeros_like(coordinates)

    def narrowed(self, index: Array) -> "Terms":
        """The same objective in these coordinates, with the others at 0."""
        raise NotImplementedError


class Expansion(NamedTuple):
    """The objective for each unit of weight, to second order."""

    value: Array
    gradient: Array
    hessian: Array
    log_likelihood: Array  # the total, without any penalty
    score: Array  # its gradient


@portable
def _add_derivatives(shared: Tree, totals: Tree, block: Rows) -> tuple[Tree, None]:
    terms, at = shared
    return _add(totals, terms.derivatives(at, block, len(totals) - 1)), None


def _add_sums(shared: Tree, totals: Array, block: Rows) -> tuple[Array, None]:
    return totals + shared[0].sums(shared[1], block), None


@portable
def _add_candidates(shared: Tree, totals: Array, block: Rows) -> tuple[Array, None]:
    terms, candidates = shared
    return totals + terms.sums_at(candidates, block), None


_add = functools.partial(jax.tree.map, operator.add)


def _for_rows(function: Callable[..., Array], *arrays: Array) -> Array:
    return np.stack(list(map(function, *arrays))) if is_eager() else jax.vmap(function)(*arrays)


def _finished_expansion(terms: Terms, at: Array, sums: Tree) -> Tree:
    def near(move: Array) -> Array:
        return terms.finish(at + move, sums[0] + (sums[1] + sums[2] @ move / 2) @ move)

    return expanded(near, xp.zeros_like(at), 2)


def _finished_values(terms: Terms, candidates: Array, sums: Array) -> Array:
    return _for_rows(terms.finish, candidates, sums)


_COMPILED = {function: compiled(function) for function in (_finished_expansion, _finished_values)}


def _finished(function: Callable[..., Tree], terms: Terms, *args: Tree) -> Tree:
    return (
        function(terms, *args) if runs_on_host(terms) else fetch(_COMPILED[function](terms, *args))
    )


class Objective(NamedTuple):
    terms: Terms
    rows: Rows
    total_weight: Array
    # Fewer rows with nearly the same Hessian, which spare a pass over `rows` its own.
    cells: Rows | None = None

    def _fold(self, step: Callable[..., Tree], at: Array, zero: Tree, copies: int) -> Tree:
        width = self.terms.width * copies
        return fold_units(
            step,
            (self.terms, at),
            zero,
            self.rows,
            merge=_add,
            width=width,
            keep=False,
            in_cache=self.terms.width > 1,
            plain=self.terms.width == 1 and (self.terms.plain or self.rows.size < MANY_ROWS),
            usual_rows=self.terms.usual_rows,
        )[0]

    def value(self, coordinates: Array) -> Array:
        """For tracing and differentiating."""
        sums = self._fold(_add_sums, coordinates, xp.zeros(self.terms.count), 1)
        return self.terms.finish(coordinates, sums) / self.total_weight

    def sums(self, coordinates: Array, order: int) -> Tree:
        """The terms' sums and their derivatives up to `order`, which is 1 or 2."""
        size = len(coordinates)
        zero = tuple(xp.zeros((self.terms.count, *[size] * k)) for k in range(order + 1))
        if order == 1:
            return self._fold(_add_derivatives, coordinates, zero, 1)
        copies = size if size > FEW_VARIABLES and self.terms.generic else 1
        if self.cells is None:
            return self._fold(_add_derivatives, coordinates, zero, copies)
        hessian = self._replace(rows=self.cells)._fold(_add_derivatives, coordinates, zero, copies)[
            2
        ]
        return *self.sums(coordinates, 1), hessian

    def gradient(self, coordinates: Array, sums: Tree = None) -> Array:
        """For tracing."""
        values, slopes = self.sums(coordinates, 1) if sums is None else sums
        direct, by_sums = jax.grad(self.terms.finish, (0, 1))(coordinates, values)
        return (direct + by_sums @ slopes) / self.total_weight

    def values(self, candidates: Array) -> Array:
        """One pass for all rows of `candidates`. An undefined value is -inf."""
        zero = xp.zeros((len(candidates), self.terms.count))
        sums = self._fold(_add_candidates, candidates, zero, len(candidates))
        totals = (
            _finished(_finished_values, self.terms, candidates, sums)
            if self.terms.finished
            else sums[:, 0]
        )
        return xp.where(totals < xp.inf, totals / self.total_weight, -xp.inf)

    def expansion(self, coordinates: Array, sums: Tree = None) -> Expansion:
        sums = self.sums(coordinates, 2) if sums is None else sums
        if self.terms.finished:
            totals = _finished(_finished_expansion, self.terms, coordinates, sums)
        else:
            totals = [part[0] for part in sums]
        value, gradient, hessian = (part / self.total_weight for part in totals)
        return Expansion(value, gradient, hessian, sums[0][0], sums[1][0])
