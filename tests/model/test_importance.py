"""Feature importance against sums in Python."""

import math

import jax
import numpy as np
import pytest
from forests import assert_same, random_model

import hessboost_jax as hb
from hessboost_jax import feature_importance
from hessboost_jax._model.model import map_rounds
from hessboost_jax._objectives.links import OutputSpec


@pytest.fixture(scope="module")
def model():
    bins = hb.fit_bins(np.random.default_rng(0).integers(0, 9, (50, 70)).astype(np.float32), categorical=[2])
    return random_model(bins, head=OutputSpec("multiclass", 3, False, "softmax"))


def gains_by_feature(model):
    trees, gains = jax.tree.map(np.asarray, model.trees), [[] for _ in range(model.num_features)]
    for at in np.ndindex(int(model.num_rounds), trees.feature.shape[1]):
        for split in range(trees.num_leaves[at] - 1):
            gains[trees.feature[at][split]].append(float(trees.gain[at][split].view(np.float32)))
    return gains


@pytest.mark.core
@pytest.mark.parametrize("rounds", [5, 2, 0])
def test_totals_cover_the_rounds_in_use(model, rounds):
    model = model.replace(num_rounds=np.int32(rounds))
    gains = gains_by_feature(model)
    assert [] in gains
    assert_same(feature_importance(model, kind="count"), np.int32([len(each) for each in gains]))
    # The exact integer sum is rounded at most twice on its way to float32.
    np.testing.assert_allclose(feature_importance(model), [math.fsum(each) for each in gains], rtol=2**-22)


def test_many_splits_in_any_order_and_under_vmap(model):
    rounds = np.random.default_rng(1).integers(0, 5, 3000)
    large, shuffled = (
        map_rounds(lambda array, order=order: np.asarray(array)[order], model).replace(num_rounds=np.int32(3000))
        for order in (rounds, np.sort(rounds))
    )
    both = jax.jit(jax.vmap(feature_importance))(jax.tree.map(lambda *arrays: np.stack(arrays), large, shuffled))
    assert_same(both[0], both[1])
    np.testing.assert_allclose(both[0], [math.fsum(each) for each in gains_by_feature(large)], rtol=2**-22)


def test_a_model_without_room_and_bad_arguments(model):
    empty = hb.trim(model.replace(num_rounds=np.int32(0)))
    assert_same(feature_importance(empty), np.zeros(70, np.float32))
    with pytest.raises(ValueError, match="kind must be one of gain, count"):
        feature_importance(model, kind="weight")
    with pytest.raises(ValueError, match="stack"):
        feature_importance(jax.tree.map(lambda array: np.asarray(array)[None], model))
