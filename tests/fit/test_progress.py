"""What a user sees and can do while fit runs: the bar, and Ctrl-C."""

import concurrent.futures
import contextlib
import io
import pickle
import signal
import sys
import types
from unittest import mock

import pytest
import runs
from runs import assert_same_bytes

import hessboost_jax as hb
from hessboost_jax._boosting import loop
from hessboost_jax._fit import host_loop, progress
from hessboost_jax._formats import model_file

pytest.importorskip("tqdm")


def fit(**options):
    return runs.fit("regression", **{"num_rounds": 6, "patience": 500} | options)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("wanted", "place", "long", "shown"),
    [
        (None, "terminal", True, True),
        (None, "notebook", True, True),
        (None, "file", True, False),
        (None, "terminal", False, False),
        (False, "terminal", True, False),
        (True, "file", False, True),
    ],
)
def test_when_the_bar_shows(wanted, place, long, shown, monkeypatch):
    stdout, stderr = io.StringIO(), Terminal() if place == "terminal" else io.StringIO()
    shell = types.SimpleNamespace(kernel=object()) if place == "notebook" else None
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr(progress, "_DELAY", 0 if long else 1e6)
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        history = fit(progress=wanted)[1]
    text, other = (each.getvalue() for each in ((stdout, stderr) if place == "notebook" else (stderr, stdout)))
    assert (bool(text), other) == (shown, "")
    if shown:
        last = text.split("\r")[-1]
        assert "6/6" in last and f"valid rmse={history['rmse'][-1]:.5g}" in last


def test_without_tqdm_only_asking_for_a_bar_fails(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with contextlib.redirect_stderr(Terminal()):
        assert fit()[0].num_rounds == 6
    with pytest.raises(ModuleNotFoundError, match=r"pip install .\.\[progress\]"):
        fit(progress=True)
    with pytest.raises(TypeError, match="progress must be True or False"):
        fit(progress="no")


@pytest.fixture
def press(monkeypatch):
    """`press(module, name, call)` sends this process SIGINT as that function is called for that time."""
    monkeypatch.setattr(host_loop, "_CHUNK_SECONDS", 0)  # One round in each chunk.

    def press(module, name, call, times=1, dropped=()):
        function, calls = getattr(module, name), []

        def wrapper(*arguments):
            calls.append(None)
            for _ in range(times * (len(calls) == call)):
                with contextlib.suppress(*dropped):
                    signal.raise_signal(signal.SIGINT)
            return function(*arguments)

        monkeypatch.setattr(module, name, mock.Mock(wraps=function, side_effect=wrapper))

    yield press
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def stopped(**options):
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(**options)
    assert type(caught.value) is hb.Interrupted
    return caught.value


@pytest.mark.parametrize(("dropped", "rounds"), [((), 3), ((KeyboardInterrupt,), 4)])
def test_ctrl_c_gives_back_the_rounds_so_far_even_if_other_code_drops_it(press, dropped, rounds):
    expected = fit(num_rounds=rounds)
    press(loop, "run", 4, dropped=dropped)
    stop = pickle.loads(pickle.dumps(stopped()))
    assert f"after {rounds} of 6 rounds" in str(stop)
    assert_same_bytes((stop.model, stop.history["valid"]), expected)


def test_ctrl_c_before_the_first_round(press):
    press(loop, "run", 1)
    assert stopped().model.num_rounds == 0


@pytest.mark.parametrize(("module", "name", "call"), [(loop, "run", 3), (model_file, "save", 1)])
def test_ctrl_c_leaves_a_checkpoint_of_the_last_round(press, tmp_path, module, name, call):
    pytest.importorskip("orbax.checkpoint")
    press(module, name, call)
    stop = stopped(checkpoint=hb.Checkpoint(tmp_path, every=2 if module is model_file else None))
    assert stop.model.num_rounds == 2
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-000001"]
    assert_same_bytes(hb.load(tmp_path / "checkpoint-000001" / "model.hb"), stop.model)


def test_a_second_ctrl_c_breaks_into_a_save_and_the_model_is_still_given(press, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    press(model_file, "save", 1, times=2)
    assert stopped(checkpoint=hb.Checkpoint(tmp_path, every=2)).model.num_rounds == 2
    assert list(tmp_path.iterdir()) == []


def test_a_handler_of_the_program_stays_in_charge(press):
    heard = []
    press(loop, "run", 2)
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    try:
        assert (fit()[0].num_rounds, heard) == (6, [True])
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def test_fit_runs_off_the_main_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_same_bytes(pool.submit(fit).result(), fit())
