"""Bayesian linear regression as a scikit-learn estimator."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

import conjax as cj

try:
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ImportError(
        'conjax.sklearn needs scikit-learn. From a clone of conjax, run: pip install ".[sklearn]"'
    ) from error

__all__ = ["BayesianRegressor"]


class BayesianRegressor(RegressorMixin, BaseEstimator):
    """Exact Bayesian linear regression, with its prior tuned by maximising the evidence.

    It computes in float64 whatever JAX's global setting, which it leaves alone.

    Where least squares fits `y` exactly, the evidence under p(σ²) = 1/σ² can grow without limit. Tuning then gives the
    noise a very vague proper prior, which shows in `prior_.noise_variance`.

    Args:
        prior: a conjax prior for one output, such as `cj.ARD(...)` or `cj.GPrior()`. `None` means `cj.Ridge()`.
        tune: whether to maximise the evidence, or the names of the fields to tune. `False` uses `prior` as it is.

    Attributes:
        prior_, posterior_: conjax families, in float64.
        coef_, intercept_: the posterior means.
        log_marginal_likelihood_: the log evidence of all the rows seen, under `prior_`.
        statistics_: their sufficient statistics.
    """

    statistics_: cj.RegressionMoments

    def __init__(self, prior: Any = None, *, tune: bool | tuple[str, ...] = True) -> None:
        self.prior = prior
        self.tune = tune

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to these rows alone. A `sample_weight` of 2 means the row twice."""
        return self._fit(X, y, sample_weight, reset=True)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add rows. The result is that of `fit` on all the rows so far, the tuning included."""
        return self._fit(X, y, sample_weight, reset=not hasattr(self, "statistics_"))

    def predict(self, X: ArrayLike, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive mean of each row, and if asked its standard deviation, which includes the noise."""
        X = self._features(X)
        mean = X @ self.coef_ + self.intercept_
        if not return_std:
            return mean
        with jax.enable_x64(True):
            return mean, np.array(self.posterior_.predictive(_padded(X)).stddev)[: len(X)]

    def predict_interval(self, X: ArrayLike, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of each row's central predictive interval."""
        X = self._features(X)
        with jax.enable_x64(True):
            lower, upper = np.array(self.posterior_.predictive(_padded(X)).interval(level))[:, : len(X)]
        return lower, upper

    def _features(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "posterior_")
        return validate_data(self, X, dtype=np.float64, reset=False)

    def _fit(self, X: Any, y: Any, weights: Any, reset: bool) -> Self:
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, reset=reset)
        weights = _checked_weights(weights, len(y))
        with jax.enable_x64(True):
            prior = cj.Ridge() if self.prior is None else self.prior
            statistics = prior.statistics(_padded(X), _padded(y.astype(np.float64)), weights=_padded(weights))
            if not reset:
                statistics = self.statistics_.merge(statistics)
            if self.tune is False:
                posterior, log_evidence = prior.condition(statistics)
            else:
                tune = None if self.tune is True else self.tune
                fit = cj.maximize_evidence(_bounded(prior, statistics), statistics, tune=tune)
                prior, posterior, log_evidence = fit.prior, fit.posterior, fit.log_marginal_likelihood
            intercept = posterior.mode.intercept
            self.coef_, self.intercept_ = np.array(posterior.loc), 0.0 if intercept is None else float(intercept)
        # As NumPy arrays they stay float64 when unpickled, which JAX arrays would not.
        self.statistics_, self.prior_, self.posterior_ = jax.tree.map(np.array, (statistics, prior, posterior))
        self.log_marginal_likelihood_ = float(log_evidence)
        return self


def _padded(rows: np.ndarray) -> np.ndarray:
    """Add zeros up to a round number of rows, so that folds and batches of nearly equal size compile only once."""
    step = max(256, 2 ** len(rows).bit_length() // 8)
    return np.pad(rows, [(0, -len(rows) % step)] + [(0, 0)] * (rows.ndim - 1))


def _bounded(prior: Any, statistics: cj.RegressionMoments) -> Any:
    """`prior`, with a proper prior on the noise if its evidence may otherwise have no maximum."""
    if not isinstance(prior, cj.Ridge | cj.ARD | cj.GPrior) or prior.noise_variance is not None:
        return prior
    residual = np.sum(np.asarray(statistics.residual))
    scatter = residual + np.sum(np.asarray(statistics.projection) ** 2)
    if residual > 1e-20 * scatter:
        return prior
    vague = cj.InverseGamma(1e-8, float(1e-12 * (scatter or 1)))
    return dataclasses.replace(prior, noise_variance=vague)


def _checked_weights(weights: Any, n: int) -> np.ndarray:
    weights = 1.0 if weights is None else weights
    if np.isscalar(weights):
        weights = np.full(n, weights)
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (n,):
        raise ValueError(f"`sample_weight` must have shape ({n},), but has shape {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise ValueError(f"`sample_weight` must be non-negative and not all zero, but its least is {weights.min()}.")
    return weights
