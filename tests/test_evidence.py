"""Evidence maximisation, against closed forms and SciPy's optimisers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import NAMES, assert_close, case_of
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats

import conjax as cj

EVERYTHING = ("loc", "variance", "noise_variance")


def analysis_of_variance(x):
    """The maximum likelihood of a balanced one-way layout."""
    within = x.var(1, ddof=1).mean()
    return x.mean(), x.mean(1).var() - within / x.shape[1], within


@pytest.mark.float32
@pytest.mark.parametrize("groups", [40, 20_001])
def test_random_effects_in_any_units_from_any_start(rng, groups):
    x = 3 + 2 * rng.normal(size=(groups, 1)) + rng.normal(size=(groups, 4))
    for unit, start in [
        (1, (0, 1, 1)),
        (1e-6, (0, 1, 1)),
        (1e6, (0, 1, 1)),
        (1, (1e4, 1e-12, 1e9)),
        (1, (0, np.inf, 1)),
    ]:
        fit = cj.maximize_evidence(cj.NormalMean(*start), unit * x, tune=EVERYTHING)
        assert fit.converged and not any(fit.at_boundary.values())
        assert_close(
            [getattr(fit.prior, name) for name in EVERYTHING], analysis_of_variance(unit * x), rtol=2e-4, atol=0
        )


@pytest.mark.float32
def test_boundaries_and_unbounded_evidence(rng):
    x, prior = rng.normal(size=(40, 4)), cj.NormalMean(0.0, 1.0, 1.0)
    x -= x.mean(1, keepdims=True)
    with pytest.warns(UserWarning, match="no width"):
        fit = cj.maximize_evidence(prior, x + 0.01 * x[:, :1], tune=EVERYTHING)
    assert fit.converged and fit.at_boundary["variance"] and not fit.at_boundary["noise_variance"]
    with pytest.warns(RuntimeWarning, match="unbounded"):
        fit = cj.maximize_evidence(prior, x[:, [0, 0, 0, 0]], tune=EVERYTHING)
    assert not fit.converged and np.isfinite(fit.log_marginal_likelihood)
    with pytest.warns(RuntimeWarning, match="unbounded"):
        assert not cj.maximize_evidence(cj.Ridge(), x, np.full(40, 0.7)).converged


@pytest.mark.float32
def test_counts_without_overdispersion():
    k, n = np.tile([29.0, 30, 31], 20)[:, None], np.full((60, 1), 100.0)
    fit = cj.maximize_evidence(cj.BetaProbability(1.0, 1.0), k, n)
    assert fit.converged and fit.at_boundary["alpha"] and fit.at_boundary["beta"]
    assert_close(fit.log_marginal_likelihood, stats.binom.logpmf(k, n, 0.3).sum(), rtol=2e-6)


def simulate(case, rng):
    """Forty groups, each the example's rows under its own scale and, if they are real numbers, shift and noise."""
    data = [np.broadcast_to(column, (40, *column.shape)) for column in case.data]
    which = 1 if hasattr(case.prior, "joint_predictive") else 0
    shape = data[which].shape
    scale = rng.gamma(3, 1 / 3, (40, 1, *shape[2:]))
    if isinstance(case.prior, cj.BetaProbability):
        data[0] = rng.binomial(data[1].astype(int), rng.beta(2, 3, (40, 1)))
    elif isinstance(case.prior, cj.GammaRate | cj.DirichletProbabilities):
        data[0] = rng.poisson(3 * scale, shape)
    elif isinstance(case.prior, cj.GammaHazard):
        data[0] = rng.exponential(scale, shape)
    else:
        mean = (
            np.einsum("np,gp...->gn...", case.data[0], rng.normal(size=(40, 3, *shape[2:])))
            if which
            else rng.normal(size=scale.shape)
        )
        data[which] = mean + scale * rng.normal(size=shape)
    return data


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("NormalWishart", "NormalInverseGamma")])
def test_no_optimiser_improves_on_a_fit(name, rng):
    case = case_of(name)
    statistics = case.prior.statistics(*simulate(case, rng))
    fit = cj.maximize_evidence(case.prior, statistics)
    start, unravel = ravel_pytree(fit.params)
    loss = jax.jit(lambda raw: -cj.constrain(fit.prior, unravel(raw)).log_marginal_likelihood(statistics).sum())
    assert fit.converged
    assert_close(-loss(start), fit.log_marginal_likelihood)
    assert optimize.minimize(loss, start + 0.05).fun > loss(start) - 1e-6


@pytest.fixture
def sparse(rng):
    X = rng.normal(size=(60, 6)) * np.logspace(-1, 1, 6)
    return X, 2 + X[:, :3] @ np.array([20.0, -6, 3]) + rng.normal(size=60)


@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (cj.Ridge, 6),
        (cj.Ridge, 80),
        (cj.GPrior, 6),
        (lambda v: cj.Ridge(v, noise_variance=1.3, flat=np.arange(6) == 1), 6),
    ],
)
def test_one_penalty(sparse, rng, make, columns):
    X, y = np.c_[sparse[0], rng.normal(size=(60, columns - 6)) / 3], sparse[1]
    loss = lambda t: -make(np.exp(t)).log_marginal_likelihood(X, y)
    fit = cj.maximize_evidence(make(1.0), X, y)
    assert fit.converged and fit.log_marginal_likelihood > -optimize.minimize_scalar(loss, bounds=(-9, 9)).fun - 1e-7


