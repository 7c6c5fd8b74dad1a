"""Derivatives for both executors: JAX's when tracing, and `Taylor` arrays on NumPy."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from .backend import is_eager, traced_once
from .pytree import Array, Tree
from .taylor import Taylor, chained, derivative, value_of

Function = Callable[..., Tree]
# Up to this many variables, forward mode beats reverse mode.
FEW_VARIABLES = 3


def with_partials(*partials: Function | None) -> Callable[[Function], Function]:
    """Gives an elementwise function one partial derivative an argument.

    None stands for JAX's forward mode. Each is used only if its argument moves, and is computed
    once for any number of directions.
    """

    def decorate(function: Function) -> Function:
        staged = traced_once(function)

        def partial(index: int) -> Function:
            return partials[index] or jax.jacfwd(staged, index)

        return _with_rule(staged, lambda moving, at: [partial(i)(*at) for i in moving])

    return decorate


def with_gradient(gradient: Function) -> Callable[[Function], Function]:
    """`with_partials`, for partials that share their work."""

    def chosen(moving: list[int], at: Sequence[Array]) -> list[Tree]:
        return list(map(gradient(*at).__getitem__, moving))

    return lambda function: _with_rule(function, chosen)


def _with_rule(function: Function, partials: Function) -> Function:
    traced = jax.custom_jvp(function)

    def rule(at: tuple[Array, ...], steps: tuple[Array, ...]) -> tuple[Tree, Tree]:
        moving = [i for i, step in enumerate(steps) if not isinstance(step, SymbolicZero)]

        def total(*slopes: Array) -> Array:
            terms = (slope * steps[i] for slope, i in zip(slopes, moving, strict=True))
            return functools.reduce(operator.add, terms)

        return traced(*at), jax.tree.map(total, *partials(moving, at))

    traced.defjvp(rule, symbolic_zeros=True)

    @functools.wraps(function)
    def call(*at: Array) -> Tree:
        if not is_eager():
            return traced(*at)
        moving = [i for i, arg in enumerate(at) if type(arg) is Taylor]
        if not moving:
            return function(*at)
        values = list(map(value_of, at))
        inner = list(values)
        if at[moving[0]].order > 1:  # Second partials are the first derivatives of the partials.
            for place, i in enumerate(moving):
                inner[i] = Taylor(values[i], {(place,): 1.0}, 1)

        def composed(value: Array, *slopes: Array) -> Taylor:
            def second(a: int, b: int) -> Array:
                """Partials that hold only where the arguments are tied need not be symmetric."""
                own = derivative(slopes[a], b)
                return own if a == b else (own + derivative(slopes[b], a)) / 2

            firsts = [functools.partial(value_of, slope) for slope in slopes]
            pairs = ((a, b) for b in range(len(slopes)) for a in range(b + 1))
            seconds = {pair: functools.partial(second, *pair) for pair in pairs}
            return chained(value, [at[i] for i in moving], firsts, seconds)

        return jax.tree.map(composed, function(*values), *partials(moving, inner))

    return call


def with_slope(function: Callable[[Array], Array], at: Array) -> tuple[Array, Array]:
    """The value and the derivative of an elementwise `function`."""
    if not is_eager():
        return jax.jvp(function, (at,), (jax.numpy.ones_like(at),))
    result = function(Taylor(at, {(0,): 1.0}, 1))
    return value_of(result), derivative(result, 0)


def expanded(function: Callable[[Array], Array], at: Array, order: int) -> Tree:
    """The value of `function` of a vector, and its derivatives up to `order`, which is 1 or 2.

    Their axes come after those of the value, and before that of units if `at` has one.
    """
    if not is_eager():
        return (_first_order, _second_order)[order - 1](function, at)
    result, size = function(Taylor.variables(at, order)), len(at)
    own = np.ndim(result) - (at.ndim - 1)

    def table(rank: int) -> Array:
        shape = (size,) * rank
        entries = np.array([derivative(result, *key) for key in np.ndindex(shape)], float)
        entries = entries.reshape(shape + np.shape(result))
        return np.moveaxis(entries, range(rank), range(own, own + rank))

    return value_of(result), *map(table, range(1, order + 1))


def _first_order(function: Callable[[Array], Array], at: Array) -> tuple[Array, Array]:
    jacobian: Any = jax.jacfwd if len(at) <= FEW_VARIABLES else jax.jacrev
    return jacobian(lambda at: (function(at),) * 2, has_aux=True)(at)[::-1]


def _second_order(function: Callable[[Array], Array], at: Array) -> tuple[Array, Array, Array]:
    def slope(at: Array) -> tuple[Array, Tree]:
        lower = _first_order(function, at)
        return lower[1], lower

    curvature, lower = jax.jacfwd(slope, has_aux=True)(at)
    return *lower, curvature
