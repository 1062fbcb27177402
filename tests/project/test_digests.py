"""A seed gives one model on every device and version of JAX. The digests change only with the algorithm."""

import hashlib

import numpy as np
import pytest

import hessboost_jax as hb

NUMBER = np.arange(300)
X = np.stack([NUMBER * 37 % 101, NUMBER * 53 % 47, NUMBER * 7 % 11], 1).astype(np.float32)
SCORE = X[:, 0] + 2 * X[:, 1] + 40 * (X[:, 2] % 3) + NUMBER * 29 % 60
X[::13, 0] = np.nan
MODELS = {
    "binary": (hb.Config(objective="binary", max_leaves=5), SCORE > 160, {}, "907e2a2c8dd6c543"),
    "classes": (
        hb.Config(objective="multiclass", growth="depthwise", max_depth=3, precision="exact"),
        SCORE // 120,
        {"categorical": [2]},
        "b3d1f5945dd0ad34",
    ),
    "ranking": (
        hb.Config(objective="lambdarank", max_leaves=5, precision="packed"),
        SCORE // 80,
        {"group": NUMBER // 15},
        "e1b7c646a4428336",
    ),
}


@pytest.mark.core
@pytest.mark.parametrize("name", MODELS)
def test_a_fixed_model(name):
    config, y, options, expected = MODELS[name]
    hyper = hb.Hyper(subsample=0.9, colsample_bynode=0.7, min_child_samples=5, min_data_per_group=5)
    model = hb.fit(X, y, config, hyper, num_rounds=10, weight=1 + NUMBER % 3 / 4, **options)
    arrays = (hb.leaves(model), model.trees.gain, model.trees.threshold, hb.predict(model, X))
    assert model.trees.num_leaves.max() >= 5
    assert hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()[:16] == expected
