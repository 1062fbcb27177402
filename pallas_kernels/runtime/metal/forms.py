"""Equal replacements for the operations that a Metal plugin refuses or gets wrong.

Every gather and scatter comes down to one form: whole rows of a table, by one int32 index that is in bounds.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

_Mode = lax.GatherScatterMode
_IN_BOUNDS = _Mode.PROMISE_IN_BOUNDS


def _clamp(start: Array, last: int) -> Array:
    """An int32 from 0 to `last`."""
    if start.dtype == np.uint32:
        start = jnp.minimum(start, np.uint32(2**31 - 1))
    return jnp.clip(start.astype(jnp.int32), 0, last)


class _Windows:
    """Windows of `sizes` in `operand`, at `starts` by axis, as rows of a table. The starts have the shape `batch`.

    Attributes:
        table: The operand as [rows], or as [rows, width] if the windows cover its last axes.
        rows: int32[*batch, n], the rows of each window, which is moved into bounds.
        inside: bool[*batch], whether a window was in bounds already.
    """

    def __init__(self, operand: Array, starts: dict[int, Array], batch: Sequence[int], sizes: Sequence[int]) -> None:
        shape = operand.shape
        cut = max((axis + 1 for axis, size in enumerate(sizes) if size != shape[axis]), default=0)
        length, width = math.prod(shape[:cut]), math.prod(shape[cut:])
        if isinstance(length, int) and length > 2**31:
            raise ValueError(f"The portable backend cannot index an array of shape {shape} in 32 bits. Use less data.")
        self.table = operand.reshape((length,) if width == 1 else (length, width))
        self.inside = jnp.ones(batch, bool)
        first, offset = jnp.zeros(batch, jnp.int32), jnp.zeros(sizes[:cut], jnp.int32)
        for axis, start in starts.items():
            clamped = _clamp(start, shape[axis] - sizes[axis])
            self.inside &= clamped == start.astype(jnp.int32)
            if axis < cut:
                first += clamped * math.prod(shape[axis + 1 : cut])
        for axis in range(cut):
            if sizes[axis] != 1:
                offset += lax.broadcasted_iota(jnp.int32, offset.shape, axis) * math.prod(shape[axis + 1 : cut])
        self.rows = first[..., None] + offset.reshape(*[1] * len(batch), -1)

    def read(self) -> Array:
        whole = self.table.shape[1:]
        numbers = lax.GatherDimensionNumbers((1,) * len(whole), (0,), (0,))
        return lax.gather(self.table, self.rows.reshape(-1, 1), numbers, (1, *whole), mode=_IN_BOUNDS)


def _starts(indices: Array, axes: Sequence[int], batching: Sequence[int], sources: Sequence[int]) -> dict[int, Array]:
    starts = {axis: lax.index_in_dim(indices, place, -1, keepdims=False) for place, axis in enumerate(axes)}
    for axis, source in zip(batching, sources, strict=True):
        starts[axis] = lax.broadcasted_iota(jnp.int32, indices.shape[:-1], source)
    return starts


def gather(
    operand: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> Array | None:
    numbers, batch = dimension_numbers, indices.shape[:-1]
    if 0 in (*batch, *slice_sizes):
        return None
    starts = _starts(
        indices, numbers.start_index_map, numbers.operand_batching_dims, numbers.start_indices_batching_dims
    )
    windows = _Windows(operand, starts, batch, slice_sizes)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [size for axis, size in enumerate(slice_sizes) if axis not in dropped]
    result = windows.read().reshape((*batch, *kept))
    if mode == _Mode.FILL_OR_DROP:
        inside = windows.inside.reshape((*batch, *[1] * len(kept)))
        result = jnp.where(inside, result, jnp.full_like(result, fill_value))
    return jnp.moveaxis(result, range(len(batch), result.ndim), numbers.offset_dims)


def scatter(
    apply: Callable[..., Array],
    operand: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    **_: Any,
) -> Array | None:
    """Updates that are to be dropped go to a spare row."""
    numbers, batch = dimension_numbers, indices.shape[:-1]
    if 0 in (*operand.shape, *updates.shape):
        return None
    updates = jnp.moveaxis(updates, numbers.update_window_dims, range(len(batch), updates.ndim))
    inserted, kept = (*numbers.inserted_window_dims, *numbers.operand_batching_dims), iter(updates.shape[len(batch) :])
    sizes = [1 if axis in inserted else next(kept) for axis in range(operand.ndim)]
    starts = _starts(
        indices,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    windows = _Windows(operand, starts, batch, sizes)
    table, rows, (length, *whole) = windows.table, windows.rows, windows.table.shape
    if mode == _Mode.FILL_OR_DROP:
        table, rows = jnp.concatenate([table, table[:1]]), jnp.where(windows.inside[..., None], rows, length)
    by_row = lax.ScatterDimensionNumbers((1,) * len(whole), (0,), (0,))
    table = apply(table, rows.reshape(-1, 1), updates.reshape(-1, *whole), by_row, mode=_IN_BOUNDS)
    return lax.slice_in_dim(table, 0, length).reshape(operand.shape)


def _clamp_starts(starts: Sequence[Array], shape: Sequence[int], sizes: Sequence[int]) -> list[Array]:
    return [_clamp(start, length - size) for start, length, size in zip(starts, shape, sizes, strict=True)]


def dynamic_slice(operand: Array, *starts: Array, slice_sizes: Any) -> Array | None:
    """jax-metal does not clamp the start, and has crashed on a slice of several axes."""
    if 0 in slice_sizes:
        return None
    if sum(size != length for size, length in zip(slice_sizes, operand.shape, strict=True)) > 1:
        return _Windows(operand, dict(enumerate(starts)), (), slice_sizes).read().reshape(slice_sizes)
    return lax.dynamic_slice_p.bind(
        operand, *_clamp_starts(starts, operand.shape, slice_sizes), slice_sizes=slice_sizes
    )


def dynamic_update_slice(operand: Array, update: Array, *starts: Array) -> Array:
    return lax.dynamic_update_slice_p.bind(operand, update, *_clamp_starts(starts, operand.shape, update.shape))


def sort(*operands: Array, dimension: int, num_keys: int, **_: Any) -> Sequence[Array] | None:
    """One stable pass for each key, from the last to the first."""
    if num_keys == 1:
        return None
    for key in reversed(range(num_keys)):
        ranked, *rest = lax.sort((operands[key], *operands[:key], *operands[key + 1 :]), dimension, is_stable=True)
        operands = (*rest[:key], ranked, *rest[key:])
    return operands


def cond(index: Array, *operands: Array, branches: Any, **_: Any) -> list[Array]:
    """Runs every branch. The loops in a branch must therefore end, whichever is chosen."""
    results = [jaxpr_as_fun(branch)(*operands) for branch in branches]
    return [lax.select_n(index, *choices) for choices in zip(*results, strict=True)]


def bitcast(operand: Array, *, new_dtype: Any) -> Array | None:
    """Cuts words into narrower integers by shifts, lowest first."""
    bits = 8 * np.dtype(new_dtype).itemsize
    if operand.dtype not in (np.int32, np.uint32) or bits >= 32 or not jnp.issubdtype(new_dtype, np.unsignedinteger):
        return None
    shifts = lax.broadcasted_iota(operand.dtype, (*operand.shape, 32 // bits), operand.ndim) * bits
    return ((operand[..., None] >> shifts) & ((1 << bits) - 1)).astype(new_dtype)


def shift_right_logical(operand: Array, shift: Array) -> Array | None:
    """Metal has one right shift, whose kind follows the type."""
    if operand.dtype != np.int32:
        return None
    return (operand.view(jnp.uint32) >> shift.view(jnp.uint32)).view(jnp.int32)


RULES: dict[str, Callable[..., Any]] = {
    "gather": gather,
    "scatter": functools.partial(scatter, lax.scatter),
    lax.scatter_add_p.name: functools.partial(scatter, lax.scatter_add),
    lax.scatter_min_p.name: functools.partial(scatter, lax.scatter_min),
    lax.scatter_max_p.name: functools.partial(scatter, lax.scatter_max),
    "dynamic_slice": dynamic_slice,
    "dynamic_update_slice": dynamic_update_slice,
    "sort": sort,
    "cond": cond,
    "bitcast_convert_type": bitcast,
    "shift_right_logical": shift_right_logical,
}
