"""Tests run in float64, unless marked `float32`.

Compiling takes most of their time. So only tests of rounding, the float32 ones without `unoptimised=True`, go through
the optimiser, and jaxlib 0.10 uses its quicker code generator. `pytest --full-xla` compiles everything as for users.
"""

import gc
import os

import jax
import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption("--full-xla", action="store_true", help="compile with XLA's default settings")


def pytest_configure(config):
    gc.set_threshold(200_000, 50, 100)  # tracing makes many objects, and little garbage
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that several workers can share a GPU
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if not config.getoption("--full-xla") and jax.__version_info__ < (0, 11):
        quick = " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + quick


@pytest.fixture(autouse=True)
def precision(request):
    single = request.node.get_closest_marker("float32")
    quick = single is None or single.kwargs.get("unoptimised", False)
    jax.config.update("jax_disable_most_optimizations", quick and not request.config.getoption("--full-xla"))
    with jax.enable_x64(single is None):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)
