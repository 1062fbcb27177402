"""Clocks, the memory sampler, and what they give."""

import dataclasses
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

T = TypeVar("T")
_SAMPLE_EVERY_S = 0.0005


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measurement:
    """One library on one workload.

    Attributes:
        train_s: All rounds of all members, without `setup_s`.
        setup_s: Our trace, lowering and compile; a peer's making of its boosters, with their first round.
        binning_s: A second call, from features that are already where the library trains.
        first_binning_s: Our first call, which compiles.
    """

    train_s: float
    setup_s: float
    binning_s: float
    first_binning_s: float | None = None
    peak_bytes: int | None
    score: float


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def timed(call: Callable[[], T]) -> tuple[T, float]:
    """The result and the seconds of a call that waits for its own work."""
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def peak_rise(call: Callable[[], object]) -> int:
    """The most bytes by which the GPU's used memory is seen to rise during a call."""
    import cupy

    def free() -> int:
        return cupy.cuda.runtime.memGetInfo()[0]

    def least_free() -> int:
        least = free()
        while not done.wait(_SAMPLE_EVERY_S):
            least = min(least, free())
        return least

    cupy.get_default_memory_pool().free_all_blocks()
    done, before = threading.Event(), free()
    with ThreadPoolExecutor(1) as pool:
        sampler = pool.submit(least_free)
        try:
            call()
        finally:
            done.set()
    return max(0, before - sampler.result())
