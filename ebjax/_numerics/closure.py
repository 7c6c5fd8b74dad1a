"""A user's function as a pytree, whose leaves are the arrays and tracers that it closes over."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .pytree import Array, Record, Tree
from .staging import is_traced


@dataclass(frozen=True)
class _Program:
    # The text is part of the identity, so a changed global never meets stale compiled code.
    function: Callable[..., Array]
    text: str
    structure: Any
    jaxpr: Any = field(compare=False)


class Closure(Record):
    """`function`, traced in float64 on arguments of the shapes and types of `examples`."""

    _static = ("program",)
    program: _Program
    constants: list[Array]

    def __init__(
        self, name: str, function: Callable[..., Tree], *examples: Tree, identity: Any = None
    ) -> None:
        """With an `identity`, which stands for `function` in caches, the result is any pytree."""
        if not callable(function):
            raise ValueError(f"{name} must be a function, not {type(function).__name__}")

        def traced(*args: Tree) -> Tree:
            result = function(*args)
            as_floats = partial(jnp.asarray, dtype=float)
            return as_floats(result) if identity is None else jax.tree.map(as_floats, result)

        with jax.enable_x64(True):
            closed, shapes = jax.make_jaxpr(traced, return_shape=True)(*examples)
        structure = jax.tree.structure(shapes)
        program = _Program(identity or function, str(closed.jaxpr), structure, closed.jaxpr)
        # As NumPy arrays, constants have no say in whether results are JAX arrays.
        constants = [c if is_traced(c) else np.array(c) for c in closed.consts]
        super().__init__(program=program, constants=constants)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.jaxpr.outvars[0].aval.shape

    def __call__(self, *args: Tree) -> Tree:
        jaxpr = self.program.jaxpr
        pairs = zip(
            [*self.constants, *jax.tree.leaves(args)],
            [*jaxpr.constvars, *jaxpr.invars],
            strict=True,
        )
        values = [jnp.asarray(value).astype(variable.aval.dtype) for value, variable in pairs]
        held = len(self.constants)
        results = jax.core.eval_jaxpr(jaxpr, values[:held], *values[held:])
        return jax.tree.unflatten(self.program.structure, map(jnp.asarray, results))

    def __repr__(self) -> str:
        return getattr(self.program.function, "__name__", "<function>")
