"""The standard normal and t distributions. The t is written in 1 / df, so that it passes smoothly into the normal."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from conjax._numerics.elementary import LOG_2PI, divide, is_double, log, polynomial
from conjax._numerics.forward import forward_differentiated, moves, partials
from conjax._numerics.gamma import log_half_step
from conjax._numerics.roots import solve_in_logs

LARGEST_DF = 1e30  # stands in for infinity


def _root_series(terms: int) -> list[float]:
    """The coefficients of (sinh(w/2) / (w/2))^(−½) in powers of w², by Miller's recurrence for a power of a series."""
    sinh, root = [0.25**k / math.factorial(2 * k + 1) for k in range(terms)], [1.0]
    for n in range(1, terms):
        root.append(sum((k / 2 - n) * sinh[k] * root[n - k] for k in range(1, n + 1)) / n)
    return root


def _mills_ratio(z: Array) -> Array:
    """The normal's tail over its density, for z ≥ 0."""
    switch, terms = (12, 16) if is_double(z) else (6, 10)
    near, inverse = jnp.where(z < switch, z, 0) / math.sqrt(2), 1 / jnp.where(z < switch, switch, z)
    series = polynomial([(-1.0) ** k * math.prod(range(1, 2 * k, 2)) for k in range(terms)], inverse * inverse)
    return jnp.where(z < switch, math.sqrt(math.pi / 2) * jnp.exp(near * near) * lax.erfc(near), inverse * series)


def normal_log_sf(z: Array) -> Array:
    """ln P(Z > z), for finite z ≥ 0."""
    return log(_mills_ratio(z)) - (z * z + LOG_2PI) / 2


@jax.custom_jvp
def normal_isf(mass: Array) -> Array:
    """The z ≥ 0 with this mass above it."""
    return -ndtri(mass)


@normal_isf.defjvp
def _normal_isf_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    z = normal_isf(*primals)
    return z, -jnp.exp((jnp.where(jnp.isinf(z), -jnp.inf, z * z) + LOG_2PI) / 2) * tangents[0]


def _log1p_ratio_less_one(s: Array) -> Array:
    """ln(1 + s) / s − 1 for 0 ≤ s ≤ ½, from ln(1 + s) = 2 atanh(s / (2 + s))."""
    r = s / (2 + s)
    return r * r * (1 - r) * polynomial([1 / (2 * k + 3) for k in range(12 if is_double(s) else 6)], r * r) - r


def _log_peak(df: Array) -> Array:
    """The log density at 0."""
    return log_half_step(df / 2) - LOG_2PI / 2


def _stretch(t: Array, df: Array) -> tuple[Array, Array]:
    """df · ln(1 + t²/df) / t² where t²/df ≤ ½, ln(1 + t²/df) elsewhere, and which is which. t² may overflow."""
    near = jnp.abs(t) <= jnp.sqrt(df / 2)
    small, large = jnp.where(near, t, 0), jnp.where(near, 1, jnp.abs(t) * lax.rsqrt(df))
    huge = large > 1e9
    far = jnp.where(huge, 2, 1) * log(jnp.where(huge, large, 1 + jnp.where(huge, 1, large) ** 2))
    return jnp.where(near, 1 + _log1p_ratio_less_one(small * small * (1 / df)), far), near


def t_log_density(t: Array, df: Array) -> Array:
    """The log density, for finite t."""
    df = jnp.minimum(df, LARGEST_DF)
    stretch, near = _stretch(t, df)
    return _log_peak(df) - jnp.where(near, jnp.where(near, t, 0) ** 2 * (1 + 1 / df), df + 1) * stretch / 2


def _upper_tail(t: Array, df: Array, log_peak: Array) -> tuple[Array, Array, Array]:
    """ln P(T > t) for finite t ≥ 0, with its slope f′ and bend f″/f′ in ln t.

    With w = ln(1 + t²/df), the tail is a multiple of ∫ exp(−df u/2) (1 − e⁻ᵘ)^(−½) du over u > w. A recurrence adds
    a fixed amount to df, after which DiDonato and Morris's series in incomplete gammas is exact to rounding.
    """
    steps, terms = (10, 8) if is_double(t) else (4, 4)
    v, (stretch, near) = 1 / df, _stretch(t, df)
    z = jnp.where(near, t, jnp.sqrt(df)) * jnp.sqrt(stretch)
    w = z * z * v
    x = jnp.exp(-w)
    damped = jnp.where(near, t, jnp.sqrt(df)) * jnp.sqrt(jnp.where(near, x, 1 - x))  # t / √(1 + t²/df)

    raised = 1 + (2 * steps - 0.5) * v
    moment = total = lax.rsqrt(raised) * _mills_ratio(z * jnp.sqrt(raised))
    capped, power, inverse = jnp.minimum(w, 6), z, v / raised  # beyond the cap, xˢᵗᵉᵖˢ leaves nothing of the series
    for n, coefficient in enumerate(_root_series(terms)[1:]):
        for odd in 4 * n + 1, 4 * n + 3:
            moment, power = (power + odd * moment) * inverse, power * capped
        total += coefficient * moment
    total *= jnp.exp(capped / 4)
    for j in reversed(range(steps)):
        share = v / (1 + 2 * j * v)
        total = damped * share + (1 + share) * x * total

    slope = -damped / total
    return log_peak - z * z / 2 + log(total), slope, 1 - (1 + v) * damped * damped - slope


@forward_differentiated
def t_log_sf(t: Array, df: Array) -> Array:
    """ln P(T > t), for finite t ≥ 0."""
    df = jnp.minimum(df, LARGEST_DF)
    return _upper_tail(t, df, _log_peak(df))[0]


@jax.custom_jvp
def t_isf(mass: Array, df: Array) -> Array:
    """The t ≥ 0 with this mass above it."""
    df = jnp.minimum(df, LARGEST_DF)
    z = -ndtri(mass) * (8 * df + 3) / (8 * df + 1)  # Wallace's approximation
    guess, log_peak = jnp.sqrt(df * jnp.expm1(z * z / df)), _log_peak(df)
    target = jnp.broadcast_to(jnp.log(jnp.where(mass == 0.5, 0, mass)), guess.shape)
    t = solve_in_logs(lambda t: _upper_tail(t, df, log_peak), target, guess)
    return jnp.where(mass == 0, jnp.inf, jnp.where(mass == 0.5, 0, t))


def _t_isf_jvp(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    """Implicit differentiation: t moves so as to keep the mass above it as asked."""
    (mass, df), t = primals, t_isf(*primals)
    at, mass = jnp.where(jnp.isinf(t), 1, t), jnp.where(jnp.isinf(t), 0.5, mass)
    per_log_mass = jnp.where(jnp.isinf(t), 0, -jnp.exp(log(mass) - t_log_density(at, df)))
    slopes = partials(lambda df: -t_log_sf(at, df), (df,), tangents[1:])
    if moves(tangents[0]):
        slopes.append((divide(1.0, mass), tangents[0]))
    return t, sum((per_log_mass * slope * tangent for slope, tangent in slopes), jnp.zeros_like(t))


t_isf.defjvp(_t_isf_jvp, symbolic_zeros=True)
