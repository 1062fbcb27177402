"""Programs in memory and on disk: when they are used again, and when they must not be."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cards
import forests
import jax
import numpy as np
import paths
import pytest

import hessboost_jax as hb
from hessboost_jax._programs import naming, store
from hessboost_jax._programs.program import program
from hessboost_jax._programs.threads import in_threads
from pallas_kernels.runtime import backends

pytestmark = [
    pytest.mark.backends,
    pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="older versions take plain jit"),
]
X = np.arange(5, dtype=np.int32)


class Doubler:
    """A program that counts its traces."""

    def __init__(self, most=8):
        def double(x, setting):
            self.traces += 1
            return {"twice": 2 * x}

        self.traces, self.program = 0, program(static=(1,), most=most)(double)

    def __call__(self, x=X, setting=None):
        np.testing.assert_array_equal(self.program(x, setting)["twice"], 2 * np.asarray(x))
        return self.traces


def traces_in_a_new_process(*args):
    return Doubler()(*args)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(store.VARIABLE, str(tmp_path / "kept"))
    monkeypatch.setattr(backends, "ON_SLOW_PATH", threading.Event())
    # What comes from JAX's own cache is not kept, so these programs must stay out of it.
    threshold = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e6)
    yield tmp_path / "kept"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", threshold)


def test_a_kept_program_is_not_traced(folder):
    assert (traces_in_a_new_process(), traces_in_a_new_process()) == (1, 0)
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0]


def test_the_results_of_a_kept_program_are_ordinary_arrays():
    traces_in_a_new_process()
    double = Doubler()
    kept = double.program(X, None)["twice"]
    assert (double.traces, jax.typeof(kept)) == (0, jax.typeof(jax.device_put(X)))
    assert jax.lax.while_loop(lambda x: x[0] < 3, lambda x: jax.numpy.full(5, 3, x.dtype), kept)[0] == 3


def test_the_default_folder_is_the_users_cache_and_it_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(store.VARIABLE, "off")
    assert (traces_in_a_new_process(), traces_in_a_new_process(), list(tmp_path.iterdir())) == (1, 1, [])
    monkeypatch.delenv(store.VARIABLE)
    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    traces_in_a_new_process()
    assert [path.parent.name for path in tmp_path.rglob("*.program")] == ["hessboost_jax"]


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setattr(naming, "IMPORTED_SOURCE", b"edited"),
        lambda patch: patch.setattr(jax, "__version__", "9.9"),
        lambda patch: patch.setattr(naming, "_machine", lambda device: ("another processor",)),
        lambda patch: patch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", "") + " --xla_cpu_max_isa=AVX"),
    ],
    ids=["source", "jax", "machine", "flags"],
)
def test_a_program_for_other_surroundings_is_not_used(change, monkeypatch):
    traces_in_a_new_process()
    change(monkeypatch)
    assert traces_in_a_new_process() == 1


def test_shapes_types_settings_and_options_tell_programs_apart():
    calls = [(X,), (X[:3],), (X.astype(np.float32),), (2,), (np.int32(2),), (X, hb.Config(max_leaves=7))]
    assert [traces_in_a_new_process(*call) for call in calls * 2] == [1] * len(calls) + [0] * len(calls)
    with jax.numpy_rank_promotion("allow"):
        assert traces_in_a_new_process() == 1


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it needs several devices")
def test_a_program_runs_where_jit_would():
    for double in (Doubler().program, Doubler().program):
        assert not double(X, None)["twice"].committed
        assert double(jax.device_put(X, jax.devices()[2]), None)["twice"].devices() == {jax.devices()[2]}
        with jax.default_device(jax.devices()[3]):
            assert double(X, None)["twice"].devices() == {jax.devices()[3]}


@pytest.mark.parametrize("function", [lambda *_: 0, traces_in_a_new_process, Doubler])
def test_a_users_function_is_never_kept(folder, function):
    double = Doubler()
    assert [double(X, hb.Config(objective=hb.Objective(function))) for _ in range(2)] == [1, 1]
    assert not list(folder.glob("*"))


@pytest.mark.parametrize("cause", ["slow path", "edited source"])
def test_what_a_later_process_should_not_get_is_not_kept(folder, monkeypatch, cause):
    if cause == "slow path":
        with pytest.warns(UserWarning, match="slow path"):
            backends.choose("auto", backends.Target("tpu"))
    else:
        monkeypatch.setattr(naming, "source_digest", lambda: b"edited")
    traces_in_a_new_process()
    assert not list(folder.iterdir())


def test_a_damaged_file_is_compiled_again_and_replaced(folder):
    traces_in_a_new_process(X[:2])
    another = next(folder.iterdir()).read_bytes()
    next(folder.iterdir()).unlink()
    traces_in_a_new_process()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    for content in (b"", whole[: len(whole) // 2], flipped, whole.replace(b"program 1", b"program 2", 1), another):
        path.write_bytes(content)
        assert (traces_in_a_new_process(), traces_in_a_new_process()) == (1, 0)
    store.write(folder, path.stem.removeprefix("hessboost-"), b"whole, but no program")
    assert traces_in_a_new_process() == 1


def test_nothing_that_others_can_write_is_read(folder):
    traces_in_a_new_process()
    next(folder.iterdir()).chmod(0o620)
    assert (traces_in_a_new_process(), traces_in_a_new_process()) == (1, 0)
    folder.chmod(0o770)
    with pytest.warns(UserWarning, match="another user can write") as caught:
        assert [traces_in_a_new_process(x) for x in (X, X[:2])] == [1, 1]
    assert (len(caught), len(list(folder.iterdir()))) == (1, 1)


def test_another_users_folder_is_not_read(monkeypatch):
    traces_in_a_new_process()
    monkeypatch.setattr(os, "getuid", lambda own=os.getuid(): own + 1)  # noqa: B008
    with pytest.warns(UserWarning, match="another user can write"):
        assert traces_in_a_new_process() == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("failing", ["os.replace", "tempfile.mkstemp", "pathlib.Path.mkdir"])
def test_a_full_or_read_only_disk_raises_nothing_and_leaves_nothing(folder, monkeypatch, failing):
    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr(failing, fail)
    assert (traces_in_a_new_process(), traces_in_a_new_process(), list(folder.glob("*"))) == (1, 1, [])


def test_the_least_recently_used_go_and_other_files_stay(folder, monkeypatch):
    store.folder()
    others = [folder / name for name in ("notes.txt", "mine.program", f"hessboost-{'a' * 64}.program.copy")]
    for path in others:
        path.write_bytes(bytes(9000))
    monkeypatch.setattr(store, "MOST_BYTES", 3500)
    for age, name in enumerate("abc"):
        store.write(folder, name * 64, bytes(1000))
        os.utime(folder / f"hessboost-{name * 64}.program", (age, age))
    store.read(folder, "a" * 64)
    store.write(folder, "d" * 64, bytes(1000))
    assert [name for name in "abcd" if store.read(folder, name * 64)] == ["a", "c", "d"]
    assert all(map(Path.exists, others))


def test_writers_at_once_leave_one_whole_file(folder):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: traces_in_a_new_process(), range(8)))
    assert (len(list(folder.iterdir())), traces_in_a_new_process()) == (1, 0)


def test_only_the_most_recent_executables_stay_alive(monkeypatch):
    monkeypatch.setenv(store.VARIABLE, "off")
    double, client = Doubler(most=3), jax.devices()[0].client
    gc.collect()
    before = len(client.live_executables())
    assert [double(np.arange(size, dtype=np.int32)) for size in (1, 2, 3, 1, 4, 5, 1, 2)] == [1, 2, 3, 3, 4, 5, 5, 6]
    gc.collect()
    assert len(client.live_executables()) <= before + 3


def test_a_started_program_is_the_one_that_runs():
    double = Doubler()
    assert double.program.start(jax.ShapeDtypeStruct(X.shape, X.dtype), None)["twice"].shape == X.shape
    assert double() == 1


def test_a_models_padded_copy_goes_with_it_and_follows_its_edits():
    x = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
    model = jax.device_put(forests.random_model(hb.fit_bins(x)))
    first, editable = hb.predict(model, x), jax.tree.map(np.array, model)
    np.testing.assert_array_equal(hb.predict(editable, x), first)
    editable.leaves[:] = 0
    np.testing.assert_array_equal(hb.predict(editable, x), np.full(9, model.starting_margin[0]))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_threads_keep_the_order_and_look_only_a_little_ahead():
    taken = []
    results = in_threads(lambda number: -number, (taken.append(number) or number for number in range(100)), 4)
    assert (next(results), len(taken)) == (0, 7)
    assert list(results) == list(range(-1, -100, -1))


SECOND_PROCESS = """
import sys, jax, numpy as np
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiled.append(event))
import hessboost_jax as hb
x = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
config = hb.Config(backend=sys.argv[1])
for rows in (int(sys.argv[2]), 400):
    model = hb.fit(x[:rows], x[:rows, 0], config, num_rounds=5, valid=(x[:50], x[:50, 0]), patience=2)
bits = np.asarray(hb.predict(model, x, backend=sys.argv[1])).tobytes().hex()
print(sum("backend_compile" in event for event in compiled), bits)
"""


@pytest.mark.parametrize("name", ["auto", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("triton", "mosaic"))])
def test_a_second_process_compiles_nothing_and_gets_the_same_bits(name):
    if name == "triton" and name not in cards.LOWERINGS:
        pytest.skip("this JAX has no Pallas Triton")
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}

    def run(rows):
        command = [sys.executable, "-c", SECOND_PROCESS, name, str(rows)]
        return subprocess.check_output(command, cwd=paths.ROOT, env=environment, text=True).split()

    (compiled, bits), second = run(390), run(333)
    assert int(compiled) > 0
    assert second == ["0", bits]
