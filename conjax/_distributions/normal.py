"""Distributions: normal."""

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.domains import NON_NEGATIVE, POSITIVE_OR_INFINITE, REAL
from conjax._core.inputs import Input
from conjax._core.tree import field
from conjax._distributions.base import Shape, as_shape, formula, sampler
from conjax._distributions.scalar import ScalarDistribution
from conjax._numerics.elementary import LOG_2PI, log, log1p
from conjax._numerics.gamma import log_rising_factorial


class Normal(ScalarDistribution):
    """The normal distribution."""

    loc: Array = field(REAL)
    scale: Array = field(NON_NEGATIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return -(((x - self.loc) / self.scale) ** 2 + LOG_2PI) / 2 - log(self.scale)

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return self.loc + self.scale * jax.random.normal(key, as_shape(shape) + self.batch_shape, self.loc.dtype)

    @property
    @formula
    def mean(self) -> Array:
        return self.loc + 0 * self.scale

    @property
    @formula
    def variance(self) -> Array:
        return self.scale**2 + 0 * self.loc

    @property
    @formula
    def mode(self) -> Array:
        return self.mean


class StudentT(ScalarDistribution):
    """Student's t distribution."""

    df: Array = field(POSITIVE_OR_INFINITE)
    loc: Array = field(REAL)
    scale: Array = field(NON_NEGATIVE)

    @formula
    def log_prob(self, x: Input) -> Array:
        return (
            log_rising_factorial(self.df / 2, jnp.full_like(self.df, 0.5))
            - log(jnp.pi * self.df) / 2
            - (self.df + 1) / 2 * log1p(((x - self.loc) / self.scale) ** 2 / self.df)
            - log(self.scale)
        )

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        return self.loc + self.scale * jax.random.t(key, self.df, as_shape(shape) + self.batch_shape, self.loc.dtype)

    @property
    @formula
    def mean(self) -> Array:
        return jnp.where(self.df > 1, self.mode, jnp.inf)

    @property
    @formula
    def variance(self) -> Array:
        return (
            jnp.where(self.df > 2, self.scale**2 / (1 - 2 / self.df), jnp.where(self.df > 1, jnp.inf, jnp.nan))
            + 0 * self.loc
        )

    @property
    @formula
    def mode(self) -> Array:
        return jnp.broadcast_to(self.loc, self.batch_shape)
