import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import conjax as cj

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # a new JAX can be ahead of the newest Flax

from conjax.nnx import ClassificationHead, RegressionHead  # noqa: E402

N, P = 12, 3
_rng = np.random.default_rng(0)
X, Y, LABELS = _rng.normal(size=(N, P)), _rng.normal(size=(N, 2)), np.arange(N) % 3
y, ALL = Y[:, 0], np.ones(N, bool)
FIRST = np.arange(N) < 7


def regression_oracle(weights, x):
    """The predictive under the default prior, from the normal equations."""
    A, a = np.c_[np.ones(N), X], np.c_[np.ones(len(x)), x]
    precision = A.T * weights @ A + np.diag([0.0, 1, 1, 1])
    w = np.linalg.solve(precision, A.T @ (weights * y))
    alpha, beta = 1 + (weights.sum() - 1) / 2, 1 + (weights @ y**2 - w @ precision @ w) / 2
    return stats.t(2 * alpha, a @ w, np.sqrt(beta / alpha * (1 + np.diag(a @ np.linalg.solve(precision, a.T)))))


def class_oracle(keep, x):
    """ln p(x, class) under the default prior, for one row."""
    joint = []
    for c in range(3):
        rows = X[keep & (c == LABELS)]
        kappa, df, loc = 1 + len(rows), P + 2 + len(rows), rows.sum(0) / (1 + len(rows))
        scale = P * np.eye(P) + rows.T @ rows - kappa * np.outer(loc, loc)
        density = stats.multivariate_t(loc, scale * (kappa + 1) / (kappa * df), df)
        joint.append(density.logpdf(x) + np.log((len(rows) + 1) / (keep.sum() + 3)))
    return np.array(joint)


def test_regression_memory_absorbs_forgets_and_resets():
    head = RegressionHead(P)
    head.absorb(X, y, where=FIRST)
    head.forget(0.5)
    head.absorb(X, y, where=~FIRST)
    assert_allclose(head(X).log_prob(y), regression_oracle(np.where(FIRST, 0.5, 1), X).logpdf(y))
    head.reset()
    head.absorb(X, y, where=FIRST)
    assert_allclose(head(X).log_prob(y), regression_oracle(1.0 * FIRST, X).logpdf(y))


def test_regression_losses():
    head, rows = RegressionHead(P), np.arange(N)
    given = lambda keep, i: regression_oracle(1.0 * keep, X[[i]]).logpdf(y[i]).item()
    loo = [given(FIRST & (rows != i), i) for i in range(7)]
    assert_allclose(head.leave_one_out_loss(np.where(FIRST[:, None], X, np.nan), y, where=FIRST), -np.mean(loo))
    assert_allclose(head.query_loss((X, y), (-X, y)), -regression_oracle(1.0 * ALL, -X).logpdf(y).mean())
    # The first row is spent on the flat intercept, and has density 1.
    assert_allclose(head.evidence_loss(X, y, where=ALL), -sum(given(rows < i, i) for i in range(1, N)) / N)


def test_several_outputs_give_ridge_means_and_a_multivariate_t():
    head = RegressionHead(P, 2)
    head.absorb(X, Y, where=ALL)
    centred = X - X.mean(0)
    assert isinstance(head(X), cj.MultivariateStudentT)
    assert_allclose(head(X).loc, Y.mean(0) + centred @ np.linalg.solve(centred.T @ centred + np.eye(P), centred.T @ Y))


def test_class_probabilities_and_losses():
    head, rows = ClassificationHead(P, 3), np.arange(N)
    head.absorb(X, LABELS, where=FIRST)
    assert_allclose(head(X), [special.log_softmax(class_oracle(FIRST, x)) for x in X])
    chain = [class_oracle(rows < i, X[i])[LABELS[i]] for i in range(7)]
    assert_allclose(head.evidence_loss(X, LABELS, where=FIRST), -np.mean(chain))
    loo = [special.log_softmax(class_oracle(FIRST & (rows != i), X[i]))[LABELS[i]] for i in range(7)]
    assert_allclose(head.leave_one_out_loss(X, np.where(FIRST, LABELS, -1), where=FIRST), -np.mean(loo))
    query = [special.log_softmax(class_oracle(ALL, -X[i]))[LABELS[i]] for i in rows]
    assert_allclose(head.query_loss((X, LABELS), (-X, LABELS)), -np.mean(query))
    assert np.isnan(head.query_loss((X, LABELS), (-X, LABELS - 1)))
    with pytest.raises(ValueError, match="groups"):
        head.absorb(X, LABELS + 1, where=FIRST)


@pytest.mark.parametrize(
    ("build", "targets"),
    [(lambda: RegressionHead(P), y), (lambda: ClassificationHead(P, 3), LABELS)],
    ids=["regression", "classification"],
)
def test_chunked_gradient_is_the_full_batch_gradient(build, targets):
    def whole(network, head):
        return head.evidence_loss(jnp.tanh(network(X)), targets)

    def chunked(network, head):
        return head.full_evidence_loss(lambda x: jnp.tanh(network(x)), X, targets, chunk_size=5)

    modules = nnx.Linear(P, P, param_dtype=float, rngs=nnx.Rngs(0)), build()
    got, want = (jax.tree.leaves(nnx.jit(nnx.value_and_grad(f, argnums=(0, 1)))(*modules)) for f in (chunked, whole))
    assert len(got) == 3 + len(modules[1].raw.get_value())  # the loss, the network and the prior, but not the memory
    for a, b in zip(got, want, strict=True):
        assert_allclose(a, b, rtol=1e-6, atol=1e-10, equal_nan=False)


def test_chunked_gradient_keeps_no_activations():
    head, n = RegressionHead(P), 2**16

    def loss(w):
        network = lambda x: jnp.tanh(x @ w) @ w.T
        return head.full_evidence_loss(network, jnp.ones((n, P)), jnp.ones(n), chunk_size=1024)

    saved = jax.eval_shape(lambda w: jax.vjp(loss, w)[1], jnp.ones((P, 100)))
    assert sum(leaf.size for leaf in jax.tree.leaves(saved)) < 2 * n * (P + 1)


def test_refit_replaces_the_memory():
    head = RegressionHead(P, tune=())
    head.absorb(-X, y, where=ALL)
    head.refit(lambda x: x / 2, 2 * X, y, chunk_size=5)
    assert_allclose(head(X).log_prob(y), regression_oracle(1.0 * ALL, X).logpdf(y))
    assert not jax.tree.leaves(nnx.state(head, nnx.Param))
    with pytest.raises(ValueError, match="same number of rows"):
        head.refit(lambda x: x, X, y[1:])
