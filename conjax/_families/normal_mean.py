"""A Gaussian mean with known noise."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from conjax._core.checks import require, spoil
from conjax._core.domains import NON_NEGATIVE_OR_INFINITE, POSITIVE, REAL
from conjax._core.inputs import Input
from conjax._core.methods import formula_of
from conjax._core.tree import Leaf, field
from conjax._distributions.normal import Normal
from conjax._families.family import GaussianFamily
from conjax._families.parameters import Mean
from conjax._numerics.elementary import LOG_2PI, accumulate, divide, log, log1p, ratio
from conjax._statistics.centred import Pair
from conjax._statistics.moments import Moments
from conjax._statistics.overview import overview
from conjax._statistics.rows import Column


class NormalMean(GaussianFamily):
    """μ ~ N(loc, variance) and x ~ N(μ, noise_variance), with the noise known.

    Use it for measurements with standard errors, or tune `noise_variance` too for a random-effects model.

    >>> NormalMean(0.0, 1.0, 1.0).update([1.0, 2.0, 3.0])
    NormalMean(loc=1.5, variance=0.25, noise_variance=1.0)
    """

    loc: Leaf = field(REAL, running=True)
    variance: Leaf = field(NON_NEGATIVE_OR_INFINITE, running=True, collapses="low")
    noise_variance: Leaf = field(POSITIVE, known=True)

    _columns = (Column("x"),)
    _statistics = Moments
    _parameters = Mean
    _propriety = "a finite `variance`"

    @classmethod
    def reference(cls, noise_variance: Input) -> "NormalMean":
        """The flat prior."""
        return cls(0.0, jnp.inf, noise_variance)

    @staticmethod
    @formula_of
    def from_precision(loc: Input, precision: Input, noise_precision: Input) -> "NormalMean":
        """The same family, with precisions in place of variances."""
        return NormalMean(loc, _over("precision", 1.0, precision), _over("noise_precision", 1.0, noise_precision))

    @staticmethod
    @formula_of
    def from_kappa(loc: Input, kappa: Input, noise_variance: Input) -> "NormalMean":
        """The prior that is worth `kappa` observations."""
        return NormalMean(loc, _over("kappa", noise_variance, kappa), noise_variance)

    def _is_proper(self) -> Array:
        return self.variance < jnp.inf

    def _update(self, statistics: Moments) -> "NormalMean":
        variance, keep, per_weight = shrink(self._pair("variance"), self.noise_variance, statistics._weight)
        return self._with_pairs(loc=statistics._pull(self._pair("loc"), keep, per_weight)[0], variance=variance)

    def _log_evidence(self, statistics: Moments) -> Array:
        _, keep, per_weight = shrink(self._pair("variance"), self.noise_variance, statistics._weight)
        squares = divide(statistics._pull(self._pair("loc"), keep, per_weight)[1], self.noise_variance)
        # Where v / σ² leaves the range of floats, take the limit of the two terms that hold it.
        vast = _is_vast(self.variance, self.noise_variance, statistics._weight)
        narrowing = log1p(statistics._weight * divide(jnp.where(vast, 0, self.variance), self.noise_variance))
        variance, weight = (jnp.where(vast, v, 1) for v in (self.variance, statistics._weight))
        limit = log(variance) - log(self.noise_variance) + divide(statistics._gap(self._pair("loc")) ** 2, variance)
        narrowing += jnp.where(vast & (weight > 0), limit + log(jnp.where(weight > 0, weight, 1)), 0)
        noise = statistics.count * (LOG_2PI + log(self.noise_variance)) + statistics._log_variance
        return -(noise + narrowing + squares) / 2

    def _marginals(self) -> tuple[Any, ...]:
        return (Normal._make(self.loc, jnp.sqrt(self.variance)),)

    def _predictive(self, relative_variance: Array) -> Normal:
        return Normal._make(self.loc, jnp.sqrt(self.variance + relative_variance * self.noise_variance))

    def _starts(self, statistics: Moments) -> list[dict[str, Array]]:
        seen = overview(statistics)
        spreads = (seen.between * share for share in (1, 0.3, 0.03, 1e-3))
        return [
            {"loc": seen.mean, "variance": spread, "noise_variance": seen.within, "unit": jnp.sqrt(seen.between)}
            for spread in spreads
        ]


def shrink(variance: Pair, noise_variance: Array | float, weight: Array) -> tuple[Pair, Array, Array]:
    """v' = v σ² / (σ² + n v), for any v from 0 to infinity; then v'/v and v'/σ²."""
    flat = _is_vast(variance[0], noise_variance, weight)
    relative = divide(jnp.where(flat, 0, variance[0]), noise_variance)
    keep = divide(1.0, 1 + weight * relative)
    per_weight = jnp.where(flat, ratio(1.0, weight), relative * keep)
    keep = jnp.where(flat & (weight > 0), 0, keep)
    # A small step is subtracted, so that its rounding error is kept. A large one would cancel.
    small, after = keep >= 0.5, per_weight * noise_variance
    step = jnp.where(small, -after * (weight * relative), 0)
    return accumulate(jnp.where(small, variance[0], after), jnp.where(small, variance[1], 0), step), keep, per_weight


def _is_vast(variance: Array, noise_variance: Array | float, weight: Array) -> Array:
    relative = variance / noise_variance
    return jnp.isinf(relative) | (weight * relative > jnp.finfo(relative.dtype).max ** 0.8)


def _over(name: str, numerator: Array | float, value: Array) -> Array:
    ok = require(value >= 0, f"`{name}` must be non-negative, but holds {{}}.", value)
    return spoil(jnp.where(value == 0, jnp.inf, ratio(numerator, value)), ok)
