"""One contract for the distributions of counts, against SciPy and mpmath."""

import functools
import itertools

import jax
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import conjax as cj

# For each class: its SciPy twin, and a batch of fields with one member to a row.
CASES = {
    cj.BetaBinomial: (stats.betabinom, [(12, 2.5, 4), (600, 0.25, 0.5), (9, 1, 1), (700, 90, 3), (0, 2, 3)]),
    cj.NegativeBinomial: (lambda a, b: stats.nbinom(a, b / (1 + b)), [(2.5, 0.5), (0.25, 2**-6), (900, 4), (3, 64)]),
}
COUNTS = np.array([-1, 0, 1, 2.5, 8, 12, 230, 599, 690])[:, None]
LEVELS = np.array([1e-6, 0.025, 0.43, 0.75, 0.999])[:, None]

every_class = pytest.mark.parametrize("cls", CASES, ids=lambda cls: cls.__name__)
both_precisions = pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.float32)])


# Compiling is most of these tests' time, so what is not about rounding is compiled without optimisation.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@jax.jit
def summaries(d, x, q):
    at_x = {"log_prob": d.log_prob(x), "log_cdf": d.log_cdf(x), "log_sf": d.log_sf(x)}
    return at_x | {"quantile": d.quantile(q), "mean": d.mean, "variance": d.variance, "mode": d.mode}


def case(cls):
    twin, rows = CASES[cls]
    fields = np.array(rows, float).T
    return cls(*fields), twin(*fields)


def tolerance(dtype):
    return 2e-5 if dtype == np.float32 else 1e-10


@every_class
@both_precisions
def test_values_match_scipy(cls, dtype):
    (ours, twin), rtol = case(cls), tolerance(dtype)
    got = summaries(ours, COUNTS, LEVELS)
    assert_allclose(got["log_prob"], twin.logpmf(COUNTS), rtol=rtol, atol=1e-14)
    support = np.arange(5000.0)[:, None]
    log_pmf = twin.logpmf(support)
    for name, side in ("log_cdf", np.less_equal), ("log_sf", np.greater):
        want = [np.logaddexp.reduce(np.where(side(support, count), log_pmf, -np.inf)) for count in COUNTS]
        assert_allclose(got[name], want, rtol=rtol, atol=rtol)
    assert_array_equal(got["quantile"], twin.ppf(LEVELS))
    assert_allclose(got["mean"], twin.mean(), rtol=rtol)
    assert_allclose(got["variance"], twin.var(), rtol=rtol)
    assert_allclose(twin.logpmf(np.float64(got["mode"])), log_pmf.max(0), atol=1e-12)


@every_class
@pytest.mark.float32
def test_ends_and_invalid_values(cls):
    ours, twin = case(cls)
    ends = summaries(ours, np.r_[[[-np.inf], [np.inf], [np.nan]], COUNTS[3:]], np.c_[[0, 1, np.nan, -1, 2]])
    assert_array_equal(ends["quantile"], np.broadcast_arrays(*twin.support(), np.nan, np.nan, np.nan))
    assert_array_equal(ends["log_cdf"][:3, 0], [-np.inf, 0, np.nan])
    assert_array_equal(ends["log_prob"][:3, 0], [-np.inf, -np.inf, np.nan])

    # A member that has left its domain is NaN, and the others are untouched.
    broken = jax.tree.map(lambda leaf: leaf.at[0].set(-1) if leaf is ours.beta else leaf, ours)
    whole = summaries(ours, COUNTS, LEVELS)
    for name, got in summaries(broken, COUNTS, LEVELS).items():
        assert np.isnan(got[..., 0]).all()
        assert_array_equal(got[..., 1:], whole[name][..., 1:])


def test_trials_must_be_whole():
    with pytest.raises(ValueError, match="`trials` of BetaBinomial must be a whole number"):
        cj.BetaBinomial(2.5, 1.0, 1.0)


@pytest.mark.float32
def test_a_tie_goes_to_the_lower_count_and_a_million_terms_add_up():
    flat = cj.BetaBinomial(np.array([9, 2**20 - 1]), 1, 1)  # every count is as likely as any other
    cdf, quantile = jax.jit(lambda d: (d.cdf(400_000), d.quantile(0.3)))(flat)
    assert_allclose(cdf, [1, 400_001 / 2**20], rtol=1e-5)
    assert_allclose(quantile, [2, 0.3 * 2**20], rtol=2e-5)


