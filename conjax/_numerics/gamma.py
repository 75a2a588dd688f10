"""Differences of log-gamma functions, arranged so that the large terms cancel on paper and not in floating point."""

import jax
import jax.numpy as jnp
from jax import Array

from conjax._numerics.elementary import (
    accumulate_product,
    divide,
    is_double,
    log,
    log1p,
    log1p_and_rest,
    log1pmx,
    log1pmx_series,
    polynomial,
)
from conjax._numerics.transforms import derivative_only, is_zero

# B₂ₖ / (2k (2k − 1)), for the Bernoulli numbers B.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156, -3617 / 122400)


def _reach(a: Array) -> int:
    """From here up, Stirling's series is exact to rounding."""
    return 10 if is_double(a) else 4


def _series(inverse: Array) -> Array:
    return inverse * polynomial(_STIRLING[: 8 if is_double(inverse) else 4], inverse * inverse)


def _series_slope(inverse: Array) -> Array:
    slopes = [-(2 * k + 1) * c for k, c in enumerate(_STIRLING[: 8 if is_double(inverse) else 4])]
    return inverse * inverse * polynomial(slopes, inverse * inverse)


def _shifted(a: Array) -> tuple[Array, Array]:
    """lnΓ(a) − (a − ½) ln b + b − ½ ln 2π and ψ(a) − ln b, at b = a + reach, by the recurrence of Γ."""
    inverse = 1 / (a + _reach(a))
    product, slope = a * inverse, inverse
    for i in range(1, _reach(a)):
        factor = (a + i) * inverse
        product, slope = product * factor, slope * factor + product * inverse
    return _series(inverse) - log(product), _series_slope(inverse) - inverse / 2 - divide(slope, product)


def stirling_error(a: Array) -> Array:
    """lnΓ(a) − (a − ½) ln a + a − ½ ln 2π, for a > 0. It falls off as 1 / 12a."""
    reach = _reach(a)
    large = a >= reach
    small = jnp.where(large, 1, a)
    below = _shifted(small)[0] + (small - 0.5) * log1p(divide(float(reach), small)) - reach
    return jnp.where(large, _series(1 / jnp.where(large, a, reach)), below)


def log_half_step(a: Array) -> Array:
    """lnΓ(a + ½) − lnΓ(a) − ½ ln a, for a > 0. It falls off as −1 / 8a."""
    reach = _reach(a)
    large = a >= reach
    small, inverse = jnp.where(large, 1, a), 1 / jnp.where(large, a, a + reach)
    above, below = jnp.ones_like(a), small + 0.5
    for i in range(1, reach):
        above, below = above * (small + i), below * (small + i + 0.5)
    terms = [(0.5 ** (2 * k + 1) - 2) * c for k, c in enumerate(_STIRLING[: 8 if is_double(a) else 4])]
    shift = log(small * (small + reach) * (above / below) ** 2) / 2
    return inverse * polynomial(terms, inverse * inverse) + jnp.where(large, 0, shift)


@jax.custom_jvp
def log_gamma_mixture(alpha: Array, beta: Array, power: Array, decay: Array) -> Array:
    """ln E[λ^power exp(−decay λ)] for λ ~ Gamma(α, β), the evidence of every model with a gamma prior.

    With α' = α + power and β' = β + decay it is lnΓ(α') − lnΓ(α) + α ln β − α' ln β'.
    """
    shifted = alpha + _reach(alpha)
    gammas = (alpha - 0.5) * log1p(power / shifted) + (_shifted(alpha + power)[0] - _shifted(alpha)[0])
    rate = log((shifted + power) / (beta + decay))
    return jnp.where(power == 0, 0, gammas + power * (rate - 1)) - alpha * log1p(decay / beta)


def _prior_tangent(primals: tuple[Array, ...], d_alpha: Array, d_beta: Array) -> Array:
    """The change in `log_gamma_mixture` with α and β."""
    alpha, beta, power, decay = primals
    rate, after = divide(alpha, beta), alpha + power
    surprise = divide(power - rate * decay, alpha + rate * decay)  # the relative change in the mean of λ
    digammas = log1p(power / (alpha + _reach(alpha))) + (_shifted(after)[1] - _shifted(alpha)[1])
    by_alpha = digammas - log1p(divide(decay, beta))
    # Under a strong prior the slopes in α and β nearly cancel along a line of constant mean, which is the line
    # that a fit follows towards infinite α. There, take the slope along that line from its own series.
    strong = (jnp.minimum(alpha, after) >= _reach(alpha)) & (jnp.abs(surprise) <= 0.5)
    inverse, inverse_after = (1 / jnp.maximum(a, 1) for a in (alpha, after))
    along = log1pmx_series(jnp.where(strong, surprise, 0)) + power * inverse * inverse_after / 2
    along += _series_slope(inverse_after) - _series_slope(inverse)
    return (
        jnp.where(strong, along, by_alpha) * d_alpha
        + jnp.where(strong, surprise, 0) * (d_alpha - rate * d_beta)
        - jnp.where(strong, 0, surprise) * (rate * d_beta)
    )


