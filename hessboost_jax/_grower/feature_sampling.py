"""Column sampling by tree, by depth and by node. Draws are hashes, so no sample depends on the order of growth."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from hessboost_jax._numerics import floats, hashing
from hessboost_jax._numerics.hashing import Stream
from hessboost_jax._settings.hyper import Hyper
from pallas_kernels.best_feature import FeatureSample, Sampler
from pallas_kernels.best_feature.xla import subsample


def tree_seed(seed: Array) -> Array:
    """From a tree's seed, that of its own sample."""
    return hashing.draw(seed, Stream.TREE_COLUMNS)


def stream_seeds(seed: Array) -> tuple[Array, Array]:
    """From a tree's seed, those of its samples by depth and by node."""
    return hashing.draw(seed, Stream.DEPTH_COLUMNS), hashing.draw(seed, Stream.NODE_COLUMNS)


def _seeds(seed: Array, depth: Array, path: Array) -> tuple[Array, Array]:
    by_depth, by_node = stream_seeds(seed)
    return hashing.draw(by_depth, depth), hashing.draw(by_node, path)


def _size(candidates: Array, share: Array, features: int) -> Array:
    """The nearest whole number, and one at least."""
    return jnp.clip((floats.mul(candidates, share) + np.float32(0.5)).astype(jnp.int32), 1, features)


SAMPLER = Sampler(_seeds, hashing.draw, _size)


def sample_for_tree(features: int, hyper: Hyper, seed: Array) -> FeatureSample:
    """The features of the tree with this seed."""
    every = jnp.ones(features, bool)
    in_tree = subsample(SAMPLER, every, hyper.colsample_bytree, tree_seed(seed))
    return FeatureSample(in_tree, hyper.colsample_bylevel, hyper.colsample_bynode, seed)
