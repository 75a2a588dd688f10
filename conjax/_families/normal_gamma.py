"""A Gaussian with unknown mean and variance: one model in three parameterisations."""

from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from conjax._core.domains import NON_NEGATIVE, POSITIVE_OR_INFINITE, REAL, SHAPE
from conjax._core.tree import Leaf, field
from conjax._distributions.gamma import Gamma, InverseGamma, ScaledInverseChiSquared
from conjax._distributions.normal import Normal, StudentT
from conjax._families.family import GaussianFamily
from conjax._families.gamma_precision import require_shape
from conjax._families.normal_mean import shrink
from conjax._families.parameters import MeanAndPrecision, MeanAndVariance
from conjax._numerics.elementary import LOG_2PI, accumulate, divide, log1p, ratio
from conjax._numerics.gamma import log_gamma_mixture
from conjax._statistics.centred import shares
from conjax._statistics.moments import Moments
from conjax._statistics.overview import overview
from conjax._statistics.rows import Column

Twin = TypeVar("Twin", bound="_MeanAndScale")


class _Standard(NamedTuple):
    loc: Array
    kappa: Array
    alpha: Array
    beta: Array


class _MeanAndScale(GaussianFamily):
    """The formulas, in terms of the fields of `NormalGamma`."""

    _columns = (Column("x"),)
    _statistics = Moments
    _parameters = MeanAndVariance
    _propriety = "a proper prior or two different observations"

    @classmethod
    def reference(cls) -> Self:
        """The improper prior p(μ, σ²) = 1/σ², whose intervals are the classical t intervals."""
        return NormalGamma(0.0, 0.0, -0.5, 0.0).to(cls)

    def to(self, cls: type[Twin]) -> Twin:
        """The same distribution as a NormalGamma, NormalInverseChiSquared or NormalInverseGamma."""
        if not (isinstance(cls, type) and issubclass(cls, _MeanAndScale)):
            raise TypeError(f"`cls` must be NormalGamma, NormalInverseChiSquared or NormalInverseGamma, not {cls!r}.")
        return cls._from_standard(*self._standard())._with_pairs(loc=self._pair("loc"))

    def _standard(self) -> _Standard:
        return _Standard(*(vars(self)[name] for name in _Standard._fields))

    @classmethod
    def _from_standard(cls, loc: Array, kappa: Array, alpha: Array, beta: Array) -> Self:
        return cls._make(loc, kappa, alpha, beta)

    def _add_weight(self, weight: Array) -> Self:
        return self._plus(kappa=weight)

    def _add_squares(self, count: Array, squares: Array) -> Self:
        return self._plus(alpha=count / 2, beta=squares / 2)

    def _spread(self) -> Any:
        """The marginal of the second parameter."""
        return InverseGamma._make(*self._standard()[2:])

    def _consistent(self) -> Array:
        shape, scale = self._arguments()[2:]
        return require_shape(shape, vars(self)[shape], scale, vars(self)[scale])

    def _is_proper(self) -> Array:
        _, kappa, alpha, beta = self._standard()
        return (kappa > 0) & (alpha > 0) & (beta > 0)

    def _pull(self, statistics: Moments) -> tuple[tuple[Array, Array], Array]:
        kappa = self._standard().kappa
        return statistics._pull(self._pair("loc"), *shares(kappa, kappa + statistics._weight))

    def _update(self, statistics: Moments) -> Self:
        loc, squares = self._pull(statistics)
        return self._with_pairs(loc=loc)._add_weight(statistics._weight)._add_squares(statistics.count, squares)

    def _log_evidence(self, statistics: Moments) -> Array:
        _, kappa, alpha, beta = self._standard()
        mixture = log_gamma_mixture(alpha, beta, statistics.count / 2, self._pull(statistics)[1] / 2)
        narrowing = log1p(divide(statistics._weight, kappa))
        return mixture - (narrowing + statistics.count * LOG_2PI + statistics._log_variance) / 2

    def _predictive(self, relative_variance: Array | float) -> StudentT:
        loc, kappa, alpha, beta = self._standard()
        return StudentT._make(2 * alpha, loc, jnp.sqrt(divide(beta, alpha) * (relative_variance + divide(1.0, kappa))))

    def _marginals(self) -> tuple[Any, ...]:
        return self._predictive(0.0), self._spread()

    def _mean_given(self, spread: Array) -> Normal:
        loc, kappa, _, _ = self._standard()
        variance = divide(1.0, spread) if self._parameters is MeanAndPrecision else spread
        return Normal._make(loc, jnp.sqrt(divide(variance, kappa)))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> tuple[Any, ...]:
        first, second = jax.random.split(key)
        spread = self._spread().sample(first, shape)
        return self._mean_given(spread).sample(second), spread

    def _log_prob(self, parameters: Any) -> Array:
        mean, spread = parameters
        outside = spread <= 0
        spread = jnp.where(outside, 1, spread)
        return jnp.where(outside, -jnp.inf, self._spread().log_prob(spread) + self._mean_given(spread).log_prob(mean))

    def _mode(self) -> tuple[Any, ...]:
        loc, _, alpha, beta = self._standard()
        return loc, divide(beta, alpha + 1.5)

    def _starts(self, statistics: Moments) -> list[dict[str, Array]]:
        seen, names = overview(statistics), self._arguments()
        starts = []
        for alpha, share in ((0.5, 1), (3.0, 1), (30.0, 1), (3.0, 0.05)):
            kappa = seen.typical_within / (share * seen.typical_between)
            start = self._from_standard(seen.mean, kappa, jnp.array(alpha), alpha * seen.typical_within)
            starts.append({name: vars(start)[name] for name in names[:3]} | {names[3]: seen.typical_within})
        return [start | {"unit": jnp.sqrt(seen.between)} for start in starts]


