"""`jax.jit` for the library's entry points, with executables that it holds itself.

JAX holds thousands of executables, and on the CPU each has hundreds of memory maps, of which Linux allows 65,530. Its
persistent cache is a global setting, and is reached only after tracing, which takes as long as compiling.
"""

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.extend.backend
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled

from hessboost_jax._numerics.pytrees import has_mesh
from hessboost_jax._programs import kept, naming, store
from hessboost_jax._programs.scalars import resident

R = TypeVar("R")

LARGE = 12
"""`most` for a program that grows trees."""


def is_tracing() -> bool:
    """Whether a transformation is under way, even if the arrays at hand are none of its tracers."""
    find_trace = getattr(jax.extend.core, "find_top_trace", None) or jax.core.find_top_trace  # type: ignore[attr-defined]
    return type(find_trace(())).__name__ != "EvalTrace"


def is_top_level() -> bool:
    """Whether a call runs at once, and on no mesh: as it would in any other thread."""
    return not is_tracing() and not has_mesh()


def to_device(array: Any) -> jax.Array:
    """`jnp.asarray`, without its program for each shape. It copies, as the CPU would share the memory."""
    return jax.device_put(array.copy()) if isinstance(array, np.ndarray) and is_top_level() else jnp.asarray(array)


def _holds_executables() -> bool:
    config: Any = jax.config
    debugging = config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs
    return jax.__version_info__ >= (0, 10) and not debugging and is_top_level()


def on_one_device(leaf: Any) -> bool:
    """Whether an array is on the host or on one device, without a mesh."""
    if isinstance(leaf, jax.core.Tracer):
        return False
    if not isinstance(leaf, jax.Array):
        return True
    return not isinstance(leaf.sharding, NamedSharding) and len(leaf.sharding.device_set) == 1


def committed_device(leaves: Sequence[Any]) -> Any:
    """The device that some of these arrays are pinned to, or None."""
    return next((leaf.device for leaf in leaves if isinstance(leaf, jax.Array) and leaf.committed), None)


class _Call(NamedTuple):
    """All that tells one executable of a function from another."""

    static: tuple[Any, ...]
    structure: Any
    types: tuple[tuple[Any, ...], ...]
    device: Any
    options: tuple[Any, ...]


class _Executable(NamedTuple):
    """`results` has a `jax.ShapeDtypeStruct` for each array, and is known before `compiled` is."""

    compiled: Future[Compiled]
    results: Any


class Program(Generic[R]):
    """A jitted function of positional arguments. Under a transformation or on a mesh, it is just `jitted`."""

    def __init__(self, function: Callable[..., R], static: Sequence[int], donate: Sequence[int], most: int) -> None:
        functools.update_wrapper(self, function)
        self.jitted = jax.jit(function, static_argnums=static, donate_argnums=donate)
        self._function = function
        self._static, self._donate, self._most = static, donate, most
        self._held: collections.OrderedDict[_Call, _Executable] = collections.OrderedDict()
        # Two locks, so that a thread which compiles does not hold up those whose executables are ready.
        self._holding, self._building = threading.Lock(), threading.RLock()
        if jax.__version_info__ >= (0, 10):
            jax.extend.backend.register_backend_cache(self, function.__name__)

    def __call__(self, *args: Any) -> R:
        leaves, call = self._describe(args)
        if call is None:
            return self.jitted(*args)
        return self._executable(call, leaves, background=False).compiled.result()(*resident(leaves))

    def start(self, *args: Any) -> R:
        """Traces now, and compiles in another thread. Any array may be a `jax.ShapeDtypeStruct`, as the results are."""
        leaves, call = self._describe(args)
        if call is None:
            return self.jitted.eval_shape(*args)
        return self._executable(call, leaves, background=True).results

    def cache_clear(self) -> None:
        """Drops the executables. `jax.clear_caches` calls it."""
        self._held.clear()

    def _describe(self, args: tuple[Any, ...]) -> tuple[list[Any], _Call | None]:
        if not _holds_executables():
            return [], None
        leaves, structure = jax.tree.flatten([None if i in self._static else arg for i, arg in enumerate(args)])
        if not all(map(on_one_device, leaves)):
            return leaves, None
        types = tuple((each.shape, each.dtype, each.weak_type) for each in map(_type_of, leaves))
        static = tuple(args[i] for i in self._static)
        return leaves, _Call(static, structure, types, committed_device(leaves), naming.options())

    def _executable(self, call: _Call, leaves: list[Any], background: bool) -> _Executable:
        if found := self._find(call):
            return found
        with self._building:
            found = self._find(call) or self._build(call, leaves, background)
            with self._holding:
                self._held[call] = found
                if len(self._held) > self._most:
                    self._held.popitem(last=False)
        return found

    def _find(self, call: _Call) -> _Executable | None:
        """One that failed to compile is forgotten, as the cause may have been a lack of memory."""
        with self._holding:
            found = self._held.pop(call, None)
            if found is None or (found.compiled.done() and found.compiled.exception()):
                return None
            return self._held.setdefault(call, found)

    def _build(self, call: _Call, leaves: list[Any], background: bool) -> _Executable:
        device, compiled = call.device or _default_device(), Future[Compiled]()
        name = naming.name_of((self._function.__module__, self._function.__name__, call), device)
        folder = store.folder() if name else None
        if folder and name and (loaded := kept.load(folder, name, device)):
            compiled.set_result(loaded)
            return _Executable(compiled, _shapes(loaded.out_info))
        lowered = self._flat(call, name if folder else None).lower(*leaves)

        def finish() -> None:
            try:
                compiled.set_result(
                    kept.compile_and_keep(lowered, folder, name) if folder and name else lowered.compile()
                )
            except Exception as error:
                compiled.set_exception(error)

        # Python starts no thread once the main one has ended.
        if background and threading.main_thread().is_alive():
            threading.Thread(target=finish, name="hessboost_jax compiler").start()
        else:
            finish()
        return _Executable(compiled, _shapes(lowered.out_info))

    def _flat(self, call: _Call, name: str | None) -> Any:
        """The function of the leaves alone. JAX's caches hold on to a function weakly, so they let go of this one."""

        def flat(*leaves: Any) -> R:
            args = call.structure.unflatten(leaves)
            for place, value in zip(self._static, call.static, strict=True):
                args[place] = value
            return self._function(*args)

        # With the digest in its name, a program that is new to our folder is new to JAX's cache too, and can be kept.
        flat.__name__ = self._function.__name__ + (f"_{name[:8]}" if name else "")
        places = call.structure.unflatten(range(call.structure.num_leaves))
        return jax.jit(flat, donate_argnums=jax.tree.leaves([places[i] for i in self._donate]))


def _type_of(leaf: Any) -> Any:
    """`jax.typeof` also works out a sharding, which is slow beside a one-row prediction."""
    return leaf.aval if hasattr(leaf, "aval") else jax.typeof(leaf)


def _default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _shapes(results: Any) -> Any:
    return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, weak_type=each.weak_type), results)


def program(
    *, static: Sequence[int] = (), donate: Sequence[int] = (), most: int = 24
) -> Callable[[Callable[..., R]], Program[R]]:
    """Makes a function a `Program` that holds its `most` recently used executables. Arguments are named by position."""
    return lambda function: Program(function, static, donate, most)
