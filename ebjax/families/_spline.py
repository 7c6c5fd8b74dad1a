"""The natural cubic spline basis of the g-model. Its penalty depends on this choice of basis."""

from .._numerics.backend import xp
from .._numerics.pytree import Array


def _b_splines(x: Array, knots: Array, derivative: int) -> Array:
    """Cubic B-splines at `x` in [0, 1], by the Cox–de Boor recursion."""
    x = x[:, None]
    left, right = knots[:-1], knots[1:]
    values = 1.0 * ((left <= x) & ((x < right) | ((right == 1) & (left < 1))))
    for degree in (1, 2, 3):
        left, right = knots[:-degree], knots[degree:]
        scaled = values / xp.where(right > left, right - left, 1.0)
        if degree > 3 - derivative:
            values = degree * (scaled[:, :-1] - scaled[:, 1:])
        else:
            values = ((x - left) * scaled)[:, :-1] + ((right - x) * scaled)[:, 1:]
    return values


def natural_spline_basis(grid: Array, df: int) -> Array:
    """Of shape (M, df), with columns of mean 0 and length 1."""
    x = (grid - grid.min()) / (grid.max() - grid.min())
    knots = xp.concatenate([xp.zeros(4), xp.quantile(x, xp.arange(1, df) / df), xp.ones(4)])
    # The combinations without an intercept that are straight at both ends.
    bends = _b_splines(xp.asarray([0.0, 1.0]), knots, 2)[:, 1:]
    basis = _b_splines(x, knots, 0)[:, 1:]
    # Householder reflections, as in a QR factorisation, whose full form JAX cannot differentiate.
    for _ in range(2):
        first = bends[0]
        length = xp.where(first[0] < 0, -1, 1) * xp.linalg.norm(first)
        mirror = first + length * (xp.arange(len(first)) == 0)
        reflection = xp.eye(len(first)) - 2 * mirror * mirror[:, None] / (mirror @ mirror)
        basis, bends = (basis @ reflection)[:, 1:], (bends @ reflection)[1:, 1:]
    basis -= basis.mean(axis=0)
    return basis / xp.linalg.norm(basis, axis=0)
