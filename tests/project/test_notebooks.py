"""The notebooks run, pass their own assertions, and draw their plots."""

import os

import paths
import pytest
from runs import slow

ROOT = paths.ROOT


@pytest.mark.parametrize("name", ["1-first-model", *map(slow, ["2-own-loss", "3-sweep", "4-trees-and-networks"])])
def test_notebook(name, tmp_path, monkeypatch):
    nbclient, nbformat, *_ = map(pytest.importorskip, ("nbclient", "nbformat", "ipykernel", "matplotlib", "sklearn"))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    nbformat.validate(notebook)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "Store notebooks without their outputs."

    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.delenv("MPLBACKEND", raising=False)
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in cells:
        assert ("plt." in cell.source) == any("image/png" in output.get("data", {}) for output in cell.outputs)
