"""Checks of sharded computation, which `test_devices.py` runs with several devices or as one of two processes."""

import math
import re
import sys

import jax
import numpy as np
from cases import assert_close
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import conjax as cj

if len(sys.argv) > 1:
    jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
assert jax.device_count() > 1

rng, mesh = np.random.default_rng(0), Mesh(np.array(jax.devices()), ("rows",))
X = np.float32(30 + rng.normal(size=(4000, 3)))
y, ids = np.float32(X @ [1, -1, 0.5] + rng.normal(size=4000)), np.arange(4000) % 5


def shard(array):
    return jax.make_array_from_callback(array.shape, NamedSharding(mesh, P("rows")), lambda index: array[index])


def run(function, *arrays):
    """The result on sharded arrays, and the size of the largest array that crosses between devices."""
    compiled = jax.jit(function).lower(*map(shard, arrays)).compile()
    crossing = re.findall(
        r"= (.*?) (?:all-reduce|all-gather|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()
    )
    shapes = re.findall(r"\w\[([\d,]*)\]", " ".join(crossing))
    return compiled(*map(shard, arrays)), max((math.prod(map(int, re.findall(r"\d+", s))) for s in shapes), default=0)


def by_hand(finish, prior):
    local = lambda *data: finish(prior.statistics(*data).all_reduce("rows"))
    return jax.shard_map(local, mesh=mesh, in_specs=P("rows"), out_specs=P())


def rows_are_sharded():
    ridge = cj.Ridge()
    tuned = lambda *data: cj.maximize_evidence(ridge, *data).prior.penalty
    for function in (tuned, by_hand(tuned, ridge)):
        got, crossing = run(function, X, y)
        assert_close(got, tuned(X, y), rtol=1e-3)
        assert 0 < crossing <= 100, crossing


def gradients_and_groups():
    wishart, scalar = (
        cj.NormalInverseWishart(np.full(3, 30.0), 1.0, 5.0, np.eye(3)),
        cj.NormalGamma(15.0, 1.0, 2.0, 2.0),
    )
    for prior, data in [(wishart, (X,)), (cj.Ridge(), (X, y)), (cj.GammaHazard(1.0, 1.0), (y,))]:
        want = jax.grad(prior.log_marginal_likelihood)(*data)
        for function in (prior.log_marginal_likelihood, by_hand(prior.log_marginal_likelihood, prior)):
            got, crossing = run(jax.grad(function), *data)
            assert_close(got, want, rtol=1e-3, atol=1e-3)
            assert crossing <= 100, (prior, crossing)
    grouped = lambda y, ids: scalar.log_marginal_likelihood(y, groups=ids, num_groups=5)
    got, crossing = run(grouped, y, ids)
    assert_close(got, grouped(y, ids), rtol=1e-5)
    assert crossing <= 100, crossing


def a_batch_is_sharded():
    batch = X.reshape(200, 20, 3), y.reshape(200, 20)
    wishart = cj.NormalInverseWishart(np.full(3, 30.0), 1.0, 5.0, np.eye(3))
    for prior, data in [(cj.NormalGamma(15.0, 1.0, 2.0, 2.0), batch[1:]), (wishart, batch[:1]), (cj.Ridge(), batch)]:
        (_, got), crossing = run(prior.condition, *data)
        assert_close(got, prior.log_marginal_likelihood(*data), rtol=1e-4)
        assert crossing == 0, (prior, crossing)


def the_mesh_is_explicit():
    explicit = NamedSharding(jax.make_mesh((jax.device_count(),), ("rows",)), P("rows"))
    evidence = cj.Ridge().log_marginal_likelihood
    assert_close(jax.jit(evidence)(*jax.device_put((X, y), explicit)), evidence(X, y), rtol=1e-5)
    batch = X.reshape(200, 20, 3), y.reshape(200, 20)
    got = evidence(*jax.device_put(batch, explicit))
    assert got.sharding.spec == P("rows")
    assert_close(got, evidence(*batch), rtol=1e-4)


rows_are_sharded()
if jax.process_count() == 1:
    gradients_and_groups()
    a_batch_is_sharded()
    the_mesh_is_explicit()
