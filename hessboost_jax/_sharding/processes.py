"""What the processes of a `jax.distributed` job tell each other on the host. All must make the same calls in order."""

import atexit
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import io
import json
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._settings import functions
from hessboost_jax._sharding.liveness import Liveness

_LEAST_BYTES = 1 << 10
_SHOWN = 200
_DIFFERENCES_NAMED = 6
_FAILED = b"\0failed\0"
"""Begins the message of a process that is ending on an error. No JSON and no file of NumPy begins so."""


def gather_bytes(message: bytes) -> list[bytes]:
    """Each process's message. It raises if one of them has failed since the last exchange."""
    _liveness.enter_exchange()
    # JAX keeps its traces and its mesh context by thread, so a new one can compute while this one is tracing.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        messages = pool.submit(_all_gather, message).result()
    for rank, each in enumerate(messages):
        if each.startswith(_FAILED):
            raise ValueError(f"Process {rank} failed: {each.removeprefix(_FAILED).decode()}")
    return messages


def _all_gather(message: bytes) -> list[bytes]:
    """Lengths are rounded up to a power of two, so that few programs are compiled."""
    from jax.experimental.multihost_utils import process_allgather

    def gather(message: bytes, size: int) -> list[bytes]:
        return [row.tobytes() for row in process_allgather(np.frombuffer(message.ljust(size), np.uint8))]

    heads = gather((len(message).to_bytes(8, "little") + message[:_LEAST_BYTES])[:_LEAST_BYTES], _LEAST_BYTES)
    sizes = [int.from_bytes(head[:8], "little") for head in heads]
    whole = max(sizes) <= _LEAST_BYTES - 8
    bodies = [head[8:] for head in heads] if whole else gather(message, 1 << (max(sizes) - 1).bit_length())
    return [body[:size] for body, size in zip(bodies, sizes, strict=True)]


_liveness = Liveness(lambda error: _all_gather(_FAILED + error.encode(errors="replace")))
# Handlers run last to first, so this one comes before JAX's, which waits for the other processes. It is registered on
# import because a process can fail before its first exchange. Outside a distributed job it does nothing.
atexit.register(_liveness.leave)


@dataclasses.dataclass(frozen=True)
class ProcessGroup:
    """All processes of the job; or, unless `joint`, this one alone. `call` is the public function that is running."""

    call: str
    joint: bool

    @property
    def rank(self) -> int:
        return jax.process_index() if self.joint else 0

    def _exchange(self, **message: Any) -> list[dict[str, Any]]:
        text = json.dumps({"call": self.call, **message})
        return [json.loads(each) for each in (gather_bytes(text.encode()) if self.joint else [text.encode()])]

    def gather(self, value: Any) -> list[Any]:
        """Each process's `value`, as JSON gives it back."""
        messages = self._exchange(value=value)
        for rank, message in enumerate(messages):
            if "error" in message:
                raise ValueError(f"Process {rank} failed in {message['call']}: {message['error']}")
        if len({message["call"] for message in messages}) > 1:
            calls = ", ".join(f"process {rank} is in {message['call']}" for rank, message in enumerate(messages))
            raise ValueError(f"All processes must make the same calls in the same order, but {calls}.")
        return [message["value"] for message in messages]

    def gather_arrays(self, **arrays: Any) -> list[dict[str, np.ndarray]]:
        """Each process's arrays of numbers, strings or times. They may differ in shape and type."""
        if not self.joint:
            return [arrays]
        np.savez(file := io.BytesIO(), **arrays)
        return [dict(np.load(io.BytesIO(body), allow_pickle=False)) for body in gather_bytes(file.getvalue())]

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """An error in this block is raised in every process, where it would leave the others waiting."""
        if not self.joint:
            yield
            return
        try:
            yield
        except Exception as error:
            self._exchange(error=f"{type(error).__name__}: {error}")
            raise
        self.gather(None)

    def agree(self, **settings: Any) -> None:
        """Raises in every process unless all have the same settings. Of traced ones, only shapes are compared."""
        if not self.joint:
            return
        first, *others = self.gather({path: text for item in settings.items() for path, text in _describe(*item)})
        for rank, other in enumerate(others, 1):
            differences = [
                f"{name} is {first.get(name, 'absent')} in process 0 and {other.get(name, 'absent')} in process {rank}"
                for name in first | other
                if first.get(name) != other.get(name)
            ]
            if differences:
                shown = "; ".join(differences[:_DIFFERENCES_NAMED])
                raise ValueError(f"All processes must give {self.call} the same settings and columns, but {shown}.")


def digest(*parts: Any) -> str:
    """A short hash of strings and host arrays."""
    state = hashlib.sha256()
    for part in parts:
        state.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).tobytes())
    return state.hexdigest()[:12]


def _describe(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """The parts of a setting by name, in words that do not depend on the process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _describe(f"{path}.{field.name}", getattr(value, field.name))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _describe(f"{path}[{key!r}]", item)
    elif isinstance(value, list | tuple) and not all(isinstance(item, str | int | float) for item in value):
        for index, item in enumerate(value):
            yield from _describe(f"{path}[{index}]", item)
    else:
        text = _words(value)
        yield path, text if len(text) <= _SHOWN else f"{text[:_SHOWN]}... (hash {digest(text)})"


def _words(value: Any) -> str:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        form = f"{value.dtype}{list(value.shape)}"
        if not is_local(value):
            return form
        host = np.asarray(value)
        return (
            repr(host.item())
            if host.ndim == 0
            else f"{form} with hash {digest(repr(host.tolist()) if host.dtype == object else host)}"
        )
    if value is None or isinstance(value, str | bytes | int | float | list | tuple):
        return repr(value)
    settings = sorted(functions.settings_of(value).items())
    arguments = ", ".join(f"{name}={_words(item)}" for name, item in settings)
    return functions.name_of(value) + (f"({arguments})" if settings else "")


def is_local(*trees: Any) -> bool:
    """Whether this process can read every array whole."""
    arrays = (x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array))
    return not is_traced(trees) and all(x.is_fully_addressable or x.is_fully_replicated for x in arrays)


def processes_on(call: str, mesh: Any) -> ProcessGroup:
    """The processes that run a call on this mesh."""
    return ProcessGroup(call, mesh.is_multi_process)
