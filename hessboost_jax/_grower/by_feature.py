"""The features that no backend searches: categories, and numeric ones of over 256 bins."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._data.layout import Layout
from hessboost_jax._grower.plan import Plan
from pallas_kernels.packing import WINDOW
from pallas_kernels.split_search import make_cut


def feature_histogram(layout: Layout, histograms: Array, slot: Array | int, feature: Array | int, size: int) -> Array:
    """int32[limbs * outputs, size, 2]: one feature's histogram in one node, padded with empty bins."""
    first, own = (jnp.asarray(table, jnp.int32)[feature] for table in (layout.first_windows, layout.sizes))
    bins = jnp.arange(size, dtype=jnp.int32)
    cells = histograms.at[slot, :, bins & (WINDOW - 1), first + (bins >> 8)].get(mode="clip")
    return jnp.where((bins < own)[None, :, None], cells.swapaxes(0, 1), 0)


def side_by_side(layout: Layout, histograms: Array, slot: Array | int, features: np.ndarray, size: int) -> Array:
    """int32[limbs * outputs, size, features, 2]."""
    return jax.vmap(lambda each: feature_histogram(layout, histograms, slot, each, size), out_axes=2)(features)


def narrow_features(layout: Layout) -> np.ndarray:
    """The feature in each of the columns that a backend searches."""
    return layout.features[: layout.packing.narrow]


def with_other_features(
    layout: Layout,
    level_counts: Array | None,
    narrow: tuple[Array, Array],
    best_cuts: Callable[[np.ndarray, int], tuple[Array, Array]],
    best_subset: Callable[[Array, int, Array], tuple[Array, Array, Array]],
) -> tuple[Array, Array, list[Array]]:
    """Every feature's best gain and cut, and the bit sets of each of `layout.groups(categorical=True)`.

    Args:
        layout: The features.
        level_counts: As in `BinnedRows`.
        narrow: The gains and cuts that the backend found.
        best_cuts: `best_cuts(features, size)` gives those of wide numeric features.
        best_subset: `best_subset(feature, size, levels)` gives the results of that function of `categories`.
    """
    numeric = np.flatnonzero(~layout.is_categorical[narrow_features(layout)])
    found, subsets = [(narrow_features(layout)[numeric], narrow[0][numeric], narrow[1][numeric])], []
    for size, features in layout.groups(categorical=False).items():
        if size > WINDOW:
            found.append((features, *best_cuts(features, size)))
    for size, features in layout.groups(categorical=True).items():
        assert level_counts is not None
        levels = level_counts[np.searchsorted(layout.categorical, features)]
        gain, is_sorted, bits = jax.vmap(best_subset, (0, None, 0))(jnp.asarray(features), size, levels)
        found.append((features, gain, make_cut(is_sorted.astype(jnp.int32), bits[:, 0] & 1)))
        subsets.append(bits)
    features, gains, cuts = zip(*found, strict=True)
    in_order = np.argsort(np.concatenate(features))
    return jnp.concatenate(gains)[in_order], jnp.concatenate(cuts)[in_order], subsets


def winning_subset(plan: Plan, subsets: list[Array], feature: Array) -> Array:
    """int32[..., category_words]: the bit set of each node's `feature`, or zeros if that is numeric."""
    total = jnp.zeros((*feature.shape, plan.category_words), jnp.int32)
    for features, bits in zip(plan.layout.groups(categorical=True).values(), subsets, strict=True):
        wins = feature[..., None] == np.expand_dims(features, tuple(range(feature.ndim)))
        own = jnp.where(wins[..., None], bits, 0).sum(-2, jnp.int32)
        total |= jnp.pad(own, [(0, 0)] * feature.ndim + [(0, plan.category_words - own.shape[-1])])
    return total
