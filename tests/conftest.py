"""Tests run on the CPU. With --gpu they run on a CUDA device, and the run fails if there is none."""

import gc
import logging
import os
import pathlib
import signal
import tempfile

import pytest

LONG_FILES = ("test_notebooks", "test_docs", "test_processes", "test_crashes", "test_install")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run on a CUDA device, and fail without one")
    parser.addoption("--quick-compile", action="store_true", help="compile for the CPU without optimising")
    parser.addoption("--library", type=pathlib.Path, help="another build of the cpu backend, as with a sanitizer")
    parser.addoption("--slow", action="store_true", help="also run the tests that take many minutes")


def pytest_configure(config):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["MPLBACKEND"] = "agg"
    if not config.getoption("--gpu"):
        os.environ["JAX_PLATFORMS"] = "cpu"
    # Tracing and compiling take most of the time. Subprocesses inherit these settings.
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    if not hasattr(config, "workerinput"):  # The workers inherit the folder, and so share what they compile.
        kept = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        config.add_cleanup(kept.cleanup)
        os.environ["HESSBOOST_JAX_CACHE"] = kept.name
    # Tests press Ctrl-C, which a shell's background job and its children would ignore.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.set_threshold(200_000, 50, 1000)
    import jax

    jax.config.update("jax_num_cpu_devices", 8)
    # Users may turn these on, so the library must not lean on implicit promotion.
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_numpy_rank_promotion", "raise")
    if config.getoption("--quick-compile") and not config.getoption("--gpu"):
        flags = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
        if jax.__version_info__[:2] == (0, 10):
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])
    if library := config.getoption("--library"):
        from pallas_kernels import native

        native.PATH = library
    if config.getoption("--gpu"):
        try:
            jax.devices("cuda")
        except RuntimeError as error:
            raise pytest.UsageError(f"--gpu needs a CUDA device, and JAX found none: {error}") from error


def pytest_report_header():
    import jax

    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


def pytest_collection_modifyitems(config, items):
    # Files of a few long tests go first, so that no worker is left alone with one at the end.
    items.sort(key=lambda item: item.path.stem not in LONG_FILES)
    if config.getoption("--gpu"):
        # Each of these compiles for both devices. Spread out, they fall to all the workers.
        longest = [item for item in items if item.path.stem == "test_devices"]
        items[:] = [item for item in items if item.path.stem != "test_devices"]
        for number, item in enumerate(longest):
            items.insert(number * len(items) // len(longest), item)
    for marker in ("gpu", "slow"):
        for item in items:
            if item.get_closest_marker(marker) and not config.getoption(f"--{marker}"):
                item.add_marker(pytest.mark.skip(reason=f"needs --{marker}"))


@pytest.fixture(autouse=True)
def _no_kept_programs_of_patched_code(request):
    """A kept program's name covers the library's files, and not what a test has changed in memory."""
    if "monkeypatch" in request.fixturenames:
        request.getfixturevalue("monkeypatch").setenv("HESSBOOST_JAX_CACHE", "off")


@pytest.fixture(autouse=True, scope="module")
def _room_for_memory_maps():
    """JAX holds every executable of a `jit`, and XLA crashes once their maps reach Linux's limit of 65,530."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def cpp():
    """The cpu backend's library. A build that failed is an error, and no reason to skip."""
    import jax

    from pallas_kernels import native

    if jax.default_backend() != "cpu" or jax.__version_info__ < (0, 10):
        pytest.skip("the cpu backend is for a CPU with JAX 0.10 or newer")
    return native.library()


@pytest.fixture(
    scope="session",
    params=["xla", "cpu", "emulated", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("triton", "mosaic"))],
)
def backend(request):
    """Each implementation of the operations. With no GPU, the kernels run in an emulator."""
    import cards
    import jax

    from pallas_kernels.runtime import backends

    if request.param == "triton" and "triton" not in cards.LOWERINGS:
        pytest.skip("this JAX has no Pallas Triton")
    if request.param == "cpu":
        request.getfixturevalue("cpp")
    if request.param != "emulated":
        return backends.load(request.param, jax.default_backend())
    if jax.default_backend() != "cpu" or jax.__version_info__ < (0, 10):
        pytest.skip("the emulator is for a CPU with JAX 0.10 or newer")
    import emulator

    return backends.with_kernels("emulated", emulator.LAUNCHER)


@pytest.fixture
def backend_name(backend, monkeypatch):
    """The name under which the public calls reach `backend`."""
    from pallas_kernels.runtime import backends

    if backend.name != "emulated":
        return backend.name
    monkeypatch.setattr(backends, "choose", lambda *_: backend)
    return "mosaic"


@pytest.fixture
def compiles(monkeypatch):
    """The names of the programs that XLA compiles during the test, in any thread. None comes from the disk."""
    import jax

    monkeypatch.setenv("HESSBOOST_JAX_CACHE", "off")
    names = []

    class Collect(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Finished XLA compilation"):
                names.append(record.getMessage().split()[4])

    logger, handler = logging.getLogger("jax"), Collect()
    logger.addHandler(handler)
    jax.config.update("jax_log_compiles", True)
    yield names
    jax.config.update("jax_log_compiles", False)
    logger.removeHandler(handler)
