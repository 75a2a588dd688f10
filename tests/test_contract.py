"""What every family does. Tests share shapes where they can, as compiling takes most of their time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import CASES, NAMES, ROWS, assert_close, case_of, count_cases
from jax.test_util import check_grads

import conjax as cj

ONES = np.ones(ROWS)


# NormalWishart runs NormalInverseWishart's formulas, which are slow to compile.
@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name == "NormalWishart")) for name in NAMES])
def case(request):
    return case_of(request.param)


def is_gaussian(case):
    return type(case.prior).__name__ not in CASES[count_cases]


def log_density(case, distribution):
    """Of each row's observation. A censored duration is known only to be longer."""
    if isinstance(case.prior, cj.GammaHazard):
        return np.where(case.data[1], distribution.log_prob(case.observed), distribution.log_sf(case.observed))
    return distribution.log_prob(case.observed)


def test_evidence_posterior_and_samples_obey_bayes_rule(case):
    posterior, evidence = case.prior.condition(*case.data)
    assert_close(evidence, case.evidence())
    draws = posterior.sample(jax.random.key(0), 20_000)
    point = jax.tree.map(lambda leaf: np.asarray(leaf)[0], draws)
    assert_close(case.prior.log_prob(point) + case.likelihood(point, *case.data) - posterior.log_prob(point), evidence)

    table = posterior.summary(0.8)
    flat = np.concatenate([np.reshape(d, (20_000, -1)) for d in draws if d is not None], 1)
    assert np.all(np.abs(flat.mean(0) - table["mean"]) < 0.04 * table["sd"])
    assert_close(flat.std(0), table["sd"], rtol=0.06)
    covered = ((table["lower"] < flat) & (flat < table["upper"])).mean(0)[np.isfinite(table["lower"])]
    assert np.all(np.abs(covered - 0.8) < 0.015)
    mode = jax.tree.map(np.asarray, posterior.mode)
    nearby = lambda step: jax.tree.map(lambda m, p: m + step * (p - m), mode, point)
    assert max(posterior.log_prob(nearby(step)) for step in (-0.01, 0.01)) < posterior.log_prob(mode)


def test_weights_masks_groups_and_variances_together(case, rng):
    weights, ids = np.array([2.0, 0, 1, 3, 1, 1, 2, 1]), np.array([3, 0, 0, 3, 1, -1, 0, 3])
    r = rng.uniform(0.2, 4, ROWS) if is_gaussian(case) else None
    dirty = [np.where((ids >= 0).reshape(-1, *[1] * (c.ndim - 1)), c, np.nan) for c in case.data]

    def evidence(prior, data):
        values = prior.log_marginal_likelihood(*data, weights=weights, relative_variance=r, where=ids >= 0, groups=ids)
        return values.sum(), values

    gradients, values = jax.jit(jax.grad(evidence, (0, 1), has_aux=True))(case.prior, dirty)
    repeated = [np.repeat(np.arange(ROWS), (weights * (ids == group)).astype(int)) for group in range(4)]
    want = [case.evidence(rows, **({} if r is None else {"r": r[rows]})) if len(rows) else 0 for rows in repeated]
    assert_close(values, np.array(want))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_statistics_merge_remove_discount_and_pool(case):
    early = np.arange(ROWS) < 3
    a, b, none = (case.prior.statistics(*case.data, weights=w * ONES) for w in (early, ~early, 0))
    evidence = case.prior.log_marginal_likelihood
    assert_close(evidence(none), 0.0)
    assert_close(evidence(none.merge(a).merge(b)), case.evidence())
    assert_close(evidence(a.merge(b).remove(a)), case.evidence(~early), rtol=1e-7)
    assert_close(evidence(a.merge(b).remove(a.merge(b))), 0.0)
    assert_close(evidence(a.discount(2.0).merge(b)), case.evidence(np.r_[:3, :ROWS]))
    assert_close(evidence(jax.tree.map(lambda *leaves: np.stack(leaves), a, none, b).pool(0)), case.evidence())
    with pytest.raises(ValueError, match="remove"):
        a.remove(b)


@pytest.mark.parametrize("name", ["NormalGamma", "NormalInverseWishart", "NormalRegression"])
def test_replacing_a_field_of_statistics_keeps_the_relative_variances(name):
    case, r = case_of(name), np.linspace(0.5, 4, ROWS)
    statistics = case.prior.statistics(*case.data, relative_variance=r)
    replaced = dataclasses.replace(statistics, count=ROWS)
    assert_close(case.prior.log_marginal_likelihood(replaced), case.evidence(r=r))


def test_predictions_of_each_row_within_its_group(case):
    ids = np.array([0, 1, 0, 0, 1, 0, 1, 0])
    ahead, apart = np.zeros(ROWS), np.zeros(ROWS)
    for i in range(ROWS):
        mates = np.flatnonzero(ids == ids[i])
        ahead[i] = case.steps(*case.rows(mates[mates <= i]))[-1]
        apart[i] = case.steps(*case.rows(np.r_[mates[mates != i], i]))[-1]
    assert_close(log_density(case, case.prior.one_step_ahead(*case.data, groups=ids)), ahead)
    assert_close(log_density(case, case.prior.leave_one_out(*case.data, groups=ids)), apart)


@pytest.mark.parametrize("name", ["NormalGamma", "MultivariateNormalMean", "NormalRegression", "GammaRate"])
def test_forgetting(name):
    case = case_of(name)
    weights = np.tril(0.7 ** (np.subtract.outer(np.arange(ROWS), np.arange(ROWS)) - 1.0), -1)
    before, after = (
        case.prior.log_marginal_likelihood(*case.data, weights=w) for w in (weights, weights + np.eye(ROWS))
    )
    assert_close(log_density(case, case.prior.one_step_ahead(*case.data, discount=0.7)), after - before)