def test_ard_prunes_and_is_a_local_maximum(sparse):
    fit = cj.maximize_evidence(cj.ARD(np.ones(6)), *sparse)
    pruned = np.asarray(fit.at_boundary["penalty"])
    assert fit.converged and pruned.any() and not pruned[:3].any()
    factors = np.concatenate([np.exp(step * np.eye(6)) for step in (-25, -0.01, 0.01)])
    assert (
        cj.ARD(fit.prior.penalty * factors).log_marginal_likelihood(*sparse).max() < fit.log_marginal_likelihood + 1e-8
    )


def test_the_gradient_of_mapped_ard_fits(sparse):
    X, y = sparse[0][:, :2], sparse[1]
    penalties = jax.vmap(lambda scale: cj.maximize_evidence(cj.ARD(np.ones(2)), scale * X, y).prior.penalty)
    scales = np.array([1.0, 3.0])
    slopes = jax.jit(jax.grad(lambda scales: jnp.log(penalties(scales)).mean(1).sum()))(scales)
    assert_close(slopes, 2 / scales, rtol=1e-4)  # a penalty grows as the square of its column


def test_many_hyperparameters_with_implicit_gradients(rng):
    x = rng.normal(size=(50, 7, 1)) * rng.uniform(0.3, 3, (50, 1, 1))

    def variances(x):
        fit = cj.maximize_evidence(cj.NormalMean(0.0, np.ones((50, 1)), 1.0), x, tune="variance")
        return fit.prior.variance.sum(), fit

    gradient, fit = jax.jit(jax.grad(variances, has_aux=True))(x)
    excess = (x**2).mean(1) - 1
    assert fit.converged and np.array_equal(fit.at_boundary["variance"], excess < 0)
    assert_close((fit.prior.variance, gradient), (np.maximum(excess, 0), (excess > 0)[:, None] * 2 * x / 7), 1e-4, 1e-5)


def test_vmap_and_a_hyperprior(rng):
    x, prior = rng.normal(size=(3, 20, 1)), cj.NormalMean(0.0, 1.0, 1e-12)
    pull = lambda prior: -5 * jnp.log(prior.variance) - 4 / prior.variance
    got = jax.vmap(lambda x: cj.maximize_evidence(prior, x, tune="variance", log_hyperprior=pull).prior.variance)(x)
    assert_close(got, ((x**2).sum((1, 2)) + 8) / 30, rtol=1e-6)


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_optax(rng, optimizer):
    x = 2 * rng.normal(size=(40, 1)) + rng.normal(size=(40, 4))
    fit = cj.maximize_evidence(cj.NormalMean(0.0, 1.0, 1.0), x, tune=EVERYTHING, optimizer=optimizer)
    assert fit.converged
    assert_close([getattr(fit.prior, name) for name in EVERYTHING], analysis_of_variance(x), rtol=1e-3, atol=1e-3)


def test_a_function_sees_rebound_arrays_without_compiling_again(rng, caplog):
    y, z = 1e5 * rng.normal(size=30), np.ones(30)
    build = lambda t: cj.NormalMean(z * t["slope"], jnp.exp(t["log_variance"]), 1.0)
    fit = lambda: cj.maximize_evidence(build, y[:, None], init={"slope": 0.0, "log_variance": -20.0})
    assert_close(fit().params["slope"], y.mean(), rtol=1e-6)
    z = rng.normal(size=30)
    with jax.log_compiles():
        second = fit()
    assert second.converged and "Compiling" not in caplog.text
    assert_close(second.params["slope"], z @ y / (z @ z), rtol=1e-6)


def test_a_typo_lists_the_names():
    with pytest.raises(ValueError, match=r"varience.*'loc', 'variance', 'noise_variance'"):
        cj.maximize_evidence(cj.NormalMean(0.0, 1.0, 1.0), [[1.0]], tune=("varience",))


@pytest.mark.float32
def test_any_ordinary_raw_is_a_valid_prior(rng):
    prior = cj.NormalInverseWishart(np.zeros(12), 1.0, 14.0, np.eye(12))
    raw = {name: 3 * rng.normal(size=value.shape) for name, value in cj.unconstrain(prior).items()}
    assert np.isfinite(cj.constrain(prior, raw).log_marginal_likelihood(rng.normal(size=(3, 12))))


def test_a_batch_large_enough_to_be_sampled(rng):
    x = 3 + 2 * rng.normal(size=(40_001, 1)) + rng.normal(size=(40_001, 3))
    fit = cj.maximize_evidence(cj.NormalMean(0.0, 1.0, 1.0), x, tune=EVERYTHING)
    assert fit.converged
    assert_close([getattr(fit.prior, name) for name in EVERYTHING], analysis_of_variance(x), rtol=1e-5)
