"""Each public function says what it returns, and has an example that runs."""

import copy
import doctest
import functools
import inspect
import re

import paths
import pytest

import hessboost_jax as hb


def public_functions():
    """The exported functions, those of `portable`, and the methods that take arguments of the exported classes."""
    for name in hb.__all__:
        value = getattr(hb, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{each}", getattr(value, each)) for each in value.__all__)
        elif not inspect.isclass(value):
            yield name, value
    for method in (hb.Checkpoint.save, hb.Checkpoint.restore, hb.Dataset.replace, hb.Dataset.take, hb.Bins.cuts):
        yield method.__qualname__, method


FUNCTIONS = dict(public_functions())
# A class need not have an example, but one that it has must run.
WITH_EXAMPLES = FUNCTIONS | {name: getattr(hb, name) for name in hb.__all__ if ">>>" in getattr(hb, name).__doc__}


@functools.cache
def shared_names():
    """What the API page sets up for all examples."""
    names = {}
    exec(re.search(r"^```python\n(.*?)^```", (paths.ROOT / "docs/api.md").read_text(), re.M | re.S)[1], names)
    return names


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_says_what_it_returns(name):
    function = FUNCTIONS[name]
    returns_nothing = inspect.signature(function).return_annotation in (None, "None")
    assert ("\nReturns:\n" in inspect.getdoc(function)) != returns_nothing


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_an_example_runs(name, tmp_path, monkeypatch):
    for package in ("lightgbm", "matplotlib", "narwhals", "orbax.checkpoint", "pandas", "xgboost"):
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    test = doctest.DocTestParser().get_doctest(
        inspect.getdoc(WITH_EXAMPLES[name]), copy.copy(shared_names()), name, None, 0
    )
    assert any(example.want for example in test.examples), "An example must show a result."
    assert not doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(test).failed
