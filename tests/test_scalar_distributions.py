"""One contract for every continuous distribution of a number, and the Dirichlet, against SciPy and mpmath."""

import functools
import itertools
import types

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import conjax as cj

# For each class: its SciPy twin, and a batch of fields with one member to a row.
CASES = {
    cj.Normal: (stats.norm, [(1, 2), (0, 1e-12), (-3e12, 1e12)]),
    cj.StudentT: (stats.t, [(5, 1, 2), (0.5, 0, 1e-12), (1.5, 0, 1), (30, 0, 1e12), (1e8, 0, 1), (np.inf, -1, 2)]),
    cj.Gamma: (lambda a, b: stats.gamma(a, scale=1 / b), [(2.5, 3), (0.25, 1e-12), (1, 1e12), (50, 1), (1e3, 2)]),
    cj.InverseGamma: (lambda a, b: stats.invgamma(a, scale=b), [(3.5, 2), (0.5, 1e-12), (1.5, 1), (50, 1e12)]),
    cj.ScaledInverseChiSquared: (lambda df, s: stats.invgamma(df / 2, scale=df * s / 2), [(7, 2), (1, 1e-12)]),
    cj.Lomax: (lambda a, b: stats.lomax(a, scale=b), [(3.5, 2), (0.5, 1e-12), (1.5, 1), (1e4, 1e12)]),
    cj.Beta: (stats.beta, [(2.5, 4), (0.25, 3), (1, 1), (80, 30), (3, 1e4)]),
}
LEVELS = np.array([2.0**-17, 2.0**-5, 0.375, 0.5, 0.75, 1 - 2.0**-10])[:, None]

