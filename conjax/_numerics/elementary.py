"""Elementary operations that keep their digits, in value and in derivative."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

LOG_2PI = math.log(2 * math.pi)


def epsilon(x: ArrayLike) -> float:
    """The spacing of floats at 1, in the dtype of `x`."""
    return float(jnp.finfo(jnp.result_type(x)).eps)


def is_double(x: ArrayLike) -> bool:
    return jnp.result_type(x) == jnp.float64


@jax.custom_jvp
def divide(a: ArrayLike, b: ArrayLike) -> Array:
    """a / b. JAX's own derivative squares b, which leaves float32 once b passes 1e±19."""
    return jnp.true_divide(a, b)


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    quotient = divide(a, b)
    return quotient, (da - quotient * db) * divide(1.0, b)


def ratio(a: ArrayLike, b: ArrayLike) -> Array:
    """a / b, and 0 where b is 0."""
    zero = jnp.equal(b, 0)
    return jnp.where(zero, 0, divide(a, jnp.where(zero, 1, b)))


@jax.custom_jvp
def log(x: ArrayLike) -> Array:
    """ln x, with higher derivatives that stay in range."""
    return _series_log(jnp.asarray(x), None) if is_double(x) and _is_bulk(x) else jnp.log(x)


log.defjvps(lambda dx, _, x: dx * divide(1.0, x))


@jax.custom_jvp
def log1p(x: Array) -> Array:
    return _series_log(1 + x, x) if _is_bulk(x) else jnp.log1p(x)


log1p.defjvps(lambda dx, _, x: dx * divide(1.0, 1 + x))


def _is_bulk(x: ArrayLike) -> bool:
    """On a CPU, a series is three times as quick as XLA's log1p, and as its float64 log. It is slower to compile."""
    return jnp.size(x) >= 4096 and jax.default_backend() == "cpu"


def _series_log(x: Array, less_one: Array | None) -> Array:
    """ln x = e ln 2 + 2 atanh((m − 1) / (m + 1)), for x = 2^e m with m between 1/√2 and √2."""
    integer, digits = (jnp.int64, 52) if is_double(x) else (jnp.int32, 23)
    bits = lax.bitcast_convert_type(x, integer)
    exponent = (bits - lax.bitcast_convert_type(jnp.array(0.5**0.5, x.dtype), integer)) >> digits
    fraction = lax.bitcast_convert_type(bits - (exponent << digits), x.dtype) - 1
    fraction = fraction if less_one is None else jnp.where(exponent == 0, less_one, fraction)
    s = fraction / (2 + fraction)
    series = s * polynomial([2 / (2 * k + 1) for k in range(digits // 5 + 1)], s * s)
    value = exponent.astype(jnp.int32).astype(x.dtype) * math.log(2) + series
    return jnp.where(x > 0, jnp.where(x < jnp.inf, value, x), jnp.where(x == 0, -jnp.inf, jnp.nan))


def deviation(variance: Array) -> Array:
    """√variance, with derivative 0 and not NaN at a point mass."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule, from the constant term up. Unlike `jnp.polyval` it fuses with its neighbours."""
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def log1pmx_series(x: Array) -> Array:
    """ln(1 + x) − x for |x| ≤ ½, from ln(1 + x) = 2 atanh(x / (2 + x))."""
    s = x / (2 + x)
    return s * (s * s * polynomial([2 / (2 * k + 3) for k in range(16 if is_double(x) else 7)], s * s) - x)


def log1pmx(x: Array, one_plus_x: Array | None = None) -> Array:
    """ln(1 + x) − x, without cancellation near 0. Near x = −1, pass 1 + x too if you have it more exactly."""
    small = jnp.abs(x) <= 0.5
    one_plus_x = 1 + x if one_plus_x is None else one_plus_x
    return jnp.where(small, log1pmx_series(jnp.where(small, x, 0)), log(jnp.where(small, 1, one_plus_x)) - x)


def accumulate(high: Array, low: ArrayLike, increment: ArrayLike) -> tuple[Array, Array]:
    """Add to a number held as high + low. The new low is what rounding dropped (Knuth's two-sum)."""
    addend = increment + lax.stop_gradient(jnp.asarray(low))
    result = high + addend
    taken = result - high
    dropped = (high - (result - taken)) + (addend - taken)
    return result, lax.stop_gradient(jnp.where(jnp.isinf(result), 0, dropped))


def split(x: Array) -> tuple[Array, Array]:
    """Two halves of x, short enough that their products with other such halves are exact."""
    info = jnp.finfo(x.dtype)
    high = lax.reduce_precision(lax.stop_gradient(x), info.nexp, (info.nmant - 1) // 2)
    return high, x - high


def accumulate_product(high: Array, low: ArrayLike, a: Array, b: Array) -> tuple[Array, Array]:
    """`accumulate` a · b, keeping the rounding error of the product too."""
    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    high, first = accumulate(high, 0.0, a_high * b_high)
    high, second = accumulate(high, 0.0, a_high * b_low + a_low * b_high)
    return accumulate(high, first + second + low, a_low * b_low)


def total(x: Array) -> Array:
    """The sum over the last axis. A short one is written out, which fuses and is ten times quicker on a CPU."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=-1)) if 0 < x.shape[-1] <= 8 else x.sum(-1)


def expand(x: ArrayLike, axes: int) -> Array:
    """Append unit axes, so that a batch of scalars broadcasts against a batch of vectors or matrices."""
    return jnp.reshape(x, jnp.shape(x) + (1,) * axes)
