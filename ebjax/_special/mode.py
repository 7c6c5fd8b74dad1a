"""A local maximum of a log density, from its values alone."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._numerics.pytree import Array

_MAX_STEPS = 200


class Maximum(NamedTuple):
    place: Array
    height: Array
    width: Array  # the standard deviation of a normal that falls as fast as the steeper side


def local_mode(
    height: Callable[[Array], Array], start: Array, step: Array, low: Array, high: Array
) -> Maximum:
    """Within about a width of the maximum in [low, high] that lies uphill of `start`.

    The step doubles on the way up, and shrinks until it spans only the top. `height` is never NaN.
    """

    def advance(state: tuple[Maximum, Array, Array]) -> tuple[Maximum, Array, Array]:
        (place, _, step), _, count = state
        trials = jnp.clip(place + step * jnp.array([-1.0, 0.0, 1.0]), low, high)
        left, here, right = jax.vmap(height)(trials)
        better, worse = jnp.maximum(left, right), jnp.minimum(left, right)
        rising = better > here
        # A cliff on one side says nothing about the width, unless the other has no room.
        cliff = (worse == -jnp.inf) & (place > low) & (place < high)
        fall = jnp.where(here > -jnp.inf, here - jnp.where(cliff, better, worse), 0.0)
        done = ~rising & (fall <= 4)
        factor = jnp.clip(jax.lax.rsqrt(jnp.where(done, 2.0, 0.5) * fall), 0.125, 2.0)
        place = jnp.where(rising, jnp.where(right > left, trials[2], trials[0]), place)
        step *= jnp.where(rising, 2.0, factor)
        return Maximum(place, jnp.maximum(here, better), step), done, count + 1

    start, step = jnp.asarray(start, float), jnp.asarray(step, float)
    state = Maximum(start, jnp.zeros(()), step), jnp.zeros((), bool), jnp.zeros((), int)
    return jax.lax.while_loop(lambda s: ~s[1] & (s[2] < _MAX_STEPS), advance, state)[0]
