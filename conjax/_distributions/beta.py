"""Distributions of probabilities."""

import jax.numpy as jnp
from jax import Array, lax

from conjax._core.checks import spoil
from conjax._core.domains import POSITIVE
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field
from conjax._distributions.base import Distribution, Shape, as_shape, formula, sampler
from conjax._distributions.scalar import ScalarDistribution, on_support
from conjax._numerics import draws, tails
from conjax._numerics.densities import log_beta_density, log_gamma_density, log_gamma_kernel
from conjax._numerics.elementary import divide, epsilon
from conjax._numerics.incomplete import BETA_ODDS


def check_categories(x: Array, concentration: Array) -> None:
    if x.shape[-1:] != concentration.shape[-1:]:
        raise ValueError(f"`x` must have shape (..., {concentration.shape[-1]}), but has shape {x.shape}.")


def _sum_of_others(values: Array) -> Array:
    """For each entry of the last axis, the sum of the rest. Subtraction would lose it beside a dominant entry."""
    largest = jnp.arange(values.shape[-1]) == values.argmax(-1)[..., None]
    rest = jnp.where(largest, 0, values).sum(-1, keepdims=True)
    return jnp.where(largest, rest, values.sum(-1, keepdims=True) - values)


class Dirichlet(Distribution):
    """The distribution of k probabilities that sum to 1: p(x) ∝ ∏ xᵢ^(αᵢ − 1), for `concentration` α (..., k)."""

    concentration: Leaf = field(POSITIVE, "k")

    @formula
    def log_prob(self, x: Input) -> Array:
        """The log density at `x` (..., k). It is −inf off the simplex, which allows for float32's rounding."""
        check_categories(x, self.concentration)
        total, excess = self.concentration.sum(-1), x.sum(-1) - 1
        # Independent gammas given their sum. The last term makes the slope across the simplex that of ∏ xᵢ^(αᵢ − 1),
        # and is 0 in value so that a large total does not magnify the rounding of x.
        gammas = log_gamma_density(self.concentration, total[..., None], x).sum(-1)
        density = (
            gammas - log_gamma_kernel(total, total) + lax.stop_gradient(total) * (excess - lax.stop_gradient(excess))
        )
        outside = (jnp.abs(excess) > epsilon(jnp.float32(0)) ** 0.5) | (x < 0).any(-1)
        return spoil(jnp.where(outside, -jnp.inf, density), ~jnp.isnan(total + excess))

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape + (k,)`."""
        return draws.dirichlet(key, self.concentration, as_shape(shape) + self.batch_shape)

    @formula
    def interval(self, level: Input) -> tuple[Array, Array]:
        """The central interval of each probability, as `(lower, upper)`."""
        return Beta._make(self.concentration, _sum_of_others(self.concentration)).interval(level)

    @property
    @formula
    def mean(self) -> Array:
        """α / Σα."""
        return divide(self.concentration, self.concentration.sum(-1, keepdims=True))

    @property
    @formula
    def variance(self) -> Array:
        """mean · (1 − mean) / (Σα + 1)."""
        total = self.concentration.sum(-1, keepdims=True)
        return self.mean * divide(_sum_of_others(self.concentration), total) / (total + 1)

    @property
    @formula
    def mode(self) -> Array:
        """Proportional to α − 1, with 0 where α < 1. It is NaN if there is no single mode."""
        excess, flat = jnp.maximum(self.concentration - 1, 0), self.concentration == 1
        corner = flat & (flat.sum(-1, keepdims=True) == 1) & (excess == 0).all(-1, keepdims=True)
        weights = jnp.where(corner, 1, excess)
        return divide(weights, weights.sum(-1, keepdims=True))


class Beta(ScalarDistribution):
    """The distribution of a probability: p(x) ∝ x^(α − 1) (1 − x)^(β − 1)."""

    alpha: Leaf = field(POSITIVE)
    beta: Leaf = field(POSITIVE)

    def _as_dirichlet(self) -> Dirichlet:
        return Dirichlet._make(jnp.stack(jnp.broadcast_arrays(self.alpha, self.beta), -1))

    def _log_prob(self, x: Array) -> Array:
        return log_beta_density(self.alpha, self.beta, x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return tails.log_tails(BETA_ODDS, on_support(lambda x: divide(x, 1 - x), x, end=1), self.alpha, self.beta)

    def _quantile(self, below: Array, above: Array) -> Array:
        odds = tails.quantile(BETA_ODDS, below, above, self.alpha, self.beta)
        small = odds < 1
        lesser = jnp.where(small, odds, divide(1.0, jnp.where(small, 1, odds)))
        return jnp.where(small, lesser / (1 + lesser), 1 - lesser / (1 + lesser))

    @sampler
    def sample(self, key: Array, shape: Shape = ()) -> Array:
        """Reparameterised draws, of shape `shape + batch_shape`."""
        return self._as_dirichlet().sample(key, shape)[..., 0]

    @property
    @formula
    def mean(self) -> Array:
        """α / (α + β)."""
        return self._as_dirichlet().mean[..., 0]

    @property
    @formula
    def variance(self) -> Array:
        """mean · (1 − mean) / (α + β + 1)."""
        return self._as_dirichlet().variance[..., 0]

    @property
    @formula
    def mode(self) -> Array:
        """(α − 1) / (α + β − 2), or the end towards which the density rises. It is NaN if flat or U-shaped."""
        return self._as_dirichlet().mode[..., 0]
