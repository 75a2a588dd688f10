"""Every model as plain JAX would have it, for one batch member. These are the rivals in the sweep.

Statistics are raw sums, the quickest form, although float32 then fails on offset data. A model maps its `fields` and
those sums to a posterior and an evidence; `ours` is the conjax family with the same fields.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.scipy.linalg import cho_solve, solve_triangular
from jax.scipy.special import gammaln, multigammaln, ndtri
from scipy import special

import conjax as cj

LOG_2PI = float(np.log(2 * np.pi))
D, P, K = 3, 5, 2  # dimensions, features and outputs


class Over(NamedTuple):
    """How rows are added up: all together, by group, or with `apart`, not at all."""

    weights: Any = None
    groups: Any = None
    number: Any = None
    apart: bool = False

    def weigh(self, values):
        return values if self.weights is None else (values.T * self.weights).T

    def total(self, values):
        values = self.weigh(values)
        if self.apart:
            return values
        return values.sum(0) if self.groups is None else jax.ops.segment_sum(values, self.groups, self.number)

    def count(self, rows):
        whole = self.weights is None and self.groups is None and not self.apart
        return len(rows) if whole else self.total(jnp.ones(len(rows), rows.dtype))

    def products(self, a, b):
        together = self.groups is None and not self.apart
        return self.weigh(a).T @ b if together else self.total(a[:, :, None] * b[:, None, :])


def log_det(root):
    return 2 * jnp.log(jnp.diagonal(root)).sum()


def whiten(root, rows):
    return solve_triangular(root, rows.T, lower=True).T


def log_gamma_norm(alpha, beta):
    return gammaln(alpha) - alpha * jnp.log(beta)


def log_wishart_norm(df, scale):
    return multigammaln(df / 2, len(scale)) - df / 2 * log_det(jnp.linalg.cholesky(scale / 2))


def log_t(df, squares, spread, d=1, log_det=0.0):
    """The log density of a t with the scale matrix `spread` · S / df, from the squared distance under S."""
    constant = gammaln((df + d) / 2) - gammaln(df / 2) - log_det / 2
    return constant - d / 2 * jnp.log(np.pi * spread) - (df + d) / 2 * jnp.log1p(squares / spread)


def log_normal(squares, variance):
    return -(LOG_2PI + jnp.log(variance) + squares / variance) / 2


def inverse_wishart_root(key, df, scale):
    (first, second), d = random.split(key), len(scale)
    pivots = jnp.sqrt(2 * random.gamma(first, (df - jnp.arange(d, dtype=df.dtype)) / 2, dtype=df.dtype))
    return whiten(jnp.tril(random.normal(second, (d, d), df.dtype), -1) + jnp.diag(pivots), jnp.linalg.cholesky(scale))


class Model:
    """`positive` are the places of the fields that a fit tunes. `upper` is the first parameter's 97.5% point."""

    has_features = False
    upper_uses = "SciPy"
    left_out = None  # a closed form for leaving out rows of weight w, where an update for each row would be wasteful

    def ours(self, fields):
        return getattr(cj, type(self).__name__)(*fields)

    def head(self, posterior):
        """The part of our posterior to compare with the first field."""
        return getattr(posterior, self.names[0])

    def predict(self, posterior, *data):
        return posterior.predictive()

    def observed(self, *data):
        return data[0]


class Scalar(Model):
    def draw(self, rng, members, owners):
        means, scales = rng.normal(size=members), rng.gamma(8, 1 / 8, members)
        return (means[owners] + scales[owners] * rng.normal(size=owners.shape),)

    def sums(self, over, x):
        return over.count(x), over.total(x), over.total(x * x)


class NormalMean(Scalar):
    names, fields, positive, upper_uses = ("loc", "variance", "noise_variance"), (0.1, 2.0, 1.5), (1, 2), "JAX"

    def update(self, fields, n, total, squares):
        loc, variance, noise = fields
        after = 1 / (1 / variance + n / noise)
        return after * (loc / variance + total / noise), after, noise

    def evidence(self, fields, n, total, squares):
        (loc, variance, noise), (mean, after, _) = fields, self.update(fields, n, total, squares)
        misfit = squares / noise + loc**2 / variance - mean**2 / after
        return -(n * (LOG_2PI + jnp.log(noise)) + jnp.log(variance / after) + misfit) / 2

    def log_predictive(self, fields, x):
        return log_normal((x - fields[0]) ** 2, fields[1] + fields[2])

    def upper(self, loc, variance, _):
        return loc + ndtri(0.975) * jnp.sqrt(variance)

    def sample(self, key, loc, variance, _):
        return (loc + jnp.sqrt(variance) * random.normal(key, dtype=loc.dtype),)


