"""The manual's examples run, and its API page lists every public name."""

import contextlib
import re

import jax
import paths
import pytest
import runs

import hessboost_jax as hb

DOCS = paths.ROOT / "docs"
EXAMPLES = {
    page.stem: blocks
    for page in sorted(DOCS.glob("*.md"))
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}
SLOW = ("autofit", "sweeps", "many-devices", "between-rounds", "uncertainty", "survival")
"""Each compiles its own loops, whose calls have quick tests and run examples of their own."""


@pytest.mark.parametrize("page", [runs.slow(page) if page in SLOW else page for page in EXAMPLES])
def test_the_examples_of_a_page_run_in_order(page, tmp_path):
    for package in ("flatbuffers", "lightgbm", "matplotlib", "narwhals", "orbax.checkpoint", "pandas", "sklearn"):
        pytest.importorskip(package)
    names = {"__name__": page}
    for number, block in enumerate(EXAMPLES[page], 1):
        if "import nnx" in block:  # It reads JAX's internals, so it can lag behind the newest JAX.
            pytest.importorskip("flax.nnx", exc_type=ImportError)
        # Promotion is as users have it, and as optax needs it.
        with contextlib.chdir(tmp_path), jax.numpy_dtype_promotion("standard"):
            exec(compile(block, f"{page}.md, example {number}", "exec"), names)


def test_the_api_page_lists_the_public_names():
    listed = re.findall(r"^::: hessboost_jax\.(\w+)$", (DOCS / "api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(hb.__all__)
