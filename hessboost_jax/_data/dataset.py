"""Binned rows with their labels."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data import row_arrays, unseen
from hessboost_jax._data.binning import INDEX_OUT_OF_RANGE, bin_rows, fingerprint_of, is_marked
from hessboost_jax._data.bins import Bins
from hessboost_jax._data.inputs import check_features
from hessboost_jax._data.queries import Queries, find_queries
from hessboost_jax._numerics import floats, sums
from hessboost_jax._numerics.pytrees import off_mesh, pytree
from hessboost_jax._programs.program import program, to_device
from hessboost_jax._settings import checks
from hessboost_jax._typing import ArrayLike, Features, PyTree, RowValues
from pallas_kernels.sparse_rows import SparseRows

_REPLACEABLE = ("y", "weight", "offset", "margin", "group")


@pytree
class Dataset:
    """Binned rows with labels. Made by `dataset`.

    Attributes:
        bins: The bins that the rows were put in.
        words: int32[rows, words], the bins of each row, packed.
        y: The labels: [rows], [rows, outputs], or a pytree of such arrays for an `Objective`; or None.
        weight: float32[rows], or None.
        offset: float32[rows] or [rows, outputs], or None. Added to the margin wherever a loss is computed.
        margin: For a validation set or for `rebind`, the raw predictions of the model given to `init`; or None.
        queries: The rows of each query, or None.
        fingerprint: uint32, a hash of the binned rows and the bins. It is even if a traced call was given bad rows.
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
            A new data set. None for any of these takes it away.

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
        fields["weight"] = None if weight is None else to_device(weight)
        return Dataset(**fields)

    def take(self, index: ArrayLike) -> "Dataset":
        """These rows, with their labels, weights, offsets and margins: a minibatch for `rebind`.

        Args:
            index: Row numbers from 0, in any order and with repeats. It may be traced. A number that is negative or too
                large raises; if it is traced, it sets the status of the state that is given the result.

        Returns:
            The data set that `dataset` makes of those rows in the same bins.

        Examples:
            >>> batch = data.take([7, 0, 7])
            >>> batch.num_rows, np.array_equal(batch.y, y[[7, 0, 7]])
            (3, True)
        """
        if self.words.ndim != 2:
            raise ValueError(f"This is a stack of data sets with leading shape {self.words.shape[:-2]}; use jax.vmap.")
        if self.queries is not None:
            raise ValueError(
                "take cannot go with queries, which it would cut apart. Use Config(sampling='query') with subsample, "
                "or drop them with replace(group=None)."
            )
        index = row_arrays.indices("index", off_mesh(index), self.num_rows)
        if len(index) > sums.MAX_ROWS:
            raise ValueError(f"index has {len(index):,} rows, but the integer sums hold at most {sums.MAX_ROWS:,}.")
        arrays = {name: getattr(self, name) for name in ("words", "y", "weight", "offset", "margin")}
        return dataclasses.replace(self, **_take(self.bins, arrays, self.fingerprint, index))

    def __repr__(self) -> str:
        extras = "".join(f", {name}" for name in ("weight", "offset", "queries") if getattr(self, name) is not None)
        return f"Dataset(features={self.bins.schema.num_features}, words={getattr(self.words, 'shape', None)}{extras})"


@program()
def _take(bins: Bins, arrays: dict[str, Any], fingerprint: Array, index: Array) -> dict[str, Any]:
    index, in_range = row_arrays.clipped(index, len(arrays["words"]))
    taken = jax.tree.map(lambda array: array.at[index].get(mode="promise_in_bounds"), arrays)
    new = jnp.where(in_range, fingerprint_of(bins, taken["words"], np.int32(len(index)), True), INDEX_OUT_OF_RANGE)
    return taken | {"fingerprint": jnp.where(is_marked(fingerprint), fingerprint, new)}


@pytree
class Masked(Dataset):
    """A data set that was given no weights. Those that it has only tell its rows from padding."""


def dataset(
    bins: Bins,
    X: Features,
    y: PyTree = None,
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
        y: Labels, [rows] or [rows, outputs]; for an `Objective`, any pytree of per-row arrays. They can be left out
            if you bring your own gradients to `update` or `grow`. Survival labels are [rows, 2].
        weight: [rows]. The features and labels of a row of weight 0 change nothing.
        group: One query id per row, in any order. It cannot be traced.
        offset: A fixed part of each row's margin, such as the log of an exposure.
        margin: In a warm start, for a validation set or for `rebind`: the starting model's raw predictions.

    Returns:
        The data set, for `init`, `train` and `train_step`.

    Examples:
        >>> hb.dataset(hb.fit_bins(X), X, y, weight=np.ones(200)).num_rows
        200
    """
    x, data = unbinned(bins, X, y, weight=weight, group=group, offset=offset, margin=margin)
    return with_binned_rows(data, bins, x)


def unbinned(bins: Bins, X: Features, y: PyTree, **arrays: RowValues | None) -> tuple[Any, Dataset]:
    """The checked features, and their data set with only the shapes of its rows and its fingerprint."""
    checks.instance("bins", bins, Bins)
    x = off_mesh(check_features(bins.schema, X))
    fields: dict[str, Any] = dict.fromkeys(("y", "weight", "offset", "margin", "queries"))
    fields["words"] = jax.ShapeDtypeStruct((row_arrays.count_rows(x), bins.layout.packing.words), jnp.int32)
    fields["fingerprint"] = jax.ShapeDtypeStruct((), jnp.uint32)
    data = Dataset(bins=bins, **fields).replace(y=y, **arrays)
    unseen.check_levels(bins.schema, bins.levels, x, data.weight)
    return x, data


def with_binned_rows(data: Dataset, bins: Bins, x: Any) -> Dataset:
    """A data set from `unbinned`, maybe padded since, with `x` in `bins` unless it has its rows."""
    if isinstance(data.words, SparseRows):
        return data
    words, fingerprint = bin_rows(bins, x, data.num_rows)
    return dataclasses.replace(data, words=words, fingerprint=fingerprint)
