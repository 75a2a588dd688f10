"""Inputs on which textbook formulas fail in float32. The right values are those of the rounded inputs."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from cases import assert_close, definite, gaussian, unknown_noise_steps

import conjax as cj

pytestmark = pytest.mark.float32
mp.mp.dps = 50


def rounded(values):
    return np.asarray(values, np.float32).astype(float)


def exact_evidence(x, loc, kappa, alpha, beta):
    x, n = [mp.mpf(v) - loc for v in x], len(x)
    after = beta + (mp.fsum(v * v for v in x) - mp.fsum(x) ** 2 / (kappa + n)) / 2
    gammas = (
        mp.loggamma(alpha + mp.mpf(n) / 2)
        - mp.loggamma(alpha)
        + alpha * mp.log(beta)
        - (alpha + mp.mpf(n) / 2) * mp.log(after)
    )
    return gammas + mp.log(kappa / (kappa + n)) / 2 - n * mp.log(2 * mp.pi) / 2


evidence_and_gradient = jax.jit(
    jax.value_and_grad(lambda fields, x: cj.NormalGamma(*fields).log_marginal_likelihood(x))
)


@pytest.mark.parametrize("alpha", [1e-2, 3, 1e3, 1e8])
@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e5, 1), (0, 1e-12), (0, 1e12)])
def test_scalar_evidence_and_gradient(rng, alpha, offset, unit):
    x, fields = rounded(offset + unit * 1.4 * rng.normal(size=12)), rounded([offset, 0.5, alpha, alpha * unit**2])
    value, gradient = evidence_and_gradient(fields, x)
    exact = lambda *fields: exact_evidence(x, *fields)
    point, scales = [mp.mpf(v) for v in fields], np.r_[unit, fields[1:]]
    along = lambda i: lambda t: exact(*(p + t * scales[i] * (i == j) for j, p in enumerate(point)))
    slopes = [mp.diff(along(i), 0) for i in range(4)]
    assert_close(value, float(exact(*point)), rtol=3e-6)
    assert_close(gradient * scales, np.array(slopes, float), rtol=1e-4, atol=1e-5)


def test_a_far_and_vague_prior_mean_costs_no_digits():
    assert_close(cj.NormalMean(1e7, 1e20, 1.0).update([0.25, 0.5]).loc, 0.375, rtol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
def test_groups_of_every_size_far_from_zero(rng, weighted):
    ids = np.minimum(rng.geometric(0.6, 1_200_003), 12) - 1
    x, weights = rounded(1e6 * (1 + ids % 2) + rng.normal(size=len(ids))), 0.1 if weighted else None
    got = cj.NormalGamma.reference().statistics(x, groups=ids, weights=weights)
    counts = np.bincount(ids) * (weights or 1)
    assert_close((got.count, got.scatter), (counts, counts * [x[ids == g].var() for g in range(12)]), rtol=3e-5)


def test_leaving_out_an_outlier(rng):
    x = rounded(rng.normal(size=(12, 2)))
    x[5] = 3e4
    rest = np.delete(x, 5, 0)
    assert_close(
        cj.NormalGamma.reference().leave_one_out(x[:, 0]).scale[5], rest[:, 0].std(ddof=1) * np.sqrt(12 / 11), rtol=1e-5
    )
    got = cj.NormalInverseWishart.reference(2).leave_one_out(x)
    assert_close(got.scale_matrix[5], np.cov(rest.T) * 10 * 12 / (11 * 9), rtol=1e-4)
    got = cj.Ridge(flat=True).leave_one_out(x[:, :1], x[:, 1])
    assert_close(got.loc[5], np.polyval(np.polyfit(*rest.T, 1), 3e4), rtol=1e-4)


def test_removing_what_swamped_the_rest_is_refused():
    small, huge = (cj.NormalGamma.reference().statistics(x) for x in ([1.0, 2.0, 4.0], [3e6, -1e6, 5e6]))
    with pytest.raises(ValueError, match="precision"):
        small.merge(huge).remove(huge)


@pytest.mark.parametrize(("df", "offset"), [(5.0, 0.0), (5.0, 1e4), (1e7, 0.0)])
def test_wishart_evidence_under_a_strong_or_distant_prior(rng, df, offset):
    x, scale = rounded(offset + rng.normal(size=(20, 3))), rounded(df * definite(rng, 3))
    want = unknown_noise_steps(np.ones((20, 1)), x, np.zeros((1, 3)), np.eye(1), df, scale).sum()
    assert_close(cj.NormalInverseWishart(np.zeros(3), 1.0, df, scale).log_marginal_likelihood(x), want, rtol=1e-5)


@pytest.mark.parametrize("strength", [1.0, 1e4, 1e8])
@pytest.mark.parametrize("trials", [20, 4_000_000])
def test_counts(strength, trials):
    k, n = np.array([0.3, 0.3002]) * trials // 1, np.array([trials, trials])
    a, b = (mp.mpf(v) for v in rounded([0.3 * strength, 0.7 * strength]))
    want = mp.log(mp.fprod(mp.binomial(trials, v) for v in k) * mp.beta(a + k.sum(), b + (n - k).sum()) / mp.beta(a, b))
    assert_close(cj.BetaProbability(float(a), float(b)).log_marginal_likelihood(k, n), float(want), rtol=1e-5)
    want = mp.fsum(v * mp.log(trials) - mp.loggamma(v + 1) for v in k) + mp.log(mp.rf(a, k.sum()))
    want += a * mp.log(strength) - (a + k.sum()) * mp.log(mp.mpf(strength) + 2 * trials)
    assert_close(cj.GammaRate(float(a), strength).log_marginal_likelihood(k, n), float(want), rtol=1e-5)


def hard_design(rng, kind):
    X = rng.normal(size=(40, 5))
    X[:, 1] = {"collinear": X[:, 0] + 1e-3 * X[:, 1], "duplicate": X[:, 0], "dead": 0, "offset": X[:, 1] + 1e4}.get(
        kind, X[:, 1]
    )
    X = rounded(X)
    return X, rounded((X - X.mean(0)) @ np.arange(1.0, 6) + (1e-3 if kind == "close" else 1) * rng.normal(size=40))


def ridge_evidence(X, y, w, penalty):
    """In float64, by QR, up to a constant."""
    X, y = X - w @ X / w.sum(), y - w @ y / w.sum()
    R = jnp.linalg.qr(jnp.block([[jnp.sqrt(w)[:, None] * jnp.c_[X, y]], [penalty**0.5 * jnp.eye(5, 6)]]), mode="r")
    half, logs = (w.sum() - 1) / 2, jnp.log(jnp.abs(jnp.diag(R)))
    constant = jax.lax.lgamma(half) - half * jnp.log(jnp.pi) + (5 * jnp.log(penalty) - jnp.log(w.sum())) / 2
    return constant - logs[:5].sum() - 2 * half * logs[5]


ridge_oracle = jax.jit(jax.value_and_grad(ridge_evidence, (0, 1, 2, 3)))


@jax.jit
def ridge_both_ways(*arguments):
    direct = lambda X, y, w, penalty: cj.Ridge(penalty).log_marginal_likelihood(X, y, weights=w)

    def merged(X, y, w, penalty):
        a, b = (cj.Ridge().statistics(X[s], y[s], weights=w[s]) for s in (slice(3), slice(3, None)))
        return cj.Ridge(penalty).log_marginal_likelihood(a.merge(b))

    return [jax.value_and_grad(f, (0, 1, 2, 3))(*arguments) for f in (direct, merged)]


@pytest.mark.parametrize("kind", ["collinear", "duplicate", "dead", "offset", "close"])
def test_regression_evidence_and_gradients(rng, kind):
    arguments = (
        *hard_design(rng, kind),
        rounded(rng.uniform(0.5, 2, 40)),
        2.0 ** (-20 if kind in ("collinear", "close") else -2),
    )
    with jax.enable_x64(True):
        value, gradients = jax.tree.map(np.asarray, ridge_oracle(*arguments))
    for got_value, got_gradients in ridge_both_ways(*arguments):
        assert_close(got_value, value, rtol=0, atol=0.02)
        for got, want in zip(got_gradients, gradients, strict=True):
            assert_close(got, want, rtol=0, atol=5e-3 * np.abs(want).max())


@pytest.mark.parametrize("gap", [1.0, 1e-3])
def test_a_tall_regression_with_an_odd_number_of_rows(rng, gap):
    X = rng.normal(size=(300_007, 4))
    X = rounded(np.c_[X[:, :3], X[:, 2] + gap * X[:, 3]] + 50)
    y = rounded((X - 50) @ np.ones(4) + 0.01 * rng.normal(size=len(X)))
    w, (squares,), *_ = np.linalg.lstsq(X - X.mean(0), y - y.mean())
    posterior = cj.NormalInverseGammaRegression.reference(4, fit_intercept=True).update(X, y)
    assert_close((posterior.loc, posterior.beta), (w, squares / 2), rtol=2e-4)


def test_one_hard_member_in_a_large_batch(rng):
    X, y = rounded(rng.normal(size=(12_001, 40, 5))), rounded(rng.normal(size=(12_001, 40)))
    X[-1], y[-1] = hard_design(rng, "collinear")
    got = jax.vmap(cj.Ridge(2.0**-20).log_marginal_likelihood)(X, y)
    with jax.enable_x64(True):
        for i in (0, 6_000, -1):
            assert_close(got[i], ridge_oracle(X[i], y[i], np.ones(40), 2.0**-20)[0], rtol=0, atol=2e-3)


def test_repeated_removals_remember_what_they_lost():
    summarise = cj.NormalGamma.reference().statistics
    total = summarise([1.1, 2.3, 4.2])
    for value in (90.7, 3000.3, 100000.7):
        total = total.merge(summarise([value]))
    with pytest.raises(ValueError, match="precision"):
        for value in (100000.7, 3000.3, 90.7):
            total = total.remove(summarise([value]))
    with pytest.raises(ValueError, match="never merged"):
        summarise([1.0, 2.0, 4.0]).remove(summarise([101.0, 102.0, 104.0]))


def test_a_sliding_window_over_ties(rng):
    ratings = rng.integers(0, 3, 400) * 1.0
    rows = cj.NormalGamma.reference().statistics(ratings[:, None])
    slide = lambda window, ends: (window := window.merge(ends[0]).remove(ends[1]), window.scatter)
    scatters = jax.lax.scan(slide, rows[:3].pool(), (rows[3:], rows[:-3]))[1]
    assert_close(scatters, 3 * np.lib.stride_tricks.sliding_window_view(ratings[1:], 3).var(1), rtol=1e-4, atol=0)


def test_removing_a_fold_that_holds_a_whole_dummy(rng):
    X, y = rounded(np.c_[rng.normal(size=(40, 4)), np.arange(40) > 36]), rounded(rng.normal(size=40))
    prior, held = cj.Ridge(), 1.0 * (np.arange(40) >= 30)
    left = prior.statistics(X, y, weights=np.ones(40)).remove(prior.statistics(X, y, weights=held))
    assert_close(prior.log_marginal_likelihood(left), prior.log_marginal_likelihood(X, y, weights=1 - held), rtol=1e-5)


def test_a_wishart_posterior_far_from_its_prior_mean(rng):
    x, prior = rounded(1e4 + rng.normal(size=(12, 3))), cj.NormalInverseWishart(np.zeros(3), 1.0, 5.0, np.eye(3))
    with jax.enable_x64(True):
        want = unknown_noise_steps(np.ones((12, 1)), x, np.zeros((1, 3)), np.eye(1), 5, np.eye(3))
    posterior = prior.update(x[:5]).update(x[5:10])
    assert_close(posterior.predictive().log_prob(x[10]), want[10], rtol=1e-3)
    assert_close(posterior.log_marginal_likelihood(x[10:]), want[10:].sum(), rtol=1e-3)
    assert_close(prior.leave_one_out(x).log_prob(x)[-1], want[-1], rtol=1e-3)
    with pytest.raises(ValueError, match="singular"):
        prior.log_marginal_likelihood(1e4 * rng.normal(size=(12, 1)) * np.ones(3))


def test_rare_successes_and_huge_totals(rng):
    prior = cj.BetaProbability(1.0, 1.0)
    assert_close(prior.log_marginal_likelihood(np.arange(10**6) < 1), -np.log(1e6 * (1e6 + 1)), rtol=1e-5)
    n = rng.integers(10**6, 10**7, 100_000)
    k = rng.binomial(n, 0.3)
    rows = prior.statistics(k[:, None], n[:, None])
    merged = jax.lax.scan(lambda total, row: (total.merge(row), None), rows[0].discount(0.0), rows)[0]
    assert_close(prior.log_marginal_likelihood(merged), prior.log_marginal_likelihood(k, n), rtol=5e-6)
    with pytest.raises(ValueError, match="x64"):
        prior.update(np.array([20_000_000]), np.array([20_000_001]))


def test_a_fill_value_of_weight_zero():
    got = cj.NormalGamma.reference().statistics(np.float32([1, 2, 4, 1e37]), weights=[1, 1, 1, 0])
    assert_close((got.mean, got.scatter), (7 / 3, 14 / 3), rtol=1e-6)


def test_a_small_column_that_is_the_difference_of_large_ones(rng):
    before, after = np.float32(100 * rng.normal(size=12) + [[0], [1]] * rng.normal(size=12))
    with pytest.raises(ValueError, match="rank deficient"):
        _ = cj.NormalInverseGammaRegression.reference(3).update(np.c_[before, after, after - before], before).loc


def test_statistics_keep_every_column_of_a_smooth_basis(rng):
    x = rng.uniform(size=200)
    X, y = (
        rounded(np.exp(-((x[:, None] - np.linspace(0, 1, 40)) ** 2) / 0.02)),
        rounded(np.sin(6 * x) + rng.normal(size=200) / 9),
    )
    with jax.enable_x64(True):
        want = np.asarray(cj.Ridge(0.01).log_marginal_likelihood(X, y))
    assert_close(cj.Ridge(0.01).log_marginal_likelihood(cj.Ridge().statistics(X, y)), want, rtol=0, atol=0.01)


def test_large_groups_show_the_dummy_trap(rng):
    X, y = np.eye(3)[rng.integers(0, 3, 40_000)], rng.normal(size=40_000)
    loc = jax.jit(lambda X, y: cj.Ridge(flat=True).update(X, y, groups=np.arange(40_000) % 4).loc)
    assert np.isnan(loc(X, y)).all()


@pytest.mark.parametrize("shape", [(1, 3000), (20, 250)])
def test_every_member_of_a_batch_shows_the_dummy_trap(rng, shape):
    prior = cj.NormalInverseGammaRegression.reference(4, fit_intercept=True)
    posterior = prior.update(np.eye(4)[rng.integers(0, 4, shape)], rng.normal(size=shape))
    assert jnp.isnan(jax.jit(lambda family: family.loc)(posterior)).all()


def test_a_tall_evidence_is_good_to_a_fraction_of_a_nat(rng):
    X = rounded(rng.normal(size=(200_000, 5)))
    y = rounded(X @ np.arange(5) + 1.1 * rng.normal(size=len(X)))
    with jax.enable_x64(True):
        want = float(ridge_oracle(X, y, np.ones(len(X)), 1.0)[0])
    assert_close(cj.Ridge().log_marginal_likelihood(X, y), want, rtol=0, atol=0.5)


def test_a_group_too_large_for_a_plain_sum(rng):
    x = 3000 + rng.standard_normal(30_000_000, np.float32)
    got = cj.NormalGamma.reference().statistics(x, groups=np.zeros(len(x), np.int32))
    assert_close(got.scatter[0], len(x) * x.var(dtype=float), rtol=1e-5)


def test_a_shared_prior_over_a_batch_that_goes_in_pieces(rng):
    n = 2.0 + rng.poisson(5, 140_003)
    mean, scatter = rounded(rng.normal(size=len(n))), rounded(rng.chisquare(n - 1))

    def textbook(fields):
        loc, kappa, alpha, beta = fields
        after = beta + scatter / 2 + kappa * n * (mean - loc) ** 2 / (2 * (kappa + n))
        gammas = jax.lax.lgamma(alpha + n / 2) - jax.lax.lgamma(alpha) + alpha * jnp.log(beta)
        return gammas - (alpha + n / 2) * jnp.log(after) - (jnp.log1p(n / kappa) + n * np.log(2 * np.pi)) / 2

    def with_slope(evidence):
        values, pull_back = jax.vjp(evidence, jnp.array([0.5, 2.0, 3.0, 1.0]))
        return np.asarray(values), np.asarray(pull_back(jnp.linspace(0, 1, len(n)))[0])

    statistics = cj.Moments(n, mean, scatter)
    got = with_slope(lambda fields: cj.NormalGamma(*fields).log_marginal_likelihood(statistics))
    with jax.enable_x64(True):
        assert_close(got, with_slope(textbook), rtol=2e-5)


def test_a_prior_variance_that_dwarfs_the_noise_beyond_the_range_of_floats():
    x = rounded([1e-5, 2e-5, 4e-5])
    posterior, evidence = cj.NormalMean(1e15, 1e30, 1e-10).condition(x)
    want = -(3 * np.log(2 * np.pi * 1e-10) + np.log(3e40) + 3 * x.var() / 1e-10 + 1) / 2
    assert_close((posterior.loc, posterior.variance, evidence), (x.mean(), 1e-10 / 3, want), rtol=1e-5, atol=0)


@pytest.mark.parametrize("options", [{}, {"groups": np.arange(12) % 2, "weights": np.linspace(0.5, 2, 12)}])
def test_fewer_rows_than_columns_under_a_vague_prior(rng, options):
    X, y, variance = rounded(rng.normal(size=(12, 20))), rounded(rng.normal(size=12)), 2.0**44
    posterior, evidence = cj.NormalRegression.from_precision(np.zeros(20), np.eye(20) / variance, 1.0).condition(
        X, y, **options
    )
    if options:
        X, y, posterior, evidence = X[::2], y[::2], posterior[0], evidence[0]
    weights = options.get("weights", np.ones(24))[::2]
    kernel = variance * X @ X.T + np.diag(1 / weights)
    constant = -(np.log(weights).sum() + (weights - 1).sum() * np.log(2 * np.pi)) / 2
    assert_close(posterior.loc, variance * X.T @ np.linalg.solve(kernel, y), atol=1e-5)
    assert_close(evidence, gaussian(y, kernel) + constant, rtol=1e-6)


def test_statistics_of_fewer_rows_than_columns_have_no_residual(rng):
    assert cj.Ridge().statistics(1e5 * rng.normal(size=(6, 20)), rng.normal(size=6)).residual == 0
