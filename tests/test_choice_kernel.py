"""The kernel that samples features and picks each node's best, against NumPy."""

import jax
import numpy as np
import pytest

from hessboost_jax._grower.best_split import column_seeds
from hessboost_jax._grower.nodes import Nodes
from hessboost_jax._grower.plan import TreeParams
from hessboost_jax._numerics import hashing


def sample(allowed, share, seed):
    count = max(1, int(np.float32(len(allowed)) * share + np.float32(0.5)))
    return allowed[np.argsort(hashing.draw(seed, allowed))[:count]]


@pytest.mark.parametrize("features", [5, 150])
def test_the_best_sampled_feature_and_the_lowest_of_equals(backend, features):
    if backend.launch is None:
        pytest.skip("XLA's choice is tested with the grower")
    from hessboost_jax._grower import choice_kernel

    rng, shape = np.random.default_rng(features), (4, 3, 2)
    gains = np.where(rng.random((*shape, features)) < 0.3, -1, rng.integers(1, 9, (*shape, features))).astype("f")
    cuts, fresh = (rng.integers(0, 500, (*shape, size), np.int32) for size in (features, len(Nodes._fields)))
    in_tree, seeds = rng.random((4, features)) < 0.8, rng.integers(0, 2**32, 4, np.uint32)
    shares = np.float32([[1, 0.5, 1, 0.7], [1, 1, 0.01, 0.4]])
    params = TreeParams(None, None, None, None, in_tree, *shares, seeds)
    best = jax.device_get(
        jax.jit(lambda *args: choice_kernel.choose(backend.launch, *args))(params, fresh, gains, cuts)
    )
    for at in np.ndindex(shape):
        node, allowed = Nodes.of(fresh[at]), np.flatnonzero(in_tree[at[0]])
        for share, seed in zip(shares[:, at[0]], column_seeds(seeds[at[0]], node.depth, node.path), strict=True):
            allowed = sample(allowed, share, seed)
        feature = min(allowed, key=lambda k: (-gains[at][k], k))
        assert best.gain[at].view(np.float32) == gains[at][feature]
        if gains[at][feature] > 0:
            assert (best.feature[at], best.cut[at]) == (feature, cuts[at][feature])
