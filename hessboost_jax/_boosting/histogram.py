"""Sums of any values by node, feature and bin, with the histogram operation that grows the trees."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._boosting.data_parallel import Role, per_shard
from hessboost_jax._boosting.start import check_data
from hessboost_jax._boosting.status import describe, marked_faults, refuse_derivatives
from hessboost_jax._data import row_arrays
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.layout import Layout
from hessboost_jax._data.schema import narrow, numeric_array
from hessboost_jax._grower.grower import BATCH_CELLS, MAX_BATCH, MAX_HISTOGRAM_CELLS
from hessboost_jax._grower.quantise import to_integers
from hessboost_jax._numerics import collectives, floats, keys
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._programs.program import program
from hessboost_jax._settings import checks
from hessboost_jax._sharding.part import total_rows
from hessboost_jax._sharding.sharded import given_rows, into_slots, usable_with
from hessboost_jax._typing import ArrayLike, BackendName, RowValues
from pallas_kernels.packing import WINDOW
from pallas_kernels.runtime import backends
from pallas_kernels.runtime.dispatch import Target, call_members, over_members

_WAVE = 256
"""The most nodes in one call of the kernel, whose code grows with their number."""


def histogram(
    data: Dataset,
    values: RowValues,
    *,
    node: ArrayLike | None = None,
    num_nodes: int = 1,
    backend: BackendName = "auto",
) -> Array:
    """Sums `values` over the rows in each bin of each feature, for a split search of your own. It applies no weights.

    Each column of `values` is rounded to a grain of about 2**-30 of the sum of its magnitudes, and summed as integers.
    So the result has the same bits everywhere, and whole numbers are exact while their magnitudes sum to at most 2**24.

    Bad input raises. Under `jit`, a value that is not finite makes its column NaN, and an index out of range makes all.

    Args:
        data: The binned rows.
        values: [rows, ...], such as gradients and Hessians side by side.
        node: int[rows], each row's node from 0, such as a column of the leaves from `grow`. By default all are in one.
        num_nodes: Static.
        backend: As in `Config`.

    Returns:
        float32[nodes, features, bins, ...]. Bin 0 is for missing values; those of `data.bins.cuts(feature)` follow,
        then zeros.

    Examples:
        >>> counts = hb.histogram(data, np.ones(200), node=np.arange(200) % 2, num_nodes=2)
        >>> counts.shape, counts[:, 0].sum(1).tolist()
        ((2, 3, 256), [100.0, 100.0])
    """
    check_data("data", data)
    num_nodes = checks.whole("num_nodes", num_nodes, 1)
    checks.choice("backend", backend, backends.BACKENDS)
    values, node = usable_with(data, (values, node))
    values = narrow(numeric_array("values", row_arrays.from_frame("values", values)))
    rows = given_rows(data, values)
    if values.shape[:1] != (rows,) or 0 in values.shape:
        raise ValueError(f"values must have one entry for each of the {rows} rows; got shape {values.shape}.")
    if node is None and num_nodes > 1:
        raise ValueError(f"num_nodes={num_nodes} needs node, the number of each row's node.")
    if node is not None and len(node := row_arrays.indices("node", node, num_nodes)) != rows:
        raise ValueError(f"node must have one entry for each of the {rows} rows; got {len(node)}.")
    sums = _Sums(data.bins.layout, num_nodes, math.prod(values.shape[1:]), backend)
    if (cells := math.prod(sums.shape)) > MAX_HISTOGRAM_CELLS:
        raise ValueError(
            f"These histograms would take {cells / 2**28:.2f} GiB, but must take under 8. Use fewer nodes or values."
        )

    result, finite, faults = _histogram(data, into_slots(data, values), into_slots(data, node), sums)
    if not is_traced(faults) and faults:
        raise ValueError(f"Cannot sum over data: {describe(int(faults))}.")
    if not is_traced(finite) and not finite:
        if isinstance(values, np.ndarray) or values.is_fully_addressable:
            row_arrays.refuse_rows("values", values, np.isfinite(np.asarray(values)), "finite in float32")
        raise ValueError("values must be finite in float32, in every process.")
    return result


@dataclasses.dataclass(frozen=True)
class _Sums:
    """The integer sums, once the platform is known. It is a dataclass so that equal ones share a compiled program."""

    layout: Layout
    nodes: int
    columns: int
    backend: str

    @property
    def shape(self) -> tuple[int, ...]:
        """One member's histograms, as `accumulate` fills them. It takes the columns in pairs."""
        return (self.nodes, -(-self.columns // 2), WINDOW, self.layout.packing.windows, 2)

    def __call__(self, target: Target, words: Array, members: tuple[Array, Array | None]) -> Array:
        backend, count = backends.choose(self.backend, target), len(members[0])
        run = backend.adapt(functools.partial(self._accumulate, backend))
        if count == 1 or (count <= MAX_BATCH and count * math.prod(self.shape) <= BATCH_CELLS):
            return run(words, *members)
        return lax.map(lambda each: run(words, *each)[0], jax.tree.map(lambda x: x[:, None], members))

    def _accumulate(self, backend: backends.Backend, words: Array, values: Array, node: Array | None) -> Array:
        members, _, rows = values.shape
        pairs = jnp.pad(values, ((0, 0), (0, self.columns % 2), (0, 0))).reshape(members, -1, 2, rows).swapaxes(2, 3)
        if node is None:
            order = lax.broadcasted_iota(jnp.int32, (members, rows), 1)
            ranges = jnp.broadcast_to(np.array([[[0, rows, 0]]], np.int32), (members, 1, 3))
        else:
            order, ranges = over_members(self._partition)(node)
        # The last wave is filled up with empty ranges, which are skipped.
        width = min(self.nodes, _WAVE)
        waves = jnp.pad(ranges, ((0, 0), (0, -self.nodes % width), (0, 0))).reshape(members, -1, width, 3)

        def add_wave(number: Array | int, sums: Array) -> Array:
            wave = lax.dynamic_index_in_dim(waves, number, 1, keepdims=False)
            return backend.accumulate(sums, words, pairs, order, wave, self.layout.packing)

        sums, count = jnp.zeros((members, *self.shape), jnp.int32), waves.shape[1]
        sums = add_wave(0, sums) if count == 1 else lax.fori_loop(np.int32(0), np.int32(count), add_wave, sums)
        return self._by_feature(sums)

    def _partition(self, node: Array) -> tuple[Array, Array]:
        """The rows in the order of their nodes, and each node's (begin, size, slot)."""
        ranked, order = lax.sort((node, jnp.arange(len(node), dtype=jnp.int32)), num_keys=1, is_stable=True)
        number = jnp.arange(self.nodes + 1, dtype=jnp.int32)
        ends = keys.count_below(ranked[None], jnp.int32(0), number)
        return order, jnp.stack([ends[:-1], ends[1:] - ends[:-1], number[:-1]], 1)

    def _by_feature(self, sums: Array) -> Array:
        """[members, nodes, features, bins, columns] from the windows, of which those that pad may hold anything."""
        sizes, bins = np.array(self.layout.sizes, np.int32), max(self.layout.sizes)
        # A feature of over 256 bins has several windows in a row.
        windows = self.layout.first_windows[:, None] + np.arange(-(-bins // WINDOW), dtype=np.int32)[None]
        own = sums.transpose(0, 1, 4, 3, 2, 5)[:, :, np.minimum(windows, sums.shape[4] - 1)]
        own = own.reshape(*sums.shape[:2], len(sizes), -1, 2 * sums.shape[2])[:, :, :, :bins, : self.columns]
        return jnp.where(lax.broadcasted_iota(jnp.int32, own.shape, 3) < sizes[None, None, :, None, None], own, 0)


@program(static=(3,))
@per_shard((Role.REPLICATED,) * 3, values=Role.ROWS, node=Role.ROWS, sums=Role.STATIC)
def _histogram(data: Dataset, values: Array, node: Array | None, sums: _Sums) -> tuple[Array, Array, Array]:
    """The result, whether all values are finite, and the faults of the data set."""
    columns = floats.flush(refuse_derivatives(values)).reshape(data.num_rows, -1).T
    integers, power, finite = to_integers(columns, total_rows(data), data.axis)
    faults = marked_faults(data)
    sound: Any = faults == 0
    if node is not None:
        node, in_range = row_arrays.clipped(node, sums.nodes)
        sound &= collectives.pall(in_range, data.axis)
    shape = (sums.nodes, sums.layout.num_features, max(sums.layout.sizes))
    members = jax.tree.map(lambda x: x[None], (integers, node))
    totals = call_members(sums, data.words, members, jax.ShapeDtypeStruct((*shape, sums.columns), jnp.int32))[0]
    result = floats.scale(floats.as_float(collectives.psum(totals, data.axis)), power[None, None, None])
    result = jnp.where((sound & finite)[None, None, None], result, np.float32("nan"))
    return result.reshape(*shape, *values.shape[1:]), finite.all(), faults
