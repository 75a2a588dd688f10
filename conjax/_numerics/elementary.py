"""Elementary operations that keep their digits, in value and in derivative."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from conjax._numerics.kernels import MANY, on_cpu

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


def _by_size(plain: Callable[[Array], Array], series: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """On a CPU, a series is three times as quick as XLA's log1p, and as its float64 log. It is slower to compile."""
    mappable = jax.custom_batching.custom_vmap(lambda x: (series if x.size >= MANY and on_cpu() else plain)(x))
    mappable.def_vmap(lambda size, mapped, x: (mappable(x), True))
    return jax.jit(mappable, inline=True)


_log = _by_size(jnp.log, lambda x: _series_log(x, None)[0])
_log1p = _by_size(jnp.log1p, lambda x: _series_log(1 + x, x)[0])


@jax.custom_jvp
def log(x: ArrayLike) -> Array:
    """ln x, with higher derivatives that stay in range."""
    return _log(jnp.asarray(x)) if is_double(x) else jnp.log(x)


log.defjvps(lambda dx, _, x: dx * divide(1.0, x))


@jax.custom_jvp
def log1p(x: Array) -> Array:
    return _log1p(x)


log1p.defjvps(lambda dx, _, x: dx * divide(1.0, 1 + x))


def _series_log(x: Array, less_one: Array | None) -> tuple[Array, Array]:
    """ln x and ln x − (x − 1), for x = 2^e (1 + f) with 1 + f between 1/√2 and √2."""
    integer, digits = (jnp.int64, 52) if is_double(x) else (jnp.int32, 23)
    bits = lax.bitcast_convert_type(x, integer)
    exponent = (bits - np.array(0.5**0.5, x.dtype).view(integer)) >> digits
    fraction = lax.bitcast_convert_type(bits - (exponent << digits), x.dtype) - 1
    fraction = fraction if less_one is None else jnp.where(exponent == 0, less_one, fraction)
    rest = log1pmx_series(fraction, digits // 5)
    value = exponent.astype(jnp.int32).astype(x.dtype) * math.log(2) + (fraction + rest)
    value = jnp.where(x > 0, jnp.where(x < jnp.inf, value, x), jnp.where(x == 0, -jnp.inf, jnp.nan))
    return value, jnp.where(exponent == 0, rest, value - (x - 1 if less_one is None else less_one))


def deviation(variance: Array) -> Array:
    """√variance, with derivative 0 and not NaN at a point mass."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule, from the constant term up. Unlike `jnp.polyval` it fuses with its neighbours."""
    value = jnp.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        value = value * x + coefficient
    return value


def log1pmx_series(x: Array, terms: int | None = None) -> Array:
    """ln(1 + x) − x for |x| ≤ ½, from ln(1 + x) = 2 atanh(x / (2 + x))."""
    s = x * (1 / (2 + x))  # XLA would store a quotient that is used twice, and so split the loop around it
    terms = terms or (16 if is_double(x) else 7)
    return s * (s * s * polynomial([2 / (2 * k + 3) for k in range(terms)], s * s) - x)


@jax.custom_jvp
def log1p_and_rest(x: Array, one_plus_x: Array) -> tuple[Array, Array]:
    """ln(1 + x), and that less x without cancellation near 0. Near x = −1, the digits come from `one_plus_x`."""
    return _series_log(*jnp.broadcast_arrays(one_plus_x, x))


@log1p_and_rest.defjvp
def _log1p_and_rest_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    (x, one_plus_x), (dx, d_one_plus_x) = primals, tangents
    small, inverse = jnp.abs(x) <= 0.5, divide(1.0, one_plus_x)
    far = jnp.where(small, 0, inverse) * d_one_plus_x
    near = jnp.where(small, inverse, 0)
    return log1p_and_rest(*primals), (far + near * dx, far - jnp.where(small, x * near, 1) * dx)


def log1pmx(x: Array, one_plus_x: Array) -> Array:
    return log1p_and_rest(x, one_plus_x)[1]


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


def total(x: Array, short: int = 8) -> Array:
    """The sum over the last axis. A `short` one is written out, which fuses and is ten times quicker on a CPU."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=-1)) if 0 < x.shape[-1] <= short else x.sum(-1)


def expand(x: ArrayLike, axes: int) -> Array:
    """Append unit axes, so that a batch of scalars broadcasts against a batch of vectors or matrices."""
    return jnp.reshape(x, jnp.shape(x) + (1,) * axes)
