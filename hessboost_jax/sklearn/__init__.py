"""Estimators for scikit-learn, with LightGBM's and XGBoost's parameter names."""

from hessboost_jax._extras import require as _require

_require("sklearn", "sklearn")

from hessboost_jax.sklearn._classifier import HessboostClassifier  # noqa: E402
from hessboost_jax.sklearn._ranker import HessboostRanker  # noqa: E402
from hessboost_jax.sklearn._regressor import HessboostRegressor  # noqa: E402

__all__ = ["HessboostClassifier", "HessboostRanker", "HessboostRegressor"]

# Pickles name a class by its module.
for _estimator in (HessboostClassifier, HessboostRanker, HessboostRegressor):
    _estimator.__module__ = __name__
