"""The split search in C++."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import native
from pallas_kernels.split_search import Score, without_skipped, xla


def search(
    histograms: Array,
    pairs: Array,
    constraints: Array,
    columns: Array,
    score: Score,
    outputs: int = 1,
    only: Array | None = None,
    bins: Array | None = None,
) -> tuple[Array, Array, Array]:
    """See the package."""
    if (form := getattr(score, "native_form", None)) is None:
        return xla.search(histograms, pairs, constraints, columns, score, outputs, only, bins)
    shape = (*pairs.shape[:2], 2, len(columns))
    arrays = histograms, pairs, constraints, columns, np.array(form, np.int32), native.or_empty(only, *shape[:3])
    results = native.shaped(*histograms.shape), native.shaped(*shape, dtype=jnp.float32), native.shaped(*shape)
    histograms, gain, cut = native.call("search", results, *arrays, updates={0: 0})
    return histograms, *without_skipped(bins, gain, cut)
