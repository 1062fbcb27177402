"""XGBoost's `base_score`: the prediction before the first tree, as a margin."""

from typing import Any

import numpy as np

from hessboost_jax._numerics import floats
from hessboost_jax._objectives.links import OutputSpec


def starting_margin(base_score: Any, head: OutputSpec) -> np.ndarray:
    """float32[outputs]. With the softmax, as in XGBoost, and with a user's link, `base_score` is the margin."""
    if head.link not in ("identity", "sorted", "sigmoid", "exp", "softmax", "custom"):
        raise ValueError(f"base_score cannot go with objective={head.objective!r}; use an offset.")
    score = np.asarray(base_score)
    if score.dtype.kind not in "iuf" or score.shape not in ((), (1,), (head.outputs,)):
        raise ValueError(f"base_score must be a number, or one for each of {head.outputs} outputs; got {base_score!r}.")
    score, rule = np.broadcast_to(score.astype(np.float64), head.outputs), "finite"
    with np.errstate(all="ignore"):
        if head.link == "sigmoid":
            score, rule = np.log(score / (1 - score)) / head.slope, "strictly between 0 and 1"
        elif head.link == "exp":
            score, rule = np.log(score), "above 0 and finite"
    if not np.all(np.abs(score) <= floats.HUGE):
        raise ValueError(f"base_score must be {rule} for objective={head.objective!r}; got {base_score!r}.")
    return score.astype(np.float32)
