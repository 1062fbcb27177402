"""Sends host rows through a function of a model in blocks of a few common shapes, so that few programs serve all calls.

The model is padded too, and loses its columns' names and tables, which the host has applied to the rows by then.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.frames import Frame
from hessboost_jax._data.inputs import bare_rows, prepare, small_to_host
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._data.unseen import check_levels
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import power_of_two, resized, round_capacity, with_length
from hessboost_jax._model.used_columns import with_used_columns
from hessboost_jax._numerics.pytrees import has_mesh, is_traced, off_mesh
from hessboost_jax._programs.program import committed_device, is_top_level, is_tracing, on_one_device, program
from hessboost_jax._programs.threads import in_threads, threads_for
from pallas_kernels.runtime import cores

_BLOCK_CELLS = 1 << 23
_SPARSE_CELLS = 1 << 20
"""Sparse rows are made dense in blocks that stay in the CPU's cache."""
_CELLS_PER_LEAF = 32
"""A large model takes larger ones, which repay laying out its trees."""
_PIECE_BYTES = 1 << 22
_HOST_CELLS = 1 << 16
"""A device array of up to so many values goes by way of the host, which costs about as much as a call."""
_FREE_LEAVES = 1 << 13
_FEW_ROWS = 1 << 12
_LEAST_LEAVES = 32
_WALKS_PER_CORE = 1 << 22
"""Rows times trees that repay a thread."""
_CALL_ROWS = {"cpu": 64, "accelerator": 16384}
"""The rows whose prediction takes as long as a call does."""
_LAYOUT_ROWS = 4
"""The CPU lays out the trees' nodes in each call. That takes as long as so many rows for each leaf of a tree."""
_padded_models: weakref.WeakKeyDictionary[Model, dict[int, Model]] = weakref.WeakKeyDictionary()


class Work(NamedTuple):
    """What a function does with each row.

    Attributes:
        axis: The axis of its result that has the rows.
        rounds_axis: That of a result with entries for each round of the buffer; or None.
        cost: Its time over a prediction's, roughly.
        pads: Whether it may be given rows that are not the caller's.
        splits_only: Whether it reads a feature only through the splits, so that the other columns can be left out.
    """

    axis: int = 0
    rounds_axis: int | None = None
    cost: int = 1
    pads: bool = True
    splits_only: bool = False


