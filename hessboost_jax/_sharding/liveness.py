"""Ends a `jax.distributed` job when one of its processes fails.

JAX holds a process that exits at a barrier until all the others exit too, while they wait for it in a collective. So
the processes leave notes in the job's key-value store, which needs no collective: how many exchanges on the host each
has entered and, at exit, the error that ended it.
"""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

from jax._src.distributed import global_state  # JAX has no public name for the store.

GRACE_SECONDS = 20.0
"""How long a process may keep running, to save its work, once it has seen that another has failed."""
_POLL_SECONDS = 0.5
_MARGIN_SECONDS = 5.0
"""A failed process outlasts the others' grace by this much: the store is in process 0, and goes with it."""
_ENTERED, _ENDED = "hessboost_jax/entered/", "hessboost_jax/ended/"


class Liveness:
    """This process's notes, and its watch on the others'. `send_error` enters an exchange with an error's message."""

    def __init__(self, send_error: Callable[[str], object]) -> None:
        self._send_error, self._exchanges, self._leaving = send_error, 0, threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="hessboost_jax liveness", daemon=True)

    def enter_exchange(self) -> None:
        """Notes that this process is about to wait for all the others."""
        self._exchanges += 1
        if global_state.client is not None:
            _post(_ENTERED, self._exchanges)
            if self._watcher.ident is None:
                self._watcher.start()

    def leave(self) -> None:
        """At exit, tells the others. After an error, it stays only for as long as they need to hear of it."""
        self._leaving.set()
        if self._watcher.is_alive():
            self._watcher.join(_MARGIN_SECONDS)
        if global_state.client is None or global_state.num_processes == 1:
            return
        error = _uncaught_error()
        _post(_ENDED, {"error": error, "exchanges": self._exchanges})
        if error is None:
            return
        deadline = time.monotonic() + GRACE_SECONDS + _MARGIN_SECONDS
        while len(ended := _read(_ENDED)) < global_state.num_processes:
            if time.monotonic() > deadline:
                if self._exchanges:
                    _exit()
                return  # The job has not used this library together, and perhaps never will: it is left to JAX.
            # The exchange is entered only once it is sure to complete. Any other collective would mistake its bytes.
            waiting = {rank for rank, count in _read(_ENTERED).items() if count > self._exchanges}
            failed = {rank for rank, note in ended.items() if note["error"] is not None}
            if len(waiting | failed) == global_state.num_processes:
                self._exchanges += 1
                self._send_error(error)
            time.sleep(_POLL_SECONDS)

    def _watch(self) -> None:
        """Ends this process if another has gone for good. No exception can reach a thread that is in a collective."""
        while not self._leaving.wait(_POLL_SECONDS):
            try:
                ended = _read(_ENDED)
            except (AttributeError, RuntimeError):  # The job has been shut down.
                return
            causes = [
                f"Process {rank} failed: {note['error']}" for rank, note in ended.items() if note["error"] is not None
            ] or [
                f"Process {rank} has exited, but this one waits for it. All must make the same calls."
                for rank, note in ended.items()
                if note["exchanges"] < self._exchanges
            ]
            if causes:
                notice = f"hessboost_jax ends process {global_state.process_id} within {GRACE_SECONDS:g} seconds."
                print(notice, *causes, file=sys.stderr, flush=True)
                if not self._leaving.wait(GRACE_SECONDS):
                    _exit()


def _post(folder: str, value: Any) -> None:
    client: Any = global_state.client
    client.key_value_set(f"{folder}{global_state.process_id}", json.dumps(value), allow_overwrite=True)


def _read(folder: str) -> dict[int, Any]:
    """The notes in `folder`, by process."""
    client: Any = global_state.client
    return {int(key.rpartition("/")[2]): json.loads(value) for key, value in client.key_value_dir_get(folder)}


def _uncaught_error() -> str | None:
    """The exception that is ending this process. Prompts and test runners also record those that they have caught."""
    error, trace = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    if error is None or trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return f"{type(error).__name__}: {error}"


def _exit() -> NoReturn:
    """Leaves without JAX's barrier."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)
