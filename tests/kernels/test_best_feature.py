"""Every backend's sampling of features and choice among them, against NumPy."""

import jax
import numpy as np
import pytest

from hessboost_jax._grower.feature_sampling import SAMPLER
from pallas_kernels.best_feature import FeatureSample, Subsets
from pallas_kernels.frontier.nodes import Nodes


def subsample(candidates, share, seed):
    count = max(1, int(np.float32(len(candidates)) * share + np.float32(0.5)))
    return candidates[np.argsort(SAMPLER.draw(seed, candidates))[:count]]


@pytest.mark.parametrize(
    ("features", "constrained"), [(5, False), (150, True), pytest.param(2500, True, marks=pytest.mark.slow)]
)
def test_the_best_sampled_feature_and_the_lowest_of_equals(backend, features, constrained):
    rng, shape = np.random.default_rng(features), (4, 3, 2)
    gains = np.where(
        rng.random((*shape, features)) < 0.3, -1, rng.integers(1, 9 + features // 3, (*shape, features))
    ).astype("f")
    cuts, nodes = (rng.integers(0, 500, (*shape, size), np.int32) for size in (features, len(Nodes._fields)))
    in_tree, seeds = rng.random((4, features)) < 0.8, rng.integers(0, 2**32, 4, np.uint32)
    depth_share, node_share = np.float32([[1, 0.5, 1, 0.7], [1, 1, 0.01, 0.4]])
    allowed = rng.random(gains.shape) < 0.6 if constrained else None
    counts, words = rng.choice([0, 1, 40], features), rng.integers(1, 99, (*shape, 40 * features), np.int32)
    ranges = np.int32(np.stack([np.cumsum(counts) - counts, counts], 1))

    @jax.jit
    def choose(words, *arguments):
        return backend.best_feature(SAMPLER, *arguments, Subsets(words, ranges) if constrained else None)

    sample = FeatureSample(in_tree, depth_share, node_share, seeds)
    best = jax.device_get(choose(words, sample, nodes, gains, cuts, allowed))
    for at in np.ndindex(shape):
        member, node = at[0], Nodes.of(nodes[at])
        depth_seed, node_seed = SAMPLER.seeds(seeds[member], node.depth, node.path)
        sampled = subsample(np.flatnonzero(in_tree[member]), depth_share[member], depth_seed)
        sampled = subsample(sampled[allowed[at][sampled]] if constrained else sampled, node_share[member], node_seed)
        feature = min(sampled, key=lambda k: (-gains[at][k], k))
        assert best.gain[at].view(np.float32) == gains[at][feature]
        if gains[at][feature] > 0:
            assert (best.feature[at], best.cut[at]) == (feature, cuts[at][feature])
            if constrained:
                first, count = ranges[feature]
                assert best.categories[at].tolist() == [*words[at][first : first + count], *[0] * (40 - count)]
