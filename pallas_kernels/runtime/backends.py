"""Which implementation of each operation runs."""

import functools
import importlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from pallas_kernels import native
from pallas_kernels.runtime import lowerings, metal
from pallas_kernels.runtime.dispatch import Target

if TYPE_CHECKING:
    from pallas_kernels.runtime.simt import Launcher

BACKENDS = ("auto", "triton", "mosaic", "cpu", "xla", "portable")
ON_SLOW_PATH = threading.Event()
"""Set once `auto` has had to settle for less than the fastest route in this process."""
_OPERATIONS = {
    "frontier": ("make_children", "rank_and_select"),
    "histogram": ("accumulate", "store"),
    "split_search": ("search",),
    "feature_search": ("search_features",),
    "level_search": ("search_level", "search_level_features"),
    "best_feature": ("best_feature",),
    "split_values": ("split_values",),
    "routing": ("start", "route", "locate"),
    "leaf_sums": ("leaf_sums",),
    "forest": ("add_rounds", "leaf_indices"),
}
"""Each package's functions. It has them all in `xla.py` and in `cuda.py`."""
_OVER_ROWS = ("histogram", "split_search", "level_search", "routing", "leaf_sums", "forest")
"""The packages with a `cpu.py`. The others do so little that XLA serves the CPU."""


class Backend(NamedTuple):
    """One implementation of every operation. Each operation's package documents its signature.

    Attributes:
        launch: What runs the CUDA kernels; None for the other backends.
    """

    name: str
    launch: "Launcher | None"
    make_children: Callable[..., Any]
    accumulate: Callable[..., Any]
    store: Callable[..., Any]
    search: Callable[..., Any]
    search_features: Callable[..., Any]
    search_level: Callable[..., Any]
    search_level_features: Callable[..., Any]
    best_feature: Callable[..., Any]
    split_values: Callable[..., Any]
    rank_and_select: Callable[..., Any]
    start: Callable[..., Any]
    route: Callable[..., Any]
    locate: Callable[..., Any]
    leaf_sums: Callable[..., Any]
    add_rounds: Callable[..., Any]
    leaf_indices: Callable[..., Any]

    @property
    def parallel(self) -> bool:
        """Whether many nodes, and many members, cost little more in one call than one does."""
        return self.launch is not None

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of arrays that uses these operations, as this backend runs it."""
        return metal.restricted(function) if self.name == "portable" else function


def _functions(module: str, packages: Iterable[str] = _OPERATIONS) -> Iterator[tuple[str, Callable[..., Any]]]:
    for package in packages:
        implementation = importlib.import_module(f"pallas_kernels.{package}.{module}")
        yield from ((name, getattr(implementation, name)) for name in _OPERATIONS[package])


def with_kernels(name: str, launch: "Launcher") -> Backend:
    """The kernels, run by `launch`, which each function takes first."""
    return Backend(name, launch, **{key: functools.partial(each, launch) for key, each in _functions("cuda")})


def load(name: str, platform: str) -> Backend:
    """The named backend. Raises `lowerings.Unavailable` if it has kernels that cannot run."""
    if name in lowerings.LOWERINGS:
        return with_kernels(name, lowerings.launcher(name))
    functions = dict(_functions("xla"))
    if name == "cpu":
        native.library()
        return Backend(name, None, **functions | dict(_functions("cpu", _OVER_ROWS)))
    # These loop over rows, in shorter steps on the CPU.
    for key in ("accumulate", "route", "add_rounds", "leaf_indices"):
        functions[key] = functools.partial(functions[key], on_cpu=platform == "cpu" and name == "xla")
    return Backend(name, None, **functions)


def _warn_of_xla(cause: str) -> None:
    ON_SLOW_PATH.set()
    warnings.warn(f"hessboost_jax is on a slow path. {cause} backend='xla' takes this path in silence.", stacklevel=1)


def _fastest(target: Target) -> Backend:
    """What `auto` stands for. It never raises, and it warns if another JAX or device would be much faster."""
    if target.platform in metal.METAL_PLATFORMS:
        return load("portable", target.platform)
    if target.exporting:
        return load("xla", target.platform)
    if target.platform == "cuda":
        causes = []
        for name in lowerings.LOWERINGS:
            try:
                return load(name, target.platform)
            except lowerings.Unavailable as error:
                causes.append(str(error))
        _warn_of_xla(f"The GPU kernels cannot run: {'; '.join(dict.fromkeys(causes))}. {lowerings.remedy()}")
    elif target.platform != "cpu":
        _warn_of_xla("This device has no kernels. An NVIDIA card, or the CPU, is likely to be faster.")
    elif target.calls_cpp:
        try:
            return load("cpu", target.platform)
        except lowerings.Unavailable as error:
            _warn_of_xla(f"The CPU backend cannot run: {error}.")
    return load("xla", target.platform)


def choose(name: str, target: Target) -> Backend:
    """The backend for `name` on this target. A named one runs or raises."""
    if name == "auto":
        return _fastest(target)
    platform, device = ("cpu", "the CPU") if name == "cpu" else ("cuda", "a CUDA device")
    if name in (*lowerings.LOWERINGS, "cpu") and target.platform != platform:
        raise ValueError(
            f"backend={name!r} needs {device}, but this call runs on platform {target.platform!r}. "
            "Use backend='auto' or 'xla'."
        )
    if name == "cpu" and target.exporting:
        raise ValueError("backend='cpu' cannot be exported, as an export holds no C++. Use backend='auto' or 'xla'.")
    try:
        return load(name, target.platform)
    except lowerings.Unavailable as error:
        raise ValueError(f"backend={name!r} cannot run its kernels: {error}. Use backend='auto' or 'xla'.") from error
