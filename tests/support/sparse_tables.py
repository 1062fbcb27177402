"""A thin table with a column of each kind, and settings that split it."""

import numpy as np

import hessboost_jax as hb

HYPER = hb.Hyper(min_child_samples=3, learning_rate=0.3, min_data_per_group=5, cat_smooth=1)


def table(rows=3000, seed=0):
    """Counts, signed values with NaN, a full column, an empty one, levels, and values that float32 would merge."""
    rng = np.random.default_rng(seed)
    x = rng.integers(1, 5, (rows, 300)) * (rng.random((rows, 300)) < 0.01).astype(float)
    x[:, 0], x[:, 1] = rng.normal(size=rows), 0
    x[:, 2] = rng.choice([0, np.nan, -2.5, -1, 0.5, 3], rows, p=[0.5, *[0.1] * 5])
    x[:, 3], x[:, 4] = rng.integers(0, 12, rows), (2.0**40 + rng.integers(0, 3, rows)) * (rng.random(rows) < 0.2)
    score = x[:, 0] + np.nan_to_num(x[:, 2], nan=2) + np.cos(x[:, 3]) + x[:, 4] % 3 + x[:, 5:60].sum(1)
    return x, score + rng.normal(size=rows) / 3
