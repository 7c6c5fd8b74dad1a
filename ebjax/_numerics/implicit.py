"""A solve in float64 whose derivative comes from a rule, and never from its iterations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from .backend import is_eager, is_traced, running
from .precision import in_float64
from .pytree import Array, Tree

# solve(*inputs, **static) -> (results, diagnostics), where only the results have a derivative
Solve = Callable[..., tuple[Tree, Tree]]
# rule(results, diagnostics, inputs_at, moving, tangents) -> the results' tangents, where
# inputs_at(moving) gives the inputs from those of their leaves that move
Rule = Callable[..., Tree]


def _refilled(tree: Tree, marked: tuple[bool, ...], values: Any) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    new = iter(values)
    pairs = zip(leaves, marked, strict=True)
    return jax.tree.unflatten(structure, [next(new) if mark else leaf for leaf, mark in pairs])


def _tangents(
    output: Tree, inputs: Tree, tangents: list[Array], *, rule: Rule, marked: tuple
) -> Tree:
    moving = [leaf for leaf, mark in zip(jax.tree.leaves(inputs), marked, strict=True) if mark]
    return rule(*output, partial(_refilled, inputs, marked), moving, tangents)


def _zero(value: Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(value).to_tangent_aval())


def _with_rule(solve: Callable[[Tree], Tree], move: Callable[..., Tree], inputs: Tree) -> Tree:
    """Concrete leaves stay out of JAX's hands, which would round them to float32."""
    traced = tuple(map(is_traced, jax.tree.leaves(inputs)))

    @jax.custom_jvp
    def run(*values: Array) -> Tree:
        return solve(_refilled(inputs, traced, map(jnp.asarray, values)))

    def jvp(values: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Tree, Tree]:
        output, steps = run(*values), iter(tangents)
        marked = tuple(mark and not isinstance(next(steps), SymbolicZero) for mark in traced)
        moving = [step for step in tangents if not isinstance(step, SymbolicZero)]
        moved = move(output, _refilled(inputs, traced, map(jnp.asarray, values)), moving, marked)
        return output, (moved, jax.tree.map(_zero, output[1]))

    run.defjvp(jvp, symbolic_zeros=True)
    return run(*filter(is_traced, jax.tree.leaves(inputs)))


def _solved(*inputs: Tree, solve: Solve, rule: Rule, **static: Any) -> tuple[Tree, Tree]:
    """JAX may drop the outer rule inside a loop. This one then serves, and solves twice."""
    if is_eager():
        return solve(*inputs, **static)

    def staged(inputs: Tree) -> Tree:
        with running(eagerly=False):
            return jax.tree.map(jnp.asarray, solve(*inputs, **static))

    def move(output: Tree, inputs: Tree, tangents: list[Array], marked: tuple) -> Tree:
        with running(eagerly=False):
            wide = jax.tree.map(lambda leaf: leaf.astype(float), output)
            return _tangents(wide, inputs, tangents, rule=rule, marked=marked)

    return _with_rule(staged, move, inputs)


def solve_implicitly(solve: Solve, rule: Rule, *inputs: Tree, like: Tree, **static: Any) -> Any:
    """`in_float64(solve, ...)` with `rule` as its derivative.

    The rule is a call of its own, so a gradient solves once. Outside `jit` that solve is eager.
    """
    call = partial(in_float64, _solved, solve=solve, rule=rule, **static)
    if not is_traced(inputs):
        return call(*inputs, like=like, wide=True)
    given = [leaf for leaf in jax.tree.leaves(like) if isinstance(leaf, jax.Array)]
    typed = [
        any(leaf is other for other in given) if given else is_traced(leaf)
        for leaf in jax.tree.leaves(inputs)
    ]

    def typing(inputs: Tree) -> list[Array]:
        return [leaf for leaf, mark in zip(jax.tree.leaves(inputs), typed, strict=True) if mark]

    def move(output: Tree, inputs: Tree, tangents: list[Array], marked: tuple) -> Tree:
        options: Any = {"like": typing(inputs), "staged": True, "rule": rule, "marked": marked}
        return in_float64(_tangents, output, inputs, tangents, **options)

    return _with_rule(lambda inputs: call(*inputs, like=typing(inputs)), move, inputs)
