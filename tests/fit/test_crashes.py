"""Real signals, sent to real processes. Set KILLS=40 for a longer trial."""

import os
import random
import signal
import subprocess
import sys
import time
import warnings

import paths
import pytest
import runs

import hessboost_jax as hb

pytest.importorskip("orbax.checkpoint")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

CHILD = """
import sys
import runs
import hessboost_jax as hb

try:
    runs.fit("regression", num_rounds=128, patience=500, checkpoint=hb.Checkpoint(sys.argv[1], every=1))
except hb.Interrupted as stop:
    hb.save(stop.model, sys.argv[2])
"""


def newest(folder, suffix=""):
    return max((int(path.stem[-6:]) for path in folder.glob(f"checkpoint-??????{suffix}")), default=0)


def signal_a_child(folder, number, ready, delay=0.0):
    """Starts a run, sends it a signal `delay` seconds after `ready()`, and returns its exit status."""
    env = {"JAX_COMPILATION_CACHE_DIR": str(folder.parent / "cache"), **os.environ}
    env["PYTHONPATH"] = os.pathsep.join([str(paths.ROOT), str(paths.SUPPORT), *sys.path])
    with subprocess.Popen([sys.executable, "-c", CHILD, folder, folder.parent / "model"], env=env) as child:
        try:
            while not ready():
                assert child.poll() is None, "The run ended before it could be signalled."
                time.sleep(0.005)
            time.sleep(delay)
            child.send_signal(number)
            return child.wait(300)
        finally:
            child.kill()


def test_a_run_survives_ctrl_c_and_being_killed(tmp_path):
    def fit(**options):
        return runs.fit("regression", **{"num_rounds": 128, "patience": 500} | options)

    expected, folder = fit(), tmp_path / "run"
    assert signal_a_child(folder, signal.SIGINT, lambda: newest(folder) >= 2) == 0
    model = hb.load(tmp_path / "model")
    assert 2 <= model.num_rounds < 128
    runs.assert_same_bytes(model, fit(num_rounds=int(model.num_rounds))[0])
    runs.assert_same_bytes(model, hb.load(max(folder.iterdir()) / "model.hb"))

    # Even kills fall at any moment after a save. Odd ones are aimed at a save, until one has left it half-written.
    draw, kills, torn = random.Random(0), 0, 0
    while kills < int(os.environ.get("KILLS", 2)) or not torn:
        last = max(newest(folder), newest(folder, ".partial"))
        suffix, delay = (".partial", draw.uniform(0, 0.01)) if kills % 2 else ("", draw.uniform(0, 0.15))
        status = signal_a_child(folder, signal.SIGKILL, lambda: newest(folder, suffix) > last + 1, delay)  # noqa: B023
        assert status == -signal.SIGKILL
        kills, torn = kills + 1, torn + (newest(folder, ".partial") > newest(folder))
    print(f"{kills} kills, of which {torn} left a half-written checkpoint")

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The checkpoint .* is half-written. Going on from")
        warnings.filterwarnings("error", "The checkpoint .*(damaged|afresh)")
        runs.assert_same_bytes(fit(checkpoint=folder), expected)
    # A kill just before a folder's own removal leaves it empty, with nothing to say whose it is.
    assert [path.suffix for path in folder.iterdir() if any(path.iterdir())] == ["", ""]
