import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import conjax as cj
from conjax.sklearn import BayesianRegressor

pytestmark = pytest.mark.float32(unoptimised=True)  # the estimator must reach float64 by itself

_rng = np.random.default_rng(0)
X = 1e6 + _rng.normal(size=(40, 3))
y = X @ [1.0, -2.0, 0.5] + _rng.normal(size=40)


def oracle(penalty):
    """The log evidence up to a constant, and the predictive distribution at X."""
    A, b, n = X - X.mean(0), y - y.mean(), len(y)
    precision = A.T @ A + penalty * np.eye(3)
    w = np.linalg.solve(precision, A.T @ b)
    squares, leverage = b @ (b - A @ w), 1 / n + np.diag(A @ np.linalg.solve(precision, A.T))
    evidence = -np.linalg.slogdet(precision / penalty)[1] / 2 - (n - 1) / 2 * np.log(squares)
    return evidence, stats.t(n - 1, y.mean() + A @ w, np.sqrt(squares / (n - 1) * (1 + leverage)))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.slow
def test_passes_scikit_learns_checks():
    check_estimator(BayesianRegressor())


def test_tunes_and_predicts_in_float64_without_changing_jax():
    model = pickle.loads(pickle.dumps(BayesianRegressor().fit(X, y)))
    best = optimize.minimize_scalar(lambda t: -oracle(np.exp(t))[0], bounds=(-9, 9))
    assert_allclose(model.prior_.penalty, np.exp(best.x), rtol=1e-3)
    expected = oracle(model.prior_.penalty)[1]
    mean, std = model.predict(X, return_std=True)
    assert_allclose(mean, expected.mean(), rtol=1e-13)
    assert_allclose(std, expected.std(), rtol=1e-8)
    assert_allclose(model.predict_interval(X, 0.8), expected.interval(0.8), rtol=1e-13)
    assert not jax.config.jax_enable_x64


def test_partial_fit_equals_fit_from_the_first_row():
    model, whole = BayesianRegressor(), BayesianRegressor().fit(X, y)
    for rows in np.split(np.arange(40), [1, 15]):
        model.partial_fit(X[rows], y[rows])
    assert_allclose(model.coef_, whole.coef_, rtol=1e-7)
    assert_allclose(model.log_marginal_likelihood_, whole.log_marginal_likelihood_)


def test_a_fixed_prior_is_weighted_ridge(rng):
    weights = rng.random(40)
    model, ridge = BayesianRegressor(cj.Ridge(3.0), tune=False).fit(X, y, weights), Ridge(3.0).fit(X, y, weights)
    assert_allclose(model.coef_, ridge.coef_)
    assert_allclose(model.intercept_, ridge.intercept_)
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(X, y, -weights)


@pytest.mark.parametrize("target", [X[:, 0], np.full(40, 0.1)], ids=["linear", "constant"])
def test_a_noiseless_target_is_reproduced(target):
    mean, std = BayesianRegressor().fit(X, target).predict(X, return_std=True)
    assert_allclose(mean, target, rtol=1e-12)
    assert (std < 1e-4).all()


def test_grid_search_in_a_pipeline_with_feature_names():
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), BayesianRegressor(tune=False))
    search = GridSearchCV(pipeline, {"bayesianregressor__prior": [cj.Ridge(1e4), cj.Ridge(1.0)]}, cv=3)
    model = search.fit(pd.DataFrame(X, columns=list("abc")), y).best_estimator_[-1]
    assert model.prior_.penalty == 1
    assert list(model.feature_names_in_) == list("abc")
