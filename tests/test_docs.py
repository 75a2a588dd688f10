"""Every snippet of the manual runs, and every example in a docstring gives what it shows."""

import doctest
import re
from pathlib import Path

import pytest

import conjax as cj

ROOT = Path(__file__).parent.parent
SNIPPET = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if SNIPPET.search(page.read_text("utf-8"))
]

pytestmark = pytest.mark.float32(unoptimised=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, tmp_path, monkeypatch):
    if page.stem == "layers":
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # a new JAX can be ahead of the newest Flax
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(SNIPPET.findall(page.read_text("utf-8"))), page.name, "exec"), {"__name__": __name__})


def test_docstrings():
    runner = doctest.DocTestRunner()
    for name in cj.__all__:
        runner.run(doctest.DocTestParser().get_doctest(getattr(cj, name).__doc__, dict(vars(cj)), name, None, 0))
    assert runner.tries and not runner.failures
