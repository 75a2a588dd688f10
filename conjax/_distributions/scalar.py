"""What distributions of one number share."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from conjax._core.checks import require, spoil
from conjax._core.inputs import Input
from conjax._distributions.base import Distribution, Shape, as_shape, formula, pointwise


class ScalarDistribution(Distribution):
    """A batch of distributions on the real line.

    A subclass gives `_log_prob`, `_log_tails` and `_quantile`. They handle the two tails separately, so that neither is
    ever found by subtracting the other from 1.
    """

    def _log_prob(self, x: Array) -> Array:
        raise NotImplementedError

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        """ln P(X ≤ x) and ln P(X > x)."""
        raise NotImplementedError

    def _quantile(self, below: Array, above: Array) -> Array:
        """The point with these masses on its two sides. They sum to 1, and the smaller has the more digits."""
        raise NotImplementedError

    def _interval(self, tail: Array) -> tuple[Array, Array]:
        """The points that cut this mass off each end."""
        masses = jnp.stack([tail, 1 - tail])
        lower, upper = jax.vmap(self._quantile)(masses, masses[::-1])
        return lower, upper

    def _draws(self, shape: Shape) -> tuple[int, ...]:
        """The shape of a sample."""
        return as_shape(shape) + self.batch_shape

    def _keeping_nan(self, value: Array, argument: Array) -> Array:
        """NaN wherever a field or the argument is, even if a branch has passed over it."""
        for leaf in argument, *jax.tree.leaves(self):
            value = spoil(value, ~jnp.isnan(leaf))
        return value

    @pointwise
    def log_prob(self, x: Input) -> Array:
        """The log density at `x`, or for counts the log probability. It is −inf off the support."""
        return self._keeping_nan(self._log_prob(x), x)

    @pointwise
    def log_cdf(self, x: Input) -> Array:
        """ln P(X ≤ x), which stays right where `cdf` underflows."""
        return self._keeping_nan(self._log_tails(x)[0], x)

    @pointwise
    def log_sf(self, x: Input) -> Array:
        """ln P(X > x), which stays right where `sf` underflows."""
        return self._keeping_nan(self._log_tails(x)[1], x)

    @formula
    def cdf(self, x: Input) -> Array:
        """P(X ≤ x)."""
        return jnp.exp(self.log_cdf(x))

    @formula
    def sf(self, x: Input) -> Array:
        """P(X > x). Unlike `1 - cdf(x)`, it keeps its digits in the upper tail."""
        return jnp.exp(self.log_sf(x))

    @pointwise
    def quantile(self, q: Input) -> Array:
        """The least x in the support with `cdf(x) >= q`."""
        q = _probability("q", q)
        return self._keeping_nan(self._quantile(q, 1 - q), q)

    @pointwise
    def interval(self, level: Input) -> tuple[Array, Array]:
        """The ends `(lower, upper)` of the interval that holds `level` of the mass and leaves equal tails."""
        level = _probability("level", level)
        lower, upper = self._interval((1 - level) / 2)
        return self._keeping_nan(lower, level), self._keeping_nan(upper, level)


def _probability(name: str, value: Array) -> Array:
    message = f"`{name}` must be between 0 and 1, but holds {{}}. Write 95% as 0.95."
    return spoil(value, require(~((value < 0) | (value > 1)), message, value))


def on_support(transform: Callable[[Array], Array], x: Array, end: float = jnp.inf) -> Array:
    """Apply a monotone map between 0 and `end`. Points beyond go to its limits, and pass on no derivative."""
    outside = (x <= 0) | (x >= end)
    limit = lax.stop_gradient(transform(jnp.where(x <= 0, 0, jnp.full_like(x, end))))
    return jnp.where(outside, limit, transform(jnp.where(outside, 0.5, x)))