def in_blocks(
    model: Model, function: Callable[[Model, Any, Any], Array], x: Any, work: Work, offset: Any = None, ends: Any = None
) -> Array:
    """`function(model, prepared rows, their offset)` of checked features. `ends` is what else it reads.

    Traced, sharded and large device arrays go in whole, as they are.
    """
    check_levels(model.schema, model.levels, x)
    x, batch = small_to_host(x, _HOST_CELLS), x.shape[:-1]
    if isinstance(x, jax.Array) or not math.prod(x.shape) or is_tracing() or is_traced(model, offset, ends):
        return function(model, prepare(model.schema, x), offset)
    rows = math.prod(batch)
    # Spare rounds are not free where each has its entries in the result.
    padded = _padded(model, _FREE_LEAVES if work.rounds_axis is None or rows <= _FEW_ROWS else 0)
    device = committed_device([padded.leaves]) if on_one_device(padded.leaves) else None
    x = x if isinstance(x, Frame | Sparse) else x.reshape(rows, -1)
    schema, cells = model.schema, _BLOCK_CELLS
    if work.splits_only and isinstance(x, Sparse):
        padded, schema, x = with_used_columns(padded, schema, x)
        if jax.default_backend() == "cpu":
            cells = min(cells, max(_SPARSE_CELLS, _CELLS_PER_LEAF * padded.leaves.size))
    if offset is not None:
        tail = offset.shape[len(batch) :]
        offset = np.broadcast_to(jax.device_get(offset), (*batch, *tail)).reshape(rows, *tail)
    size, threads = _divide(model, padded, rows, work, cells)

    def send(first: int) -> Array:
        own = slice(first, first + size)
        share = None if offset is None else jax.device_put(with_length(offset[own], size))
        return function(padded, _copy_to_device(bare_rows(schema, x[own], size)), share)

    if batch == (size,) and work.rounds_axis is None:
        # It may read the caller's own memory, which is free to change once this returns.
        return jax.block_until_ready(send(0))

    def fetch(wanted: int) -> Any:
        # The last block overlaps the one before, which spares padding it. Cutting on the host compiles nothing.
        first = max(0, min(wanted, rows - size))

        def cut(part: np.ndarray) -> np.ndarray:
            kept = [slice(None)] * part.ndim
            kept[work.axis] = slice(wanted - first, rows - first)
            if (axis := work.rounds_axis) is not None:
                kept[axis] = slice(part.shape[axis] // max(padded.max_rounds, 1) * model.max_rounds)
            # A view would hold on to the spare rounds.
            return part[tuple(kept)] if axis is None else part[tuple(kept)].copy()

        return jax.tree.map(cut, jax.device_get(send(first)))

    def join(*parts: np.ndarray) -> np.ndarray:
        whole = np.concatenate(parts, work.axis)
        return whole.reshape((*whole.shape[: work.axis], *batch, *whole.shape[work.axis + 1 :]))

    return jax.device_put(jax.tree.map(join, *in_threads(fetch, range(0, rows, size), threads)), device)


def _copy_to_device(x: np.ndarray | Array) -> Array:
    """JAX copies several arrays to an accelerator at once, but each with one thread."""
    pieces = min(x.nbytes // _PIECE_BYTES, len(x))
    if pieces < 2 or isinstance(x, jax.Array) or jax.default_backend() == "cpu":
        return jax.device_put(x)
    return _join(jax.device_put(np.array_split(x, pieces)))


@program()
def _join(pieces: list[Array]) -> Array:
    return jnp.concatenate(pieces)


def _padded(model: Model, free_leaves: int) -> Model:
    """`model` with a bare schema and, unless it must stay on a mesh, in a common shape on its device."""
    if not has_mesh() and (known := _padded_models.get(model, {}).get(free_leaves)) is not None:
        return known
    local = off_mesh(model)
    if not all(map(on_one_device, arrays := jax.tree.leaves(local))) or has_mesh():
        return local.replace(schema=model.schema.bare)
    leaves = max(_LEAST_LEAVES, power_of_two(model.leaves.shape[2]))
    rounds = round_capacity(model.max_rounds, model.leaves.shape[1] * leaves, free_leaves)
    padded = jax.device_put(resized(local, rounds, leaves).replace(schema=model.schema.bare), committed_device(arrays))
    # A NumPy array can be changed in place.
    if all(isinstance(array, jax.Array) for array in arrays):
        _padded_models.setdefault(model, {})[free_leaves] = padded
    return padded


def _divide(model: Model, padded: Model, rows: int, work: Work, cells: int) -> tuple[int, int]:
    """A block's rows, which are the power of four that ends soonest; and the threads that send blocks.

    The CPU takes a block on each core, as all but the walk itself would use just one. An accelerator takes one at a
    time, while the other threads prepare and copy theirs.
    """
    on_cpu = jax.default_backend() == "cpu"
    width = max(padded.num_features, 0 if work.rounds_axis is None else padded.max_rounds * model.num_outputs)
    most = max(1, cells // width)
    used = cores.up_to(rows * model.trees.depth.size * work.cost // _WALKS_PER_CORE) if on_cpu else 1
    call = _CALL_ROWS["cpu"] + _LAYOUT_ROWS * padded.leaves.shape[2] if on_cpu else _CALL_ROWS["accelerator"]
    sizes = [4**power for power in range((most.bit_length() + 1) // 2)]
    if not work.pads:
        sizes = [min(rows, most)]
    size = min(sizes, key=lambda size: math.ceil(rows / size / used) * (size + call / work.cost))
    return size, min(-(-rows // size), max(used, threads_for(rows * width))) if is_top_level() else 1