class GammaShaped(Model):
    """A model whose parameter is Gamma(alpha, beta)."""

    positive = (0, 1)

    def upper(self, alpha, beta, *_):
        return special.gammaincinv(alpha, 0.975) / beta

    def sample(self, key, alpha, beta, *_):
        return (random.gamma(key, alpha, dtype=alpha.dtype) / beta,)


class GammaPrecision(GammaShaped, Scalar):
    names, fields = ("alpha", "beta", "known_mean"), (2.0, 2.0, 0.1)

    def update(self, fields, n, total, squares):
        alpha, beta, mean = fields
        return alpha + n / 2, beta + (squares - mean * (2 * total - n * mean)) / 2, mean

    def evidence(self, fields, *sums):
        return log_gamma_norm(*self.update(fields, *sums)[:2]) - log_gamma_norm(*fields[:2]) - sums[0] * LOG_2PI / 2

    def log_predictive(self, fields, x):
        return log_t(2 * fields[0], (x - fields[2]) ** 2, 2 * fields[1])


class NormalGamma(Scalar):
    names, fields, positive = ("loc", "kappa", "alpha", "beta"), (0.1, 1.0, 2.0, 2.0), (1, 2, 3)

    def update(self, fields, n, total, squares):
        loc, kappa, alpha, beta = fields
        mean = (kappa * loc + total) / (kappa + n)
        return mean, kappa + n, alpha + n / 2, beta + (squares + kappa * loc**2 - (kappa + n) * mean**2) / 2

    def evidence(self, fields, *sums):
        norm = lambda _, kappa, alpha, beta: log_gamma_norm(alpha, beta) - jnp.log(kappa) / 2
        return norm(*self.update(fields, *sums)) - norm(*fields) - sums[0] * LOG_2PI / 2

    def log_predictive(self, fields, x):
        loc, kappa, alpha, beta = fields
        return log_t(2 * alpha, (x - loc) ** 2, 2 * beta * (1 + 1 / kappa))

    def upper(self, loc, kappa, alpha, beta):
        return loc + special.stdtrit(2 * alpha, 0.975) * np.sqrt(beta / (alpha * kappa))

    def sample(self, key, loc, kappa, alpha, beta):
        first, second = random.split(key)
        precision = random.gamma(first, alpha, dtype=alpha.dtype) / beta
        return loc + random.normal(second, dtype=loc.dtype) / jnp.sqrt(kappa * precision), precision


class Vector(Model):
    def draw(self, rng, members, owners):
        means, scales = rng.normal(size=(members, D)), rng.gamma(8, 1 / 8, (members, D))
        return (means[owners] + scales[owners] * rng.normal(size=(*owners.shape, D)),)

    def sums(self, over, x):
        return over.count(x), over.total(x), over.products(x, x)


class MultivariateNormalMean(Vector):
    names, positive, upper_uses = ("loc", "covariance", "noise_covariance"), (), "JAX"
    fields = np.full(D, 0.1), np.eye(D) + 0.2, np.eye(D) + 0.1

    def update(self, fields, n, total, _):
        loc, covariance, noise = fields
        gain = cho_solve((jnp.linalg.cholesky(noise + n * covariance), True), covariance).T
        return loc + gain @ (total - n * loc), gain @ noise, noise

    def evidence(self, fields, n, total, squares):
        (loc, covariance, noise), mean = fields, total / jnp.maximum(n, 1e-9)
        own, root = jnp.linalg.cholesky(noise), jnp.linalg.cholesky(noise + n * covariance)
        within = (cho_solve((own, True), jnp.eye(D, dtype=own.dtype)) * (squares - jnp.outer(total, mean))).sum()
        misfit = within + n * (whiten(root, mean - loc) ** 2).sum()
        return -(n * D * LOG_2PI + (n - 1) * log_det(own) + log_det(root) + misfit) / 2

    def log_predictive(self, fields, x):
        root = jnp.linalg.cholesky(fields[1] + fields[2])
        return -(D * LOG_2PI + log_det(root) + (whiten(root, x - fields[0]) ** 2).sum(-1)) / 2

    def upper(self, loc, covariance, _):
        return loc + ndtri(0.975) * jnp.sqrt(jnp.diagonal(covariance, 0, -2, -1))

    def sample(self, key, loc, covariance, _):
        return (random.multivariate_normal(key, loc, covariance, dtype=loc.dtype),)


