"""When a run keeps its sparse matrices sparse. It is a matter of `fit` alone, as `Dataset.words` is public."""

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

import jax

from hessboost_jax._data.binning import fingerprint_in_blocks
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._data.sparse_binning import bin_sparse, hash_entries
from hessboost_jax._grower.plan import WIDEST_WAVE
from hessboost_jax._programs.memory import default_device
from hessboost_jax._programs.program import is_top_level
from hessboost_jax._settings.config import Config
from pallas_kernels import native
from pallas_kernels.runtime import lowerings

_MOST_CELLS = 1 << 30
"""Entries and histogram cells are numbered in int32, with room for padding."""


def _is_for_cuda() -> bool:
    return jax.default_backend() != "cpu"


def _kernels_train(config: Config, arrays: Any) -> bool:
    """Whether the CUDA kernels will grow the trees of a run with this pytree of arrays, which may pin it elsewhere."""
    devices = {device for each in jax.tree.leaves(arrays) if isinstance(each, jax.Array) for device in each.devices()}
    if any(device not in lowerings.cards() for device in (default_device(), *devices)):
        return False
    # A level that is wider than any wave is left to XLA.
    if config.growth == "symmetric" and config.leaf_limit >= 4 * WIDEST_WAVE:
        return False
    for name in lowerings.LOWERINGS:
        with contextlib.suppress(lowerings.Unavailable):
            if config.backend in ("auto", name) and lowerings.launcher(name):
                return True
    return False


def stays_sparse(config: Config, x: Any, data: Dataset, valid: Collection[tuple[Any, Dataset]], others: Any) -> bool:
    """Whether `x` is sparse enough, and the backend that will train on it can read it so.

    `valid` is as `valid_sets` gives it, and `others` is a pytree of the run's other arrays.
    """
    if not (isinstance(x, Sparse) and x.is_thin and sum(data.bins.layout.sizes) <= _MOST_CELLS):
        return False
    # Early stopping must be able to tell a validation set that is the training set, so the two need one form.
    for features, rows in [(x, data), *valid]:
        if features.matrix.nnz > _MOST_CELLS if isinstance(features, Sparse) else rows.num_rows == data.num_rows:
            return False
    if not is_top_level() or jax.config.jax_disable_jit or jax.__version_info__ < (0, 10):  # type: ignore[attr-defined]
        return False
    if _is_for_cuda():
        return _kernels_train(config, (data, [rows for _, rows in valid], others))
    return config.backend in ("auto", "cpu") and native.is_available()


def with_sparse_rows(data: Dataset, x: Any, saved: bool) -> Dataset:
    """A data set from `unbinned` with its rows, if `x` is sparse.

    A run that is `saved` in checkpoints takes the fingerprint of its packed rows, so that any backend can resume it.
    """
    if not isinstance(x, Sparse):
        return data
    rows = bin_sparse(data.bins, x, _is_for_cuda())
    fingerprint = fingerprint_in_blocks(data.bins, x) if saved else jax.device_put(hash_entries(rows))
    return dataclasses.replace(data, words=rows, fingerprint=fingerprint)  # type: ignore[arg-type]
