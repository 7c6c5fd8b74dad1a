"""Several small problems of mixture weights at once, each with a few pseudo-counts.

The objective Σ_i n_i log (L w)_i + Σ_k α_k log w_k is strictly concave, so its maximum is a smooth
function of L. That is the central path of a primal-dual interior-point method, stopped at α.
"""

from typing import NamedTuple

import jax

from ..._numerics.backend import constant, is_eager, xp
from ..._numerics.pytree import Array
from ..._numerics.staging import while_loop
from ..._special.elementary import root


class Weights(NamedTuple):
    weights: Array  # (problems, components)
    leverage: Array  # of one unit in each row, (problems, rows)
    gap: Array  # what a Newton step predicts, in all the problems together
    steps: Array


def _expansion(table: Array, counts: Array, pseudo: Array, weights: Array) -> tuple[Array, ...]:
    """The gradient and negative Hessian of the likelihood, with Σ w = 1 by its multiplier."""
    roots = root(counts)
    scores = table * (roots / (weights[:, None] @ table))
    total = counts.sum() + pseudo.sum(axis=1, keepdims=True)
    return scores @ roots - total, scores @ scores.swapaxes(1, 2)


def _system(curvature: Array, weights: Array, products: Array) -> Array:
    """The Newton matrix for relative changes, in which it is well scaled."""
    identity = xp.eye(weights.shape[1])
    return curvature * weights[:, None] * weights[..., None] + identity * products[:, None]


def penalised_weights(
    table: Array, counts: Array, pseudo: Array, tol: Array, max_steps: int
) -> Weights:
    """`table` is positive, of shape (problems, components, rows). `tol` is for the total."""
    fixed = constant((table, counts, pseudo))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        weights, products, _, steps = state  # products of weights and their dual variables
        slope, curvature = _expansion(*fixed, weights)
        aim = xp.maximum(fixed[2], 0.1 * products.mean(axis=1, keepdims=True))
        residual = weights * slope + aim
        move = xp.linalg.solve(_system(curvature, weights, products), residual[..., None])[..., 0]
        dual = aim / products - 1 - move
        # Neither variable may lose more than nine tenths of its value.
        primal, dual = (
            1 + m * 0.9 / xp.maximum(-m.min(axis=1, keepdims=True), 0.9) for m in (move, dual)
        )
        gap = (residual * move).sum() / 2 + xp.abs(aim - fixed[2]).sum()
        return weights * primal, products * primal * dual, gap, steps + 1

    size, total = table.shape[1], fixed[1].sum()
    start = xp.full(pseudo.shape, 1 / size), fixed[2] + 0.1 * total / size
    weights, _, gap, steps = while_loop(
        lambda state: (state[2] > constant(tol)) & (state[3] < max_steps),
        step,
        (*start, xp.full((), xp.inf, float), xp.zeros((), int)),
    )
    # Newton steps from the optimum carry its derivatives: two are exact up to the third.
    for _ in range(0 if is_eager() else 2):
        slope, curvature = _expansion(table, counts, pseudo, weights)
        residual = (weights * slope + pseudo)[..., None]
        move = xp.linalg.solve(_system(curvature, weights, pseudo), residual)[..., 0]
        weights = weights * (1 + move - (gap > tol) * jax.lax.stop_gradient(move))
    weights = weights / weights.sum(axis=1, keepdims=True)
    shares = table * weights[..., None]
    shares = shares / shares.sum(axis=1, keepdims=True)
    information = (shares * counts) @ shares.swapaxes(1, 2) + xp.eye(size) * pseudo[:, None]
    leverage = (shares * (xp.linalg.inv(information) @ shares)).sum(axis=1)
    return Weights(weights, leverage, gap, steps)
