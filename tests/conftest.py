"""Tests run in float64, unless marked `float32`.

Compiling takes most of their time. So float64 tests, which check formulas, skip the optimiser, and jaxlib 0.10 uses its
quicker code generator. `pytest --full-xla` compiles everything as it is compiled for users.
"""

import os

import jax
import numpy as np
import pytest


def pytest_addoption(parser):
    parser.addoption("--full-xla", action="store_true", help="compile with XLA's default settings")


def pytest_configure(config):
    if not config.getoption("--full-xla") and jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(autouse=True)
def precision(request):
    double = request.node.get_closest_marker("float32") is None
    jax.config.update("jax_disable_most_optimizations", double and not request.config.getoption("--full-xla"))
    with jax.enable_x64(double):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)
