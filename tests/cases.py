"""One example of every family, with its evidence as a chain of SciPy's one-row predictives.

Add a family to `CASES`, and the contract tests cover it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import stats

import conjax as cj

ROWS = 8


def assert_close(got, want, rtol=1e-8, atol=1e-10):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(np.asarray(a, float), np.asarray(b, float), rtol, atol, equal_nan=False)


def definite(rng, size):
    factor = rng.normal(size=(size, size)) + 2 * np.eye(size)
    return factor @ factor.T / size + np.eye(size) / 4


class Case(NamedTuple):
    prior: Any
    data: tuple
    steps: Callable  # (*data) -> the log density of each row given those before; Gaussian ones take `r` too
    likelihood: Callable  # (parameters, *data) -> the log likelihood

    def evidence(self, index=slice(None), **options):
        return self.steps(*self.rows(index), **options).sum()

    def rows(self, index):
        return [column[index] for column in self.data]

    @property
    def observed(self):
        return self.data[-1] if hasattr(self.prior, "joint_predictive") else self.data[0]


def unknown_noise_steps(X, Y, mean, ratio, df, scale, r=None):
    """Recursive least squares under a matrix normal, inverse Wishart prior."""
    steps = []
    for x, y, multiple in zip(X, Y, np.ones(len(X)) if r is None else r, strict=True):
        spread, error, f = multiple + x @ ratio @ x, y - x @ mean, df - len(y) + 1
        steps.append(stats.multivariate_t(0 * y, spread * scale / f, df=f).logpdf(error))
        gain = ratio @ x / spread
        mean, ratio = mean + np.outer(gain, error), ratio - spread * np.outer(gain, gain)
        df, scale = df + 1, scale + np.outer(error, error) / spread
    return np.array(steps)


def kalman_steps(maps, Y, mean, covariance, noise, r=None):
    steps = []
    for H, y, multiple in zip(maps, Y, np.ones(len(Y)) if r is None else r, strict=True):
        spread = multiple * noise + H @ covariance @ H.T
        steps.append(stats.multivariate_normal(H @ mean, spread).logpdf(y))
        gain = covariance @ H.T @ np.linalg.inv(spread)
        mean, covariance = mean + gain @ (y - H @ mean), covariance - gain @ H @ covariance
    return np.array(steps)


def gaussian(errors, covariance):
    return stats.multivariate_normal(cov=covariance).logpdf(errors).sum()


def scalar_cases(rng):
    x, one = (2 + 1.5 * rng.normal(size=ROWS),), np.ones((1, 1))

    def steps(kappa):
        return lambda x, r=None: unknown_noise_steps(
            one.repeat(len(x), 0), x[:, None], 0.4 * one, one / kappa, 11, 7 * one, r
        )

    known = lambda x, r=None: kalman_steps([one] * len(x), x[:, None], 0.4 * one[0], 2.5 * one, 1.3 * one, r)
    by_variance = lambda p, x: gaussian(x - p.mean, p.variance)
    yield Case(cj.NormalMean(0.4, 2.5, 1.3), x, known, lambda p, x: gaussian(x - p.mean, 1.3))
    yield Case(cj.GammaPrecision(5.5, 3.5, 0.4), x, steps(np.inf), lambda p, x: gaussian(x - 0.4, 1 / p.precision))
    yield Case(cj.NormalGamma(0.4, 0.8, 5.5, 3.5), x, steps(0.8), lambda p, x: gaussian(x - p.mean, 1 / p.precision))
    yield Case(cj.NormalInverseGamma(0.4, 1.25, 5.5, 3.5), x, steps(0.8), by_variance)
    yield Case(cj.NormalInverseChiSquared(0.4, 0.8, 11, 7 / 11), x, steps(0.8), by_variance)


def multivariate_cases(rng):
    x, m, V, S = (1 + rng.normal(size=(ROWS, 3)),), rng.normal(size=3), definite(rng, 3), definite(rng, 3)
    known = lambda x, r=None: kalman_steps([np.eye(3)] * len(x), x, m, V, S, r)
    steps = lambda x, r=None: unknown_noise_steps(np.ones((len(x), 1)), x, m[None], np.eye(1) / 0.7, 12.5, S, r)
    yield Case(cj.MultivariateNormalMean(m, V, S), x, known, lambda p, x: gaussian(x - p.mean, S))
    yield Case(cj.NormalInverseWishart(m, 0.7, 12.5, S), x, steps, lambda p, x: gaussian(x - p.mean, p.covariance))
    yield Case(
        cj.NormalWishart(m, 0.7, 12.5, S), x, steps, lambda p, x: gaussian(x - p.mean, np.linalg.inv(p.precision))
    )


def regression_cases(rng):
    X, M, V, S = 1 + rng.normal(size=(ROWS, 3)), rng.normal(size=(3, 2)), definite(rng, 3), definite(rng, 2)
    Y, m, one = X[:, :2] + rng.normal(size=(ROWS, 2)), M[:, 0], np.ones((1, 1))
    yield Case(
        cj.NormalRegression.from_covariance(m, V, 1.7),
        (X, Y[:, 0]),
        lambda X, y, r=None: kalman_steps(X[:, None], y[:, None], m, V, 1.7 * one, r),
        lambda p, X, y: gaussian(y - X @ p.coefficients, 1.7),
    )
    yield Case(
        cj.NormalInverseGammaRegression.from_covariance(m, V, 5.5, 3.5),
        (X, Y[:, 0]),
        lambda X, y, r=None: unknown_noise_steps(X, y[:, None], m[:, None], V, 11, 7 * one, r),
        lambda p, X, y: gaussian(y - X @ p.coefficients, p.noise_variance),
    )
    yield Case(
        cj.NormalInverseWishartRegression.from_covariance(M, V, 11.5, S),
        (X, Y),
        lambda X, Y, r=None: unknown_noise_steps(X, Y, M, V, 11.5, S, r),
        lambda p, X, Y: gaussian(Y - X @ p.coefficients, p.noise_covariance),
    )


def count_cases(rng):
    past = lambda values: np.cumsum(values, 0) - values
    k, time, seen = rng.poisson(2.5, ROWS) * 1.0, rng.uniform(0.3, 3, ROWS), (np.arange(ROWS) % 3 > 0) * 1.0
    table, a = rng.poisson(2, (ROWS, 3)) + np.eye(3)[0], np.array([2.5, 4.0, 3.0])

    def hazard(t, seen):
        lomax = stats.lomax(3.5 + past(seen), scale=2 + past(t))
        return np.where(seen, lomax.logpdf(t), lomax.logsf(t))

    yield Case(
        cj.BetaProbability(3.5, 2.0),
        (k, k + rng.integers(1, 6, ROWS)),
        lambda k, n: stats.betabinom.logpmf(k, n, 3.5 + past(k), 2 + past(n - k)),
        lambda p, k, n: stats.binom.logpmf(k, n, p.probability).sum(),
    )
    yield Case(
        cj.GammaRate(3.5, 2.0),
        (k, time),
        lambda k, t: stats.nbinom.logpmf(k, 3.5 + past(k), 1 - t / (2 + np.cumsum(t))),
        lambda p, k, t: stats.poisson.logpmf(k, p.rate * t).sum(),
    )
    yield Case(cj.GammaHazard(3.5, 2.0), (time, seen), hazard, lambda p, t, s: (s * np.log(p.rate) - p.rate * t).sum())
    yield Case(
        cj.DirichletProbabilities(a),
        (table,),
        lambda k: stats.dirichlet_multinomial.logpmf(k, a + past(k), k.sum(1)),
        lambda p, k: stats.multinomial.logpmf(k, k.sum(1), np.asarray(p.probabilities)).sum(),
    )


CASES = {
    scalar_cases: "NormalMean GammaPrecision NormalGamma NormalInverseGamma NormalInverseChiSquared",
    multivariate_cases: "MultivariateNormalMean NormalInverseWishart NormalWishart",
    regression_cases: "NormalRegression NormalInverseGammaRegression NormalInverseWishartRegression",
    count_cases: "BetaProbability GammaRate GammaHazard DirichletProbabilities",
}
NAMES = [name for names in CASES.values() for name in names.split()]


def case_of(name):
    (cases,) = (cases for cases, names in CASES.items() if name in names.split())
    return next(case for case in cases(np.random.default_rng(7)) if type(case.prior).__name__ == name)
