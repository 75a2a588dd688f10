"""Linear regression with unknown noise."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from conjax._core.domains import NON_NEGATIVE, SHAPE
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field
from conjax._distributions.gamma import InverseGamma
from conjax._distributions.multivariate import MultivariateStudentT
from conjax._distributions.normal import StudentT
from conjax._families.gamma_precision import require_shape
from conjax._families.parameters import CoefficientsAndVariance
from conjax._numerics.elementary import deviation, divide, expand, log, ratio
from conjax._numerics.gamma import log_gamma_mixture
from conjax._numerics.twofold import Twofold
from conjax._regression.construction import build
from conjax._regression.core import RatioRegression


class NormalInverseGammaRegression(RatioRegression):
    """σ² ~ InverseGamma(alpha, beta), w | σ² ~ N(loc, σ² covariance_ratio) and y ~ N(X w, σ²).

    `alpha = beta = 0` means p(σ²) = 1/σ², which is common to all the models compared and so leaves an evidence.
    """

    alpha: Leaf = field(SHAPE, running=True)
    beta: Leaf = field(NON_NEGATIVE, running=True, per="alpha")

    _parameters = CoefficientsAndVariance

    @classmethod
    def from_covariance(
        cls, loc: Input, covariance_ratio: Input, alpha: Input, beta: Input, *, fit_intercept: bool = False
    ) -> Self:
        """The prior with this mean, and this covariance over σ². An intercept is extra to `loc`, and flat."""
        return build(cls, loc, "covariance_ratio", covariance_ratio, fit_intercept, alpha=alpha, beta=beta)

    @classmethod
    def from_precision(
        cls, loc: Input, precision_ratio: Input, alpha: Input, beta: Input, *, fit_intercept: bool = False
    ) -> Self:
        """As `from_covariance`, with the inverse of `covariance_ratio`."""
        return build(cls, loc, "precision_ratio", precision_ratio, fit_intercept, alpha=alpha, beta=beta)

    @classmethod
    def reference(cls, p: int, *, fit_intercept: bool = False) -> Self:
        """The improper prior on `p` coefficients that reproduces least squares and its t intervals."""
        return cls.from_precision(jnp.full(p, 0.0), jnp.full((p, p), 0.0), -p / 2, 0.0, fit_intercept=fit_intercept)

    def _consistent(self) -> Array:
        return require_shape("alpha", self.alpha, "beta", self.beta)

    def _noise_start(self, covariance: Array, strength: float) -> dict[str, Array]:
        return {"alpha": jnp.array(strength), "beta": covariance[0, 0]}

    def _learn_noise(self, count: Array, squares: Twofold) -> Self:
        return self._plus(alpha=count / 2, beta=squares.high[..., 0, 0] / 2)

    def _noise_is_proper(self) -> Array:
        return (self.alpha > 0) & (self.beta > 0)

    def _is_exact_fit(self) -> Array:
        return (self.alpha > 0) & (self.beta == 0)

    def _is_scale_free(self) -> Array:
        return (self.alpha == 0) & (self.beta == 0)

    def _noise_has_evidence(self) -> Array:
        return self._noise_is_proper() | self._is_scale_free()

    def _noise_evidence(self, rows: Array, count: Array, squares: Twofold) -> Array:
        free, power, decay = self._is_scale_free(), count / 2, squares.high[..., 0, 0] / 2
        proper = log_gamma_mixture(jnp.where(free, 1, self.alpha), jnp.where(free, 1, self.beta), power, decay)
        power, decay = (jnp.where(free & (rows != 0), v, 1) for v in (power, decay))
        return jnp.where(free, jnp.where(rows == 0, 0, lax.lgamma(power) - power * log(decay)), proper)

    def _noise_leverage(self, residuals: Array) -> Array:
        return ratio(residuals[..., 0] ** 2, 2 * self.beta)

    def _scalar(self, mean: Array, variance: Array) -> StudentT:
        return StudentT._make(2 * self.alpha, mean[..., 0], deviation(variance * self._typical_noise()))

    def _vector(self, mean: Array, root: Array, upper: bool) -> MultivariateStudentT:
        root *= expand(jnp.sqrt(self._typical_noise()), 2)
        return MultivariateStudentT._from_root(root, upper, df=2 * self.alpha, loc=mean[..., 0])

    def _typical_noise(self) -> Array:
        """β/α, and a harmless 1 where that is improper and the caller puts NaN."""
        return divide(*(jnp.where(self._noise_is_proper(), v, 1) for v in (self.beta, self.alpha)))

    def _noise_marginal(self) -> tuple[Any, ...]:
        return (InverseGamma._make(self.alpha, self.beta),)

    def _noise_mode(self) -> tuple[Array, ...]:
        return (divide(self.beta, self.alpha + 1 + self._free() / 2),)

    def _sample_noise(self, key: Array, shape: tuple[int, ...]) -> tuple[Array, tuple[Array, ...]]:
        variance = self._noise_marginal()[0].sample(key, shape)
        return expand(jnp.sqrt(variance), 2), (variance,)

    def _noise_log_prob(self, *noise: Array) -> tuple[Array, Array]:
        return expand(jnp.sqrt(noise[0]), 2), self._noise_marginal()[0].log_prob(noise[0])
