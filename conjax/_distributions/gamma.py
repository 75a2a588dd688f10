"""The gamma distribution and its relatives on the positive numbers."""

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.domains import POSITIVE
from conjax._core.tree import Leaf, field
from conjax._distributions.base import Shape, formula, sampler
from conjax._distributions.scalar import ScalarDistribution, on_support
from conjax._numerics import draws, tails
from conjax._numerics.densities import log_gamma_density, log_gamma_kernel
from conjax._numerics.elementary import divide, log, log1p
from conjax._numerics.incomplete import GAMMA


def _moment(numerator: Array, margin: Array) -> Array:
    """numerator / margin, for a moment that is infinite unless the margin is positive."""
    return jnp.where(margin <= 0, jnp.inf, divide(numerator, jnp.where(margin <= 0, 1, margin)))


class Gamma(ScalarDistribution):
    """The gamma distribution with shape `alpha` and rate `beta`: p(x) ∝ x^(α − 1) exp(−βx)."""

    alpha: Leaf = field(POSITIVE)
    beta: Leaf = field(POSITIVE)

    def _log_prob(self, x: Array) -> Array:
        return log_gamma_density(self.alpha, self.beta, x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return tails.log_tails(GAMMA, on_support(lambda x: self.beta * x, x), self.alpha)

    def _quantile(self, below: Array, above: Array) -> Array:
        return on_support(lambda g: divide(g, self.beta), tails.quantile(GAMMA, below, above, self.alpha))

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape`."""
        factor, exponent = draws.gamma(key, self.alpha, self._draws(shape))
        return divide(factor, self.beta) * jnp.exp(exponent)

    @property
    @formula
    def mean(self) -> Array:
        """α / β."""
        return divide(self.alpha, self.beta)

    @property
    @formula
    def variance(self) -> Array:
        """α / β²."""
        return divide(self.mean, self.beta)

    @property
    @formula
    def mode(self) -> Array:
        """(α − 1) / β, or 0 if α ≤ 1."""
        return divide(jnp.maximum(self.alpha - 1, 0), self.beta)


class _InverseGamma(ScalarDistribution):
    """β / G for G ~ Gamma(α, 1), whatever α and β are called."""

    def _shape_and_scale(self) -> tuple[Array, Array]:
        raise NotImplementedError

    def _log_prob(self, x: Array) -> Array:
        alpha, beta = self._shape_and_scale()
        outside = (beta / x <= 0) | jnp.isinf(beta / x)
        at = jnp.where(outside, beta, x)
        return jnp.where(outside, -jnp.inf, log_gamma_kernel(alpha, divide(beta, at)) - log(at))

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        alpha, beta = self._shape_and_scale()
        above, below = tails.log_tails(GAMMA, on_support(lambda x: divide(beta, x), x), alpha)
        return below, above

    def _quantile(self, below: Array, above: Array) -> Array:
        alpha, beta = self._shape_and_scale()
        return on_support(lambda g: divide(beta, g), tails.quantile(GAMMA, above, below, alpha))

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape`."""
        alpha, beta = self._shape_and_scale()
        factor, exponent = draws.gamma(key, alpha, self._draws(shape))
        return divide(beta, factor) * jnp.exp(-exponent)

    @property
    @formula
    def mean(self) -> Array:
        """β / (α − 1), or inf if α ≤ 1."""
        alpha, beta = self._shape_and_scale()
        return _moment(beta, alpha - 1)

    @property
    @formula
    def variance(self) -> Array:
        """mean² / (α − 2), or inf if α ≤ 2."""
        alpha, beta = self._shape_and_scale()
        return _moment(divide(beta, jnp.maximum(alpha - 1, 1)) ** 2, alpha - 2)

    @property
    @formula
    def mode(self) -> Array:
        """β / (α + 1)."""
        alpha, beta = self._shape_and_scale()
        return divide(beta, alpha + 1)


class InverseGamma(_InverseGamma):
    """The reciprocal of a `Gamma(alpha, beta)` variable: p(x) ∝ x^(−α − 1) exp(−β / x)."""

    alpha: Leaf = field(POSITIVE)
    beta: Leaf = field(POSITIVE)

    def _shape_and_scale(self) -> tuple[Array, Array]:
        return self.alpha, self.beta


class ScaledInverseChiSquared(_InverseGamma):
    """df · scale_squared / χ²(df), which is `InverseGamma` with α = df / 2 and β = df · scale_squared / 2."""

    df: Leaf = field(POSITIVE)
    scale_squared: Leaf = field(POSITIVE)

    def _shape_and_scale(self) -> tuple[Array, Array]:
        return self.df / 2, self.df / 2 * self.scale_squared


class Lomax(ScalarDistribution):
    """A waiting time whose constant hazard is `Gamma(alpha, beta)`: P(X > x) = (1 + x / β)^(−α).

    `alpha` is its shape and `beta` its scale.
    """

    alpha: Leaf = field(POSITIVE)
    beta: Leaf = field(POSITIVE)

    def _log_growth(self, x: Array) -> Array:
        """ln(1 + x / β), for finite x ≥ 0, even if the ratio overflows."""
        huge = jnp.isinf(x / self.beta)
        plain = log1p(divide(jnp.where(huge, 0, x), self.beta))
        return jnp.where(huge, log(jnp.where(huge, x, 1)) - log(self.beta), plain)

    def _log_prob(self, x: Array) -> Array:
        outside = (x < 0) | (x == jnp.inf)
        density = log(divide(self.alpha, self.beta)) - (self.alpha + 1) * self._log_growth(jnp.where(outside, 0, x))
        return jnp.where(outside, -jnp.inf, density)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        log_sf = on_support(lambda x: -self.alpha * self._log_growth(x), x)
        return jnp.where(log_sf == 0, -jnp.inf, tails.log_complement(jnp.where(log_sf == 0, -1, log_sf))), log_sf

    def _quantile(self, below: Array, above: Array) -> Array:
        lower, end = below < above, above == 0
        log_sf = jnp.where(lower, log1p(-jnp.where(lower, below, 0)), log(jnp.where(end, 1, above)))
        return jnp.where(end, jnp.inf, self.beta * jnp.expm1(-log_sf / self.alpha))

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape`."""
        return self.beta * jnp.expm1(jax.random.exponential(key, self._draws(shape), self.beta.dtype) / self.alpha)

    @property
    @formula
    def mean(self) -> Array:
        """β / (α − 1), or inf if α ≤ 1."""
        return _moment(self.beta, self.alpha - 1)

    @property
    @formula
    def variance(self) -> Array:
        """mean² · α / (α − 2), or inf if α ≤ 2."""
        return _moment(divide(self.beta, jnp.maximum(self.alpha - 1, 1)) ** 2 * self.alpha, self.alpha - 2)

    @property
    @formula
    def mode(self) -> Array:
        """0."""
        return 0 * self.beta
