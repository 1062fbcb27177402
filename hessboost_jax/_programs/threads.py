"""Work on the host's cores. NumPy and JAX both let go of Python's lock while they compute or copy."""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax

from pallas_kernels.runtime import cores

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 16
"""Beyond this, the threads mostly wait for that lock."""
_CELLS_PER_THREAD = 1 << 17


def threads_for(cells: int) -> int:
    """The threads that a few passes over so many values repay."""
    return cores.up_to(min(cells // _CELLS_PER_THREAD, _MOST_THREADS))


def in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, which works on only a few more items than `threads` at a time, so that their memory stays bounded.

    The threads get the caller's default device, but not its trace or its mesh.
    """
    # A pool takes no work once the main thread has ended.
    if threads < 2 or not threading.main_thread().is_alive():
        yield from map(function, items)
        return
    device = jax.config.jax_default_device  # type: ignore[attr-defined]

    def call(item: T) -> R:
        with jax.default_device(device):
            return function(item)

    pending: collections.deque[Future[R]] = collections.deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(call, item))
            if len(pending) > threads + threads // 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