@every_class
def test_tails_differentiate_in_the_shapes(cls):
    (*trials, alpha, beta), twin = CASES[cls][1][0], CASES[cls][0]
    shapes, counts = np.array([alpha, beta]), np.array([-1, 1, 8, np.inf])
    value = lambda v: twin(*trials, *v).cdf(counts).sum()
    want = [(value(shapes + h) - value(shapes - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    assert_allclose(quick_jit(jax.grad(lambda v: cls(*trials, *v).cdf(counts).sum()))(shapes), want, rtol=1e-6)


@every_class
def test_draws_follow_the_distribution_and_stay_float32(cls, rng):
    large = {cj.BetaBinomial: (4e6, 1e8, 3e8), cj.NegativeBinomial: (1e8, 16)}[cls]
    fields = np.float32([*CASES[cls][1], large]).T
    draws = quick_jit(lambda v: cls(*v).sample(jax.random.key(0), 20_000))(fields)
    assert draws.dtype == np.float32
    for column, row in zip(np.float64(draws).T[:-1], CASES[cls][1], strict=True):
        pmf, counts = CASES[cls][0](*row).pmf(np.arange(column.max() + 1)), column.astype(int)
        assert stats.kstest(pmf.cumsum()[counts] - pmf[counts] * rng.random(len(counts)), "uniform").pvalue > 1e-3
    twin = CASES[cls][0](*large)
    assert stats.kstest((np.float64(draws[:, -1]) - twin.mean()) / twin.std(), "norm").pvalue > 1e-3
    everything = lambda d: [d.log_prob(1), d.sf(1), d.interval(0.5), d.mean, d.stddev, d.mode]
    assert {leaf.dtype for leaf in jax.tree.leaves(jax.eval_shape(everything, cls(*fields)))} == {np.dtype("float32")}


def log_multiset(count, a):
    """ln(Γ(a + count) / (Γ(a) count!))."""
    return mp.loggamma(mp.mpf(a) + count) - mp.loggamma(a) - mp.loggamma(count + 1)


@both_precisions
@mp.workdps(40)
def test_strong_priors_and_millions_of_trials_match_mpmath(dtype):
    counts = np.array([[3, 7], [0, 5], [31_416, 968_584], [1_001_000, 2_999_000], [0, 4e6], [4e6, 2]])
    shapes = np.float32([[1e8, 1e8], [1e8, 1e6], [1, 1], [1e8, 3e8], [0.01, 0.01], [1e8, 30]]).astype(float)
    pairs = zip(counts, shapes, strict=True)
    want = [float(sum(map(log_multiset, k, a)) - log_multiset(k.sum(), a.sum())) for k, a in pairs]
    assert_allclose(cj.BetaBinomial(counts.sum(-1), *shapes.T).log_prob(counts[:, 0]), want, rtol=tolerance(dtype))
    assert_allclose(cj.DirichletMultinomial(counts.sum(-1), shapes).log_prob(counts), want, rtol=tolerance(dtype))

    rows = np.float32([(3, 1e8, 2.5e7), (0, 1e8, 1e12), (3_126_000, 1e8, 32), (5e6, 0.01, 1e-8)]).astype(float)
    want = [float(log_multiset(k, a) - a * mp.log1p(1 / mp.mpf(b)) - k * mp.log1p(b)) for k, a, b in rows]
    assert_allclose(cj.NegativeBinomial(*rows.T[1:]).log_prob(rows[:, 0]), want, rtol=tolerance(dtype))


@pytest.mark.float32
def test_dirichlet_multinomial():
    concentration, rtol = np.array([[0.5, 2, 7], [0.25, 0.75, 0.5], [4, 9, 2.75]]), 1e-5
    ours, twin = cj.DirichletMultinomial(7, concentration), stats.dirichlet_multinomial(concentration, 7)
    support = np.array([k for k in itertools.product(range(8), repeat=3) if sum(k) == 7])
    want = np.array([twin.logpmf(counts) for counts in support])
    assert_allclose(ours.log_prob(support[:, None]), want, rtol=rtol)
    assert_array_equal(ours.log_prob(np.array([[1, 1, 1], [8, -1, 0], [0.5, 0.5, 6]])), [-np.inf] * 3)
    assert_array_equal(cj.DirichletMultinomial(0, concentration).log_prob(np.zeros((3, 3))), 0)
    assert_allclose(ours.mean, twin.mean(), rtol=rtol)
    assert_allclose(ours.variance, twin.var(), rtol=rtol)
    assert_array_equal(ours.mode, support[want.argmax(0)])

    draws = np.asarray(ours.sample(jax.random.key(0), 50_000))
    seen = (draws == support[:, None, None]).all(-1).sum(1)
    assert stats.chisquare(seen, 50_000 * np.exp(want)).pvalue.min() > 1e-3
