import importlib
import re
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.path import Path
from numpy.testing import assert_allclose
from scipy import stats

import conjax as cj
from conjax import plot


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_density_draws_each_member_of_the_named_marginal(ax):
    assert plot.density(cj.NormalGamma(0.0, 1.0, [2.0, 5.0], 3.0), "precision", ax=ax) is ax
    assert ax.get_xlabel() == "precision"
    for line, alpha in zip(ax.lines, [2, 5], strict=True):
        assert_allclose(line.get_ydata(), stats.gamma(alpha, scale=1 / 3).pdf(line.get_xdata()))


def test_density_draws_each_coordinate_on_the_current_axes(ax):
    assert plot.density(cj.MultivariateNormal([0.0, 5.0], [[1.0, 0.5], [0.5, 4.0]])) is ax
    for line, expected in zip(ax.lines, [stats.norm(0, 1), stats.norm(5, 2)], strict=True):
        assert_allclose(line.get_ydata(), expected.pdf(line.get_xdata()))


def test_contours_enclose_their_probability(ax, rng):
    assert plot.contours(cj.NormalInverseGamma(1.0, 0.5, 4.0, 3.0), [0.5, 0.9], ax=ax) is ax
    variance = 3 / rng.gamma(4, size=20_000)
    draws = np.c_[rng.normal(1, np.sqrt(variance / 2)), variance]
    inside = [Path(path.vertices).contains_points(draws).mean() for path in ax.collections[0].get_paths()]
    assert_allclose(inside, [0.9, 0.5], atol=0.02)


def test_shrinkage_joins_each_pair(ax):
    assert plot.shrinkage([1, 5], [2, 4], [10, 20], prior_mean=3.0, ax=ax) is ax
    assert_allclose(ax.collections[0].get_segments(), [[[10, 1], [10, 2]], [[20, 5], [20, 4]]])


def test_band_sorts_its_positions(ax):
    assert plot.band([1, 0], cj.Normal([5.0, 3.0], 2.0), [0.9], ax=ax) is ax
    assert_allclose(ax.lines[0].get_xydata(), [[0, 3], [1, 5]])
    edges = np.unique(ax.collections[0].get_paths()[0].vertices[:, 1])
    assert_allclose(edges, np.sort(stats.norm([5, 3], 2).interval(0.9), None))


def test_bad_input_is_named():
    batch = cj.NormalGamma(0.0, 1.0, [2.0, 5.0], 3.0)
    with pytest.raises(ValueError, match="'mean', 'precision'"):
        plot.density(batch, "variance")
    with pytest.raises(ValueError, match="one member"):
        plot.contours(batch)
    with pytest.raises(ValueError, match="one number per group"):
        plot.shrinkage([1], [1, 2], [1])
    with pytest.raises(ValueError, match="for each `x`"):
        plot.band([0, 1, 2], cj.Normal([5.0, 3.0], 2.0))


@pytest.mark.parametrize(
    ("module", "needs", "extra"),
    [("plot", "matplotlib", "plot"), ("nnx", "flax", "flax"), ("sklearn", "sklearn.base", "sklearn")],
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, module, needs, extra):
    monkeypatch.setitem(sys.modules, needs, None)
    monkeypatch.delitem(sys.modules, f"conjax.{module}", raising=False)
    with pytest.raises(ImportError, match=re.escape(f'pip install ".[{extra}]"')):
        importlib.import_module(f"conjax.{module}")