@pytest.mark.parametrize(
    "name",
    [
        "NormalMean",
        "NormalGamma",
        "NormalInverseWishart",
        "MultivariateNormalMean",
        "NormalInverseGammaRegression",
        "BetaProbability",
    ],
)
def test_derivatives_through_a_merge_with_a_weightless_part(name):
    case, start = case_of(name), np.r_[0, 0, 0, np.linspace(0.5, 2, ROWS - 3)]

    def evidence(weights):
        parts = (case.prior.statistics(*case.rows(s), weights=weights[s]) for s in (slice(3), slice(3, ROWS)))
        return case.prior.log_marginal_likelihood(next(parts).merge(next(parts)))

    direct = lambda weights: case.prior.log_marginal_likelihood(*case.data, weights=weights)
    h = 1e-5 * np.eye(ROWS)
    slopes = np.array([4 * direct(start + step) - direct(start + 2 * step) - 3 * direct(start) for step in h]) / 2e-5
    assert_close(jax.jit(jax.grad(evidence))(start), slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["NormalInverseChiSquared", "NormalWishart", "NormalRegression", "GammaRate"])
def test_second_derivatives_in_the_prior_and_the_data(name):
    case = case_of(name)

    def evidence(raw, weights, last):
        return cj.constrain(case.prior, raw).log_marginal_likelihood(*case.data[:-1], last, weights=weights)

    arguments = cj.unconstrain(case.prior), jnp.linspace(0.5, 2, ROWS), jnp.asarray(case.data[-1])
    check_grads(jax.jit(jax.grad(evidence, (0, 1, 2))), arguments, 1, modes=["fwd"], eps=1e-5, rtol=1e-5, atol=1e-5)


def test_batches_vmap_and_bad_members(case):
    data = [np.stack([column[:4], column[4:], column[:4]]) for column in case.data]
    data[0][2, 1] = np.nan
    with pytest.raises(ValueError, match="where="):
        case.prior.condition(*data)
    posterior, evidence = jax.vmap(case.prior.condition)(*data)
    assert_close(evidence[:2], np.array([case.evidence(slice(4)), case.evidence(slice(4, None))]))
    assert np.isnan(evidence[2]) and posterior.batch_shape == (3,)
    for leaf in jax.tree.leaves(posterior):
        assert np.isnan(leaf[2]).all() and np.isfinite(leaf[:2]).all()


@pytest.mark.parametrize("name", ["NormalMean", "NormalInverseWishart", "NormalRegression", "BetaProbability"])
def test_the_gradient_of_a_mapped_call(name):
    """Only the weights are mapped, so what is worked out without them has no mapped axis."""
    case, weights = case_of(name), np.linspace(0.5, 2, 2 * ROWS).reshape(2, ROWS)

    def score(prior, data, weights):
        statistics = prior.statistics(*data, weights=weights, groups=np.arange(ROWS) % 2).discount(0.9)
        steps = prior.one_step_ahead(*data, weights=weights, discount=0.9).log_prob(case.observed)
        return prior.log_marginal_likelihood(statistics).sum() + steps.sum()

    total = lambda *arguments: jax.vmap(score, (None, None, 0))(*arguments).sum()
    _, _, slopes = jax.jit(jax.grad(total, (0, 1, 2)))(case.prior, case.data, weights)
    moved = jax.jit(score)
    h = 1e-5 * np.cos(np.arange(ROWS))
    want = [moved(case.prior, case.data, w + h) - moved(case.prior, case.data, w - h) for w in weights]
    assert_close(slopes @ (2 * h), np.array(want), rtol=1e-6, atol=1e-13)


@pytest.mark.float32
def test_a_million_single_rows_equal_one_update(case):
    rows, repeats = [column.astype(np.float32)[:, None] for column in case.data], 125_000
    whole = case.prior.update(*case.data, weights=repeats * ONES)
    lap = lambda _, family: jax.lax.scan(lambda f, row: (f.update(*row), None), family, rows)[0]
    streamed = jax.lax.fori_loop(0, repeats, lap, case.prior)
    for field in dataclasses.fields(whole):
        if not field.name.startswith("_"):
            want = getattr(whole, field.name)
            assert_close(getattr(streamed, field.name), want, rtol=2e-5, atol=2e-6 * np.abs(want).max())


@pytest.mark.float32
@pytest.mark.parametrize("name", ["NormalGamma", "NormalInverseWishart", "NormalRegression", "BetaProbability"])
def test_a_million_merges_equal_one_summary(name):
    case = case_of(name)
    singles = case.prior.statistics(*[column[:, None] for column in case.data])
    lap = lambda _, total: jax.lax.scan(lambda t, one: (t.merge(one), None), total, singles)[0]
    merged = jax.lax.fori_loop(0, 125_000, lap, singles[0].discount(0.0))
    want = case.prior.log_marginal_likelihood(*case.data, weights=125_000 * ONES)
    assert_close(case.prior.log_marginal_likelihood(merged), want, rtol=2e-5)


@pytest.mark.float32
def test_float32_gradients_lower_for_a_gpu_at_full_precision(case):
    function = jax.jit(jax.value_and_grad(lambda prior, data: prior.log_marginal_likelihood(*data).sum(), (0, 1)))
    batch = [jax.ShapeDtypeStruct((50, *column.shape), np.float32) for column in case.data]
    text = function.trace(case.prior, batch).lower(lowering_platforms=("cuda",)).as_text()
    assert "f64" not in text and "callback" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)
