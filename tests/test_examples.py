"""Each example runs as a script, saves its picture, and prints a result that holds up."""

import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from pytest import approx

pytestmark = pytest.mark.float32(unoptimised=True)

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        """The number that follows the label, for each printed `label: number`."""
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert plt.imread(f"{name}.png").std() > 0
        lines = (line.partition(": ") for line in capsys.readouterr().out.splitlines())
        return {label: float(rest.split()[0].rstrip(",")) for label, _, rest in lines if rest.lstrip("-")[:1].isdigit()}

    yield run
    plt.close("all")


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.py"))


@pytest.mark.float32
def test_chem97(run):
    out = run("chem97")
    learned = out["prior mean"], out["variance between schools"], out["variance within schools"]
    assert learned == approx((5.329745, 2.881896, 8.516798), abs=2e-3)  # from lme4
    assert out["log evidence"] == approx(-78945.0475, abs=0.05)
    assert out["shrunken means"] < out["raw means"] < out["overall mean"]


@pytest.mark.slow
def test_online_regression(run):
    out = run("online_regression")
    assert out["largest gap from one batch update"] < 1e-4
    assert out["coverage of 95% one-step forecasts"] == approx(0.95, abs=0.03)


@pytest.mark.slow
def test_variable_selection(run):
    out = run("variable_selection")
    # From a least-squares fit of each subset, and the g-prior's Bayes factor in terms of R².
    assert (out["Ineq"], out["Ed"], out["Po1"], out["LF"]) == approx((0.9975, 0.9776, 0.6655, 0.1567), abs=2e-3)


@pytest.mark.slow
def test_ridge_and_ard(run):
    out = run("ridge_and_ard")
    assert out["ridge by evidence"] == approx(out["ridge by cross-validation"], rel=0.03)
    assert max(out["ridge by evidence"], out["ARD by evidence"]) < out["least squares"]


def test_meta_regression(run):
    out = run("meta_regression")
    assert list(out.values()) == approx([0.2821, -0.0295, 0.0344], abs=3e-4)  # from SciPy's optimum of the likelihood


@pytest.mark.slow
def test_moderated_t(run):
    out = run("moderated_t")
    assert out["prior degrees of freedom"] == approx(6, abs=0.4)
    assert out["moderated t, share of null genes with p < 0.05"] == approx(0.05, abs=0.005)
    found = "t, discoveries at a 5% false discovery rate"
    assert out[f"moderated {found}"] > 2 * out[f"ordinary {found}"]


@pytest.mark.slow
def test_grouped_regressions(run):
    out = run("grouped_regressions")
    assert out["shared prior"] < min(out["one line for all"], out["separate lines"])


@pytest.mark.slow
def test_last_layer(run):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    out = run("last_layer", 21)
    for head in ("plain", "Bayesian"):
        assert out[f"{head} head, held-out log density"] > -1.3  # ignoring the features gives about -1.42
    assert out["Bayesian head, coverage of 95% intervals"] == approx(0.95, abs=0.08)


@pytest.mark.slow
def test_few_shot(run):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    out = run("few_shot", 5)
    assert out["conjugate head, 20-shot accuracy"] > out["nearest class mean, 20-shot accuracy"] > 0.85


@pytest.mark.slow
def test_bandit(run):
    out = run("bandit", 1000)
    assert out["Thompson sampling"] < out["greedy"] < out["random"]


def test_change_points(run):
    out = run("change_points")
    assert out["the present regime began in"] == 1899
    assert out["mean flow after"] == approx(850, abs=2)


def test_out_of_core(run):
    out = run("out_of_core", 1_000_000)
    assert out["rows"] == 1_000_000
    assert out["posterior standard deviation"] == approx(1e-3, rel=0.05)
    assert out["largest error in a coefficient"] < 4e-3


@pytest.mark.float32
def test_ab_test(run):
    out = run("ab_test")
    assert out["shrunken rates, root mean squared error"] < 0.6 * out["raw rates, root mean squared error"]
