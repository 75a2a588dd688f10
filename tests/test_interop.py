"""Families are plain PyTrees, so other libraries need no adapter."""

import copy
import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import orbax.checkpoint as ocp
import pytest
from numpy.testing import assert_allclose
from numpyro.infer.util import potential_energy
from scipy import stats

import conjax as cj

_rng = np.random.default_rng(0)
x = _rng.normal(2, 3, (30, 1)) + _rng.normal(size=(30, 4))
START = cj.NormalMean(0.0, 1.0, 1.0)
BEST = x.mean(), x.mean(1).var() - 1 / 4  # a balanced design with unit noise has its optimum in closed form


def test_trains_in_plain_optax():
    optimizer, raw = optax.sgd(1.0), cj.unconstrain(START)

    def step(carry, _):
        gradient = jax.grad(lambda raw: -cj.constrain(START, raw).log_marginal_likelihood(x).mean())(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    prior = cj.constrain(START, jax.lax.scan(step, (raw, optimizer.init(raw)), length=1000)[0][0])
    assert_allclose((prior.loc, prior.variance), BEST, rtol=1e-6)


def test_trains_as_a_field_of_an_equinox_module():
    class Model(eqx.Module):
        prior: cj.NormalMean

    @eqx.filter_jit
    def step(model):
        gradient = eqx.filter_grad(lambda model: -model.prior.log_marginal_likelihood(x).mean())(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.3 * g, gradient))

    model = Model(START)
    for _ in range(4000):
        model = step(model)
    noise = x.var(1, ddof=1).mean()
    expected = x.mean(), x.mean(1).var() - noise / 4, noise
    assert_allclose((model.prior.loc, model.prior.variance, model.prior.noise_variance), expected, rtol=1e-3)


def test_is_a_collapsed_factor_in_numpyro():
    def model():
        variance = numpyro.sample("variance", numpyro.distributions.LogNormal())
        numpyro.factor("groups", cj.NormalMean(0.0, variance, 1.0).log_marginal_likelihood(x).sum())

    def expected(t):
        return -stats.norm.logpdf(t) - stats.multivariate_normal(cov=np.eye(4) + np.exp(t)).logpdf(x).sum()

    value, slope = jax.jit(jax.value_and_grad(lambda t: potential_energy(model, (), {}, {"variance": t})))(0.7)
    assert_allclose(value, expected(0.7))
    assert_allclose(slope, (expected(0.7 + 1e-5) - expected(0.7 - 1e-5)) / 2e-5, rtol=1e-6)


def through_orbax(tree, path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path / "checkpoint", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path / "checkpoint", jax.tree.map(jnp.zeros_like, tree))


@pytest.mark.parametrize(
    "round_trip",
    [lambda tree, _: pickle.loads(pickle.dumps(tree)), lambda tree, _: copy.deepcopy(tree), through_orbax],
    ids=["pickle", "deepcopy", "orbax"],
)
def test_survives_a_round_trip(round_trip, tmp_path):
    data, ridge = (x[:, 1:], x[:, 0]), cj.Ridge(2.0, noise_variance=cj.InverseGamma(2.0, 1.0))
    tree = {"prior": START, "groups": START.update(x), "ridge": ridge, "regression": ridge.update(*data)}
    restored = round_trip(tree, tmp_path)
    chex.assert_trees_all_equal(restored, tree, strict=True)
    chex.assert_trees_all_equal(restored["ridge"].update(*data), tree["regression"])
