"""A Gaussian precision with a known mean."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from conjax._core.checks import require
from conjax._core.domains import NON_NEGATIVE, REAL, SHAPE
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field
from conjax._distributions.gamma import Gamma
from conjax._distributions.normal import StudentT
from conjax._families.family import GaussianFamily
from conjax._families.parameters import Precision
from conjax._numerics.elementary import LOG_2PI, divide
from conjax._numerics.gamma import log_gamma_mixture
from conjax._statistics.moments import Moments
from conjax._statistics.overview import overview, typical
from conjax._statistics.rows import Column


class GammaPrecision(GaussianFamily):
    """λ ~ Gamma(alpha, rate beta) and x ~ N(known_mean, 1/λ).

    >>> GammaPrecision(1.0, 1.0, 0.0).update([1.0, -3.0])
    GammaPrecision(alpha=2.0, beta=6.0, known_mean=0.0)
    """

    alpha: Leaf = field(SHAPE, running=True)
    beta: Leaf = field(NON_NEGATIVE, running=True, per="alpha")
    known_mean: Leaf = field(REAL, known=True)

    _columns = (Column("x"),)
    _statistics = Moments
    _parameters = Precision
    _propriety = "`alpha` and `beta` above 0"

    @classmethod
    def reference(cls, known_mean: Input) -> "GammaPrecision":
        """The improper prior p(λ) = 1/λ."""
        return cls(0.0, 0.0, known_mean)

    def _consistent(self) -> Array:
        return require_shape("alpha", self.alpha, "beta", self.beta)

    def _is_proper(self) -> Array:
        return (self.alpha > 0) & (self.beta > 0)

    def _squares(self, statistics: Moments) -> Array:
        """Σ (x − μ)². A known mean is one of infinite weight."""
        zero = jnp.zeros_like(self.known_mean)
        return statistics._pull((self.known_mean, zero), zero + 1, zero)[1]

    def _update(self, statistics: Moments) -> "GammaPrecision":
        return self._plus(alpha=statistics.count / 2, beta=self._squares(statistics) / 2)

    def _log_evidence(self, statistics: Moments) -> Array:
        mixture = log_gamma_mixture(self.alpha, self.beta, statistics.count / 2, self._squares(statistics) / 2)
        return mixture - (statistics.count * LOG_2PI + statistics._log_variance) / 2

    def _marginals(self) -> tuple[Any, ...]:
        return (Gamma._make(self.alpha, self.beta),)

    def _predictive(self, relative_variance: Array) -> StudentT:
        scale = jnp.sqrt(relative_variance * divide(self.beta, self.alpha))
        return StudentT._make(2 * self.alpha, self.known_mean, scale)

    def _starts(self, statistics: Moments) -> list[dict[str, Array]]:
        variance = typical(self._squares(statistics) / statistics.count)
        shared = {"beta": variance, "known_mean": overview(statistics).mean, "unit": jnp.sqrt(variance)}
        return [shared | {"alpha": jnp.array(alpha)} for alpha in (0.5, 3.0, 30.0)]


def require_shape(shape_name: str, shape: Array, scale_name: str, scale: Array) -> Array:
    """Only a reference prior, which has no scale, may have a shape of 0 or less."""
    message = f"`{shape_name}` must be positive unless `{scale_name}` is 0, but holds {{}}."
    return require((shape > 0) | (scale == 0), message, shape)
