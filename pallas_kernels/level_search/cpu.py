"""The search of a level in C++."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels import native
from pallas_kernels.level_search import xla
from pallas_kernels.split_search import Score

search_level_features = xla.search_level_features


def search_level(
    histograms: Array, pairs: Array, constraints: Array, columns: Array, bonus: Array, score: Score, outputs: int = 1
) -> tuple[Array, Array, Array]:
    """See the package."""
    if (form := getattr(score, "native_form", None)) is None:
        return xla.search_level(histograms, pairs, constraints, columns, bonus, score, outputs)
    shape, arrays = (len(pairs), len(columns)), (histograms, pairs, constraints, columns, np.array(form, np.int32))
    results = native.shaped(*histograms.shape), native.shaped(*shape, dtype=jnp.float32), native.shaped(*shape)
    return tuple(native.call("search_level", results, *arrays, bonus, updates={0: 0}))