def log_matrix_t(df, scale, errors, spread, leverage=None, w=1):
    """The density of new rows; or given their `leverage`, of rows that the posterior has seen, had it not."""
    root, k = jnp.linalg.cholesky(scale), len(scale)
    squares = (whiten(root, errors) ** 2).sum(-1)
    if leverage is None:
        return log_t(df - k + 1, squares, spread, k, log_det(root))
    slack = 1 - w * leverage
    left = 1 - w * squares / slack
    return log_t(df - w - k + 1, squares / slack**2 / left, 1 + leverage / slack, k, log_det(root) + jnp.log(left))


class NormalInverseWishart(Vector):
    names, positive = ("loc", "kappa", "df", "scale"), (1,)
    fields = np.full(D, 0.1), 1.0, D + 3.0, np.eye(D) + 0.2

    def update(self, fields, n, total, squares):
        loc, kappa, df, scale = fields
        mean = (kappa * loc + total) / (kappa + n)
        scale += squares + kappa * jnp.outer(loc, loc) - (kappa + n) * jnp.outer(mean, mean)
        return mean, kappa + n, df + n, scale

    def evidence(self, fields, *sums):
        norm = lambda _, kappa, df, scale: log_wishart_norm(df, scale) - D / 2 * jnp.log(kappa)
        return norm(*self.update(fields, *sums)) - norm(*fields) - sums[0] * D * LOG_2PI / 2

    def log_predictive(self, fields, x):
        return log_matrix_t(*fields[2:], x - fields[0], 1 + 1 / fields[1])

    def left_out(self, fields, w, x):
        return log_matrix_t(*fields[2:], x - fields[0], None, 1 / fields[1], w)

    def upper(self, loc, kappa, df, scale):
        df, kappa = df[..., None] - D + 1, kappa[..., None]
        return loc + special.stdtrit(df, 0.975) * np.sqrt(np.diagonal(scale, 0, -2, -1) / (kappa * df))

    def sample(self, key, loc, kappa, df, scale):
        first, second = random.split(key)
        root = inverse_wishart_root(first, df, scale)
        return loc + root @ random.normal(second, (D,), loc.dtype) / jnp.sqrt(kappa), root @ root.T


class Regression(Model):
    """The fields start with the mean, and the Cholesky factor of the precision. The prior's mean is 0."""

    has_features, outputs = True, ()

    def ours(self, fields):
        return getattr(cj, type(self).__name__).from_precision(fields[0], fields[1] @ fields[1].T, *fields[2:])

    def draw(self, rng, members, owners):
        X, w = rng.normal(size=(*owners.shape, P)), rng.normal(size=(members, P, *self.outputs)) / 3
        noise = (rng.gamma(8, 1 / 8, members)[owners].T * rng.normal(size=(*owners.shape, *self.outputs)).T).T
        return X, (X.reshape(X.shape + (1,) * len(self.outputs)) * w[owners]).sum(owners.ndim) + noise

    def sums(self, over, X, y):
        if self.outputs:
            return over.count(X), over.products(X, X), over.products(X, y), over.products(y, y)
        return over.count(X), over.products(X, X), over.products(X, y[:, None])[..., 0], over.total(y * y)

    def solve(self, prior_root, xx, xy, yy):
        root = jnp.linalg.cholesky(prior_root @ prior_root.T + xx)
        loc = cho_solve((root, True), xy)
        return loc, root, yy - xy.T @ loc

    def fitted(self, fields, X, y):
        """The errors and leverages."""
        return y - X @ fields[0], (whiten(fields[1], X) ** 2).sum(-1)

    def variances(self, root):
        return (np.linalg.inv(root) ** 2).sum(-2)

    def spread(self, key, root, *outputs):
        return solve_triangular(root, random.normal(key, (P, *outputs), root.dtype), lower=True, trans=1)

    def predict(self, posterior, X, y):
        return posterior.predictive(X)

    def observed(self, X, y):
        return y


