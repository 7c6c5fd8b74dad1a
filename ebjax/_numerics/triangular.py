"""Stacks of small symmetric matrices, by elimination on the whole stack at once.

LAPACK takes one matrix at a time, and stops at a bad one. Nothing here depends on the scales of
the coordinates. Functions run on NumPy and JAX arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .pytree import Array

_UNROLLED = 3
# Loose enough for a float32 product.
_ASYMMETRY = 1e-5


def module_of(array: Array) -> Any:
    return jnp if isinstance(array, jax.Array) else np


def diagonal(matrices: Array) -> Array:
    return matrices.diagonal(axis1=-2, axis2=-1)


def symmetrised(matrices: Array) -> Array:
    return (matrices + matrices.swapaxes(-1, -2)) / 2


def is_asymmetric(matrices: Array) -> Array:
    sd = abs(diagonal(matrices)) ** 0.5
    skew = abs(matrices - matrices.swapaxes(-1, -2))
    return (skew > _ASYMMETRY * sd[..., None] * sd[..., None, :]).any(axis=(-1, -2))


def _eliminated(system: Array) -> Array:
    """Upper triangular in its first d columns. A pivot that is not positive counts as 1."""
    xp, size = module_of(system), system.shape[-2]

    def clear_below(k: Array, system: Array) -> Array:
        row = system[..., k, :]
        pivot = xp.where(row[..., k] > 0, row[..., k], 1.0)
        factors = xp.where(xp.arange(size) > k, row[..., :size], 0.0) / pivot[..., None]
        return system - factors[..., None] * row[..., None, :]

    if xp is jnp and size > _UNROLLED:
        return jax.lax.fori_loop(0, size - 1, clear_below, system)
    for k in range(size - 1):
        system = clear_below(k, system)
    return system


def pivots(matrices: Array) -> Array:
    """Each variance given the coordinates before it. All are positive if the matrix is definite."""
    return diagonal(_eliminated(symmetrised(matrices)))


def whitener(matrices: Array) -> Array:
    """The lower triangular W with WᵀW = matrix⁻¹. It is finite for a singular matrix too."""
    return (_whitener if module_of(matrices) is np else _whitener_with_rule)(matrices)


def _whitener(matrices: Array) -> Array:
    xp, size = module_of(matrices), matrices.shape[-1]
    identity = xp.broadcast_to(xp.eye(size), matrices.shape)
    system = _eliminated(xp.concatenate([symmetrised(matrices), identity], axis=-1))
    variances = diagonal(system[..., :size])
    return system[..., size:] / xp.sqrt(xp.where(variances > 0, variances, 1.0))[..., None]


_whitener_with_rule = jax.custom_jvp(_whitener)


@_whitener_with_rule.defjvp
def _whitener_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor, size = _whitener_with_rule(*primals), primals[0].shape[-1]
    change = factor @ symmetrised(tangents[0]) @ factor.swapaxes(-1, -2)
    return factor, (change * (np.eye(size) / 2 - np.tri(size))) @ factor


def applied(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def gram(matrices: Array) -> Array:
    """AᵀA."""
    return matrices.swapaxes(-1, -2) @ matrices
