"""The paths that only large inputs or other platforms take, against the oracles of the small ones."""

import jax
import numpy as np
import pytest
from cases import ROWS, assert_close, case_of
from scipy import stats

import conjax as cj


@pytest.mark.float32
@pytest.mark.parametrize("name", ["NormalGamma", "NormalInverseWishart", "NormalRegression", "BetaProbability"])
def test_a_batch_of_odd_length_goes_in_blocks(name):
    case, members = case_of(name), 20_011
    data = [np.repeat(column[None], members, 0).astype(np.float32) for column in case.data]
    for column in data:
        column[-1] = column[-1, ::-1]
    data[0][5, 2] = np.nan

    @jax.jit
    def scores(*data):
        observed = data[-1] if hasattr(case.prior, "joint_predictive") else data[0]
        return case.prior.log_marginal_likelihood(*data), case.prior.one_step_ahead(*data).log_prob(observed)

    evidence, steps = scores(*data)
    assert_close(np.delete(evidence, 5), np.full(members - 1, case.evidence()), rtol=1e-5)
    want = np.stack([case.steps(*case.data), case.steps(*case.rows(slice(None, None, -1)))])
    assert_close(steps[-2:], want, rtol=1e-4, atol=1e-5)
    assert np.isnan(evidence[5]) and np.isnan(steps[5, 2:]).all()
    with pytest.raises(ValueError, match="where="):
        case.prior.update(*data)


@pytest.mark.float32
@pytest.mark.parametrize("mapped", [False, True])
def test_densities_and_quantiles_in_blocks(rng, mapped):
    a, b = np.float32(rng.lognormal(1, 2, (2, 10_007, 1)))
    k = np.float32(rng.integers(0, 40, (10_007, 11)))

    def values(a, b, k):
        t = cj.StudentT(a, b, 2.0)
        return t.log_prob(k), cj.BetaBinomial(40, a, b).log_prob(k), t.interval(0.5)[1]

    densities, masses, ends = jax.jit(jax.vmap(values) if mapped else values)(1 + a, b, k)
    a, b, k = (1 + a).astype(float), b.astype(float), k.astype(float)
    want = stats.t(a, b, 2).logpdf(k), stats.betabinom(40, a, b).logpmf(k), stats.t(a, b, 2).ppf(0.75)
    assert_close((densities, masses, ends), want, rtol=2e-5, atol=1e-5)


@pytest.mark.float32
def test_many_dirichlet_multinomial_densities(rng):
    alpha, k = np.float32(rng.lognormal(1, 2, (1001, 5))), rng.multinomial(30, np.arange(5) / 10, 1001)
    want = stats.dirichlet_multinomial(alpha.astype(float), 30).logpmf(k)
    assert_close(cj.DirichletMultinomial(30, alpha).log_prob(k), want, rtol=1e-5)


@pytest.mark.float32
@pytest.mark.parametrize("n", [2, 7, 32])
def test_an_outlier_in_any_place_of_a_short_series(rng, n):
    x = np.float32(1e4 + rng.normal(size=n) + 3e3 * np.eye(n))
    got = cj.NormalGamma.reference().statistics(x)
    assert_close((got.mean, got.scatter), (x.mean(1, float), n * x.var(1, float)), rtol=3e-6)


@pytest.mark.float32
@pytest.mark.parametrize("discount", [1.0, 0.99])
def test_a_long_stream_far_from_zero(rng, discount):
    x = np.float32(1e4 + rng.normal(size=300_001))
    x[0], weights = 0, np.r_[1e-12, np.full(len(x) - 1, 0.1)]
    last = cj.NormalGamma.reference().one_step_ahead(x, weights=weights, discount=discount)[-1]
    w = weights[:-1] * discount ** np.arange(len(x) - 2.0, -1, -1)
    mean = np.average(x[:-1], weights=w)
    assert_close(last.loc, mean, rtol=1e-7)
    assert_close(last.scale**2, w @ (x[:-1] - mean) ** 2 / (w.sum() - 1) * (1 + 1 / w.sum()), rtol=2e-5)


