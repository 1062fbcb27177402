"""Binned rows with their labels."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._data import row_arrays, unseen
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.inputs import check_features, prepare
from hessboost_jax._data.queries import Queries, find_queries
from hessboost_jax._data.schema import device_keys, level_numbers
from hessboost_jax._numerics import floats, hashing, keys
from hessboost_jax._numerics.pytrees import off_mesh, pytree
from hessboost_jax._settings import checks
from hessboost_jax._typing import Features, PyTree, RowValues
from pallas_kernels.runtime.metal import metal_safe

_BLOCK_CELLS = 1 << 23
_REPLACEABLE = ("y", "weight", "offset", "margin", "group")


@pytree
class Dataset:
    """Binned rows with labels. Made by `dataset`.

    Attributes:
        bins: The bins that the rows were put in.
        words: int32[rows, words], the bins of each row, packed.
        y: The labels: [rows], [rows, outputs], or a pytree of such arrays for an `Objective`.
        weight: float32[rows], or None.
        offset: float32[rows] or [rows, outputs], or None. Added to the margin wherever a loss is computed.
        margin: For a validation set, the raw predictions of the model given to `init`; or None.
        queries: The rows of each query, or None.
        fingerprint: uint32, a hash of the binned rows and the bins; 0 if the rows were encoded for other bins.
    """

    bins: Bins
    words: Array
    y: PyTree
    weight: Array | None
    offset: Array | None
    margin: Array | None
    queries: Queries | None
    fingerprint: Array

    @property
    def num_rows(self) -> int:
        """The rows, with those of weight 0."""
        return self.words.shape[-2]

    @property
    def axis(self) -> tuple[str, ...] | None:
        """In one device's part of a sharded data set, the mesh axes along which the other rows lie."""
        return None

    @property
    def row_ids(self) -> Array:
        """int32[rows], the numbers from which random draws for rows are hashed."""
        return jnp.arange(self.num_rows, dtype=jnp.int32)

    @property
    def row_weights(self) -> Array:
        """float32[rows], ones if no weights were given."""
        return jnp.ones(self.num_rows, jnp.float32) if self.weight is None else floats.flush(self.weight)

    def replace(self, **changes: RowValues | PyTree | None) -> "Dataset":
        """The same binned rows, not copied, with another `y`, `weight`, `offset`, `margin` or `group`.

        Returns:
            A new data set. None for a weight, an offset, a margin or a group takes it away.

        Examples:
            >>> float(data.replace(weight=np.full(200, 0.5)).row_weights.sum())
            100.0
        """
        for name in changes.keys() - set(_REPLACEABLE):
            raise TypeError(
                f"replace takes {', '.join(_REPLACEABLE)}; got {name!r}.{checks.suggestion(name, _REPLACEABLE)}"
            )
        rows = self.num_rows
        fields: dict[str, Any] = vars(self) | {name: off_mesh(value) for name, value in changes.items()}
        weight = row_arrays.weights(fields["weight"], rows)
        fields["y"] = row_arrays.labels(fields["y"], rows, weight)
        for name in ("offset", "margin"):
            if fields[name] is not None:
                fields[name] = row_arrays.finite(name, fields[name], rows, weight)
        if getattr(fields["y"], "ndim", None) == 1:
            fields["offset"] = row_arrays.flat(fields["offset"])
        if "group" in changes:
            group = fields.pop("group")
            fields["queries"] = None if group is None else find_queries(row_arrays.query_ids(group), rows)
        fields["weight"] = None if weight is None else jnp.asarray(weight)
        return Dataset(**fields)

    def __repr__(self) -> str:
        extras = "".join(f", {name}" for name in ("weight", "offset", "queries") if getattr(self, name) is not None)
        return f"Dataset(features={self.bins.schema.num_features}, words={getattr(self.words, 'shape', None)}{extras})"


