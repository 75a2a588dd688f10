"""The textbook formulas, as a careful user would write them in JAX. Each returns the evidence first."""

import jax
import jax.numpy as jnp
from jax.scipy import special
from jax.scipy.linalg import cho_solve, solve_triangular


def normal_gamma(prior, n, mean, scatter, xp=jnp, gammaln=special.gammaln):
    loc, kappa, alpha, beta = prior
    kappa_n, alpha_n = kappa + n, alpha + n / 2
    beta_n = beta + scatter / 2 + kappa * n * (mean - loc) ** 2 / (2 * kappa_n)
    evidence = gammaln(alpha_n) - gammaln(alpha) + alpha * xp.log(beta) - alpha_n * xp.log(beta_n)
    evidence += xp.log(kappa / kappa_n) / 2 - n / 2 * 1.8378770664093453
    return evidence, (kappa * loc + n * mean) / kappa_n, kappa_n, alpha_n, beta_n


def moments(x, weights=None):
    if weights is None:
        mean = x.mean(-1)
        return x.shape[-1], mean, ((x - mean[..., None]) ** 2).sum(-1)
    n = weights.sum(-1)
    mean = (weights * x).sum(-1) / n
    return n, mean, (weights * (x - mean[..., None]) ** 2).sum(-1)


def grouped_moments(x, ids, number):
    total = lambda values: jax.ops.segment_sum(values, ids, number)
    n = total(jnp.ones_like(x))
    mean = total(x) / jnp.maximum(n, 1)
    return n, mean, total((x - mean[ids]) ** 2)


def beta_binomial(alpha, beta, k, n):
    choose = special.gammaln(n + 1) - special.gammaln(k + 1) - special.gammaln(n - k + 1)
    log_beta = lambda a, b: special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b)
    return choose, log_beta(alpha + k, beta + n - k) - log_beta(alpha, beta)


def half_log_det(matrix):
    return jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))).sum()


def normal_inverse_wishart(prior, x):
    (loc, kappa, df, scale), (n, d) = prior, x.shape
    mean = x.mean(0)
    centred = x - mean
    scale_n = scale + centred.T @ centred + kappa * n / (kappa + n) * jnp.outer(mean - loc, mean - loc)
    evidence = special.multigammaln((df + n) / 2, d) - special.multigammaln(df / 2, d) - n * d / 2 * jnp.log(jnp.pi)
    evidence += df * half_log_det(scale) - (df + n) * half_log_det(scale_n) + d / 2 * jnp.log(kappa / (kappa + n))
    return evidence, (kappa * loc + n * mean) / (kappa + n), scale_n


def regression(prior, X, y):
    """Under a zero-mean normal-inverse-gamma prior, by the normal equations."""
    precision, alpha, beta = prior
    root, moment = jnp.linalg.cholesky(precision + X.T @ X), y @ X
    loc = cho_solve((root, True), moment)
    alpha_n, beta_n = alpha + len(y) / 2, beta + (y @ y - moment @ loc) / 2
    evidence = special.gammaln(alpha_n) - special.gammaln(alpha) + alpha * jnp.log(beta) - alpha_n * jnp.log(beta_n)
    evidence += half_log_det(precision) - jnp.log(jnp.diagonal(root)).sum() - len(y) / 2 * jnp.log(2 * jnp.pi)
    return evidence, loc, root, beta_n


def regression_stream(prior, X, y):
    """Each row's predictive mean and scale, with a Cholesky factorisation per row."""

    def step(state, row):
        (precision, moment, squares, alpha), (x, target) = state, row
        solved = solve_triangular(jnp.linalg.cholesky(precision), jnp.stack([x, moment], 1), lower=True)
        u, z = solved.T
        scale = jnp.sqrt((squares - z @ z) / (2 * alpha) * (1 + u @ u))
        return (precision + jnp.outer(x, x), moment + target * x, squares + target**2, alpha + 0.5), (u @ z, scale)

    return jax.lax.scan(step, (prior[0], jnp.zeros_like(X[0]), 2 * prior[2], prior[1]), (X, y))[1]
