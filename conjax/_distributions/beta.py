"""Distributions: beta."""

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.domains import POSITIVE
from conjax._core.inputs import Input
from conjax._core.tree import field
from conjax._distributions.base import Distribution, Shape, as_shape, formula, sampler
from conjax._distributions.scalar import ScalarDistribution
from conjax._numerics.densities import (
    log_beta_kernel,
    log_gamma_density,
    log_gamma_kernel,
)
from conjax._numerics.elementary import log, log1p


class Beta(ScalarDistribution):
    """The beta distribution."""

    alpha: Array = field(POSITIVE)
    beta: Array = field(POSITIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return log_beta_kernel(self.alpha, self.beta, x, 1 - x) - log(x) - log1p(-x)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.self.beta(key, self.alpha, self.beta, as_shape(shape) + self.batch_shape, self.beta.dtype)

    @property
    @formula
    def mean(self) -> Array:
        return self.alpha / (self.alpha + self.beta)

    @property
    @formula
    def variance(self) -> Array:
        return self.mean * self.beta / (self.alpha + self.beta) / (self.alpha + self.beta + 1)

    @property
    @formula
    def mode(self) -> Array:
        return jnp.maximum(self.alpha - 1, 0) / (jnp.maximum(self.alpha - 1, 0) + jnp.maximum(self.beta - 1, 0))


class Dirichlet(Distribution):
    """The Dirichlet distribution."""

    concentration: Array = field(POSITIVE, "k")

    @formula
    def log_prob(self, x: Input) -> Array:
        return log_gamma_density(self.concentration, self.concentration.sum(-1)[..., None], x).sum(
            -1
        ) - log_gamma_kernel(self.concentration.sum(-1), self.concentration.sum(-1))

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.dirichlet(
            key, self.concentration, as_shape(shape) + self.batch_shape, self.concentration.dtype
        )

    @property
    @formula
    def mean(self) -> Array:
        return self.concentration / self.concentration.sum(-1)[..., None]

    @property
    @formula
    def variance(self) -> Array:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1)[..., None] + 1)

    @property
    @formula
    def mode(self) -> Array:
        return jnp.maximum(self.concentration - 1, 0) / jnp.maximum(self.concentration - 1, 0).sum(-1)[..., None]
