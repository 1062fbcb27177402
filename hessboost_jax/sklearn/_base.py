"""What the three estimators share."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self, Unpack

import jax
import numpy as np
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from hessboost_jax._autofit.autofit import autofit
from hessboost_jax._data import row_arrays
from hessboost_jax._data.frames import is_frame
from hessboost_jax._data.schema import numeric_array
from hessboost_jax._fit.callbacks import Callbacks
from hessboost_jax._fit.host_loop import start_compiling, train_in_chunks
from hessboost_jax._fit.prepare import prepare
from hessboost_jax._fit.run import History, Metrics, Run
from hessboost_jax._formats.param_names import LIGHTGBM
from hessboost_jax._formats.shap_trees import to_shap
from hessboost_jax._model.importance import feature_importance
from hessboost_jax._model.model import Model
from hessboost_jax._settings import checks
from hessboost_jax._settings.objective import Objective
from hessboost_jax._typing import ArrayLike, Features
from hessboost_jax.sklearn import _translation as translation
from hessboost_jax.sklearn._columns import Columns
from hessboost_jax.sklearn._evaluation import EvalPair, EvalSet, PerSet, evaluation_sets
from hessboost_jax.sklearn._parameters import Parameters
from hessboost_jax.sklearn._ported_calls import PortedFit, either, read_call
from hessboost_jax.sklearn._prediction import predicted
from hessboost_jax.sklearn._translation import Given

_NOT_WITH_AUTOFIT = ("num_rounds", "patience", "min_delta", "callbacks", "base_score")


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Estimator(Parameters):
    """A subclass says how to read labels, and which settings follow from them."""

    def fit(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: ArrayLike | float | None = None,
        *,
        init_score: ArrayLike | None = None,
        eval_set: EvalPair | Sequence[EvalPair] | None = None,
        eval_X: Features | tuple[Features, ...] | None = None,
        eval_y: ArrayLike | tuple[ArrayLike, ...] | None = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: PerSet | None = None,
        eval_init_score: PerSet | None = None,
        eval_metric: Metrics | None = None,
        categorical_feature: Sequence[int | str] | Literal["auto"] | None = None,
        init_model: "Model | Estimator | None" = None,
        callbacks: Callbacks | None = None,
        **ported: Unpack[PortedFit],
    ) -> Self:
        """Trains the model, with the bits that `hessboost_jax.fit` gives.

        Args:
            X: An array, a data frame or a sparse matrix. NaN is missing.
            y: The labels.
            sample_weight: [rows].
            init_score: A fixed part of each row's margin. Predictions leave it out.
            eval_set: A list of pairs `(X, y)`, scored after each round. Early stopping follows the first that is not
                the training set.
            eval_X: With `eval_y`, in place of `eval_set`: one set, or a tuple of them. A `Pipeline` can transform it.
            eval_y: Its labels.
            eval_names: A list with an entry for each set, like `eval_sample_weight` and `eval_init_score`.
            eval_metric: As `metrics` of `hessboost_jax.fit`. Early stopping follows the first. They come before the
                constructor's.
            categorical_feature: Indices or names of categorical columns, besides a frame's text and categories.
            init_model: A `Model` or a fitted estimator to continue training (a warm start).
            callbacks: As in `hessboost_jax.fit`, besides the constructor's. LightGBM's and XGBoost's own callbacks for
                early stopping and for logging work too. If one raises, the estimator keeps the rounds so far.
            **ported: `verbose`, which prints the scores of every so many rounds; `early_stopping_rounds`,
                `feature_name` and `eval_at`; and XGBoost's `base_margin`, `base_margin_eval_set`,
                `sample_weight_eval_set` and `xgb_model`.

        Returns:
            This estimator, fitted.
        """
        per_set = {"eval_sample_weight": eval_sample_weight, "eval_init_score": eval_init_score}
        init_score, init_model, *lists = either(ported, init_score=init_score, init_model=init_model, **per_set)
        sets = evaluation_sets(eval_set, eval_X, eval_y, eval_names, **dict(zip(per_set, lists, strict=True)))
        rows = EvalSet(X, y, sample_weight, init_score)
        return self._fit(rows, sets, eval_metric, categorical_feature, init_model, callbacks, ported)

    def _learn_labels(self, rows: EvalSet, given: Given, init_model: Any) -> EvalSet:
        """Notes what `_row_arrays` needs, and settles the objective in `given`. Returns the rows to train on."""
        raise NotImplementedError

    def _row_arrays(self, rows: EvalSet, training: bool) -> tuple[Any, dict[str, Any]]:
        """The labels and the other per-row arrays, as `hessboost_jax.fit` takes them."""
        raise NotImplementedError

    def _fit(
        self,
        rows: EvalSet,
        sets: dict[str, EvalSet],
        metrics: Any,
        categorical: Any,
        init_model: Any,
        callbacks: Any,
        ported: PortedFit,
    ) -> Self:
        model = init_model
        if isinstance(init_model, Estimator):
            check_is_fitted(init_model)
            model = init_model.model_
        if model is not None:
            checks.instance("init_model", model, Model)
        # If this fit fails, the last one's model must not be read with this one's columns and classes.
        self.__dict__.pop("model_", None)
        self.__dict__.pop("autofit_report_", None)
        if rows.y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        x = self._features(rows.x, reset=True)
        columns = self._columns(model, ported.get("feature_name"))
        given = translation.read(self, columns)
        read_call(given, callbacks, ported, bool(sets))
        if categorical is not None and not (isinstance(categorical, str) and categorical == "auto"):
            # A frame's names are left to `prepare`, which also knows those that are not text.
            if not is_frame(x) or "categorical" in given.values:
                categorical = columns.by_position("categorical", "categorical_feature", categorical)
            given.put("categorical", categorical, "fit's categorical_feature")
        rows = self._learn_labels(rows, given, init_model)
        automatic = checks.flag("autofit", given.values.pop("autofit", False))
        if automatic:
            _refuse_with_autofit(given, bool(sets), model is not None)
        config, hyper, options = translation.settings(given, metrics, automatic or bool(sets))
        y, others = self._row_arrays(rows, True)
        check_consistent_length(x, y)
        valid = {}
        for name, each in sets.items():
            try:
                valid[name] = (self._features(each.x), *self._row_arrays(each, False))
            except (TypeError, ValueError) as error:
                raise type(error)(f"Evaluation set {name!r}: {error}") from None
        with self._limit_threads():
            if automatic:
                options = {key: value for key, value in options.items() if key not in _NOT_WITH_AUTOFIT} | others
                found, self.autofit_report_ = autofit(
                    x, y, objective=config.objective, config=config, hyper=hyper, return_report=True, **options
                )
                self._keep(found, {}, 0, False)
            else:
                options |= others
                self._train(
                    prepare(x, y, config, hyper, model=model, valid=valid, meanwhile=start_compiling, **options)
                )
        return self

    def _train(self, run: Run) -> None:
        try:
            self._keep(*train_in_chunks(run), run.first_round, run.patience is not None)
        except Exception as error:
            if isinstance(so_far := vars(error).get("model"), Model) and int(so_far.num_rounds) > run.first_round:
                self._keep(so_far, vars(error)["history"], run.first_round, False)
            raise

    def _columns(self, model: Model | None, feature_name: Any) -> Columns:
        """Those of the model to come. A warm start keeps its own, in whichever order a frame has them."""
        if model is not None and model.feature_names is not None:
            return Columns(model.num_features, model.feature_names)
        own = getattr(self, "feature_names_in_", None)
        names = own if feature_name is None or isinstance(feature_name, str) else feature_name
        if names is not None and len(names) != self.n_features_in_:
            raise ValueError(f"feature_name has {len(names)} names, but X has {self.n_features_in_} features.")
        return Columns(self.n_features_in_, None if names is None else list(names))

    def _keep(self, model: Model, history: History, first_round: int, early_stopping: bool) -> None:
        curves = [curve for each in history.values() for curve in each.values()]
        done = max((np.flatnonzero(~np.isnan(curve)).max(initial=-1) + 1 for curve in curves), default=0)
        self.model_, self.n_estimators_ = model, int(model.num_rounds)
        # The columns of an `init_model` may be fewer than the frame's, or in another order.
        if model.feature_names is not None and hasattr(self, "feature_names_in_"):
            self.feature_names_in_, self.n_features_in_ = np.array(model.feature_names, object), model.num_features
        self.best_iteration_ = self.n_estimators_ if early_stopping else None
        self.evals_result_ = {
            name: {metric: curve[:done].tolist() for metric, curve in each.items()} for name, each in history.items()
        }
        added = self.n_estimators_ - first_round
        self.best_score_ = {
            name: {metric: float(curve[added - 1]) for metric, curve in each.items() if added}
            for name, each in history.items()
        }

    def _features(self, X: Features, reset: bool = False) -> Any:
        """`X` after scikit-learn's checks. Frames keep their types, and are matched to the model by name."""
        if is_frame(X) and not reset and hasattr(self, "feature_names_in_"):
            return X
        X = numeric_array("X", X) if isinstance(X, np.ma.MaskedArray) else X
        as_it_is = is_frame(X) or (isinstance(X, jax.Array) and X.ndim == 2)
        return validate_data(
            self, X, reset=reset, skip_check_array=as_it_is, accept_sparse=True, ensure_all_finite=False
        )

    def _predict(self, X: Features, **options: Any) -> np.ndarray:
        check_is_fitted(self)
        with self._limit_threads():
            return predicted(self.model_, self._features(X), self.backend or "auto", options)

    def to_shap(self) -> Any:
        """The model in a form that the shap package reads: `shap.TreeExplainer(estimator.to_shap())`."""
        check_is_fitted(self)
        return to_shap(self.model_)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's number of splits, or their total gain if `importance_type` is "gain"."""
        check_is_fitted(self)
        return np.array(feature_importance(self.model_, kind=translation.importance_kind(self.importance_type)))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


