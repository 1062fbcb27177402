"""The package, installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import paths
import pytest
import runs

ROOT = paths.ROOT
PROGRAM = """
import numpy as np, hessboost_jax as hb, pallas_kernels
x = np.arange(100, dtype=np.float32)[:, None]
model = hb.fit(x, x[:, 0] >= 50, hb.Config(max_leaves=2), hb.Hyper(learning_rate=1, reg_lambda=0), num_rounds=1)
print(hb.__file__, pallas_kernels.__file__, hb.predict(model, x[49:51]).tolist(), sep="\\n")
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, committed to a repository of its own."""
    pytest.importorskip("setuptools")
    folder = tmp_path_factory.mktemp("source")
    for name in ("hessboost_jax", "pallas_kernels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "compiler"), [("wheel", False), runs.slow("wheel", True), runs.slow("git", False), runs.slow("git", True)]
)
def test_it_fits_and_predicts(source, kind, compiler, tmp_path, monkeypatch):
    source = shutil.copytree(source, tmp_path / "source")
    for name in () if compiler else ("CC", "CXX"):
        monkeypatch.setenv(name, str(tmp_path / "no-compiler"))
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    requirement = f"git+{source.as_uri()}"
    if kind == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*-cp311-abi3-*.whl")
    run(*pip, "install", *offline, "--target", tmp_path / "site", requirement)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"}
    result = run(sys.executable, "-c", PROGRAM, cwd=tmp_path, env=os.environ | settings)
    *files, predictions = result.stdout.splitlines()
    assert result.stderr.count("it was not built. Install a C++ compiler") == (not compiler)
    assert [Path(file).parents[1] for file in files] == [tmp_path / "site"] * 2
    assert predictions == "[0.0, 1.0]"
