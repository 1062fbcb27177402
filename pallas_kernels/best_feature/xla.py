"""The choice of feature in XLA."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.best_feature import FeatureSample, Sampler, Subsets
from pallas_kernels.frontier import SplitInfo
from pallas_kernels.frontier.nodes import Nodes
from pallas_kernels.runtime.dispatch import over_members
from pallas_kernels.split_search import NO_GAIN

_COMPARE_ALL = 128
"""Up to this many features, comparing every pair of draws is quicker than sorting them."""


def subsample(sampler: Sampler, candidates: Array, share: Array, seed: Array) -> Array:
    """bool[features]: the `share` of the `candidates` with the lowest draws."""
    features = len(candidates)
    draws = jnp.where(candidates, sampler.draw(seed, jnp.arange(features, dtype=jnp.int32)), np.uint32(2**32 - 1))
    count = sampler.size(candidates.sum(dtype=jnp.int32), share, features)
    if features <= _COMPARE_ALL:
        return candidates & ((draws[None] < draws[:, None]).sum(-1, dtype=jnp.int32) < count)
    return candidates & (draws <= jnp.sort(draws, stable=False)[count - 1])


def _for_node(
    sampler: Sampler, sample: FeatureSample, node: Nodes, gains: Array, cuts: Array, allowed: Array | None
) -> SplitInfo:
    depth_seed, node_seed = sampler.seeds(sample.seed, node.depth, node.path)
    sampled = subsample(sampler, sample.in_tree, sample.depth_share, depth_seed)
    sampled = subsample(sampler, sampled if allowed is None else sampled & allowed, sample.node_share, node_seed)
    gains, features = jnp.where(sampled, gains, NO_GAIN), jnp.arange(len(gains), dtype=jnp.int32)
    # Plain reductions in place of argmax, which Metal lacks.
    gain = gains.max()
    feature = jnp.where(gains == gain, features, len(gains) - 1).min()
    return SplitInfo(lax.bitcast_convert_type(gain, jnp.int32), feature, jnp.where(features == feature, cuts, 0).max())


def _winning_subset(subsets: Subsets, feature: Array) -> Array:
    own = jnp.asarray(subsets.ranges)[feature]
    word = lax.broadcasted_iota(jnp.int32, (*feature.shape, subsets.longest), feature.ndim)
    return jnp.where(word < own[..., 1:], jnp.take_along_axis(subsets.words, own[..., :1] + word, -1, mode="clip"), 0)


def best_feature(
    sampler: Sampler,
    sample: FeatureSample,
    nodes: Array,
    gains: Array,
    cuts: Array,
    allowed: Array | None = None,
    subsets: Subsets | None = None,
) -> SplitInfo:
    """See the package."""

    def member(sample: FeatureSample, nodes: Array, *by_node: Any) -> SplitInfo:
        return jax.vmap(jax.vmap(functools.partial(_for_node, sampler, sample)))(Nodes.of(nodes), *by_node)

    best = over_members(member)(sample, nodes[:, : gains.shape[1]], gains, cuts, allowed)
    return best if subsets is None else best._replace(categories=_winning_subset(subsets, best.feature))
