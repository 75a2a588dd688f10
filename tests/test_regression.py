"""Flat priors, structured priors and predictions, against dense linear algebra."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from cases import assert_close, case_of, definite
from scipy import linalg, special, stats

import conjax as cj


@pytest.fixture
def data(rng):
    X = rng.normal(size=(14, 3)) + np.array([5, -2, 0])
    return X, 3 + X @ np.array([1.0, -2.0, 0.0]) + rng.normal(size=14)


def dense_evidence(F, kernel, y, noise):
    """With flat columns F: the density of the contrasts that they do not touch, over |FᵀF|^½."""
    C = linalg.null_space(F.T).T
    z, K, jacobian = C @ y, C @ (np.eye(len(y)) + kernel) @ C.T, np.linalg.slogdet(F.T @ F)[1] / 2
    if noise is None:
        half = len(z) / 2
        return (
            special.gammaln(half)
            - half * np.log(np.pi * z @ np.linalg.solve(K, z))
            - np.linalg.slogdet(K)[1] / 2
            - jacobian
        )
    if isinstance(noise, tuple):
        return stats.multivariate_t(0 * z, K * noise[1] / noise[0], df=2 * noise[0]).logpdf(z) - jacobian
    return stats.multivariate_normal(0 * z, noise * K).logpdf(z) - jacobian


@pytest.mark.parametrize("noise", [None, 1.7, (3.0, 2.0)])
@pytest.mark.parametrize("structure", ["ARD", "GPrior"])
def test_every_subset_with_a_flat_column(data, structure, noise):
    (X, y), flat, penalty = data, np.array([False, True, False]), np.array([0.5, 1.0, 3.0])
    subsets = np.array(list(itertools.product([False, True], repeat=3)))
    options = {"noise_variance": cj.InverseGamma(*noise) if isinstance(noise, tuple) else noise, "flat": flat}
    prior = cj.ARD(penalty, include=subsets, **options) if structure == "ARD" else cj.GPrior(include=subsets, **options)
    posterior, evidence = prior.condition(X, y)
    for include, got, loc in zip(subsets, evidence, posterior.loc, strict=True):
        F, Z = np.c_[np.ones(14), X[:, include & flat]], X[:, include & ~flat]
        Z = Z - F @ np.linalg.lstsq(F, Z)[0]
        V = np.diag(1 / penalty[include & ~flat]) if structure == "ARD" else 14 * np.linalg.inv(Z.T @ Z)
        assert_close(got, dense_evidence(F, Z @ V @ Z.T, y, noise))
        assert_close(loc[include & ~flat], np.linalg.solve(Z.T @ Z + np.linalg.inv(V), Z.T @ y))
        assert not loc[~include].any()


def test_the_reference_prior_is_least_squares_under_any_split(data, rng):
    (X, y), new = data, rng.normal(size=(2, 3))
    F, G = np.c_[np.ones(14), X], np.c_[np.ones(2), new]
    w, (squares,), *_ = np.linalg.lstsq(F, y)
    V = np.linalg.inv(F.T @ F) * squares / 10
    posterior = cj.NormalInverseGammaRegression.reference(3, fit_intercept=True)
    for rows in np.split(np.arange(14), 7):
        if rows[0] == 2:
            with pytest.raises(ValueError, match="improper"):
                posterior.predictive(new)
        posterior = posterior.update(X[rows], y[rows])
    coefficients, intercept, _ = posterior.marginals()
    assert_close(coefficients.interval(0.9), stats.t(10, w[1:], np.sqrt(np.diag(V)[1:])).interval(0.9))
    assert_close(intercept.interval(0.9), stats.t(10, w[0], np.sqrt(V[0, 0])).interval(0.9))
    assert_close(posterior.joint_predictive(new).scale_matrix, G @ V @ G.T + squares / 10 * np.eye(2))
    assert_close(posterior.mean_function(new).scale, np.sqrt(np.diag(G @ V @ G.T)))


def test_a_polynomial_that_defeats_the_normal_equations():
    X = np.linspace(-9, -3, 60)[:, None] ** np.arange(1, 9)
    w = 1 / np.arange(1.0, 9) ** 4
    assert_close(
        cj.NormalInverseGammaRegression.reference(8, fit_intercept=True).update(X, X @ w + 2).loc, w, rtol=1e-5
    )


def test_grouped_forecasts_and_a_shared_design(data):
    (X, y), ids = data, np.arange(14) % 2
    prior = cj.Ridge(0.5, noise_variance=cj.InverseGamma(2.0, 1.0))
    grouped = prior.update(X, y, groups=ids).predictive(X, groups=ids)
    shared = prior.statistics(X, np.stack([y, 2 * y]))
    assert shared.root.size == 16
    for group in (0, 1):
        alone = prior.update(X, y, where=ids == group).predictive(X)
        assert_close(grouped.log_prob(y)[ids == group], alone.log_prob(y)[ids == group])
        assert_close(prior.update(shared)[group].loc, (1 + group) * prior.update(X, y, where=ids >= 0).loc)


def test_unseen_directions_keep_their_prior_variance(rng):
    X = rng.normal(size=(3, 6))
    posterior = cj.NormalRegression.from_covariance(np.zeros(6), 1e6 * np.eye(6), 1e-4).update(X, np.ones(3))
    assert_close(posterior.mean_function(linalg.null_space(X).T).variance, np.full(3, 1e6))


def test_a_long_stream_goes_by_blocks(rng):
    case, X = case_of("NormalInverseWishartRegression"), rng.normal(size=(300, 3))
    X[150] *= 1e3  # one block must go row by row
    Y = X[:, :2] + rng.normal(size=(300, 2))
    assert_close(case.prior.one_step_ahead(X, Y).log_prob(Y), case.steps(X, Y), rtol=1e-7)


def test_constructor_arguments_are_attributes_and_can_be_replaced(rng):
    loc, V = rng.normal(size=3), definite(rng, 3)
    prior = cj.NormalRegression.from_precision(loc, np.linalg.inv(V), 2.0, fit_intercept=True)
    assert_close((prior.loc, prior.covariance, prior.precision), (loc, V, np.linalg.inv(V)))
    changed = dataclasses.replace(prior, covariance=2 * V, noise_variance=3.0)
    assert_close((changed.loc, changed.covariance, changed.noise_variance), (loc, 2 * V, 3.0))
    assert changed.fit_intercept and repr(changed).startswith("NormalRegression.from_precision(loc=[")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: cj.Ridge().update(X, y[1:]), "14 rows, but `y`"),
        (lambda X, y: cj.Ridge().update(X, y[:, None]), r"y\[:, 0\]"),
        (lambda X, y: cj.Ridge().update(X[:, 0], y), r"X\[:, None\]"),
        (lambda X, y: cj.GPrior().update(X[:, [0, 0, 1]], y), "rank deficient"),
        (lambda X, y: cj.Ridge(flat=True).log_marginal_likelihood(X[:, [0, 0, 1]], y), "rank deficient"),
        (lambda X, y: cj.Ridge().log_marginal_likelihood(X[:1], y[:1]), "too few rows"),
        (lambda X, y: cj.NormalRegression.reference(3, 1.0).log_marginal_likelihood(X, y), "improper"),
        (lambda X, y: cj.NormalRegression.from_covariance(X[0], -np.eye(3), 1.0), "positive definite"),
    ],
)
def test_bad_input_is_explained(data, call, message):
    with pytest.raises(ValueError, match=message):
        call(*data)


def test_memory_is_linear_in_the_rows():
    shape = jax.ShapeDtypeStruct
    X, y, ids = shape((20_000, 30), float), shape((20_000,), float), shape((20_000,), int)
    forecast = lambda X, y, ids: cj.Ridge().update(X, y, groups=ids, num_groups=20).predictive(X, groups=ids)
    assert jax.jit(forecast).lower(X, y, ids).compile().memory_analysis().temp_size_in_bytes < 12 * X.size * 8


def test_excluded_columns_stay_out_of_later_updates(data):
    X, y = data
    twice = cj.Ridge(include=[True, False, True]).update(X[:7], y[:7]).update(X[7:], y[7:])
    assert_close(twice.loc, np.insert(cj.Ridge().update(X[:, ::2], y).loc, 1, 0))


def test_improper_rows_leave_the_gradient_of_the_others_finite(data):
    X, y = data
    chained = lambda penalty: cj.Ridge(penalty).one_step_ahead(X, y).log_prob(y)[2:].sum()
    ratio = lambda p: cj.Ridge(p).log_marginal_likelihood(X, y) - cj.Ridge(p).log_marginal_likelihood(X[:2], y[:2])
    assert_close(jax.jit(jax.grad(chained))(0.7), jax.jit(jax.grad(ratio))(0.7))
    scalar = lambda y: cj.NormalGamma.reference().one_step_ahead(y)[2:].log_prob(y[2:]).sum()
    assert np.isfinite(jax.jit(jax.grad(scalar))(y)).all()


@pytest.mark.parametrize(("rows", "columns"), [(40, 120), (30, 600)])
def test_large_wide_problems(rng, rows, columns):
    X, y = rng.normal(size=(rows, columns)), rng.normal(size=rows)
    want = dense_evidence(np.ones((rows, 1)), 1e7 * X @ X.T, y, None)
    assert_close(cj.Ridge(1e-7).log_marginal_likelihood(X, y), want)


@pytest.mark.float32(unoptimised=True)
def test_outputs_that_rounding_makes_collinear_are_refused_with_the_remedy(rng):
    prior = cj.NormalInverseWishartRegression.from_precision(np.zeros((1, 2)), np.eye(1), 5.0, np.eye(2))
    with pytest.raises(ValueError, match=r"collinear.*jax_enable_x64"):
        prior.log_marginal_likelihood(rng.normal(size=(200, 1)), np.float32(1e4 + rng.normal(size=(200, 2))))
