"""Saving and loading. `data/version1.npz` was written by `save`, from `everything()`, and must open for ever."""

import json
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cases import NAMES, assert_close, case_of

import conjax as cj

FIXTURE = Path(__file__).parent / "data" / "version1.npz"


def everything():
    cases, S = [case_of(name) for name in NAMES], np.array([[2.0, 0.5], [0.5, 1.0]])
    X, y = case_of("NormalRegression").data
    return {
        "posteriors": [case.prior.update(*case.rows(slice(5))) for case in cases],
        "statistics": [case.prior.statistics(*case.data) for case in cases],
        "structured": (
            cj.Ridge(2.0, cj.InverseGamma(2, 3)),
            cj.ARD([1, 2], flat=[True, False]),
            cj.GPrior(include=[1, 0]),
        ),
        "fit": cj.maximize_evidence(cj.Ridge(), X, y),
        "distributions": [
            *(cls(2.0, 3.0) for cls in (cj.Normal, cj.Gamma, cj.InverseGamma, cj.ScaledInverseChiSquared, cj.Beta)),
            *(cj.NegativeBinomial(2, 3), cj.Lomax(2, 3), cj.StudentT(3, 0, 1), cj.BetaBinomial(4, 1, 2)),
            *(cj.Dirichlet([1, 2]), cj.DirichletMultinomial(3, [1, 2]), cj.Wishart(4, S), cj.InverseWishart(4, S)),
            *(cj.MultivariateNormal(S[0], S), cj.MultivariateStudentT(4, S[0], S), cj.MatrixStudentT(4, S, S, S)),
        ],
    }


def test_version_1_opens_and_goes_on_working():
    loaded = cj.load(FIXTURE)
    held = {
        type(node).__name__
        for node in [loaded["fit"], *(n for part in loaded.values() if part is not loaded["fit"] for n in part)]
    }
    assert held == {name for name in cj.__all__ if isinstance(getattr(cj, name), type)}
    for name, posterior, statistics in zip(NAMES, loaded["posteriors"], loaded["statistics"], strict=True):
        case = case_of(name)
        assert_close(
            posterior.log_marginal_likelihood(statistics), case.evidence(np.r_[:5, :8]) - case.evidence(slice(5))
        )


def test_a_round_trip_is_exact(tmp_path):
    tree = cj.load(FIXTURE) | {
        "résumé/1": [None, True, 2**70, "007", np.arange(3), jnp.ones(2, jnp.bfloat16), {3: 0.1}]
    }
    cj.save(tmp_path / "no suffix", tree)
    loaded = cj.load(tmp_path / "no suffix")
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    for got, want in zip(jax.tree.leaves(loaded), jax.tree.leaves(tree), strict=True):
        assert type(got) is type(want) and np.asarray(got).dtype == np.asarray(want).dtype and np.all(got == want)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    cj.save(tmp_path / "model.npz", {"version": "old"})

    def disk_full(file, **_):
        file.write(b"PK")
        raise OSError("no space")

    monkeypatch.setattr(np, "savez", disk_full)
    with pytest.raises(OSError, match="no space"):
        cj.save(tmp_path / "model.npz", {"version": "new"})
    assert cj.load(tmp_path / "model.npz") == {"version": "old"} and len(list(tmp_path.iterdir())) == 1


def write_manifest(path, version=1, tree=None):
    text = json.dumps({"format": "conjax", "version": version, "tree": tree})
    np.savez(path, manifest=np.frombuffer(text.encode(), np.uint8))


def write_huge_header(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("manifest.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(FIXTURE.read_bytes()[:5000]), "damaged"),
        (lambda path: np.savez(path, x=np.arange(3)), "did not write"),
        (lambda path: write_manifest(path, version=2), "newer"),
        (lambda path: write_manifest(path, tree={"type": "save", "fields": {}}), "not one of conjax's classes"),
        (write_huge_header, "declares more"),
    ],
)
def test_bad_files_are_named(tmp_path, write, message):
    write(tmp_path / "bad.npz")
    with pytest.raises(ValueError, match=rf"bad\.npz.*{message}"):
        cj.load(tmp_path / "bad.npz")


@pytest.mark.float32
def test_float64_is_never_narrowed():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        cj.load(FIXTURE)


def test_a_damaged_header_is_noticed(tmp_path):
    cj.save(path := tmp_path / "long.npz", np.arange(10_000))
    path.write_bytes(path.read_bytes().replace(b"(10000,)", b"( 1000,)"))
    with pytest.raises(ValueError, match=r"long\.npz"):
        cj.load(path)