def dataset(
    bins: Bins,
    X: Features,
    y: PyTree,
    *,
    weight: RowValues | None = None,
    group: RowValues | None = None,
    offset: RowValues | None = None,
    margin: RowValues | None = None,
) -> Dataset:
    """Puts rows in `bins`, on the device.

    Args:
        bins: From `fit_bins`. Validation sets take the bins of the training set.
        X: [rows, features]: an array, a data frame, a SciPy sparse matrix, or the result of `encode(bins, X)`.
        y: Labels, [rows] or [rows, outputs]; for an `Objective`, any pytree of per-row arrays.
        weight: [rows]. The features and labels of a row of weight 0 change nothing.
        group: One query id per row, in any order. It cannot be traced.
        offset: A fixed part of each row's margin, such as the log of an exposure.
        margin: For a validation set in a warm start: the starting model's raw predictions for these rows.

    Returns:
        The data set, for `init`, `train` and `train_step`.

    Examples:
        >>> hb.dataset(hb.fit_bins(X), X, y, weight=np.ones(200)).num_rows
        200
    """
    checks.instance("bins", bins, Bins)
    x = off_mesh(check_features(bins.schema, X))
    rows = row_arrays.count_rows(x)
    # The cheap checks come before the binning, on a data set whose rows are only a shape.
    fields: dict[str, Any] = dict.fromkeys(("y", "weight", "offset", "margin", "queries", "fingerprint"))
    fields |= {"bins": bins, "words": jax.ShapeDtypeStruct((rows, bins.layout.packing.words), jnp.int32)}
    data = Dataset(**fields).replace(y=y, weight=weight, group=group, offset=offset, margin=margin)
    unseen.check_levels(bins.schema, bins.levels, x, data.weight)
    words, trusted = (
        _bin_device_rows(bins, prepare(bins.schema, x)) if isinstance(x, jax.Array) else _bin_host_rows(bins, x)
    )
    return dataclasses.replace(data, words=words, fingerprint=_fingerprint(bins, words, trusted))


def _block_rows(bins: Bins) -> int:
    return max(1, _BLOCK_CELLS // bins.schema.num_features)


def _bin_host_rows(bins: Bins, x: Any) -> tuple[Array, bool]:
    """Sends the rows a block at a time, so that neither the host nor the device ever holds them all as floats."""
    size = _block_rows(bins)
    if len(x) <= size:
        return _bin_device_rows(bins, prepare(bins.schema, x))[0], True
    words = jnp.zeros((len(x), bins.layout.packing.words), jnp.int32)
    for wanted in range(0, len(x), size):
        # The last block overlaps the one before, so that all have one shape and compile once.
        first = min(wanted, len(x) - size)
        block = prepare(bins.schema, x[first : first + size])
        words = _fill(jax.block_until_ready(words), bins, block, np.int32(first))
    return words, True


@functools.partial(jax.jit, donate_argnums=0)
def _fill(words: Array, bins: Bins, x: Array, first: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(words, _bin_block(bins, x), first, 0)


def _bin_block(bins: Bins, x: Array) -> Array:
    layout = bins.layout
    values, _ = device_keys(bins.schema, x)
    feature = jnp.arange(layout.num_features, dtype=jnp.int32)[None]
    binned = jnp.where(values == keys.MISSING, 0, 1 + keys.count_below(bins.edges, feature, values))
    if bins.levels is not None:
        categorical = np.array(layout.categorical)
        binned = metal_safe(
            lambda x, new: x.at[:, categorical].set(new), binned, level_numbers(bins.levels, values[:, categorical])
        )
    return layout.packing.pack(binned[:, layout.features] if layout.packing.wide else binned)


@jax.jit
def _bin_device_rows(bins: Bins, x: Array) -> tuple[Array, Array | bool]:
    x, size = lax.stop_gradient(x), _block_rows(bins)
    tagged = device_keys(bins.schema, x)[1]
    trusted = True if tagged is None else tagged.all()
    if len(x) <= size:
        return _bin_block(bins, x), trusted

    def bin_block(number: Array, words: Array) -> Array:
        first = jnp.minimum(number * size, len(x) - size)
        return _fill(words, bins, lax.dynamic_slice_in_dim(x, first, size), first)

    words = jnp.zeros((len(x), bins.layout.packing.words), jnp.int32)
    return lax.fori_loop(0, -(-len(x) // size), bin_block, words), trusted


def hash_table(table: Array) -> Array:
    """A uint32 hash of a two-dimensional int32 array."""

    def share(block: Array, first: Array | int) -> Array:
        row, word = (lax.broadcasted_iota(jnp.uint32, block.shape, axis) for axis in (0, 1))
        return hashing.draw(hashing.draw(hashing.mix(word), row + jnp.uint32(first)), block).sum(dtype=jnp.uint32)

    # In blocks, as the CPU's compiler would store the hash of every cell before adding them up.
    size = max(1, _BLOCK_CELLS // max(1, table.shape[1]))
    blocks = len(table) // size
    total = share(table[blocks * size :], blocks * size)

    def add(number: Array, total: Array) -> Array:
        return total + share(lax.dynamic_slice_in_dim(table, number * size, size), number * size)

    return lax.fori_loop(0, blocks, add, total) if blocks else total


@jax.jit
def _fingerprint(bins: Bins, words: Array, trusted: Array) -> Array:
    value = hash_table(words)
    for table in jax.tree.leaves(bins):
        value = hashing.draw(value, hash_table(table))
    # The low bit is set, as 0 marks rows that were encoded for other bins.
    return jnp.where(trusted, value | np.uint32(1), np.uint32(0))
