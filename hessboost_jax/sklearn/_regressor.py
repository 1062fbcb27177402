"""The regressor."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_array, column_or_1d

from hessboost_jax._formats.param_names import LEVEL_NAMES, XGBOOST
from hessboost_jax._objectives.builtin import DEFINITIONS, names_where
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import Features
from hessboost_jax._warnings import warn
from hessboost_jax.sklearn._base import Estimator, as_numbers, as_weights, settle_objective
from hessboost_jax.sklearn._evaluation import EvalSet
from hessboost_jax.sklearn._parameters import takes_ported_names
from hessboost_jax.sklearn._prediction import PredictOptions
from hessboost_jax.sklearn._translation import Given

_OBJECTIVES = names_where(lambda each: each.kind not in ("classification", "ranking"))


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
            readers = " and ".join(map(repr, sorted(names_where(lambda each: each.alpha), reverse=True)))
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

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