def _refuse_with_autofit(given: Given, has_sets: bool, has_model: bool) -> None:
    unused = [given.given.get(key, key) for key in _NOT_WITH_AUTOFIT if given.values.get(key) not in (None, [])]
    if unused := unused + ["eval_set"] * has_sets + ["init_model"] * has_model:
        raise ValueError(f"autofit=True makes its own folds, start and rounds, so it cannot go with {unused[0]}.")


def settle_objective(given: Given, default: str, allowed: tuple[str, ...]) -> str | Objective:
    """The objective that was given, if it is one of `allowed` or the user's own; or else `default`."""
    objective = given.values.setdefault("objective", default)
    if isinstance(objective, Objective) or callable(objective):
        return objective
    return checks.choice(given.given.get("objective", "objective"), objective, allowed)


def settle_l1(given: Given) -> None:
    """`alpha` where no objective reads it: XGBoost's L1 penalty, unless the parameters are LightGBM's."""
    if given.library == LIGHTGBM:
        given.drop("alpha", "LightGBM's L1 penalty is reg_alpha")
    elif "alpha" in given.values:
        given.move("alpha", "reg_alpha", given.values["alpha"])


def as_numbers(name: str, value: Any) -> Any:
    """`value` with NaN for what is null or masked. scikit-learn's checks would drop a mask."""
    return numeric_array(name, value) if isinstance(value, np.ma.MaskedArray) else row_arrays.from_frame(name, value)


def as_weights(weight: Any, rows: int) -> np.ndarray:
    """Checked weights in float64, from one for each row, one for all, or None."""
    weight = 1 if weight is None else as_numbers("sample_weight", weight)
    weight = np.full(rows, weight, np.float64) if np.isscalar(weight) else np.asarray(weight, np.float64)
    row_arrays.weights(weight, rows)
    return weight
