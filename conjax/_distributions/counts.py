"""Distributions: counts."""

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.domains import NON_NEGATIVE, POSITIVE
from conjax._core.inputs import Input
from conjax._core.tree import field
from conjax._distributions.base import Distribution, Shape, as_shape, formula, sampler
from conjax._distributions.scalar import ScalarDistribution
from conjax._numerics.densities import (
    log_dirichlet_multinomial,
    log_negative_binomial,
)


class BetaBinomial(ScalarDistribution):
    """The beta-binomial distribution."""

    trials: Array = field(NON_NEGATIVE)
    alpha: Array = field(POSITIVE)
    beta: Array = field(POSITIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return log_dirichlet_multinomial(
            jnp.stack(jnp.broadcast_arrays(x, self.trials - x), -1),
            self.trials,
            jnp.stack(jnp.broadcast_arrays(self.alpha, self.beta), -1),
        )

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.binomial(
            jax.random.fold_in(key, 1),
            self.trials,
            jax.random.self.beta(key, self.alpha, self.beta, as_shape(shape) + self.batch_shape, self.beta.dtype),
        )

    @property
    @formula
    def mean(self) -> Array:
        return self.trials * self.alpha / (self.alpha + self.beta)

    @property
    @formula
    def variance(self) -> Array:
        return (
            self.mean
            * self.beta
            / (self.alpha + self.beta)
            * (self.alpha + self.beta + self.trials)
            / (self.alpha + self.beta + 1)
        )

    @property
    @formula
    def mode(self) -> Array:
        return jnp.clip(jnp.floor((self.trials + 1) * (self.alpha - 1) / (self.alpha + self.beta - 2)), 0, self.trials)


class NegativeBinomial(ScalarDistribution):
    """The negative binomial distribution."""

    alpha: Array = field(POSITIVE)
    beta: Array = field(POSITIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return log_negative_binomial(x, self.alpha, self.beta)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.poisson(
            jax.random.fold_in(key, 1),
            jax.random.gamma(key, self.alpha, as_shape(shape) + self.batch_shape, (self.alpha).dtype) / self.beta,
        ).astype(self.beta.dtype)

    @property
    @formula
    def mean(self) -> Array:
        return self.alpha / self.beta

    @property
    @formula
    def variance(self) -> Array:
        return self.mean * (1 + 1 / self.beta)

    @property
    @formula
    def mode(self) -> Array:
        return jnp.floor(jnp.maximum(self.alpha - 1, 0) / self.beta)


class DirichletMultinomial(Distribution):
    """The Dirichlet-multinomial distribution."""

    trials: Array = field(NON_NEGATIVE)
    concentration: Array = field(POSITIVE, "k")

    @formula
    def log_prob(self, x: Input) -> Array:
        return log_dirichlet_multinomial(x, self.trials, self.concentration)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return jax.random.multinomial(
            jax.random.fold_in(key, 1),
            self.trials,
            jax.random.dirichlet(key, self.concentration, as_shape(shape) + self.batch_shape, self.trials.dtype),
        )

    @property
    @formula
    def mean(self) -> Array:
        return self.trials[..., None] * self.concentration / self.concentration.sum(-1)[..., None]

    @property
    @formula
    def variance(self) -> Array:
        return (
            self.mean
            * (1 - self.concentration / self.concentration.sum(-1)[..., None])
            * ((self.trials + self.concentration.sum(-1)) / (1 + self.concentration.sum(-1)))[..., None]
        )

    @property
    @formula
    def mode(self) -> Array:
        return jnp.round(self.mean)
