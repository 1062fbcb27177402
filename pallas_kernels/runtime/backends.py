"""Which implementation of each operation runs."""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax

from pallas_kernels.runtime import cpu_loops, lowerings, metal
from pallas_kernels.runtime.dispatch import Target

if TYPE_CHECKING:
    from pallas_kernels.runtime.simt import Launcher

BACKENDS = ("auto", "triton", "mosaic", "xla", "portable")
_OPERATIONS = ("histogram", "split_search", "routing", "leaf_sums")


class Backend(NamedTuple):
    """One implementation of every operation. Each operation's package documents its signature.

    Attributes:
        launch: What runs the kernels; None for XLA.
    """

    name: str
    launch: "Launcher | None"
    accumulate: Callable[..., Any]
    search: Callable[..., Any]
    start: Callable[..., Any]
    route: Callable[..., Any]
    locate: Callable[..., Any]
    leaf_sums: Callable[..., Any]

    @property
    def parallel(self) -> bool:
        """Whether many nodes, and many members, cost little more in one call than one does."""
        return self.launch is not None

    def adapt(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of arrays that uses these operations, as this backend runs it."""
        return metal.restricted(function) if self.name == "portable" else function


def with_kernels(name: str, launch: "Launcher") -> Backend:
    """The kernels, run by `launch`."""
    histogram, search, routing, leaf_sums = (importlib.import_module(f"pallas_kernels.{op}.cuda") for op in _OPERATIONS)
    return Backend(
        name=name,
        launch=launch,
        accumulate=functools.partial(histogram.accumulate, launch),
        search=functools.partial(search.search, launch),
        start=routing.start,
        route=functools.partial(routing.route, launch),
        locate=routing.locate,
        leaf_sums=functools.partial(leaf_sums.leaf_sums, launch),
    )


def load(name: str, platform: str) -> Backend:
    """The named backend. Raises `lowerings.Unavailable` if it has kernels that cannot run."""
    if name in lowerings.LOWERINGS:
        return with_kernels(name, lowerings.launcher(name))
    histogram, search, routing, leaf_sums = (importlib.import_module(f"pallas_kernels.{op}.xla") for op in _OPERATIONS)
    chunks = {"on_cpu": platform == "cpu" and name == "xla"}
    return Backend(
        name=name,
        launch=None,
        accumulate=functools.partial(histogram.accumulate, **chunks),
        search=functools.partial(search.search, **chunks),
        start=functools.partial(routing.start, **chunks),
        route=functools.partial(routing.route, **chunks),
        locate=functools.partial(routing.locate, **chunks),
        leaf_sums=functools.partial(leaf_sums.leaf_sums, **chunks),
    )


def _warn_of_xla(cause: str) -> None:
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
    elif not cpu_loops.is_supported():
        _warn_of_xla(f"The CPU's fast loops do not run on JAX {jax.__version__}. Install '{cpu_loops.REQUIREMENT}'.")
    return load("xla", target.platform)


def choose(name: str, target: Target) -> Backend:
    """The backend for `name` on this target. A named one runs or raises."""
    if name == "auto":
        return _fastest(target)
    if name in lowerings.LOWERINGS and target.platform != "cuda":
        raise ValueError(
            f"backend={name!r} needs a CUDA device, but this call runs on platform {target.platform!r}. "
            "Use backend='auto' or 'xla'."
        )
    try:
        return load(name, target.platform)
    except lowerings.Unavailable as error:
        raise ValueError(f"backend={name!r} cannot run its kernels: {error}. Use backend='auto' or 'xla'.") from error
