"""A seed gives one model on every device and version of JAX. The digest changes only with the algorithm."""

import hashlib

import numpy as np
import pytest

import hessboost_jax as hb


@pytest.mark.core
def test_a_fixed_model():
    number = np.arange(300)
    x = np.stack([number * 37 % 101, number * 53 % 47, number * 7 % 11], 1).astype(np.float32)
    y = (x[:, 0] + 2 * x[:, 1] + 40 * (x[:, 2] % 3) + number * 29 % 60) > 160
    x[::13, 0] = np.nan
    hyper = hb.Hyper(subsample=0.9, colsample_bynode=0.7, min_child_samples=5)
    model = hb.fit(x, y, hb.Config(objective="binary", max_leaves=5), hyper, num_rounds=10, weight=1 + number % 3 / 4)
    arrays = (hb.leaves(model), model.trees.gain, model.trees.threshold, hb.predict(model, x))
    assert (
        hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()[:16] == "907e2a2c8dd6c543"
    )
