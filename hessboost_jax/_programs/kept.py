"""Executables to and from the folder of kept programs."""

import contextlib
import copyreg
import importlib
import pickle
import threading
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from hessboost_jax._programs import naming, store
from pallas_kernels.runtime import backends

_compiling = threading.local()


def _note_event(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _compiling.found_by_jax = True


jax.monitoring.register_event_listener(_note_event)

if jax.__version_info__ >= (0, 10):
    from jax.experimental.layout import Layout

    # From 0.12 an array's type holds this marker, which JAX compares by identity but pickles as a copy. The results of
    # a kept program would then be of another type than all other arrays, and could not be the carry of a loop.
    copyreg.pickle(type(Layout.AUTO), lambda _: (getattr, (Layout, "AUTO")))


def load(folder: Path, name: str, device: Any) -> Compiled | None:
    """The program of this name, if one is kept and it loads."""
    if (content := store.read(folder, name)) is None:
        return None
    try:
        if b"mosaic_gpu" in content:  # Its kernels are custom calls, whose handler the import registers.
            importlib.import_module("pallas_kernels.runtime.simt.mosaic")
        code, arguments, results = pickle.loads(content)
        return serialize_executable.deserialize_and_load(code, arguments, results, device.client, [device])
    except Exception:
        return None


def compile_and_keep(lowered: Lowered, folder: Path, name: str) -> Compiled:
    """Compiles, and keeps the result unless a later process would be the worse for it."""
    _compiling.found_by_jax = False
    compiled = lowered.compile()
    # A CPU program from JAX's own cache serialises without its code. One on a slow path must warn in each process,
    # and be replaced once the cause is mended. Kernels are imported late, so they may come from edited files.
    if _compiling.found_by_jax or backends.ON_SLOW_PATH.is_set() or naming.source_digest() != naming.IMPORTED_SOURCE:
        return compiled
    with contextlib.suppress(Exception):  # Not every platform serialises.
        store.write(folder, name, pickle.dumps(serialize_executable.serialize(compiled)))
    return compiled
