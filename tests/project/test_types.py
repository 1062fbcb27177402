"""What a type checker makes of the manual's examples and of the public signatures, in one run of mypy."""

import os
import re
import subprocess
import sys
import typing

import paths
import pytest

from hessboost_jax._typing import BackendName
from pallas_kernels.runtime.backends import BACKENDS

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = {page.stem: text for page in sorted(paths.ROOT.glob("docs/*.md")) if EXAMPLE.search(text := page.read_text())}
SETUP = """
from typing import assert_type
import jax
import numpy as np
import hessboost_jax as hb
X, y = np.zeros((9, 2)), np.zeros(9)
model = hb.load("model.hb")
"""
ACCEPTED = {
    "fit": "assert_type(hb.fit(X, y), hb.Model)",
    "fit_with_history": "trained, history = hb.fit(X, y, return_history=True)\nassert_type(trained, hb.Model)",
    "predict": "assert_type(hb.predict(model, [[0.0, 1.0]], rounds=(0, 2), offset=0.5), jax.Array)",
    "polars": "import polars as pl\nhb.dataset(hb.fit_bins(pl.DataFrame(X)), pl.DataFrame(X), y, weight=pl.Series(y))",
}
REFUSED = {
    "growth": 'hb.Config(growth="leafwize")',
    "backend": 'hb.predict(model, X, backend="cuda")',
    "kind": 'hb.feature_importance(model, kind="split")',
    "features": "hb.predict(model, 1.0)",
}


def examples_of(page):
    """A page's examples as one program, with each line where it is in the page."""
    program = ""
    for example in EXAMPLE.finditer(page):
        program += "\n" * (page.count("\n", 0, example.start(1)) - program.count("\n")) + example[1]
    return program


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """mypy's errors, by the name of the page or the case."""
    pytest.importorskip("mypy")
    programs = {name: examples_of(page) for name, page in PAGES.items()}
    programs |= {name: SETUP + code for name, code in (ACCEPTED | REFUSED).items()}
    folder = tmp_path_factory.mktemp("types")
    files = {name: f"check_{name.replace('-', '_')}.py" for name in programs}
    for name, program in programs.items():
        (folder / files[name]).write_text(program)
    # As in a notebook, a page may use a name again for another type. The library's own errors are for `mypy` to report.
    options = ["--allow-redefinition", "--check-untyped-defs", "--ignore-missing-imports", "--follow-imports=silent"]
    run = subprocess.run(
        [sys.executable, "-m", "mypy", f"--cache-dir={paths.ROOT / '.mypy_cache/docs'}", *options, *files.values()],
        cwd=folder,
        env=os.environ | {"MYPYPATH": str(paths.ROOT)},
        capture_output=True,
        text=True,
    )
    assert f"{len(files)} source files" in run.stdout, run.stdout + run.stderr
    return {name: re.findall(rf"^{file}:(\d+: error: .*)", run.stdout, re.MULTILINE) for name, file in files.items()}


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_are_accepted(errors, page):
    assert not errors[page], "\n".join(f"docs/{page}.md:{error}" for error in errors[page])


@pytest.mark.parametrize("case", ACCEPTED)
def test_a_right_call_is_accepted_and_has_its_type(errors, case):
    assert not errors[case]


@pytest.mark.parametrize("case", REFUSED)
def test_a_wrong_argument_is_an_error(errors, case):
    assert [error.split()[-1] for error in errors[case]] == ["[arg-type]"]


def test_the_type_of_a_backend_names_them_all():
    assert typing.get_args(BackendName) == BACKENDS