@pytest.mark.float32
def test_two_heavy_rows_in_each_group_are_refitted(rng):
    x, ids = np.float32(rng.normal(size=12)).astype(float), np.arange(12) % 2
    weights = np.r_[np.full(4, 1e6), np.ones(8)]
    got = cj.NormalGamma.reference().leave_one_out(x, weights=weights, groups=ids)
    w = weights * (ids[:, None] == ids) * (1 - np.eye(12))
    n, mean = w.sum(1), w @ x / w.sum(1)
    assert_close(got.scale**2, (w * (x - mean[:, None]) ** 2).sum(1) / (n - 1) * (1 + 1 / n), rtol=1e-5)
    assert_close(cj.BetaProbability(1e-9, 1.0).leave_one_out([0, 5], 5).alpha, np.array([5, 1e-9]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("method", ["leave_one_out", "one_step_ahead"])
def test_predictions_differentiate_in_weights_of_zero(method):
    case, start = case_of("NormalGamma"), np.r_[0, 0, np.linspace(0.5, 2, ROWS - 2)]
    score = jax.jit(lambda w: getattr(case.prior, method)(*case.data, weights=w).log_prob(case.observed).sum())
    slopes = [4 * score(start + h) - score(start + 2 * h) - 3 * score(start) for h in 1e-5 * np.eye(ROWS)]
    assert_close(jax.jit(jax.grad(score))(start), np.array(slopes) / 2e-5, rtol=1e-5, atol=1e-6)


def test_a_long_weighted_regression_stream(rng):
    case, n = case_of("NormalInverseGammaRegression"), 300
    X, y = rng.normal(size=(n, case.data[0].shape[1])), rng.normal(size=n)
    weights, r, keep = rng.choice([0, 0.5, 3], n), rng.uniform(0.5, 2, n), rng.random(n) < 0.8
    got = case.prior.one_step_ahead(X, y, weights=weights, relative_variance=r, where=keep).log_prob(y)
    earlier = np.tri(n, k=-1) * weights * keep
    before, after = (
        case.prior.log_marginal_likelihood(X, y, weights=w, relative_variance=r) for w in (earlier, earlier + np.eye(n))
    )
    assert_close(got[keep], (after - before)[keep])


@pytest.mark.parametrize("discount", [1.0, 0.999])
def test_long_grouped_regression_streams_go_in_lanes(rng, discount):
    case, n = case_of("NormalInverseGammaRegression"), 8209
    X, y = rng.normal(size=(n, case.data[0].shape[1])), rng.normal(size=n)
    ids, weights, keep = rng.choice(4, n, p=[0.1, 0.002, 0.6, 0.298]), rng.uniform(0, 2, n), rng.random(n) < 0.8
    steps = lambda y: case.prior.one_step_ahead(X, y, weights=weights, where=keep, groups=ids, discount=discount)
    got = jax.jit(steps)(np.where(ids == 0, np.nan, y))
    some = np.r_[np.flatnonzero(ids == 1), np.flatnonzero(ids > 1)[::300], np.flatnonzero(ids == 3)[-1]]
    earlier = (np.arange(n) < some[:, None]) & (ids == ids[some, None]) & keep
    ages = earlier.sum(1, keepdims=True) - earlier.cumsum(1)
    want = case.prior.update(X, y, weights=earlier * weights * discount**ages).predictive(X[some, None])
    assert_close((got.loc[some], got.scale[some]), (want.loc[:, 0], want.scale[:, 0]))
    assert np.isfinite(got.loc[ids > 0]).all() and np.isnan(got.loc[ids == 0][5:]).all()


@pytest.mark.float32
@pytest.mark.parametrize("shape", [(9, 301, 50), (803, 401), (1601, 5, 7), (71, 101, 5), (140_003, 8)])
def test_scatters_in_panels_or_written_out(rng, shape):
    x, w = np.float32(100 + rng.normal(size=shape)), np.float32(rng.uniform(0, 2, shape[:-1]))
    got = cj.NormalInverseWishart.reference(shape[-1]).statistics(x, weights=w)
    mean = np.einsum("...n,...nd->...d", w / w.sum(-1, float, keepdims=True), x)
    centred = x - mean[..., None, :]
    assert_close(got.mean, mean, rtol=2e-7)
    assert_close(got.scatter, (w[..., None] * centred).mT @ centred, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize("grouped", [False, True])
def test_written_out_products_have_the_values_and_derivatives_of_single_members(rng, grouped):
    X, y = rng.normal(size=(601, 11, 5)), rng.normal(size=(601, 11))
    regression = cj.NormalInverseGammaRegression.from_precision(np.ones(5), np.eye(5), 2.0, 3.0, fit_intercept=True)
    wishart = cj.NormalInverseWishart(np.ones(5), 2.0, 7.0, np.eye(5))

    def last(X, y, **groups):
        evidence = regression.log_marginal_likelihood(X, y, **groups) + wishart.log_marginal_likelihood(X, **groups)
        return evidence.ravel()[-1]

    by_groups = lambda X, y: last(X.reshape(-1, 5), y.ravel(), groups=np.arange(601).repeat(11))
    value, slope = jax.jit(jax.value_and_grad(by_groups if grouped else last))(X, y)
    assert_close((value, slope[-1]), jax.jit(jax.value_and_grad(last))(X[-1], y[-1]))


def test_blocks_on_an_explicit_mesh_of_one_device(rng):
    x, mesh = rng.normal(size=(100_001, 3)), jax.make_mesh((1,), ("members",))
    got = cj.StudentT(3.0, 0.0, 1.0).log_prob(jax.device_put(x, jax.NamedSharding(mesh, jax.P("members"))))
    assert_close(got, stats.t(3).logpdf(x))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Choose the kernels that a GPU gets. They still run here."""
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    yield
    jax.clear_caches()


@pytest.mark.float32
def test_the_kernels_for_a_gpu_are_right_and_export_for_cuda(as_on_a_gpu):
    ids = np.array([0, 1, 0, 0, 1, 0, 1, 0])
    for case in map(case_of, ["NormalGamma", "NormalInverseWishart", "NormalInverseGammaRegression", "GammaRate"]):

        @jax.jit
        def scores(prior, data, observed):
            steps = prior.one_step_ahead(*data, groups=ids).log_prob(observed)
            return prior.log_marginal_likelihood(*data, groups=ids), jax.ops.segment_sum(steps, ids, 2)

        def everything(prior, data, observed, key):
            fit = cj.maximize_evidence(prior, *data, groups=ids)
            described = fit.posterior.sample(key), fit.posterior.marginals()[0].interval(0.9)
            return jax.tree.leaves((fit, described, prior.leave_one_out(*data), scores(prior, data, observed)))

        want, arguments = np.array([case.evidence(ids == g) for g in (0, 1)]), (case.prior, case.data, case.observed)
        assert_close(scores(*arguments), (want, want), rtol=1e-5)
        leaves, structure = jax.tree.flatten((*arguments, jax.random.key(0)))
        flat = jax.jit(lambda *leaves, structure=structure: everything(*structure.unflatten(leaves)))
        text = jax.export.export(flat, platforms=["cuda"])(*leaves).mlir_module()
        assert "lapack" not in text and "callback" not in text
        assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)
