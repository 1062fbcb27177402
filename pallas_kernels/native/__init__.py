"""The C++ of the cpu backend, and calls to it through `jax.ffi`. `setup.py` builds it, if there is a compiler.

C++ cannot run a Python formula, so it has its own copy of the library's gain and digits. A formula says that it has
such a copy by the attribute `native_form`, the integers that the copy needs; any other formula runs on XLA.
"""

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.runtime import cores
from pallas_kernels.runtime.lowerings import Unavailable

PATH = min(Path(__file__).parent.glob("_library.*so"), default=Path(__file__).with_name("_library.so"))
CALLS = (
    *("accumulate", "store", "search", "search_level", "route", "locate", "leaf_sums", "grow"),
    *("count_below", "add_rounds", "add_binned_rounds", "leaf_indices", "tree_shap"),
)


@functools.cache
def _loaded() -> ctypes.CDLL | str:
    """The library with its calls registered, or why not and what to do."""
    if not PATH.exists():
        return "it was not built. Install a C++ compiler, such as g++ or clang++, then install hessboost-jax again"
    try:
        # Until XLA's CPU client exists, JAX only queues a call, and one that it refuses would then break the client.
        jax.local_devices(backend="cpu")
        loaded = ctypes.CDLL(str(PATH))
        for name in CALLS:
            handler = jax.ffi.pycapsule(getattr(loaded, f"hessboost_{name}"))
            jax.ffi.register_ffi_target(f"hessboost_{name}", handler, platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return (
            f"JAX {jax.__version__} cannot load it ({cause}). Build it for this JAX: pip install setuptools, then "
            "install hessboost-jax again from its source, with --no-build-isolation --no-deps --force-reinstall"
        )
    cores.follow(loaded.hessboost_limit_threads)
    return loaded


def library() -> ctypes.CDLL:
    """Loads the C++ on first use. Raises `Unavailable`, with the remedy."""
    if isinstance(loaded := _loaded(), str):
        raise Unavailable(loaded)
    return loaded


def is_available() -> bool:
    """Whether `library` succeeds."""
    return not isinstance(_loaded(), str)


def shaped(*shape: int, dtype: Any = jnp.int32) -> jax.ShapeDtypeStruct:
    """A result of `call`."""
    return jax.ShapeDtypeStruct(shape, dtype)


def or_empty(array: Any, *shape: int, dtype: Any = np.int32) -> Any:
    """C++ takes an array without entries in place of None. `shape` has the lengths of all its axes but the last."""
    return np.zeros((*shape, 0), dtype) if array is None else array


def call(name: str, results: Any, *arrays: Array | np.ndarray, updates: Mapping[int, int] | None = None) -> Any:
    """Runs a C++ function. `updates` maps the places of arguments to those of the results that take their memory."""
    library()
    target, aliases = f"hessboost_{name}", dict(updates or {})
    return jax.ffi.ffi_call(target, results, vmap_method="sequential", input_output_aliases=aliases)(*arrays)
