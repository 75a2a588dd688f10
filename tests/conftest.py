import jax
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def precision(request):
    with jax.enable_x64(request.node.get_closest_marker("float32") is None):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(20270102)
