"""Whole trees in one call to the cpu backend's C++, which splits one node at a time and keeps its own histograms."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax._grower.feature_sampling import stream_seeds, tree_seed
from hessboost_jax._grower.plan import BinnedRows, Plan, TreeParams
from hessboost_jax._grower.random_cuts import cut_seed
from hessboost_jax._grower.tree import BinnedTree
from hessboost_jax._numerics import floats
from pallas_kernels import native, sparse_rows


def _settings(params: TreeParams) -> tuple[Array, Array]:
    """float32[members, 16] and int32[members, 8], in the order that `Grow` of training_calls.cc reads."""
    sample, zero = params.features, jnp.zeros_like(params.tree_share)
    rules = params.categories or [zero] * 3 + [zero.astype(jnp.int32)] * 2
    seeds = tree_seed(sample.seed), *stream_seeds(sample.seed), cut_seed(sample.seed)
    limits = [zero if number is None else number for number in params.constraints[:8]]
    shares = params.tree_share, sample.depth_share, sample.node_share
    whole = [*rules[3:], *(lax.bitcast_convert_type(seed, jnp.int32) for seed in seeds)]
    reals = [*limits, *rules[:3], *shares, *(params.level or (zero, zero))]
    return jnp.stack(reals, 1), jnp.stack([*whole, params.max_leaves, params.max_depth], 1)


def grow_trees(
    plan: Plan, binned: BinnedRows, values: Array, active: Array, params: TreeParams
) -> tuple[BinnedTree, Array]:
    """Each member's tree, and each row's leaf in it. The arguments are those of `run_waves`."""
    layout, (members, rows), leaves = plan.layout, active.shape, plan.leaves
    places = plan.features.places
    sets = np.zeros((0, layout.num_features), bool) if plan.interaction_sets is None else plan.interaction_sets
    shapes = (leaves - 1, 5), (leaves, 5), (leaves - 1, plan.category_words), (), (rows,)
    splits, by_leaf, categories, num_leaves, leaf = native.call(
        "grow",
        [native.shaped(members, *shape) for shape in shapes],
        *sparse_rows.as_arguments(binned.words),
        native.or_empty(binned.columns, 0, dtype=np.uint8),
        np.stack([layout.fields, layout.sizes, plan.signs, places], 1).astype(np.int32),
        binned.edges,
        native.or_empty(binned.level_counts),
        sets,
        np.array(plan.split_gain.native_form, np.int32),
        np.array([plan.depthwise, plan.symmetric, plan.config.extra_trees, plan.config.max_cat_threshold], np.int32),
        values,
        active,
        *_settings(params),
    )
    feature, cut, left, right, gain = jnp.moveaxis(splits, -1, 0)
    leaf_rows, low, high, uses_cat_l2, depth = jnp.moveaxis(by_leaf, -1, 0)
    gain, low, high = map(floats.from_bits, (gain, low, high))
    categories = categories if plan.category_words else None
    return BinnedTree(
        feature, cut, left, right, gain, categories, leaf_rows, low, high, uses_cat_l2, num_leaves, depth.max(1)
    ), leaf
