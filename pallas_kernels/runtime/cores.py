"""How many threads the library's own work may take."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

VARIABLE = "HESSBOOST_JAX_THREADS"

_limits: list[int] = []
_listeners: list[Callable[[int], None]] = []
_changing = threading.Lock()


def of_machine() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def allowed() -> int:
    """Those of the machine, or fewer by the environment variable or by `at_most`."""
    text = os.environ.get(VARIABLE, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ValueError(f"{VARIABLE} must be a whole number from 1 up; got {text!r}.")
    return min([of_machine(), *_limits, *([int(text)] if text else [])])


def up_to(wanted: int) -> int:
    """As many of `wanted` threads as are allowed, and at least one. A small call is spared asking the system."""
    return min(wanted, allowed()) if wanted > 1 else 1


def follow(listener: Callable[[int], None]) -> None:
    """Calls `listener(allowed())` now, and whenever `at_most` begins or ends."""
    _change(lambda: _listeners.append(listener))


def _change(edit: Callable[[], None]) -> None:
    with _changing:
        edit()
        for listener in _listeners:
            listener(allowed())


@contextlib.contextmanager
def at_most(threads: int) -> Iterator[None]:
    """A limit on the whole process, as XLA runs a call on threads of its own. Of several, the lowest holds."""
    try:
        _change(lambda: _limits.append(threads))
        yield
    finally:
        _change(lambda: _limits.remove(threads))
