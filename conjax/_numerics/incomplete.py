"""The incomplete gamma and beta functions, at a cost that does not depend on the shapes.

A continued fraction converges in a fixed number of terms from two standard deviations out. Nearer the centre, the tail
is the mass beyond that edge plus a Gauss–Legendre integral up to it. Both are positive, so nothing cancels. Distances
are in ln x, where the densities are smooth and log-concave at every shape.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from conjax._numerics.densities import log_beta_kernel, log_gamma_kernel
from conjax._numerics.elementary import is_double, polynomial
from conjax._numerics.tails import Law, Tail

_EDGE = 2.0  # in standard deviations


def centre(a: Array) -> Array:
    """Near the median of Gamma(a), but never so far below the edge that the integral would need more nodes."""
    return a * (a / (a + 1 / 3)) + 3e-4


def _expm1mx(x: Array) -> Array:
    """eˣ − 1 − x."""
    series = polynomial([1 / math.factorial(k) for k in range(2, 15 if is_double(x) else 9)], x)
    return jnp.where(jnp.abs(x) < 0.5, x * x * series, jnp.exp(x) - 1 - x)


def _mass_over_density(
    drop: Callable[[Array], Array], distance: Array, head: Array, terms: Callable[[Array], tuple[Array, Array]]
) -> Array:
    """∫ exp(−drop(u)) du over u > 0.

    At u = `distance` the hazard is head + a₁ / (b₁ + a₂ / (b₂ + ...)), where `terms(n)` gives aₙ and bₙ.
    """
    depth, order = (60, 36) if is_double(distance) else (16, 18)
    nodes, weights = np.polynomial.legendre.leggauss(order)

    def deepen(rest: Array, n: Array) -> tuple[Array, None]:
        numerator, denominator = terms(n)
        return numerator / (denominator + rest), None

    def add_node(total: Array, rule: Array) -> tuple[Array, None]:
        return total + rule[1] * jnp.exp(-drop(rule[0] * distance)), None

    zero = jnp.zeros_like(head)
    fraction = lax.scan(deepen, zero, jnp.arange(depth, 0, -1, dtype=zero.dtype))[0]
    average = lax.scan(add_node, zero, jnp.asarray(np.c_[nodes + 1, weights] / 2, zero.dtype))[0]
    return distance * average + jnp.exp(-drop(distance)) / (head + fraction)


def _beta_terms(n: Array, a: Array, gap: Array, y: Array | float, rising: Array, falling: Array) -> tuple[Array, Array]:
    """DiDonato and Morris's fraction for Iₓ(a, b), given a − (a + b)x, 1 − x, (a + b + n − 1)x and (b − n)x."""
    inverse = 1 / (a + (2 * n - 1))
    shared = n * (falling * inverse)
    last = (a + n) / (a + (2 * n + 1)) * (gap + 1 + n * (1 + y))
    return (a + (n - 1)) * inverse * rising * shared, n + shared + last


def _gamma_tail(x: Array, a: Array) -> Tail:
    lower = x < centre(a)
    outward = jnp.where(lower, -1, 1).astype(x.dtype)
    distance = lax.stop_gradient(jnp.maximum(_EDGE * lax.rsqrt(a + 1) - outward * jnp.log(x / (a + 1)), 0))
    # The edge is held as an offset from x, as rounding it would be a sizeable step at large shapes.
    shift = x * jnp.expm1(outward * distance)
    edge, gap = x + shift, outward * (x - a + shift)

    def drop(u: Array) -> Array:
        return outward * (x - a) * u + x * _expm1mx(outward * u)

    def terms(n: Array) -> tuple[Array, Array]:
        """The two limits of the beta fraction. The upper is Legendre's."""
        numerator, denominator = _beta_terms(n, a, gap, 1.0, edge, edge)
        return jnp.where(lower, numerator, n * (a - n)), jnp.where(lower, denominator, gap + 1 + 2 * n)

    ratio = _mass_over_density(drop, distance, jnp.where(lower, a / (a + 1), 1) * (gap + 1), terms)
    return Tail(lower, log_gamma_kernel(a, x) + jnp.log(ratio), 1 / ratio, a - x)


def _beta_tail(odds: Array, a: Array, b: Array) -> Tail:
    x, y = 1 / (1 + 1 / odds), 1 / (1 + odds)
    lower, score, log_kernel = odds < centre(a) / centre(b), a * y - b * x, log_beta_kernel(a, b, x, y)
    # An upper tail is the lower tail of the mirror image.
    a, b, x, y = (jnp.where(lower, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))
    slope, total = jnp.where(lower, score, -score), a + b
    spread = jnp.sqrt(1 / (a + 1) + 1 / (b + 1))
    distance = lax.stop_gradient(jnp.maximum(_EDGE * spread + jnp.log(x * (b + 1) / (y * (a + 1))), 0))
    norm = y + x * jnp.exp(-distance)
    edge, gap = x * jnp.exp(-distance) / norm, slope - total * x * y * jnp.expm1(-distance) / norm

    def drop(u: Array) -> Array:
        return slope * u + total * jnp.log1p(y * _expm1mx(x * u) + x * _expm1mx(-y * u))

    def terms(n: Array) -> tuple[Array, Array]:
        return _beta_terms(n, a, gap, y / norm, (total + (n - 1)) * edge, (b - n) * edge)

    ratio = _mass_over_density(drop, distance, a / (a + 1) * (gap + 1), terms)
    return Tail(lower, log_kernel + jnp.log(ratio), 1 / ratio, score)


def _gamma_guess(z: Array, a: Array) -> Array:
    """Wilson and Hilferty's cube. Where it turns negative the tail is a power, which one step solves."""
    return a * jnp.maximum(1 - 1 / (9 * a) + z / (3 * jnp.sqrt(a)), 0.3) ** 3


def _beta_guess(z: Array, a: Array, b: Array) -> Array:
    return _gamma_guess(z * jnp.sqrt(b / (a + b)), a) / _gamma_guess(-z * jnp.sqrt(a / (a + b)), b)


GAMMA = Law(_gamma_tail, _gamma_guess)
"""A gamma variable with rate 1."""

BETA_ODDS = Law(_beta_tail, _beta_guess)
"""The odds x / (1 − x) of a beta variable, which keep their digits at both ends."""
