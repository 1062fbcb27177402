"""The name of a kept program: a digest of all that went into it."""

import dataclasses
import functools
import hashlib
import io
import os
import pickle
import re
import sys
import types
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

import pallas_kernels
from pallas_kernels import native

_PACKAGES = Path(__file__).parent.parent, Path(pallas_kernels.__file__).parent
_VERSIONED = ("hessboost_jax", "pallas_kernels", "jax", "jaxlib", "numpy", "builtins", "collections")
"""The packages whose code the name covers, by their source or by their version."""
_FLAGS = ("XLA_FLAGS", "JAX_PALLAS", "JAX_MOSAIC", "MOSAIC_GPU")
# Pallas adds options when it is imported, which the first compile does. Those are read from the environment instead.
_OPTIONS = tuple(
    sorted(name for name in jax.config.values if not re.search("cache|_log_|logging|traceback|pallas|mosaic", name))
)


def source_digest() -> bytes | None:
    """Of the library's files as they are now; None if it has none to read, as in a frozen application."""
    try:
        files = [path.read_bytes() for package in _PACKAGES for path in sorted(package.rglob("*.py"))]
    except OSError:
        return None
    return hashlib.sha256(b"\0".join(files)).digest() if files else None


IMPORTED_SOURCE = source_digest()


def options() -> tuple[Any, ...]:
    """JAX's options in this thread, without those that only report or cache."""
    values = jax.config.values
    return tuple(values[name] for name in _OPTIONS)


@functools.cache
def _machine(device: Any) -> tuple[Any, ...]:
    """The topology names the kinds of card and, for a CPU, the instructions that XLA may use."""
    from jax._src.lib import xla_client

    topology = xla_client.get_topology_for_devices(jax.local_devices(backend=device.platform)).fingerprint()
    vectors = np.show_config(mode="dicts").get("SIMD Extensions")
    # Asking loads the C++, which a kept program may call.
    has_cpp = device.platform == "cpu" and native.is_available()
    return device.id, device.device_kind, device.client.platform_version, topology, repr(vectors), has_cpp


class _Describer(pickle.Pickler):
    """Writes equal values as equal bytes, and refuses a user's functions and classes, which can change unseen."""

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        module = (value if is_code else type(value)).__module__
        if str(module).partition(".")[0] not in _VERSIONED:
            raise pickle.PicklingError(f"{value!r} is not the library's.")
        if isinstance(value, jax.Device):
            return tuple, (_machine(value),)
        if dataclasses.is_dataclass(value) and not is_code:
            # By its fields alone, as `__dict__` also holds whichever cached properties have been read.
            return type(value), tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        return NotImplemented


def name_of(call: Any, device: Any) -> str | None:
    """For a description of a call, in this process on this device; None if the program must not be kept."""
    flags = sorted(item for item in os.environ.items() if item[0].startswith(_FLAGS))
    versions = sys.version, jax.__version__, jaxlib.__version__, np.__version__
    describer = _Describer(text := io.BytesIO())
    describer.fast = True  # No memo, which would tell one object from two equal ones.
    try:
        describer.dump((IMPORTED_SOURCE, versions, flags, device, call))
    except Exception:  # A user's objects can fail to pickle in any way.
        return None
    return None if IMPORTED_SOURCE is None else hashlib.sha256(text.getvalue()).hexdigest()
