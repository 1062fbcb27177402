"""python -m hessboost_jax."""

import runpy
import sys

import jax
import pytest

from hessboost_jax import __main__ as command
from pallas_kernels import native

pytestmark = pytest.mark.core


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_report(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["hessboost_jax"])
    with pytest.raises(SystemExit) as status:
        runpy.run_module("hessboost_jax", run_name="__main__")
    text = capsys.readouterr().out
    assert status.value.code == 0 and text.endswith("The bits agree.\n")
    assert f"Device 0: {jax.devices()[0].device_kind}" in text
    has_cpp = jax.default_backend() == "cpu" and native.is_available()
    assert f"on cpu with the {'cpu' if has_cpp else 'xla'} backend" in text
    assert ("on cuda with the" in text) == (jax.default_backend() == "gpu")


def test_other_bits_are_reported(capsys, monkeypatch):
    monkeypatch.setattr(command, "train_small_model", lambda device, backend: "0" * 16)
    assert command.main([]) == 1
    assert "DIFFER" in capsys.readouterr().out


@pytest.mark.skipif("jax.default_backend() != 'cpu'")
def test_a_backend_that_cannot_run_is_reported(capsys):
    assert command.main(["--backend", "triton"]) == 2
    assert "could not run: backend='triton' needs a CUDA device" in capsys.readouterr().out
