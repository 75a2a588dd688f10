"""Vector and matrix distributions against SciPy, and the multivariate families against their scalar twins."""

import jax
import numpy as np
import pytest
from cases import ROWS, assert_close, case_of, definite, unknown_noise_steps
from scipy import stats

import conjax as cj


def test_normal_and_t(rng):
    m, S, x, A = rng.normal(size=4), definite(rng, 4), rng.normal(size=4), rng.normal(size=(2, 4))
    for ours, theirs in [
        (cj.MultivariateNormal(m, S), stats.multivariate_normal),
        (cj.MultivariateStudentT(9.0, m, S), lambda m, S: stats.multivariate_t(m, S, df=9)),
    ]:
        assert_close(ours.log_prob(x), theirs(m, S).logpdf(x))
        assert_close(ours.affine(A, 1.0).log_prob(x[:2]), theirs(A @ m + 1, A @ S @ A.T).logpdf(x[:2]))
        assert_close(ours.marginal(2).log_prob(0.3), theirs(m[2], S[2, 2]).logpdf(0.3))
        given = theirs(m[[3, 0]], S[np.ix_([3, 0], [3, 0])]).logpdf(x[[3, 0]])
        assert_close(ours.conditional([3, 0], x[[3, 0]]).log_prob(x[1:3]), theirs(m, S).logpdf(x) - given)
        assert_close(np.cov(ours.sample(jax.random.key(0), 100_000).T), ours.covariance, rtol=0.03, atol=0.03)


@pytest.mark.parametrize(("ours", "theirs"), [(cj.Wishart, stats.wishart), (cj.InverseWishart, stats.invwishart)])
def test_wisharts(rng, ours, theirs):
    S, x = definite(rng, 3), definite(rng, 3)
    ours, theirs = ours(13.5, S), theirs(13.5, S)
    assert_close(
        (ours.log_prob(x), ours.mean, ours.variance, ours.mode),
        (theirs.logpdf(x), theirs.mean(), theirs.var(), theirs.mode()),
    )
    assert ours.log_prob(-x) == -np.inf


def test_matrix_t(rng):
    M, x, rows, columns = rng.normal(size=(3, 2)), rng.normal(size=(3, 2)), definite(rng, 3), definite(rng, 2)
    ours, noise = cj.MatrixStudentT(9.0, M, rows, columns), np.linalg.eigvalsh(rows)[0] / 2
    want = unknown_noise_steps(np.eye(3), x, M, rows - noise * np.eye(3), 10, 9 * columns, np.full(3, noise)).sum()
    assert_close(ours.log_prob(x), want)
    draws = np.reshape(ours.sample(jax.random.key(0), 100_000), (-1, 6))
    assert_close(np.cov(draws.T), np.kron(rows, columns) * 9 / 7, rtol=0.04, atol=0.06)


def test_one_dimension_is_the_scalar_family(rng):
    x = rng.normal(size=6)
    for vector, scalar in [
        (cj.MultivariateNormalMean([0.3], [[2.0]], [[0.5]]), cj.NormalMean(0.3, 2.0, 0.5)),
        (cj.NormalWishart([0.3], 2.0, 5.0, [[3.0]]), cj.NormalGamma(0.3, 2.0, 2.5, 1.5)),
        (cj.NormalInverseWishart([0.3], 2.0, 5.0, [[3.0]]), cj.NormalInverseGamma(0.3, 0.5, 2.5, 1.5)),
    ]:
        (a, evidence_a), (b, evidence_b) = vector.condition(x[:, None]), scalar.condition(x)
        assert_close((evidence_a, *(v.item() for v in a.mode)), (evidence_b, *b.mode))


def test_reference_priors_row_by_row(rng):
    x, S = rng.normal(size=(7, 3)), definite(rng, 3)
    unknown, known = cj.NormalWishart.reference(3), cj.MultivariateNormalMean.reference(3, S)
    for row in x:
        unknown, known = unknown.update(row[None]), known.update(row[None])
    assert_close(unknown.to(cj.NormalInverseWishart).scale, 6 * np.cov(x.T))
    assert_close((known.loc, known.covariance), (x.mean(0), S / 7))


@pytest.mark.parametrize(
    ("df", "scale", "message"),
    [
        (5.0, [[1, 0.5], [0.1, 1]], "symmetric"),
        (5.0, [[1, 2], [2, 1]], "definite"),
        (1.0, np.eye(2), "`df` must exceed"),
    ],
)
def test_invalid_matrices(df, scale, message):
    build = lambda df, scale: cj.NormalInverseWishart(np.zeros(2), 1.0, df, scale)
    with pytest.raises(ValueError, match=message):
        build(df, scale)
    assert np.isnan(jax.jit(build)(df, np.array(scale, float)).scale).all()


def test_leave_one_out_with_known_noise_factorises_once():
    case = case_of("MultivariateNormalMean")
    want = [case.evidence() - case.evidence(np.arange(ROWS) != i) for i in range(ROWS)]
    assert_close(case.prior.leave_one_out(*case.data).log_prob(*case.data), np.array(want))
