"""Solvers for quantiles. Each works elementwise, and each ends whatever NaN it meets."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics.elementary import epsilon

_MAX_STEPS = 64


def solve_in_logs(function: Callable[[Array], tuple[Array, Array, Array]], target: Array, guess: Array) -> Array:
    """The x > 0 at which a monotone function meets `target`, or 0 or inf where that is beyond the dtype.

    `function(x)` gives f, f′ and f″/f′, with derivatives in ln x. Newton's step is bent to be exact for
    f = A + B xᶜ, which a log tail probability soon resembles, and bisection takes over if it leaves the bracket.
    """
    eps, smallest = epsilon(guess), 4 * float(jnp.finfo(guess.dtype).tiny)
    in_range = lambda x: jnp.clip(x, smallest, 1 / smallest)

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        steps, done, x, low, high = state
        value, slope, bend = function(x)
        miss = target - value
        newton = miss / slope
        turn = jnp.maximum(newton * bend, -0.75)
        step = newton * jnp.where(jnp.abs(turn) < eps, 1, jnp.log1p(turn) / turn)
        rise = (miss > 0) != jnp.signbit(slope)
        low, high = jnp.where(rise, x, low), jnp.where(rise, high, x)
        proposal = in_range(x * jnp.exp(step))
        bracketed = (low <= proposal) & (proposal <= high)
        new = jnp.where(bracketed, proposal, jnp.sqrt(low) * jnp.sqrt(high))
        # Convergence is cubic, so a step this short leaves only rounding.
        short = bracketed & (jnp.maximum(jnp.abs(miss), jnp.abs(step)) < eps ** (1 / 3) / 4)
        exact = jnp.abs(miss) <= 2 * eps * jnp.abs(target)
        new = jnp.where(done | exact, x, jnp.where(jnp.isnan(miss), jnp.nan, new))
        return steps + 1, done | short | ~(jnp.abs(new - x) > 2 * eps * x), new, low, high

    bracket = jnp.full_like(guess, smallest), jnp.full_like(guess, 1 / smallest)
    start: tuple[Array, ...] = jnp.array(0), ~jnp.isfinite(target), in_range(guess), *bracket
    x = lax.while_loop(lambda state: (state[0] < _MAX_STEPS) & ~state[1].all(), advance, start)[2]
    return jnp.where(x <= smallest, 0, jnp.where(x >= 1 / smallest, jnp.inf, x))


def first_count(reached: Callable[[Array], Array], like: Array) -> Array:
    """The least whole number ≥ 0 at which a monotone condition holds, or inf, with the shape and dtype of `like`."""
    largest = float(jnp.finfo(like.dtype).max) / 4

    def middle(low: Array, high: Array) -> Array:
        """Find the order of magnitude first, then the digits."""
        return jnp.floor(jnp.where(high > 4 * (low + 2), jnp.sqrt(low + 2) * jnp.sqrt(high), (low + high) / 2))

    def is_open(bracket: tuple[Array, Array]) -> Array:
        return (bracket[0] < middle(*bracket)) & (middle(*bracket) < bracket[1])

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        count, moves = middle(*bracket), is_open(bracket)
        above = reached(count)
        return jnp.where(moves & ~above, count, bracket[0]), jnp.where(moves & above, count, bracket[1])

    start = jnp.full_like(like, -1), jnp.full_like(like, largest)
    high = lax.while_loop(lambda bracket: is_open(bracket).any(), halve, start)[1]
    return jnp.where(high == largest, jnp.inf, high)
