"""Which implementation of each operation runs."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from pallas_kernels.dispatch import Target

BACKENDS = ("auto", "triton", "xla")


class Backend(NamedTuple):
    """One implementation of every operation. Each operation's package documents its signature.

    Attributes:
        parallel: Whether many nodes, and many members, cost little more in one call than one does.
    """

    name: str
    parallel: bool
    accumulate: Callable[..., Any]
    search: Callable[..., Any]
    start: Callable[..., Any]
    route: Callable[..., Any]
    locate: Callable[..., Any]
    leaf_sums: Callable[..., Any]


def load(name: str, platform: str) -> Backend:
    """The named backend. Pallas is imported only here."""
    histogram, search, routing, leaf_sums = (
        importlib.import_module(f"pallas_kernels.{operation}.{name}")
        for operation in ("histogram", "split_search", "routing", "leaf_sums")
    )
    chunks = {"on_cpu": platform == "cpu"} if name == "xla" else {}
    return Backend(
        name=name,
        parallel=name != "xla",
        accumulate=functools.partial(histogram.accumulate, **chunks),
        search=search.search,
        start=routing.start,
        route=functools.partial(routing.route, **chunks),
        locate=routing.locate,
        leaf_sums=leaf_sums.leaf_sums,
    )


def _triton_obstacle() -> str | None:
    """Why the Triton kernels cannot run on this machine's CUDA devices, if they cannot."""
    if jax.__version_info__ < (0, 10):
        return f"they need JAX 0.10 or newer, and this is {jax.__version__}"
    try:
        importlib.import_module("pallas_kernels.ptx")
    except (ImportError, AttributeError) as error:
        return f"JAX {jax.__version__} lacks the Pallas Triton lowering that they use ({error})"
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return None  # Lowering ahead of time, for another machine.
    for device in devices:
        if int(device.compute_capability.split(".")[0]) < 8:
            return f"they need an Ampere card or newer, and this is a {device.device_kind}"
    return None


def choose(name: str, target: Target) -> Backend:
    """The backend for `name` on this target. A named one runs or raises."""
    if name == "xla" or (name == "auto" and (target.platform != "cuda" or target.exporting)):
        return load("xla", target.platform)
    if target.platform != "cuda":
        raise ValueError(
            f"backend={name!r} needs a CUDA device, but this call runs on platform {target.platform!r}. "
            "Use backend='auto' or 'xla'."
        )
    if (obstacle := _triton_obstacle()) is None:
        return load("triton", target.platform)
    if name != "auto":
        raise ValueError(f"backend='triton' cannot run its kernels: {obstacle}. Use backend='auto' or 'xla'.")
    warnings.warn(f"Using XLA, which is much slower than the Triton kernels: {obstacle}.", stacklevel=1)
    return load("xla", target.platform)
