"""A small kernel that shows whether a launcher works with this JAX, assembler, driver and card."""

import concurrent.futures
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, use_abstract_mesh

from pallas_kernels.runtime.simt import Launcher, teamwork, thread
from pallas_kernels.runtime.simt.thread import Memory

_THREADS = 1024
_BLOCKS = 2


def count_odd_threads(launch: Launcher, totals: Array) -> Array:
    """Takes the largest block and all of the shared memory, with a barrier, warp instructions and atomics."""
    cells = launch.shared_bytes // 4 - thread.WARP

    def probe(totals: Memory) -> None:
        lane, table = thread.number(), thread.shared(cells)
        table[cells - 1 - lane] = lane & 1
        before, _ = teamwork.count_before(lane & 1 == 1, _THREADS)
        totals.add(lane, before + table[cells - 1 - (lane ^ 1)])

    return launch(probe, (_BLOCKS,), _THREADS, updates=[totals])[0]


def run(lowered: Any, card: jax.Device) -> None:
    """Compiles the probe and runs it on `card`. Raises unless the result is right."""
    lane = np.arange(_THREADS, dtype=np.int32)
    found = lowered.compile()(jax.device_put(lane, card))
    if not np.array_equal(jax.device_get(found), lane + _BLOCKS * (lane // 2 + 1 - lane % 2)):
        raise RuntimeError("a test kernel gave a wrong result")


def check(launch: Launcher, card: jax.Device | None, abstract_device: Any, default_device: Any) -> None:
    """Raises unless the probe lowers for CUDA and, if there is a card, runs on it.

    Args:
        launch: What is tried.
        card: None when lowering ahead of time.
        abstract_device: The caller's, or None. Pallas reads the card's kind from it, or else from `default_device`.
        default_device: The caller's, or None.
    """

    def attempt() -> None:
        totals = jax.device_put(np.zeros(_THREADS, np.int32), card if isinstance(card, jax.Device) else None)
        mesh = AbstractMesh((), (), abstract_device=abstract_device)
        with jax.disable_jit(False), jax.default_device(default_device), use_abstract_mesh(mesh):
            traced = jax.jit(count_odd_threads, static_argnums=0).trace(launch, totals)
            lowered = traced.lower(lowering_platforms=("cuda",))
            if card is not None:
                run(lowered, card)

    # The caller is in the middle of lowering, perhaps under a mesh. JAX keeps such state by thread.
    with concurrent.futures.ThreadPoolExecutor(1) as fresh:
        fresh.submit(attempt).result()