def _tangent(primals: tuple[Array, ...], tangents: tuple[Array, ...], pivot: Array | None) -> Array:
    alpha, beta, power, decay = primals
    moves = [not is_zero(t) for t in tangents]
    total = jnp.zeros(jnp.broadcast_shapes(*(p.shape for p in primals)), alpha.dtype)
    if moves[0] or moves[1]:
        total += _prior_tangent(primals, *(tangents[i] if moves[i] else jnp.zeros_like(primals[i]) for i in (0, 1)))
    if moves[2]:
        scale = beta + decay if pivot is None else (beta + decay) * pivot
        total += (log(divide(alpha + power + _reach(alpha), scale)) + _shifted(alpha + power)[1]) * tangents[2]
    if moves[3]:
        total += ((0 if pivot is None else pivot) - divide(alpha + power, beta + decay)) * tangents[3]
    return total


log_gamma_mixture.defjvp(lambda p, t: (log_gamma_mixture(*p), _tangent(p, t, None)), symbolic_zeros=True)


def log_poisson_ratio(count: Array, exposure: Array, rate: Array, pivot: Array) -> Array:
    """ln of the Poisson likelihood at `rate` over that at `pivot`, for a pivot near count / exposure."""
    change, expected = divide(rate - pivot, pivot), exposure * pivot
    logarithm, curvature = log1p_and_rest(change, divide(rate, pivot))
    excess = accumulate_product(count, 0.0, -exposure, pivot)[0]  # tiny beside either term when the totals are large
    return excess * logarithm + expected * curvature


def rising(alpha: Array, count: Array) -> Array:
    """lnΓ(α + count) − lnΓ(α), less the same difference of a ln a − a."""
    return jnp.where(count == 0, 0, stirling_error(alpha + count) - stirling_error(alpha) - log1p(count / alpha) / 2)


@jax.custom_jvp
def log_poisson_mixture(alpha: Array, beta: Array, count: Array, exposure: Array, pivot: Array) -> Array:
    """`log_gamma_mixture`, less the log likelihood count · ln(pivot) − exposure · pivot at a constant `pivot`.

    Both grow as count · ln(count), while their difference stays near ln(count).
    """
    rate, prior_rate = (alpha + count) / (beta + exposure), alpha / beta
    surprise = (count - prior_rate * exposure) / (alpha + prior_rate * exposure)
    prior_deviance = alpha * log1pmx(surprise, rate / prior_rate)
    return log_poisson_ratio(count, exposure, rate, pivot) + prior_deviance + rising(alpha, count)


log_poisson_mixture.defjvp(lambda p, t: (log_poisson_mixture(*p), _tangent(p[:4], t, p[4])), symbolic_zeros=True)


def poisson_pivot(count: Array, exposure: Array) -> Array:
    """A positive constant rate near count / exposure."""
    return jax.lax.stop_gradient(jnp.maximum(count, 0.5) / jnp.where(exposure > 0, exposure, 1))


def poisson_deviance(count: Array, mean: Array) -> Array:
    """ln Poisson(count | count) − ln Poisson(count | mean), for any real count ≥ 0."""
    k, m = jnp.where(count == 0, 1, count), jnp.where(count == 0, 1, mean)
    at_zero = mean - derivative_only(lambda count, mean: count * log(jnp.where(mean > 0, mean, 1)), count, mean)
    return jnp.where(count == 0, at_zero, -k * log1pmx(divide(m - k, k), divide(m, k)))


def log_poisson_peak(count: Array) -> Array:
    """ln Poisson(count | count). At 0 it leaves out the infinite slope that it shares with the deviance."""
    k = jnp.where(count == 0, 1, count)
    return jnp.where(count == 0, jnp.euler_gamma * count, -stirling_error(k) - log(2 * jnp.pi * k) / 2)


def log_poisson(count: Array, mean: Array) -> Array:
    """ln Poisson(count | mean), in Loader's saddle-point form."""
    return log_poisson_peak(count) - poisson_deviance(count, mean)
