"""The keywords of `predict`, which choose the kind of result and the rounds."""

from typing import Any, TypedDict

import numpy as np

from hessboost_jax._explain.shap import shap_values
from hessboost_jax._model.model import Model
from hessboost_jax._model.predict import leaf_index, predict
from hessboost_jax._model.slicing import slice_rounds
from hessboost_jax._settings import checks
from hessboost_jax._typing import ArrayLike, BackendName
from hessboost_jax.sklearn._ported_calls import check_keywords

_KINDS = ("raw_score", "output_margin", "pred_leaf", "pred_contrib")


class PredictOptions(TypedDict, total=False):
    """The keywords of `predict` and `predict_proba`: LightGBM's five, and XGBoost's three.

    Attributes:
        raw_score: Give margins.
        pred_leaf: Give each row's leaf in each tree, [rows, trees].
        pred_contrib: Give SHAP values and then the expected margin, for each output in turn: [rows, outputs *
            (features + 1)].
        start_iteration: The first round to use, from 0.
        num_iteration: How many rounds to use; all if it is None or not above 0.
        output_margin: As `raw_score`.
        iteration_range: `(start, stop)`, where a stop of 0 is the end.
        base_margin: Added to the margins.
    """

    raw_score: bool
    pred_leaf: bool
    pred_contrib: bool
    start_iteration: int
    num_iteration: int | None
    output_margin: bool
    iteration_range: tuple[int, int] | None
    base_margin: ArrayLike | None


def kind_of(options: Any) -> str | None:
    """The keyword that asks for something other than predictions, if one does."""
    check_keywords("predict", options, PredictOptions)
    asked = [name for name in _KINDS if checks.flag(name, options.get(name, False))]
    # Leaves and contributions are on the margins' scale anyway.
    if asked[-2:] == ["pred_leaf", "pred_contrib"]:
        raise ValueError("pred_leaf and pred_contrib cannot both be True.")
    return asked[-1] if asked else None


def predicted(model: Model, x: Any, backend: BackendName, options: Any) -> np.ndarray:
    """What `options` ask for."""
    kind, offset, rounds = kind_of(options), options.get("base_margin"), _rounds(int(model.num_rounds), options)
    if kind not in ("pred_leaf", "pred_contrib"):
        return np.array(predict(model, x, raw=bool(kind), rounds=rounds, offset=offset, backend=backend), np.float64)
    if offset is not None:
        raise ValueError(f"base_margin cannot go with {kind}.")
    model = model if rounds is None else slice_rounds(model, *rounds)
    if kind == "pred_leaf":
        return np.array(leaf_index(model, x, backend=backend))
    values = np.array(shap_values(model, x), np.float64)
    return values.reshape(len(values), model.num_outputs * (model.num_features + 1))


def _rounds(total: int, options: Any) -> tuple[int, int] | None:
    start = checks.whole("start_iteration", options.get("start_iteration") or 0, 0, total)
    count = checks.whole("num_iteration", options.get("num_iteration") or 0, -(2**31))
    stop = min(start + count, total) if count > 0 else total
    if (ends := options.get("iteration_range")) is not None:
        if start or count > 0 or len(ends) != 2:
            raise ValueError("iteration_range must be a pair (start, stop), without start_iteration or num_iteration.")
        start, stop = (checks.whole("iteration_range", end, 0, total) for end in ends)
        stop = stop or total
    return None if (start, stop) == (0, total) else (start, stop)
