"""The rows behind `fixtures/stored-0.1.0`, and the user's functions that its pickles name. Neither may change."""

import jax.numpy as jnp
import numpy as np

NUMBER = np.arange(120)
X = (NUMBER[:, None] * np.array([37, 53, 7]) % np.array([101, 47, 11])).astype(np.float32)
Y = X[:, 0] + X[:, 1] * (X[:, 2] % 3)
GRADES = (Y // 50).astype(np.int32)


def frame():
    """Numbers, text, and a column that float32 would blur."""
    import pandas as pd

    city = np.array(["Lima", "Oslo", "Pune"])[X[:, 2].astype(int) % 3]
    return pd.DataFrame({"size": X[:, 0], "city": city, "stamp": 2**40 + X[:, 1].astype(np.int64)})


def squared(margin, label, _):
    return (margin - label) ** 2 / 2


def worst(prediction, y, weight):
    return jnp.max(jnp.abs(prediction - y) * weight)
