"""Columns that share nearly all their variance, where a scatter rounded to float32 puts the evidence many nats off."""

import jax
import numpy as np
import pytest
from cases import assert_close
from scipy import special, stats

import conjax as cj

pytestmark = pytest.mark.float32
VECTORS = cj.NormalInverseWishart(np.zeros(3), 1.0, 5.0, np.eye(3))


def collinear(rng, n, d=3):
    common = 150 * (rng.normal(size=(n, 1)) + np.linspace(0, 1, n)[:, None])
    return np.float32(rng.normal(size=(n, d)) + common)


def regression(p):
    return cj.NormalInverseWishartRegression.from_precision(np.zeros((p, 3)), np.eye(p), 5.0, np.eye(3))


def evidence(*data, weights=1.0):
    """In float64, under the priors here. Vectors are the outputs of a regression on a column of ones."""
    X, Y = (np.ones((len(data[0]), 1)), *data) if len(data) == 1 else data
    weights = np.broadcast_to(np.float64(weights), len(X))
    X, Y, n = *(np.sqrt(weights)[:, None] * a for a in (X, Y)), weights.sum()
    precision = np.eye(X.shape[1]) + X.T @ X
    loc = np.linalg.solve(precision, X.T @ Y)
    k = Y.shape[1]
    scale = np.eye(k) + (Y - X @ loc).T @ (Y - X @ loc) + loc.T @ loc
    gammas = special.multigammaln((k + 2 + n) / 2, k) - special.multigammaln((k + 2) / 2, k) - k * n / 2 * np.log(np.pi)
    return gammas - (k + 2 + n) / 2 * np.linalg.slogdet(scale)[1] - k / 2 * np.linalg.slogdet(precision)[1]


@pytest.fixture(params=["vectors", "regression"])
def problem(request, rng):
    y = collinear(rng, 5000)
    return (
        (VECTORS, (y,)) if request.param == "vectors" else (regression(2), (np.float32(rng.normal(size=(5000, 2))), y))
    )


def rows(data, index):
    return [column[index] for column in data]


def test_weighted_rows_then_a_few_more(problem, rng):
    (prior, data), weights = problem, np.float32(rng.uniform(0, 2, 5000))
    first = np.where(np.arange(5000) < 4500, weights, 0)
    posterior, before = prior.condition(*data, weights=first)
    after = posterior.condition(*data, weights=weights - first)[1]
    assert_close(before, evidence(*data, weights=first), rtol=2e-6)
    assert_close(after, evidence(*data, weights=weights) - evidence(*data, weights=first), rtol=2e-6)


def test_statistics_keep_their_precision_through_every_operation(problem):
    prior, data = problem
    parts = prior.statistics(*data, groups=np.arange(5000) // 1250)
    changed = parts.pool().remove(parts[0]).discount(0.7).merge(parts[0])
    want = evidence(*data, weights=np.where(np.arange(5000) < 1250, 1, np.float32(0.7)))
    assert_close(prior.log_marginal_likelihood(changed), want, rtol=2e-6)


@pytest.mark.parametrize("p", [2, 100])  # by reflections, and by LAPACK
def test_collinear_features_with_outputs_that_share_an_offset(rng, p):
    X, Y = np.float32(rng.normal(size=(1000, p))), np.float32(200 + rng.normal(size=(1000, 3)))
    X[:, 1] = X[:, 0] + X[:, 1] / 100
    assert_close(regression(p).log_marginal_likelihood(X, Y), evidence(X, Y), rtol=2e-6)


def test_each_prediction_of_a_fading_stream(rng):
    x, fading = collinear(rng, 300), np.float32(0.99) ** np.arange(298.0, -1, -1)
    got = VECTORS.one_step_ahead(x, discount=0.99).log_prob(x)[-1]
    assert_close(got, evidence(x, weights=[*fading, 1]) - evidence(x[:-1], weights=fading), rtol=2e-5)


def test_the_first_predictions_of_a_stream_far_larger_than_its_prior(rng):
    x = np.float32(3000 * rng.normal(size=(300, 3)))
    want = np.diff([0, *(evidence(x[:n]) for n in range(1, 6))])
    assert_close(VECTORS.one_step_ahead(x, discount=1.0).log_prob(x)[:5], want, rtol=2e-5)


@pytest.mark.parametrize("offset", [0, 1e5])  # which leaves no digits of a rounded factor to refine
def test_many_dimensions(rng, offset):
    x = np.float32(offset + (rng.normal(size=(400, 12)) if offset else collinear(rng, 400, 12)))
    posterior = cj.NormalInverseWishart(np.zeros(12), 1.0, 14.0, np.eye(12)).update(x[:-1])
    assert_close(posterior.predictive().log_prob(x[-1]), evidence(x) - evidence(x[:-1]), rtol=1e-4 if offset else 2e-5)


def test_known_noise(rng):
    x, noise = collinear(rng, 2000), np.float32(np.eye(3) + 150**2 * 13 / 12)
    prior, mean, covariance = cj.MultivariateNormalMean(np.zeros(3), noise, noise), x.mean(0, float), np.float64(noise)
    want = stats.multivariate_normal(mean, covariance).logpdf(x).sum() - 3 / 2 * np.log(2001)
    want -= 2000 / 2001 * mean @ np.linalg.solve(covariance, mean) / 2
    assert_close(prior.log_marginal_likelihood(x), want, rtol=1e-5)


def test_one_such_member_of_a_mapped_batch_has_its_value_and_gradient(rng):
    x = np.float32(rng.normal(size=(3, 200, 3)))
    x[1], step = collinear(rng, 200), np.zeros((200, 3))
    step[7, 1] = 1e-3
    values, gradients = jax.vmap(jax.value_and_grad(VECTORS.log_marginal_likelihood))(x)
    assert_close(values, np.array([evidence(member) for member in x]), rtol=2e-6)
    assert_close(gradients[1, 7, 1], (evidence(x[1] + step) - evidence(x[1] - step)) / 2e-3, rtol=1e-3)