every_class = pytest.mark.parametrize("cls", CASES, ids=lambda cls: cls.__name__)
# ScaledInverseChiSquared runs InverseGamma's code, so the slowest checks need only one of them.
every_formula = pytest.mark.parametrize("cls", [c for c in CASES if c is not cj.InverseGamma], ids=lambda c: c.__name__)
both_precisions = pytest.mark.parametrize("dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.float32)])


# Compiling is most of these tests' time, so what is not about rounding is compiled without optimisation.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


@jax.jit
def _summaries(d, x, q):
    at_x = {"log_prob": d.log_prob(x), "log_cdf": d.log_cdf(x), "log_sf": d.log_sf(x)}
    return at_x | {"quantile": d.quantile(q), "mean": d.mean, "variance": d.variance, "mode": d.mode}


def evaluate(cls, fields, x=0.5, q=0.5):
    """All that a distribution says about x and q. Inputs are padded to one shape, so that it compiles once."""
    inputs = np.broadcast_arrays(x, q, *fields)
    x, q, *leaves = (np.resize(np.float64(value), 64) for value in inputs)
    unchecked = jax.tree.unflatten(jax.tree.structure(cls(*np.ones((len(leaves), 64)))), leaves)
    unpad = lambda value: np.asarray(value)[: inputs[0].size].reshape(inputs[0].shape)
    return types.SimpleNamespace(**jax.tree.map(unpad, _summaries(unchecked, x, q)))


def rounded(values):
    """Doubles that float32 holds exactly, so that the oracle and both precisions see the same numbers."""
    return np.float32(values).astype(float)


def case(cls):
    twin, rows = CASES[cls]
    fields = rounded(rows).T
    return fields, twin(*fields), rounded(twin(*fields).ppf(LEVELS))


def tolerance(dtype):
    return 2e-5 if dtype == np.float32 else 1e-10


@every_class
@both_precisions
def test_values_match_scipy(cls, dtype):
    (fields, twin, x), rtol = case(cls), tolerance(dtype)
    ours, spread = evaluate(cls, fields, x, LEVELS), twin.ppf(0.75) - twin.ppf(0.25)
    assert ours.log_prob.dtype == dtype
    assert_allclose(ours.log_prob, twin.logpdf(x), rtol=rtol, atol=rtol)
    assert_allclose(np.exp(ours.log_cdf), twin.cdf(x), rtol=rtol)
    assert_allclose(np.exp(ours.log_sf), twin.sf(x), rtol=rtol)
    shift = spread * (cls in (cj.Normal, cj.StudentT))  # a quantile near 0 is accurate in units of the scale
    want = twin.ppf(LEVELS)
    assert_allclose((ours.quantile - want) / (np.abs(want) + shift), 0, atol=rtol)
    assert_allclose(ours.mean[0], twin.mean(), rtol=rtol)
    assert_allclose(ours.variance[0], twin.var(), rtol=max(rtol, 1e-7))  # SciPy's own cancellation


@pytest.mark.parametrize("cls", [cj.StudentT, cj.InverseGamma, cj.Lomax], ids=lambda cls: cls.__name__)
def test_intervals_keep_their_digits_in_both_tails(cls):
    fields, twin, _ = case(cls)
    lower, upper = quick_jit(lambda v: cls(*v).interval(1 - 2.0**-40))(fields)
    assert_allclose(twin.cdf(lower), 2.0**-41, rtol=1e-9)
    assert_allclose(upper, twin.isf(2.0**-41), rtol=1e-9)


@every_formula
@pytest.mark.float32
def test_derivatives_match_differences_of_scipy(cls):
    """Derivatives are taken in the log of every input, which makes all the scales comparable."""
    fields, _, x = case(cls)
    keep = np.isfinite(fields[0])
    fields, x, twin = fields[:, keep], x[[1, 4]][:, keep], CASES[cls][0]
    methods = ("log_prob", "logpdf", x), ("log_cdf", "logcdf", x), ("quantile", "ppf", LEVELS[[1, 4]])
    for name, oracle, argument in methods:
        inputs = np.stack(np.broadcast_arrays(argument, *fields))
        value = lambda v, oracle=oracle: getattr(twin(*v[1:]), oracle)(v[0])
        steps = 1e-6 * np.eye(len(inputs))[:, :, None, None]
        want = np.array([(value(inputs * (1 + h)) - value(inputs * (1 - h))) / 2e-6 for h in steps])
        got = quick_jit(jax.grad(lambda v, name=name: getattr(cls(*v[1:]), name)(v[0]).sum()))(inputs) * inputs
        size = np.abs(want).max(0) + (name != "quantile")
        assert_allclose(got / size, want / size, atol=5e-5, err_msg=name)


@every_formula
def test_second_derivatives_of_the_density(cls):
    inputs = np.array([0.3, *CASES[cls][1][0]])
    value = lambda v: CASES[cls][0](*v[1:]).logpdf(v[0])
    steps = 1e-4 * np.eye(len(inputs))
    difference = lambda v, h: value(v + h) - value(v - h)
    want = [[(difference(inputs + g, h) - difference(inputs - g, h)) / 4e-8 for g in steps] for h in steps]
    assert_allclose(quick_jit(jax.hessian(lambda v: cls(*v[1:]).log_prob(v[0])))(inputs), want, rtol=1e-5, atol=1e-5)


@every_class
@pytest.mark.float32
def test_ends_and_invalid_values(cls):
    fields, twin, x = case(cls)
    low, high = twin.support()
    points = np.stack([low - 1, low, high, high + 1, low * np.nan])
    ours = evaluate(cls, fields, points, np.array([0, 1, np.nan, -0.1, 1.1])[:, None])
    assert_array_equal(np.exp(ours.log_cdf), np.broadcast_to([[0], [0], [1], [1], [np.nan]], points.shape))
    with np.errstate(invalid="ignore"):
        assert_allclose(ours.log_prob, np.where(np.isinf(points), -np.inf, twin.logpdf(points)), atol=1e-5)
    assert_array_equal(ours.quantile, [low, high, *[low * np.nan] * 3])

    # A member that has left its domain is NaN, and the others are untouched.
    whole = evaluate(cls, fields, x, LEVELS)
    fields[-1, 0] = -1
    for name, got in vars(evaluate(cls, fields, x, LEVELS)).items():
        assert np.isnan(got[:, 0]).all()
        assert_array_equal(got[:, 1:], getattr(whole, name)[:, 1:])


def test_a_concrete_level_out_of_range_raises():
    with pytest.raises(ValueError, match="`level` must be between 0 and 1, but holds 95"):
        cj.Normal(0.0, 1.0).interval(95)


@every_formula
def test_draws_follow_the_distribution_and_stay_float32(cls):
    fields, twin, _ = case(cls)
    ours = cls(*np.float32(fields))
    draws = quick_jit(lambda d: d.sample(jax.random.key(0), 20_000))(ours)
    assert draws.shape == (20_000, fields.shape[1])
    assert stats.kstest(twin.cdf(np.float64(draws)), "uniform").pvalue.min() > 1e-4
    everything = lambda d: [d.log_prob(0.5), d.sf(0.5), d.interval(0.5), d.mean, d.stddev, d.mode]
    assert {leaf.dtype for leaf in [draws, *jax.tree.leaves(jax.eval_shape(everything, ours))]} == {np.dtype("float32")}


@every_class
def test_the_mode_is_the_highest_point(cls):
    fields, twin, x = case(cls)
    mode = evaluate(cls, fields).mode
    assert (np.isnan(mode) == (np.ptp(twin.logpdf(x), 0) < 1e-12)).all()
    for other in x, mode * 0.999, mode * 1.001:
        assert not (twin.logpdf(other) > twin.logpdf(mode) + 1e-12).any()


def test_draws_are_reparameterised():
    alpha = np.array([0.25, 3.0, 1e6])
    mean = lambda a: cj.Gamma(a, 2.0).sample(jax.random.key(1), 20_000).mean(0)
    assert_allclose(quick_jit(jax.grad(lambda a: mean(a).sum()))(alpha), 0.5, rtol=0.03)


def test_a_scale_of_zero_is_a_point_mass():
    for cls, fields in (cj.Normal, (2, 0)), (cj.StudentT, (0.5, 2, 0)):
        point = evaluate(cls, fields, [1, 2, 3], [0, 0.9, 1])
        assert_array_equal([point.quantile, point.mean, point.variance + 2], np.full((3, 3), 2))
        assert_array_equal(np.exp(point.log_cdf), [0, 1, 1])
        assert_array_equal(point.log_prob, [-np.inf, np.inf, -np.inf])


@pytest.mark.float32
def test_gradients_are_finite_at_the_edges():
    def total(fields):
        t, gamma = cj.StudentT(jnp.array([0, 1e8, jnp.inf]) + fields[0], *fields[1:]), cj.Gamma(*fields[1:])
        x = jnp.array([-jnp.inf, 0, 1, 1e10, jnp.inf])
        return t.cdf(x[:, None]).sum() + gamma.sf(x).sum()

    assert np.isfinite(quick_jit(jax.grad(total))(jnp.ones(3))).all()


# Extreme shapes and far tails, where SciPy itself is wrong or underflows.


def integral(log_density, start, direction):
    """ln ∫ exp(log_density) from `start` outwards, for a concave log density that falls in that direction."""
    peak, width = log_density(start), mp.mpf(1e-9)
    while log_density(start + direction * width) > peak - 1:
        width *= 2
    edges = width * np.r_[0, np.geomspace(1e-4, 1, 8), 1.5, 2, 3, 5, 8, 16, 32, 64]
    rule = list(zip(*special.roots_legendre(16), strict=True))
    nodes = [((a + b + (b - a) * node) / 2, (b - a) * w / 2) for a, b in itertools.pairwise(edges) for node, w in rule]
    return peak + mp.log(sum(w * mp.exp(log_density(start + direction * u) - peak) for u, w in nodes))


@functools.cache
@mp.workdps(30)
def exact(cls, a, b, x):
    """The log density, log cdf and log sf, by integrating in ln x or in the logit."""
    a, b, x = map(mp.mpf, (a, b, x))
    if cls is cj.StudentT:
        outside = exact(cj.Beta, 0.5, a / 2, x * x / (a + x * x))[2]
        density = -(a + 1) / 2 * mp.log1p(x * x / a) - mp.log(mp.sqrt(a) * mp.beta(a / 2, 0.5))
        return float(density), float(mp.log1p(-mp.exp(outside) / 2)), outside - np.log(2)
    if cls is cj.Gamma:
        constant = mp.loggamma(a)
        start, mode, jacobian, kernel = mp.log(x), mp.log(a), x, lambda s: a * s - mp.exp(s) - constant
    else:
        constant = mp.log(mp.beta(a, b))
        start, mode, jacobian = mp.log(x / (1 - x)), mp.log(a / b), x * (1 - x)
        kernel = lambda s: a * s - (a + b) * mp.log(1 + mp.exp(s)) - constant
    direction = -1 if start < mode else 1
    near = integral(kernel, start, direction)
    return float(kernel(start) - mp.log(jacobian)), *[float(near), float(mp.log1p(-mp.exp(near)))][::-direction]


EXTREMES = {  # rows of (first field, second field, x)
    cj.StudentT: [(0.01, 0, 3), (0.01, 0, 1e9), (2, 0, 1e9), (7, 0, 2.5), (1e3, 0, 300), (1e6, 0, 4), (1e8, 0, 40)],
    cj.Gamma: [(0.01, 1, 1e-20), (0.01, 1, 0.25), (3, 1, 1e4), (1e4, 1, 9e3), (1e8, 1, 1.0002e8), (1e8, 1, 0.9993e8)],
    cj.Beta: [(0.01, 0.01, 0.9), (0.01, 1e8, 1e-9), (1e8, 0.5, 0.999), (2, 1e6, 0.01), (1e8, 1e8, 0.5), (30, 4, 1e-9)],
}


@pytest.mark.parametrize("cls", EXTREMES, ids=lambda cls: cls.__name__)
@both_precisions
def test_extremes_match_mpmath(cls, dtype):
    rows = rounded(EXTREMES[cls])
    (a, b, x), want = rows.T, np.array([exact(cls, *row) for row in rows]).T
    ours = evaluate(cls, (a, b, 1) if cls is cj.StudentT else (a, b), x)
    assert_allclose(ours.log_prob, want[0], rtol=tolerance(dtype), atol=tolerance(dtype))
    assert_allclose([ours.log_cdf, ours.log_sf], want[1:], rtol=tolerance(dtype), atol=1e-37)


@pytest.mark.float32
def test_dirichlet():
    concentration, x = rounded([[0.5, 2, 7], [1, 1, 1], [1e8, 1e8, 2e8]]), np.array([0.25, 0.25, 0.5])
    ours = cj.Dirichlet(concentration)
    with mp.workdps(30):
        terms = lambda row: ((a - 1) * mp.log(p) - mp.loggamma(a) for a, p in zip(row, x, strict=True))
        want = [float(mp.loggamma(row.sum()) + sum(terms(row))) for row in concentration]
    assert_allclose(ours.log_prob(x), want, rtol=1e-5)
    assert_array_equal(ours.log_prob([0.5, 0.5, 0.5]), [-np.inf] * 3)
    assert_allclose(ours.mean, [stats.dirichlet(row).mean() for row in concentration], rtol=1e-5)
    assert_allclose(ours.variance, [stats.dirichlet(row).var() for row in concentration], rtol=1e-5)
    assert_allclose(ours.mode, [[0, 1 / 7, 6 / 7], [np.nan] * 3, x], rtol=1e-6)
    draws = np.float64(ours.sample(jax.random.key(0), 5000))
    marginals = stats.beta(concentration, concentration.sum(-1, keepdims=True) - concentration)
    assert stats.kstest(marginals.cdf(draws), "uniform").pvalue.min() > 1e-3
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 3\)"):
        ours.log_prob([0.5, 0.5])
