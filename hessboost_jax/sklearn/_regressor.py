"""The regressor."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, column_or_1d

from hessboost_jax._data import row_arrays
from hessboost_jax._formats.param_names import LEVEL_NAMES, XGBOOST
from hessboost_jax._objectives import concordance
from hessboost_jax._objectives.builtin import DEFINITIONS, names_where
from hessboost_jax._objectives.links import DISTRIBUTIONS
from hessboost_jax._programs.program import program
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import ArrayLike, Features
from hessboost_jax._warnings import warn
from hessboost_jax.sklearn._base import Estimator, as_numbers, as_weights, settle_objective
from hessboost_jax.sklearn._evaluation import EvalSet
from hessboost_jax.sklearn._parameters import takes_ported_names
from hessboost_jax.sklearn._prediction import PredictOptions
from hessboost_jax.sklearn._translation import Given

_OBJECTIVES = names_where(lambda each: each.kind not in ("classification", "ranking"))
_concordance = program()(concordance.index)


@takes_ported_names
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class HessboostRegressor(RegressorMixin, Estimator):
    """Gradient-boosted trees for one target or several.

    `alpha` is the level of a quantile or an expectile, or a list of levels; for "huber" it is the residual at which the
    loss turns linear. The other parameters are LightGBM's or XGBoost's, under any alias, or fields of `Config` and
    `Hyper`. The trained `Model` is `model_`.

    Examples:
        >>> import numpy as np
        >>> from hessboost_jax.sklearn import HessboostRegressor
        >>> X = np.random.default_rng(0).normal(size=(301, 7))
        >>> y = 2 * X[:, 0] + X[:, 1]
        >>> regressor = HessboostRegressor(n_estimators=20, learning_rate=0.3).fit(X, y)
        >>> bool(regressor.score(X, y) > 0.9)
        True
    """

    alpha: float | Sequence[float] | np.ndarray = 0.9
    tweedie_variance_power: float = Hyper.tweedie_variance_power
    poisson_max_delta_step: float = Hyper.poisson_max_delta_step
    vector_leaves: bool = False

    def _learn_labels(self, rows: EvalSet, given: Given, init_model: Any) -> EvalSet:
        objective, values = settle_objective(given, "regression", _OBJECTIVES), given.values
        if values.get("num_classes") in (0, 1):
            del values["num_classes"]
        if "alpha" not in values:
            return rows
        setting = DEFINITIONS[objective].alpha if objective in DEFINITIONS else None
        if given.library == XGBOOST and (setting is None or values.keys() & LEVEL_NAMES.keys()):
            setting = "reg_alpha"
        if setting is None:
            readers = ", ".join(map(repr, sorted(names_where(lambda each: each.alpha), reverse=True)))
            warn(f"alpha counts only for {readers}. The L1 penalty is reg_alpha.")
        else:
            given.move("alpha", setting, values["alpha"])
        return rows

    def _row_arrays(self, rows: EvalSet, training: bool) -> tuple[Any, dict[str, Any]]:
        y = check_array(as_numbers("y", rows.y), ensure_2d=False, dtype=np.float64, ensure_all_finite=False)
        y = column_or_1d(y, warn=True) if y.shape[1:] == (1,) else y
        return y, {"weight": None if rows.weight is None else as_weights(rows.weight, len(y)), "offset": rows.offset}

    def predict(self, X: Features, **options: Unpack[PredictOptions]) -> np.ndarray:
        """[rows], or [rows, outputs]; or what `raw_score`, `pred_leaf` or `pred_contrib` asks for, as in LightGBM."""
        return self._predict(X, **options)

    def score(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R². For a distribution it is that of the mean, and for survival the score is the concordance index."""
        predicted, head = self.predict(X), self.model_.head
        if head.link in DISTRIBUTIONS:
            mean, sd = predicted.T
            predicted = np.exp(mean + sd**2 / 2) if head.link == "lognormal" else mean
        if head.objective not in DEFINITIONS or (survival := DEFINITIONS[head.objective].survival) is None:
            return r2_score(y, predicted, sample_weight=sample_weight)
        labels = self._row_arrays(EvalSet(X, y, None, None), False)[0].astype(np.float32)
        if labels.shape != (len(predicted), 2):
            raise ValueError(f"y must have shape [{len(predicted)}, 2]: {survival.columns}; got {labels.shape}.")
        weight = as_weights(sample_weight, len(labels)).astype(np.float32)
        row_arrays.refuse_rows(
            "y", labels, survival.rule.holds(labels), survival.rule.words, row_arrays.counted(weight)
        )
        risk = self.predict(X, raw_score=True).astype(np.float32) * (-1 if head.objective == "aft" else 1)
        return float(_concordance(risk, *survival.bounds(labels), weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
