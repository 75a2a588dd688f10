"""Log tail probabilities and quantiles of a positive variable, with derivatives, given one accurate tail at each x."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from conjax._numerics.elementary import divide
from conjax._numerics.forward import moves, partials
from conjax._numerics.roots import solve_in_logs


class Tail(NamedTuple):
    """The mass on one side of x. It is the side with less, or near enough that the rest follows by subtraction."""

    is_lower: Array
    log_mass: Array
    hazard: Array  # the density of ln x, over the mass
    score: Array  # the slope of the log density of ln x

    def side(self, lower: Array | bool) -> tuple[Array, Array]:
        """The log mass below x, or else above it, and its slope in ln x."""
        same, rest = self.is_lower == lower, log_complement(self.log_mass)
        hazard = self.hazard * jnp.where(same, 1, jnp.exp(self.log_mass - rest))
        return jnp.where(same, self.log_mass, rest), jnp.where(lower, hazard, -hazard)


class Law(NamedTuple):
    """A family of distributions on (0, ∞), indexed by its shapes."""

    tail: Callable[..., Tail]  # of (x, *shapes)
    guess: Callable[..., Array]  # of (z, *shapes): roughly the quantile that matches the normal's z


def log_complement(log_mass: Array) -> Array:
    """ln(1 − mass)."""
    large = log_mass > -0.5
    near_one, small = jnp.where(large, log_mass, -1), jnp.where(large, -1, log_mass)
    return jnp.where(large, jnp.log(-jnp.expm1(near_one)), jnp.log1p(-jnp.exp(small)))


def both_sides(is_lower: Array, log_mass: Array) -> tuple[Array, Array]:
    """The log masses below and above a point, from one of them."""
    rest = log_complement(log_mass)
    return jnp.where(is_lower, log_mass, rest), jnp.where(is_lower, rest, log_mass)


def _interior(x: Array) -> tuple[Array, Array]:
    outside = (x <= 0) | (x == jnp.inf)
    return outside, jnp.where(outside, 1, x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_tails(law: Law, x: Array, *shapes: Array) -> tuple[Array, Array]:
    """ln P(X ≤ x) and ln P(X > x)."""
    outside, at = _interior(x)
    tail = law.tail(at, *shapes)
    return both_sides(jnp.where(outside, x <= 0, tail.is_lower), jnp.where(outside, -jnp.inf, tail.log_mass))


def _log_tails_jvp(law: Law, primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    (x, *shapes), (dx, *d_shapes) = primals, tangents
    outside, at = _interior(x)
    tail = law.tail(at, *shapes)
    slopes = partials(lambda *s: law.tail(at, *s).log_mass, shapes, d_shapes)
    if moves(dx):
        slopes.append((divide(jnp.where(tail.is_lower, tail.hazard, -tail.hazard), at), dx))
    log_mass = jnp.where(outside, -jnp.inf, tail.log_mass)
    change = sum(jnp.where(log_mass == -jnp.inf, 0, slope) * tangent for slope, tangent in slopes)
    d_rest = -jnp.exp(log_mass - log_complement(log_mass)) * change
    lower = jnp.where(outside, x <= 0, tail.is_lower)
    return both_sides(lower, log_mass), (jnp.where(lower, change, d_rest), jnp.where(lower, d_rest, change))


log_tails.defjvp(_log_tails_jvp, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def quantile(law: Law, below: Array, above: Array, *shapes: Array) -> Array:
    """The x with these masses on its two sides. They sum to 1, and the smaller is the one believed."""
    below, above, *broadcast = jnp.broadcast_arrays(below, above, *shapes)
    lower, mass = below < above, jnp.minimum(below, above)

    def log_mass(x: Array) -> tuple[Array, Array, Array]:
        tail = law.tail(x, *broadcast)
        value, slope = tail.side(lower)
        return value, slope, tail.score - slope

    x = solve_in_logs(log_mass, jnp.log(mass), law.guess(jnp.where(lower, 1, -1) * ndtri(mass), *broadcast))
    return jnp.where(mass == 0, jnp.where(lower, 0, jnp.inf), x)


def _quantile_jvp(law: Law, primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Implicit differentiation: x moves so as to keep the mass on its side as asked."""
    (below, above, *shapes), (d_below, d_above, *d_shapes) = primals, tangents
    x, lower = quantile(law, *primals), below < above
    outside, at = _interior(x)
    per_log_mass = at / law.tail(at, *shapes).side(lower)[1]
    slopes = partials(lambda *s: -law.tail(at, *s).side(lower)[0], shapes, d_shapes)
    for mass, tangent, believed in (below, d_below, lower), (above, d_above, ~lower):
        if moves(tangent):
            slopes.append((jnp.where(believed, divide(1.0, mass), 0), tangent))
    return x, sum((jnp.where(outside, 0, per_log_mass * s) * tangent for s, tangent in slopes), jnp.zeros_like(x))


quantile.defjvp(_quantile_jvp, symbolic_zeros=True)
