"""Random draws by rejection. The tests of acceptance in `jax.random` cancel badly in float32 at large parameters."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._numerics.elementary import log1pmx
from conjax._numerics.gamma import log_poisson
from conjax._numerics.incomplete import GAMMA

_MAX_ROUNDS = 200  # each round accepts over a fifth of the proposals


def _by_rejection(key: Array, propose: Callable[[Array, Array], tuple[Array, Array]], like: Array) -> Array:
    """`propose` turns two uniforms on (0, 1) into a candidate and whether to reject it. NaN is never rejected."""

    def retry(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rounds, draw, pending = state
        u, v = _uniform(jax.random.fold_in(key, rounds), (2, *like.shape), like)
        candidate, rejected = propose(u, v)
        return rounds + 1, jnp.where(pending, candidate, draw), pending & rejected

    start = jnp.array(0), like, jnp.ones_like(like, bool)
    return lax.while_loop(lambda state: (state[0] < _MAX_ROUNDS) & state[2].any(), retry, start)[1]


def _uniform(key: Array, shape: tuple[int, ...], like: Array) -> Array:
    """Uniform draws that are never 0 or 1. They are made flat, which compiles several times faster."""
    return jax.random.uniform(key, (math.prod(shape),), like.dtype).reshape(shape) + jnp.finfo(like.dtype).eps / 2


@jax.custom_jvp
def _gamma_above_one(key: Array, a: Array) -> Array:
    """Marsaglia and Tsang's method."""
    d = a - 1 / 3

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        z = math.sqrt(2) * lax.erf_inv(2 * v - 1)
        step = z / (3 * jnp.sqrt(d))
        change = step * (3 + step * (3 + step))  # (1 + step)³ − 1
        cube = (1 + step) ** 3
        draw = jnp.where(jnp.abs(change) < 0.5, d + d * change, d * cube)
        return draw, (step <= -1) | (jnp.log(u) > z * z / 2 + d * log1pmx(change, cube))

    return _by_rejection(key, propose, a)


@_gamma_above_one.defjvp
def _gamma_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """A draw moves with the shape so as to stay the same quantile."""
    x, a = _gamma_above_one(*primals), primals[1]
    tail, change = jax.jvp(lambda a: GAMMA.tail(x, a), (a,), (jnp.ones_like(a),))
    return x, jnp.where(tail.is_lower, -x, x) * change.log_mass / tail.hazard * tangents[1]


def gamma(key: Array, a: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Gamma(a) draws as factor · exp(exponent), since at small shapes they underflow."""
    (first, second), small = jax.random.split(key), a < 1
    factor = _gamma_above_one(first, jnp.broadcast_to(jnp.where(small, a + 1, a), shape))
    return factor, jnp.where(small, jnp.log(_uniform(second, shape, a)) / a, 0)


def dirichlet(key: Array, concentration: Array, shape: tuple[int, ...]) -> Array:
    """Draws of shape (*shape, k)."""
    factor, exponent = gamma(key, concentration, shape + concentration.shape[-1:])
    weights = factor * jnp.exp(exponent - lax.stop_gradient(exponent.max(-1, keepdims=True)))
    return weights / weights.sum(-1, keepdims=True)


def _count(key: Array, log_prob: Callable[[Array], Array], mean: Array, variance: Array, mode: Array) -> Array:
    """Stadlober's ratio of uniforms, for Poisson and binomial counts."""
    width, peak = jnp.sqrt(2 / math.e * (variance + 0.5)) + 1.5 - math.sqrt(3 / math.e), log_prob(mode)
    whole = jnp.floor(mean)

    def propose(u: Array, v: Array) -> tuple[Array, Array]:
        count = whole + jnp.floor(mean - whole + 0.5 + width * (2 * v - 1) / u)
        return count, (count < 0) | (2 * jnp.log(u) > log_prob(count) - peak)

    return _by_rejection(key, propose, mean)


def poisson(key: Array, mean: Array) -> Array:
    mean = lax.stop_gradient(mean)
    return jnp.where(jnp.isinf(mean), mean, _count(key, lambda k: log_poisson(k, mean), mean, mean, jnp.floor(mean)))


def binomial(key: Array, trials: Array, success: Array, failure: Array) -> Array:
    """The number of successes, given weights for the two outcomes. The rarer outcome is the one drawn."""
    trials, success, failure = lax.stop_gradient(jnp.broadcast_arrays(trials, success, failure))
    p = jnp.minimum(success, failure) / jnp.where(success + failure == 0, 1, success + failure)
    mean = trials * p

    def log_prob(k: Array) -> Array:
        return jnp.where(k > trials, -jnp.inf, log_poisson(k, mean) + log_poisson(trials - k, trials - mean))

    rare = _count(key, log_prob, mean, mean * (1 - p), jnp.floor(mean + p))
    return jnp.where(success <= failure, rare, trials - rare)


def multinomial(key: Array, trials: Array, probabilities: Array) -> Array:
    """Counts (..., k): each category takes a binomial share of the trials that are left."""
    weights = jnp.moveaxis(probabilities, -1, 0)
    later = jnp.concatenate([lax.cumsum(weights[1:], reverse=True), jnp.zeros_like(weights[:1])])

    def take(left: Array, category: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        count = binomial(category[0], left, *category[1:])
        return left - count, count

    left = jnp.broadcast_to(trials, weights.shape[1:]).astype(weights.dtype)
    return jnp.moveaxis(lax.scan(take, left, (jax.random.split(key, len(weights)), weights, later))[1], 0, -1)
