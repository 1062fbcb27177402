"""Held-out scores, computed on the host in the same way for every library."""

import numpy as np


def log_loss(y: np.ndarray, probability: np.ndarray) -> float:
    """`probability` is [rows], of class 1, or [rows, classes]."""
    probability = probability.astype(np.float64)
    if probability.ndim == 1:
        probability = np.stack([1 - probability, probability], axis=1)
    of_label = probability[np.arange(len(y)), y.astype(np.int64)]
    # The floor is float32's step below 1, so that the width of a library's output does not decide its loss.
    return float(-np.log(np.maximum(of_label, 2.0**-24)).mean())


def ndcg(grade: np.ndarray, score: np.ndarray, query: np.ndarray, top: int = 10) -> float:
    """Mean NDCG as in LightGBM: gains of 2**grade - 1, ties in row order, and 1 for a query with no relevant row."""
    _, query, sizes = np.unique(query, return_inverse=True, return_counts=True)
    rank = np.arange(len(query)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    discount = np.where(rank < top, 1 / np.log2(rank + 2), 0)
    gain = 2 ** grade.astype(np.float64) - 1

    def dcg(key: np.ndarray) -> np.ndarray:
        order = np.lexsort((-key, query))
        return np.bincount(query[order], gain[order] * discount)

    ideal = dcg(gain)
    return float(np.divide(dcg(score), ideal, out=np.ones_like(ideal), where=ideal > 0).mean())
