"""Distributions: gamma."""

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.domains import POSITIVE
from conjax._core.inputs import Input
from conjax._core.tree import field
from conjax._distributions.base import Shape, as_shape, formula, sampler
from conjax._distributions.scalar import ScalarDistribution
from conjax._numerics.densities import (
    log_gamma_density,
    log_gamma_kernel,
)
from conjax._numerics.elementary import log, log1p


class Gamma(ScalarDistribution):
    """The gamma distribution."""

    alpha: Array = field(POSITIVE)
    beta: Array = field(POSITIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return log_gamma_density(self.alpha, self.beta, x)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.gamma(key, self.alpha, as_shape(shape) + self.batch_shape, (self.alpha).dtype) / self.beta

    @property
    @formula
    def mean(self) -> Array:
        return self.alpha / self.beta

    @property
    @formula
    def variance(self) -> Array:
        return self.mean / self.beta

    @property
    @formula
    def mode(self) -> Array:
        return jnp.maximum(self.alpha - 1, 0) / self.beta


class InverseGamma(ScalarDistribution):
    """The inverse gamma distribution."""

    alpha: Array = field(POSITIVE)
    beta: Array = field(POSITIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return log_gamma_kernel(self.alpha, self.beta / x) - log(x)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return self.beta / jax.random.gamma(key, self.alpha, as_shape(shape) + self.batch_shape, (self.alpha).dtype)

    @property
    @formula
    def mean(self) -> Array:
        return self.beta / jnp.maximum(self.alpha - 1, 0)

    @property
    @formula
    def variance(self) -> Array:
        return self.mean**2 / jnp.maximum(self.alpha - 2, 0)

    @property
    @formula
    def mode(self) -> Array:
        return self.beta / (self.alpha + 1)


class ScaledInverseChiSquared(ScalarDistribution):
    """The scaled inverse chi-squared distribution."""

    df: Array = field(POSITIVE)
    scale_squared: Array = field(POSITIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return InverseGamma._make(self.df / 2, self.df / 2 * self.scale_squared).log_prob(x)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return InverseGamma._make(self.df / 2, self.df / 2 * self.scale_squared).sample(key, shape)

    @property
    @formula
    def mean(self) -> Array:
        return InverseGamma._make(self.df / 2, self.df / 2 * self.scale_squared).mean

    @property
    @formula
    def variance(self) -> Array:
        return InverseGamma._make(self.df / 2, self.df / 2 * self.scale_squared).variance

    @property
    @formula
    def mode(self) -> Array:
        return InverseGamma._make(self.df / 2, self.df / 2 * self.scale_squared).mode


class Lomax(ScalarDistribution):
    """The Lomax distribution."""

    alpha: Array = field(POSITIVE)
    beta: Array = field(POSITIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return log(self.alpha / self.beta) - (self.alpha + 1) * log1p(x / self.beta)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return self.beta * jnp.expm1(
            jax.random.exponential(key, as_shape(shape) + self.batch_shape, self.beta.dtype) / self.alpha
        )

    @property
    @formula
    def mean(self) -> Array:
        return self.beta / jnp.maximum(self.alpha - 1, 0)

    @property
    @formula
    def variance(self) -> Array:
        return self.mean**2 * self.alpha / jnp.maximum(self.alpha - 2, 0)

    @property
    @formula
    def mode(self) -> Array:
        return 0 * self.alpha * self.beta
