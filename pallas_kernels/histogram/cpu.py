"""Histograms in C++."""

import numpy as np
from jax import Array

from pallas_kernels import native
from pallas_kernels.packing import WINDOW, Packing


def accumulate(
    histograms: Array,
    words: Array,
    values: Array,
    order: Array,
    row_ranges: Array,
    packing: Packing,
    packed_levels: int | None = None,
) -> Array:
    """See the package. `packed_levels` is not used: both values are always added in one word."""
    bins = np.array([WINDOW] * packing.narrow + list(packing.wide), np.int32)
    layout, result = np.stack([packing.fields(), packing.first_windows(), bins], 1), native.shaped(*histograms.shape)
    return native.call("accumulate", result, histograms, words, values, order, row_ranges, layout, updates={0: 0})


def store(histograms: Array, sums: Array, slots: Array) -> Array:
    """See the package. XLA would copy all the histograms, before and after a write of its own between two calls."""
    return native.call("store", native.shaped(*histograms.shape), histograms, sums, slots, updates={0: 0})
