"""A user's function as a pytree, whose leaves are the arrays and numbers that it closes over.

Functions that trace to the same operations then share their compiled code.
"""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Literal, Var

from .backend import is_traced
from .pytree import Array, Record, Tree

# XLA simplifies formulas with these numbers, such as powers, so they stay in the program.
_PLAIN_NUMBERS = 0, 0.5, 1, 2, 3
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


@dataclass(frozen=True)
class _Program:
    digest: bytes
    structure: Any
    owner: Any  # the function, if it has Python code that no digest covers
    name: str = field(compare=False)
    jaxpr: Any = field(compare=False)
    reverse_only: bool = field(compare=False)


class Closure(Record):
    """`function`, traced in float64 on arguments of the shapes and types of `examples`."""

    _portable = False
    _static = ("program",)

    program: _Program
    constants: list[Array]
    numbers: Array  # as from `_in_pieces`

    def __init__(
        self, name: str, function: Callable[..., Tree], *examples: Tree, identity: Any = None
    ) -> None:
        """With an `identity`, the user's function inside `function`, the result is any pytree."""
        if not callable(function):
            raise ValueError(f"{name} must be a function, not {type(function).__name__}")

        def traced(*args: Tree) -> Tree:
            result = function(*args)
            as_floats = partial(jnp.asarray, dtype=float)
            return as_floats(result) if identity is None else jax.tree.map(as_floats, result)

        with jax.enable_x64(True):
            closed, shapes = jax.make_jaxpr(traced, return_shape=True)(*examples)
        jaxpr, numbers = _without_numbers(closed.jaxpr)
        equations, owner = list(_equations(jaxpr)), identity or function
        program = _Program(
            _digest(jaxpr, equations),
            jax.tree.structure(shapes),
            _Identity(owner) if any(map(_is_opaque, equations)) else None,
            getattr(owner, "__name__", "<function>"),
            jaxpr,
            any("custom_vjp" in equation.primitive.name for equation in equations),
        )
        # As NumPy arrays, constants have no say in whether results are JAX arrays.
        constants = [c if is_traced(c) else _in_pieces(np.array(c)) for c in closed.consts]
        super().__init__(program=program, constants=constants, numbers=numbers)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.jaxpr.outvars[0].aval.shape

    def compared_numbers(self) -> list[float]:
        """The concrete numbers that the function is written with, if it makes any comparison."""
        jaxpr = self.program.jaxpr
        if not any(eqn.primitive.name in ("lt", "le", "gt", "ge") for eqn in jaxpr.eqns):
            return []
        found = [a.val for eqn in jaxpr.eqns for a in eqn.invars if isinstance(a, Literal)]
        for value, variable in zip([*self.constants, *self.numbers], jaxpr.invars, strict=False):
            if not is_traced(value) and variable.aval.size <= 2:
                found.append(
                    value.view(variable.aval.dtype) if value.ndim > variable.aval.ndim else value
                )
        return [float(number) for value in found for number in np.ravel(value)]

    def __call__(self, *args: Tree) -> Tree:
        jaxpr = self.program.jaxpr
        leaves = [*self.constants, *self.numbers, *jax.tree.leaves(args)]
        pairs = zip(leaves, jaxpr.invars, strict=True)
        values = [_typed(leaf, variable.aval) for leaf, variable in pairs]
        run = partial(jax.core.eval_jaxpr, jaxpr, [])
        results = (_by_reverse(run) if self.program.reverse_only else run)(*values)
        return jax.tree.unflatten(self.program.structure, map(jnp.asarray, results))

    def __repr__(self) -> str:
        return self.program.name


class _Identity:
    """Equal for the same function alone, whether or not that is hashable."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.function is self.function

    def __hash__(self) -> int:
        return id(self.function)


def _in_pieces(array: np.ndarray) -> np.ndarray:
    """A 64-bit integer as four 16-bit ones, which any float type carries unrounded."""
    wide = array.dtype.kind in "iu" and array.itemsize == 8
    return np.ascontiguousarray(array[..., None]).view(np.uint16) if wide else array


def _typed(value: Array, aval: Any) -> Array:
    value = jnp.asarray(value)
    if value.ndim > aval.ndim:
        return jax.lax.bitcast_convert_type(value.astype(jnp.uint16), aval.dtype)
    return value.astype(aval.dtype)


def _without_numbers(jaxpr: Any) -> tuple[Any, np.ndarray]:
    """A program whose inputs are the constants, then the numbers returned, then the arguments."""
    variables: list[Var] = []
    bits = []

    def lifted(atom: Any) -> Any:
        aval = atom.aval
        if not isinstance(atom, Literal) or aval.shape or aval.dtype.itemsize != 8:
            return atom
        value = np.array(atom.val, aval.dtype)
        if abs(value) in _PLAIN_NUMBERS:
            return atom
        variables.append(Var(aval))
        bits.append(value.view(np.int64))
        return variables[-1]

    equations = [eqn.replace(invars=list(map(lifted, eqn.invars))) for eqn in jaxpr.eqns]
    results = list(map(lifted, jaxpr.outvars))
    inputs = [*jaxpr.constvars, *variables, *jaxpr.invars]
    about = jaxpr.debug_info._replace(arg_names=None)
    jaxpr = type(jaxpr)([], inputs, results, equations, jaxpr.effects, about)
    return jaxpr, _in_pieces(np.array(bits, np.int64))


def _inner(equation: Any) -> list[Any]:
    return [value for value in jax.tree.leaves(list(equation.params.values())) if _is_jaxpr(value)]


def _is_jaxpr(value: Any) -> bool:
    return hasattr(value, "eqns")


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in _inner(equation):
            yield from _equations(inner)


def _digest(jaxpr: Any, equations: list[Any]) -> bytes:
    """Of the program's text, and of the values that the text leaves out."""
    digest = hashlib.sha256(str(jaxpr).encode())
    for equation in equations:
        literals = [atom.val for atom in equation.invars if isinstance(atom, Literal)]
        held = [value for inner in _inner(equation) for value in getattr(inner, "consts", ())]
        for value in literals + held:
            keyed = jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(value) if keyed else value).tobytes())
    return digest.digest()


def _is_opaque(equation: Any) -> bool:
    """Whether it holds a callback, or a rule for a transformation from outside JAX."""
    name = equation.primitive.name
    if not name.startswith("custom_"):
        return "callback" in name
    files = [getattr(j, "jaxpr", j).debug_info.func_filename for j in _inner(equation)]
    return not all(file and file.startswith(_JAX_FOLDER) for file in files)


def _by_reverse(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """With forward derivatives of every order, made from reverse ones."""

    @jax.custom_jvp
    def run(*args: Array) -> Tree:
        return function(*args)

    def jvp(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Tree, Tree]:
        moving = tuple(i for i, step in enumerate(tangents) if not isinstance(step, SymbolicZero))

        def moved(_: Array, jacobians: tuple[Array, ...]) -> Array:
            pairs = zip(jacobians, moving, strict=True)
            return sum(jnp.tensordot(own, tangents[i], jnp.ndim(args[i])) for own, i in pairs)

        value = run(*args)
        return value, jax.tree.map(moved, value, _by_reverse(jax.jacrev(function, moving))(*args))

    run.defjvp(jvp, symbolic_zeros=True)
    return run