class NormalRegression(Regression):
    names, fields, positive = ("loc", "precision", "noise_variance"), (np.zeros(P), np.eye(P), 1.5), (2,)

    def update(self, fields, n, *products):
        return *self.solve(fields[1], *(product / fields[2] for product in products))[:2], fields[2]

    def evidence(self, fields, n, *products):
        _, root, residual = self.solve(fields[1], *(product / fields[2] for product in products))
        return (log_det(fields[1]) - log_det(root) - residual - n * (LOG_2PI + jnp.log(fields[2]))) / 2

    def log_predictive(self, fields, X, y):
        errors, variance = self.fitted(fields, X, y)
        return log_normal(errors**2, variance + fields[2])

    def left_out(self, fields, w, X, y):
        errors, variance = self.fitted(fields, X, y)
        slack = 1 - w * variance / fields[2]
        return log_normal((errors / slack) ** 2, fields[2] + variance / slack)

    def upper(self, loc, root, _):
        return loc + special.ndtri(0.975) * np.sqrt(self.variances(root))

    def sample(self, key, loc, root, _):
        return (loc + self.spread(key, root),)


class NormalInverseGammaRegression(Regression):
    names, positive = ("loc", "precision_ratio", "alpha", "beta"), (2, 3)
    fields = np.zeros(P), np.eye(P), 2.0, 2.0

    def update(self, fields, n, *products):
        loc, root, residual = self.solve(fields[1], *products)
        return loc, root, fields[2] + n / 2, fields[3] + residual / 2

    def evidence(self, fields, *sums):
        norm = lambda _, root, alpha, beta: log_gamma_norm(alpha, beta) - log_det(root) / 2
        return norm(*self.update(fields, *sums)) - norm(*fields) - sums[0] * LOG_2PI / 2

    def log_predictive(self, fields, X, y):
        errors, leverage = self.fitted(fields, X, y)
        return log_t(2 * fields[2], errors**2, 2 * fields[3] * (1 + leverage))

    def left_out(self, fields, w, X, y):
        errors, leverage = self.fitted(fields, X, y)
        slack = 1 - w * leverage
        spread = (2 * fields[3] - w * errors**2 / slack) * (1 + leverage / slack)
        return log_t(2 * fields[2] - w, (errors / slack) ** 2, spread)

    def upper(self, loc, root, alpha, beta):
        width = special.stdtrit(2 * alpha, 0.975) * np.sqrt(beta / alpha)
        return loc + width[..., None] * np.sqrt(self.variances(root))

    def sample(self, key, loc, root, alpha, beta):
        first, second = random.split(key)
        variance = beta / random.gamma(first, alpha, dtype=alpha.dtype)
        return loc + jnp.sqrt(variance) * self.spread(second, root), variance


class NormalInverseWishartRegression(Regression):
    names, positive, outputs = ("loc", "precision_ratio", "df", "scale"), (), (K,)
    fields = np.zeros((P, K)), np.eye(P), K + 3.0, np.eye(K) + 0.2

    def update(self, fields, n, *products):
        loc, root, residual = self.solve(fields[1], *products)
        return loc, root, fields[2] + n, fields[3] + residual

    def evidence(self, fields, *sums):
        norm = lambda _, root, df, scale: log_wishart_norm(df, scale) - K * log_det(root) / 2
        return norm(*self.update(fields, *sums)) - norm(*fields) - sums[0] * K * LOG_2PI / 2

    def log_predictive(self, fields, X, Y):
        errors, leverage = self.fitted(fields, X, Y)
        return log_matrix_t(*fields[2:], errors, 1 + leverage)

    def left_out(self, fields, w, X, Y):
        errors, leverage = self.fitted(fields, X, Y)
        return log_matrix_t(*fields[2:], errors, None, leverage, w)

    def upper(self, loc, root, df, scale):
        df = df[..., None, None] - K + 1
        variances = self.variances(root)[..., None] * np.diagonal(scale, 0, -2, -1)[..., None, :] / df
        return loc + special.stdtrit(df, 0.975) * np.sqrt(variances)

    def sample(self, key, loc, root, df, scale):
        first, second = random.split(key)
        noise = inverse_wishart_root(first, df, scale)
        return loc + self.spread(second, root, K) @ noise.T, noise @ noise.T


