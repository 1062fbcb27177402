"""Sends rows through a function in blocks: to bound the device's memory, and to use all of a CPU's cores."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data.inputs import prepare
from hessboost_jax._data.unseen import check_levels
from hessboost_jax._model.model import Model
from hessboost_jax._numerics.pytrees import is_traced

_BLOCK_CELLS = 1 << 24
_PIECE_BYTES = 1 << 22
_WALKS_PER_CORE = 1 << 22
"""Rows times trees that repay a thread, and compiling the slices."""


def in_blocks(
    model: Model, function: Callable[[Any, Any], Array], x: Any, offset: Any = None, others: Any = None, axis: int = 0
) -> Array:
    """`function(prepared rows, their offset)` of checked features, whose results have their rows on `axis`.

    Host rows go in blocks of one shape, unless the model, `offset` or `others` are traced. One block is copied while
    the last is walked, and the device holds no more. On the CPU, a long walk has a block under way on each core.
    """
    check_levels(model.schema, model.levels, x)
    whole = is_traced(model, x, offset, others) or x.ndim < 2 or not math.prod(x.shape)
    cores = 1 if whole else _cores(model, x, offset)
    if whole or (cores == 1 and isinstance(x, jax.Array)):
        return function(prepare(model.schema, x), offset)
    size = -(-len(x) // (cores * -(-math.prod(x.shape) // _BLOCK_CELLS)))
    # The last block overlaps the one before, so that all have one shape and compile once.
    starts = [min(wanted, len(x) - size) for wanted in range(0, len(x), size)]

    def block(first: int) -> tuple[Any, Any]:
        own = offset if offset is None or len(offset) == 1 else offset[first : first + size]
        return prepare(model.schema, x[first : first + size]), own

    blocks = map(block, starts)
    parts = _sequentially(function, blocks) if cores == 1 else _in_threads(function, blocks, cores)
    if len(parts) == 1:
        return parts[0]
    last = lax.slice_in_dim(parts[-1], len(parts) * size - len(x), size, axis=axis)
    return jnp.concatenate([*parts[:-1], last], axis)


def _cores(model: Model, x: Any, offset: Any) -> int:
    """The threads to use. They would see neither the caller's trace nor its default device, so there must be none."""
    wanted = math.prod(x.shape[:-1]) * model.trees.depth.size // _WALKS_PER_CORE
    # A pool takes no work once the main thread has ended.
    if wanted < 2 or jax.default_backend() != "cpu" or not threading.main_thread().is_alive():
        return 1
    if is_traced(probe := jax.device_put(np.int32(0))):
        return 1
    arrays = (array for array in (probe, model.leaves, x, offset) if isinstance(array, jax.Array))
    if any(array.sharding != jax.sharding.SingleDeviceSharding(jax.local_devices()[0]) for array in arrays):
        return 1
    return min(wanted, len(x), _free_cores())


def _free_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _sequentially(function: Callable[[Any, Any], Array], blocks: Iterator[tuple[Any, Any]]) -> list[Array]:
    parts: list[Array] = []
    for x, offset in blocks:
        parts.append(function(_send(x), offset))
        # Waiting for the block before keeps two on the device: one is walked while the next is copied.
        jax.block_until_ready(parts[-2:-1])
    return parts


def _in_threads(function: Callable[[Any, Any], Array], blocks: Iterator[tuple[Any, Any]], cores: int) -> list[Array]:
    """XLA runs a native loop on one core, and the calls of one thread one after another."""
    parts: list[Future[Array]] = []
    with ThreadPoolExecutor(cores) as pool:
        for block in blocks:
            parts.append(pool.submit(lambda *own: function(*own).block_until_ready(), *block))
            if len(parts) > cores:
                parts[-1 - cores].result()
    return [part.result() for part in parts]


def _send(x: np.ndarray) -> Any:
    """Host rows on their way to an accelerator. JAX copies several arrays at once, but each with one thread."""
    pieces = min(x.nbytes // _PIECE_BYTES, len(x))
    if pieces < 2 or jax.default_backend() == "cpu":
        return x
    return jnp.concatenate(jax.device_put(np.array_split(x, pieces)))