class NormalGamma(_MeanAndScale):
    """λ ~ Gamma(alpha, rate beta), μ | λ ~ N(loc, 1/(kappa λ)) and x ~ N(μ, 1/λ).

    >>> NormalGamma(0.0, 2.0, 1.0, 1.0).update([1.0, 3.0])
    NormalGamma(loc=1.0, kappa=4.0, alpha=2.0, beta=4.0)
    """

    loc: Leaf = field(REAL, running=True)
    kappa: Leaf = field(NON_NEGATIVE, running=True, collapses="high")
    alpha: Leaf = field(SHAPE, running=True)
    beta: Leaf = field(NON_NEGATIVE, running=True, per="alpha")

    _parameters = MeanAndPrecision  # type: ignore[assignment]

    def _spread(self) -> Gamma:
        return Gamma._make(self.alpha, self.beta)

    def _mode(self) -> tuple[Any, ...]:
        return self.loc, divide(jnp.maximum(self.alpha - 0.5, 0), self.beta)


class NormalInverseGamma(_MeanAndScale):
    """σ² ~ InverseGamma(alpha, beta), μ | σ² ~ N(loc, variance_ratio σ²) and x ~ N(μ, σ²)."""

    loc: Leaf = field(REAL, running=True)
    variance_ratio: Leaf = field(POSITIVE_OR_INFINITE, running=True, collapses="low")
    alpha: Leaf = field(SHAPE, running=True)
    beta: Leaf = field(NON_NEGATIVE, running=True, per="alpha")

    def _standard(self) -> _Standard:
        return _Standard(self.loc, divide(1.0, self.variance_ratio), self.alpha, self.beta)

    @classmethod
    def _from_standard(cls, loc: Array, kappa: Array, alpha: Array, beta: Array) -> Self:
        return cls._make(loc, jnp.where(kappa == 0, jnp.inf, ratio(1.0, kappa)), alpha, beta)

    def _add_weight(self, weight: Array) -> Self:
        return self._with_pairs(variance_ratio=shrink(self._pair("variance_ratio"), 1.0, weight)[0])


class NormalInverseChiSquared(_MeanAndScale):
    """σ² ~ ScaledInverseChiSquared(df, scale_squared), μ | σ² ~ N(loc, σ²/kappa) and x ~ N(μ, σ²).

    The prior is worth `kappa` observations of the mean and `df` of the variance. While an improper posterior has
    df ≤ 0, `scale_squared` holds the sum of squares so far, which has no mean yet.
    """

    loc: Leaf = field(REAL, running=True)
    kappa: Leaf = field(NON_NEGATIVE, running=True, collapses="high")
    df: Leaf = field(SHAPE, running=True)
    scale_squared: Leaf = field(NON_NEGATIVE, running=True)

    def _standard(self) -> _Standard:
        return _Standard(self.loc, self.kappa, self.df / 2, _divisor(self.df) * self.scale_squared / 2)

    @classmethod
    def _from_standard(cls, loc: Array, kappa: Array, alpha: Array, beta: Array) -> Self:
        return cls._make(loc, kappa, 2 * alpha, divide(2 * beta, _divisor(2 * alpha)))

    def _add_squares(self, count: Array, squares: Array) -> Self:
        grown, (scale, low) = self._plus(df=count), self._pair("scale_squared")
        small = count < self.df  # a small step is added, so that its rounding error is kept
        step = divide(squares + jnp.where(small, -count, _divisor(self.df)) * scale, _divisor(grown.df))
        return grown._with_pairs(scale_squared=accumulate(jnp.where(small, scale, 0), jnp.where(small, low, 0), step))

    def _spread(self) -> ScaledInverseChiSquared:
        return ScaledInverseChiSquared._make(self.df, self.scale_squared)


def _divisor(df: Array) -> Array:
    return jnp.where(df > 0, df, 1)