class Counts(Model):
    """The fields grow by the sums, the last of which is the log of the likelihood's constant."""

    def update(self, fields, *sums):
        return tuple(field + total for field, total in zip(fields, sums, strict=False))

    def evidence(self, fields, *sums):
        return self.norm(*self.update(fields, *sums)) - self.norm(*fields) + sums[-1]

    def log_predictive(self, fields, *data):
        return self.evidence(fields, *self.sums(Over(apart=True), *data))


class BetaProbability(Counts):
    names, fields, positive = ("alpha", "beta"), (2.0, 3.0), (0, 1)

    def draw(self, rng, members, owners):
        trials = 1 + rng.poisson(20, owners.shape)
        return rng.binomial(trials, rng.beta(3, 6, members)[owners]), trials

    def sums(self, over, k, n):
        return over.total(k), over.total(n - k), over.total(gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1))

    def norm(self, alpha, beta):
        return gammaln(alpha) + gammaln(beta) - gammaln(alpha + beta)

    def predict(self, posterior, k, n):
        return posterior.predictive(n)

    def upper(self, alpha, beta):
        return special.betaincinv(alpha, beta, 0.975)

    def sample(self, key, alpha, beta):
        return (random.beta(key, alpha, beta, dtype=alpha.dtype),)


class GammaRate(GammaShaped, Counts):
    names, fields, norm = ("alpha", "beta"), (2.0, 1.0), staticmethod(log_gamma_norm)

    def draw(self, rng, members, owners):
        exposure = rng.uniform(0.5, 2, owners.shape)
        return rng.poisson(rng.gamma(4, 1, members)[owners] * exposure), exposure

    def sums(self, over, k, exposure):
        return over.total(k), over.total(exposure), over.total(k * jnp.log(exposure) - gammaln(k + 1))

    def predict(self, posterior, k, exposure):
        return posterior.predictive(exposure)


class GammaHazard(GammaShaped, Counts):
    names, fields, norm = ("alpha", "beta"), (2.0, 1.0), staticmethod(log_gamma_norm)

    def draw(self, rng, members, owners):
        return rng.exponential(1 / rng.gamma(4, 1, members)[owners]), rng.random(owners.shape) < 0.8

    def sums(self, over, durations, observed):
        return over.total(observed), over.total(durations), over.total(0 * durations)

    def log_predictive(self, fields, durations, _):
        return jnp.log(fields[0] / fields[1]) - (fields[0] + 1) * jnp.log1p(durations / fields[1])


class DirichletProbabilities(Counts):
    names, fields, positive = ("concentration",), (np.full(5, 1.5),), (0,)

    def draw(self, rng, members, owners):
        return (rng.multinomial(1 + rng.poisson(20, owners.shape), rng.dirichlet([2] * 5, members)[owners]),)

    def sums(self, over, counts):
        return over.total(counts), over.total(gammaln(counts.sum(-1) + 1) - gammaln(counts + 1).sum(-1))

    def norm(self, concentration):
        return gammaln(concentration).sum(-1) - gammaln(concentration.sum(-1))

    def predict(self, posterior, counts):
        return posterior.predictive(counts.sum(-1))

    def upper(self, concentration):
        return special.betaincinv(concentration, concentration.sum(-1, keepdims=True) - concentration, 0.975)

    def sample(self, key, concentration):
        return (random.dirichlet(key, concentration, dtype=concentration.dtype),)


MODELS = [
    NormalMean(),
    GammaPrecision(),
    NormalGamma(),
    MultivariateNormalMean(),
    NormalInverseWishart(),
    NormalRegression(),
    NormalInverseGammaRegression(),
    NormalInverseWishartRegression(),
    BetaProbability(),
    GammaRate(),
    GammaHazard(),
    DirichletProbabilities(),
]
