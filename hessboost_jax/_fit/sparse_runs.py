"""When a run keeps its sparse matrices sparse. It is a matter of `fit` alone, as `Dataset.words` is public."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax

from hessboost_jax._data.binning import fingerprint_in_blocks
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.sparse import Sparse
from hessboost_jax._data.sparse_binning import bin_sparse, hash_entries
from hessboost_jax._programs.program import is_top_level
from hessboost_jax._settings.config import Config
from pallas_kernels import native

_MOST_CELLS = 1 << 30
"""Entries and histogram cells are numbered in int32, with room for padding."""


def stays_sparse(config: Config, x: Any, data: Dataset, valid: Iterable[tuple[Any, Dataset]]) -> bool:
    """Whether the cpu backend will train on `x`, and it is sparse enough. `valid` is as `valid_sets` gives it."""
    if not (isinstance(x, Sparse) and x.is_thin and sum(data.bins.layout.sizes) <= _MOST_CELLS):
        return False
    # Early stopping must be able to tell a validation set that is the training set, so the two need one form.
    for features, rows in [(x, data), *valid]:
        if features.matrix.nnz > _MOST_CELLS if isinstance(features, Sparse) else rows.num_rows == data.num_rows:
            return False
    on_cpu = jax.default_backend() == "cpu" and is_top_level() and not jax.config.jax_disable_jit  # type: ignore[attr-defined]
    return on_cpu and config.backend in ("auto", "cpu") and jax.__version_info__ >= (0, 10) and native.is_available()


def with_sparse_rows(data: Dataset, x: Any, saved: bool) -> Dataset:
    """A data set from `unbinned` with its rows, if `x` is sparse.

    A run that is `saved` in checkpoints takes the fingerprint of its packed rows, so that any backend can resume it.
    """
    if not isinstance(x, Sparse):
        return data
    rows = bin_sparse(data.bins, x)
    fingerprint = fingerprint_in_blocks(data.bins, x) if saved else jax.device_put(hash_entries(rows))
    return dataclasses.replace(data, words=rows, fingerprint=fingerprint)  # type: ignore[arg-type]
