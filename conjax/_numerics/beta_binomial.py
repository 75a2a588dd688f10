"""Tails and quantiles of the beta-binomial. They have no closed form, so they are summed, a block at a time."""

import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics.densities import log_beta_binomial
from conjax._numerics.elementary import accumulate, epsilon
from conjax._numerics.forward import forward_differentiated
from conjax._numerics.incomplete import centre
from conjax._numerics.tails import both_sides


def _block(like: Array) -> Array:
    """Offsets 0, 1, 2, ... along a new first axis, as many as keep a block of the whole batch in cache."""
    length = min(256, max(4, 2**15 // max(like.size, 1)))
    return jnp.arange(length, dtype=like.dtype).reshape(-1, *(1,) * like.ndim)


@forward_differentiated
def _log_cdf(count: Array, trials: Array, a: Array, b: Array) -> Array:
    """ln P(X ≤ count), summed downwards until the rest cannot matter."""
    offsets, zero = _block(count), jnp.zeros_like(count)

    def add_block(state: tuple[Array, ...]) -> tuple[Array, ...]:
        blocks, _, unit, total, low = state
        counts = count - (blocks * len(offsets) + offsets)
        both = log_beta_binomial(jnp.concatenate([zero[None], jnp.maximum(counts, 0)]), trials, a, b)
        at_zero, terms = both[0], jnp.where(counts < 0, -jnp.inf, both[1:])
        # The unit moves seldom, so that rescaling adds no rounding to a long sum.
        largest = lax.stop_gradient(terms.max(0))
        new_unit = jnp.where(largest > unit + 20, largest, unit)
        rescale = jnp.exp(unit - new_unit)
        total, low = accumulate(total * rescale, low * rescale, jnp.exp(terms - new_unit).sum(0))
        # Past the mode, no term that is left exceeds both the last one and the one at 0.
        rest = counts[-1] * jnp.exp(jnp.maximum(terms[-1], at_zero) - new_unit)
        return blocks + 1, rest > epsilon(count) * total / 4, new_unit, total, low

    start: tuple[Array, ...] = jnp.zeros((), count.dtype), jnp.ones_like(count, bool), zero - jnp.inf, zero, zero
    _, _, unit, total, _ = lax.while_loop(lambda state: state[1].any(), add_block, start)
    return unit + jnp.log(total)


def log_tails(count: Array, trials: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """ln P(X ≤ count) and ln P(X > count), for a whole number `count`."""
    count, trials, a, b = jnp.broadcast_arrays(*lax.stop_gradient((count, trials)), a, b)
    lower = (count + 0.5) * centre(b) < (trials - count - 0.5) * centre(a)
    # An upper tail of the successes is a lower tail of the failures.
    last = jnp.where(lower, count, trials - count - 1)
    log_mass = _log_cdf(jnp.maximum(last, 0), trials, jnp.where(lower, a, b), jnp.where(lower, b, a))
    return both_sides(lower, jnp.where(last < 0, -jnp.inf, log_mass))


def quantile(lower: Array, log_mass: Array, trials: Array, a: Array, b: Array) -> Array:
    """Where a running sum reaches the given mass, starting from 0 if `lower` and else from `trials`."""
    log_mass, trials, a, b = lax.stop_gradient(jnp.broadcast_arrays(log_mass, trials, a, b))
    a, b = jnp.where(lower, a, b), jnp.where(lower, b, a)
    offsets, zero = _block(log_mass), jnp.zeros_like(log_mass)

    def add_block(state: tuple[Array, ...]) -> tuple[Array, ...]:
        blocks, _, passed, total, low = state
        counts = blocks * len(offsets) + offsets
        sums = jnp.cumsum(jnp.exp(log_beta_binomial(jnp.minimum(counts, trials), trials, a, b) - log_mass), 0)
        short = (total + (low + sums) < 1) & (counts < trials)
        return blocks + 1, short[-1], passed + short.sum(0, zero.dtype), *accumulate(total, low, sums[-1])

    start: tuple[Array, ...] = jnp.zeros((), zero.dtype), jnp.ones_like(zero, bool), zero, zero, zero
    passed = lax.while_loop(lambda state: state[1].any(), add_block, start)[2]
    return jnp.where(lower, passed, trials - passed)
