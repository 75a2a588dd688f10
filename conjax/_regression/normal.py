"""Linear regression with known noise."""

import jax.numpy as jnp
from jax import Array

from conjax._core.domains import POSITIVE
from conjax._core.inputs import Input
from conjax._core.tree import Leaf, field
from conjax._distributions.multivariate import MultivariateNormal
from conjax._distributions.normal import Normal
from conjax._families.parameters import Coefficients
from conjax._numerics.elementary import deviation, divide, log
from conjax._numerics.twofold import Twofold
from conjax._regression.construction import build
from conjax._regression.core import Regression


class NormalRegression(Regression):
    """w ~ N(loc, covariance) and y ~ N(X w, noise_variance), with the noise known."""

    noise_variance: Leaf = field(POSITIVE, known=True)

    _covariance_name = "covariance"
    _precision_name = "precision"
    _parameters = Coefficients

    @classmethod
    def from_covariance(
        cls, loc: Input, covariance: Input, noise_variance: Input, *, fit_intercept: bool = False
    ) -> "NormalRegression":
        """The prior with this mean and covariance. An intercept is extra to `loc`, and flat."""
        return build(cls, loc, "covariance", covariance, fit_intercept, noise_variance=noise_variance)

    @classmethod
    def from_precision(
        cls, loc: Input, precision: Input, noise_variance: Input, *, fit_intercept: bool = False
    ) -> "NormalRegression":
        """As `from_covariance`, with its inverse."""
        return build(cls, loc, "precision", precision, fit_intercept, noise_variance=noise_variance)

    @classmethod
    def reference(cls, p: int, noise_variance: Input, *, fit_intercept: bool = False) -> "NormalRegression":
        """The flat prior on `p` coefficients."""
        return cls.from_precision(jnp.full(p, 0.0), jnp.full((p, p), 0.0), noise_variance, fit_intercept=fit_intercept)

    @property
    def covariance(self) -> Array:
        return self._covariance()

    @property
    def precision(self) -> Array:
        return self._precision()

    def _noise_start(self, covariance: Array, strength: float) -> dict[str, Array]:
        return {"noise_variance": covariance[0, 0]}

    def _noise_weight(self) -> Array:
        return divide(1.0, self.noise_variance)

    def _noise_evidence(self, rows: Array, count: Array, squares: Twofold) -> Array:
        return -(rows * log(self.noise_variance) + squares.high[..., 0, 0]) / 2

    def _scalar(self, mean: Array, variance: Array) -> Normal:
        return Normal._make(mean[..., 0], deviation(variance))

    def _vector(self, mean: Array, root: Array, upper: bool) -> MultivariateNormal:
        return MultivariateNormal._from_root(root, upper, loc=mean[..., 0])
