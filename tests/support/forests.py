"""Seeded random models over given bins, and comparisons of models. Nothing here trains."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._model.model import empty_model
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.links import OutputSpec

REGRESSION = OutputSpec("regression")


def random_model(bins, seed=0, *, rounds=5, spare=2, size=12, head=REGRESSION, vector=False, averaged=False):
    rng = np.random.default_rng(seed)
    shape = (rounds + spare, 1 if vector else head.outputs, size, head.outputs if vector else 1)
    base = rng.normal(size=head.outputs).astype(np.float32)
    model = jax.tree.map(np.array, empty_model(bins.schema, head, base, bins.levels, shape, averaged))
    edges, trees = np.asarray(bins.edges), model.trees
    for at in np.ndindex(rounds, shape[1]):
        count = 1 if at == (1, 0) else rng.integers(size // 2, size + 1)
        links, depths = [None], [0]
        for split in range(count - 1):
            leaf, feature = rng.integers(split + 1), rng.integers(len(edges))
            if links[leaf] is not None:
                side, parent = links[leaf]
                side[at][parent] = split
            trees.left[at][split], trees.right[at][split] = ~leaf, ~(split + 1)
            links[leaf], depths[leaf] = (trees.left, split), depths[leaf] + 1
            links.append((trees.right, split))
            depths.append(depths[leaf])
            trees.feature[at][split], trees.missing_left[at][split] = feature, rng.integers(2)
            if feature in bins.schema.categorical:
                trees.categories[at][split] = rng.integers(-(2**31), 2**31, trees.categories.shape[-1])
            else:
                trees.threshold[at][split] = edges[feature, rng.integers((edges[feature] != keys.BEYOND).sum() + 1)]
        trees.gain[at][: count - 1] = rng.lognormal(0, 3, count - 1).astype(np.float32).view(np.int32)
        trees.leaf_rows[at][:count] = rng.integers(1, 100, count)
        trees.leaf_hessian[at][:count] = rng.random(count, np.float32).view(np.int32)
        trees.num_leaves[at], trees.depth[at] = count, max(depths)
        model.leaves[at][:count] = rng.normal(size=(count, shape[3]))
    model.rates[:rounds] = np.float32(0.1).view(np.int32)
    return jax.tree.map(jnp.asarray, model.replace(num_rounds=np.int32(rounds)))


def assert_same(a, b):
    """The same structure, static fields, types, shapes and bytes."""
    a, b = jax.tree.map(np.asarray, (a, b))
    chex.assert_trees_all_equal_structs(a, b)
    chex.assert_trees_all_equal_shapes_and_dtypes(a, b)
    # By bytes, as a comparison of values takes -0 for 0.
    chex.assert_trees_all_equal_comparator(lambda x, y: x.tobytes() == y.tobytes(), "{} != {}".format, a, b)


def walks_are_sound(model):
    """By recursion, each tree reaches each of its leaves once, through features in range, at its stated depth."""
    trees = jax.tree.map(np.asarray, model.trees)

    def reach(at, node, depth):
        if node < 0:
            return [(~node, depth)]
        assert 0 <= trees.feature[at][node] < model.num_features
        return reach(at, trees.left[at][node], depth + 1) + reach(at, trees.right[at][node], depth + 1)

    for at in np.ndindex(int(model.num_rounds), trees.depth.shape[1]):
        leaves, depths = zip(*reach(at, 0 if trees.num_leaves[at] > 1 else -1, 0), strict=True)
        assert sorted(leaves) == list(range(trees.num_leaves[at])) and max(depths) == trees.depth[at]


def walk(model, x, start, stop):
    """The sum of these rounds, by a walk in NumPy."""
    trees, leaves, levels = jax.device_get((model.trees, model.leaves, model.levels))
    total = np.tile(np.asarray(model.base).view(np.float32) * (start == 0), (len(x), 1))
    for number in range(start, stop):
        for tree in range(leaves.shape[1]):
            at = number, tree
            node = np.full(len(x), 0 if trees.depth[at] else -1)
            for split in range(trees.num_leaves[at] - 1):
                feature = trees.feature[at][split]
                left = x[:, feature] <= keys.from_keys(trees.threshold[at][split])
                if feature in model.schema.categorical:
                    bits = np.unpackbits(trees.categories[at][split].view(np.uint8), bitorder="little").astype(bool)
                    known = keys.from_keys(levels[model.schema.categorical.index(feature)])
                    left = np.isin(x[:, feature], known[bits[1:] != bits[0]]) != bits[0]
                left = np.where(np.isnan(x[:, feature]), trees.missing_left[at][split], left)
                node = np.where(node == split, np.where(left, trees.left[at][split], trees.right[at][split]), node)
            total[:, tree * leaves.shape[3] : (tree + 1) * leaves.shape[3]] += leaves[at][~node]
    return total.reshape(model.head.shape(len(x)))
