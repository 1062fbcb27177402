"""The classifier."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Unpack

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from hessboost_jax._data import row_arrays
from hessboost_jax._formats import param_values
from hessboost_jax._model.model import Model
from hessboost_jax._objectives.builtin import names_where
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._settings.objective import Objective
from hessboost_jax._typing import Features
from hessboost_jax._warnings import warn
from hessboost_jax.sklearn._base import Estimator, as_numbers, as_weights, settle_l1, settle_objective
from hessboost_jax.sklearn._evaluation import EvalSet
from hessboost_jax.sklearn._parameters import takes_ported_names
from hessboost_jax.sklearn._prediction import PredictOptions, kind_of
from hessboost_jax.sklearn._translation import Given


@takes_ported_names
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class HessboostClassifier(ClassifierMixin, Estimator):
    """Gradient-boosted trees for two classes or more, with labels of any type that sorts.

    `class_weight` is "balanced" or a dict by label, and multiplies the weights of the training rows. With
    `is_unbalance`, the rarer of two classes weighs as much as the other. The other parameters are LightGBM's or
    XGBoost's, under any alias, or fields of `Config` and `Hyper`. The trained `Model` is `model_`; it numbers the
    classes as `classes_` does.

    For several labels per row, `y` is [rows, labels] of 0 and 1. Each label gets one output, and `classes_` has one
    array for each.

    Examples:
        >>> import numpy as np
        >>> from hessboost_jax.sklearn import HessboostClassifier
        >>> X = np.random.default_rng(0).normal(size=(301, 7))
        >>> classifier = HessboostClassifier(n_estimators=20).fit(X, np.where(X[:, 0] > 0, "yes", "no"))
        >>> classifier.classes_.tolist(), classifier.predict_proba(X).shape
        (['no', 'yes'], (301, 2))
    """

    class_weight: Mapping[Any, float] | Literal["balanced"] | None = None
    scale_pos_weight: float = Hyper.scale_pos_weight
    is_unbalance: bool = False
    vector_leaves: bool = False

    def _learn_labels(self, rows: EvalSet, given: Given, init_model: Any) -> EvalSet:
        settle_l1(given)
        if (table := _label_table(rows.y)) is not None:
            self._learn_label_table(table, given)
        else:
            self._learn_classes(rows.y, given, init_model)
        if not param_values.flag("is_unbalance", given.values.get("is_unbalance", False)):
            return rows
        if table is not None or given.values["objective"] != "binary":
            given.drop("is_unbalance", "it is for objective='binary' with one label a row; use class_weight")
            return rows
        return _balanced(rows, _labels(rows.y, warn_of_column=False) == self.classes_[-1], given)

    def _learn_label_table(self, table: np.ndarray, given: Given) -> None:
        self.classes_: Any = [np.array([0, 1], table.dtype) for _ in table.T]
        self.n_classes_ = 2
        objective = settle_objective(given, "binary", names_where(lambda each: each.link == "sigmoid"))
        if isinstance(objective, Objective) and (objective.link is None or objective.outputs != table.shape[1]):
            raise ValueError(f"For these labels an Objective needs a link, and outputs={table.shape[1]}.")
        if self.class_weight is not None:
            raise ValueError("class_weight cannot go with several labels a row; use sample_weight or scale_pos_weight.")

    def _learn_classes(self, y: Any, given: Given, init_model: Any) -> None:
        y, values = _labels(y, warn_of_column=False), given.values
        check_classification_targets(y)
        if isinstance(init_model, HessboostClassifier):
            if init_model._is_multilabel:
                raise ValueError(f"init_model has {len(init_model.classes_)} labels a row, but y has one.")
            self.classes_ = init_model.classes_
        else:
            self.classes_ = _classes(
                np.unique(y), init_model.model_ if isinstance(init_model, Estimator) else init_model
            )
        self.n_classes_ = count = len(self.classes_)
        # That is the default of XGBoost's classifier, which it leaves for the softmax itself.
        if count > 2 and values.get("spelling") == "binary:logistic":
            del values["objective"]
        allowed = names_where(lambda each: each.link in ("sigmoid", "softmax"))
        objective = settle_objective(given, "multiclass" if count > 2 else "binary", allowed)
        if isinstance(objective, Objective) and (objective.link is None or objective.outputs not in (1, count)):
            raise ValueError(
                f"A classifier's Objective needs a link that gives probabilities, and outputs={count}; or outputs=1 "
                "for two classes."
            )
        if count > 2 and (
            objective in names_where(lambda each: each.link == "sigmoid") or getattr(objective, "outputs", count) == 1
        ):
            raise ValueError(f"This objective is for two classes, but y has {count}.")
        if (stated := values.pop("num_classes", count)) != count and (objective == "multiclass" or stated > 2):
            raise ValueError(f"{given.given['num_classes']} is {stated}, but y has {count} classes.")
        values["num_classes"] = max(count, 2) if objective == "multiclass" else None

    @property
    def _is_multilabel(self) -> bool:
        return isinstance(self.classes_, list)

    def _row_arrays(self, rows: EvalSet, training: bool) -> tuple[Any, dict[str, Any]]:
        if self._is_multilabel:
            if (table := _label_table(rows.y)) is None or table.shape[1] != len(self.classes_):
                raise ValueError(f"y must have a column for each of the {len(self.classes_)} labels.")
            weights = None if rows.weight is None else as_weights(rows.weight, len(table))
            return table.astype(np.int32), {"weight": weights, "offset": rows.offset}
        y = _labels(rows.y, warn_of_column=True)
        distinct, places = np.unique(y, return_inverse=True)
        number = {label: place for place, label in enumerate(self.classes_.tolist())}
        codes = np.array([number.get(label, -1) for label in distinct.tolist()], np.int32)[places]
        row_arrays.refuse_rows("y", y, codes >= 0, "one of the classes of training")
        weight = None if rows.weight is None else as_weights(rows.weight, len(y))
        if training and self.class_weight is not None:
            weight = as_weights(weight, len(y))
            weight = weight * self._class_weights(y, codes, weight)[codes]
        return codes, {"weight": weight, "offset": rows.offset}

    def _class_weights(self, y: np.ndarray, codes: np.ndarray, weight: np.ndarray) -> np.ndarray:
        if isinstance(self.class_weight, Mapping):
            return compute_class_weight(dict(self.class_weight), classes=self.classes_, y=y)
        if not isinstance(self.class_weight, str) or self.class_weight != "balanced":
            raise ValueError(f"class_weight must be None, 'balanced' or a dict; got {self.class_weight!r}.")
        totals = np.bincount(codes, weight, self.n_classes_)
        return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, 1)

    def decision_function(self, X: Features) -> np.ndarray:
        """Margins: [rows] for two classes, where above 0 means `classes_[1]`; else [rows, classes or labels]."""
        margin = self._predict(X, raw_score=True)
        margin = margin.reshape(len(margin), self.model_.num_outputs)
        if margin.shape[1] > 2 or self._is_multilabel:
            return margin
        return margin[:, 0] if margin.shape[1] == 1 else margin[:, 1] - margin[:, 0]

    def predict_proba(self, X: Features, **options: Unpack[PredictOptions]) -> np.ndarray:
        """[rows, classes], or [rows, labels]. The options are those of `predict`."""
        chance = self._predict(X, **options)
        if kind_of(options):
            return chance
        if self.n_classes_ == 1:
            return np.ones((len(chance), 1))
        return np.column_stack([1 - chance, chance]) if self.model_.num_outputs == 1 else chance

    def predict(self, X: Features, **options: Unpack[PredictOptions]) -> np.ndarray:
        """Each row's likeliest class, or its labels; or what `raw_score`, `pred_leaf` or `pred_contrib` asks for."""
        chance = self.predict_proba(X, **options)
        if kind_of(options):
            return chance
        return (chance > 0.5).astype(self.classes_[0].dtype) if self._is_multilabel else self.classes_[chance.argmax(1)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _balanced(rows: EvalSet, positive: np.ndarray, given: Given) -> EvalSet:
    """LightGBM's `is_unbalance`: by the counts of rows, the rarer class is weighted up, but not in the start."""
    if given.values.get("scale_pos_weight", 1) != 1:
        raise ValueError(f"{given.given['is_unbalance']} and scale_pos_weight both weigh the classes; keep one.")
    if positive.all() or not positive.any():
        return rows
    ratio = given.values["scale_pos_weight"] = float(np.sum(~positive) / np.sum(positive))
    # Only positive rows have a factor of their own, so for the others to get one, all rows do.
    return rows if ratio >= 1 else rows._replace(weight=as_weights(rows.weight, len(positive)) / ratio)


def _label_table(y: Any) -> np.ndarray | None:
    """`y` if it has several labels a row, and else None."""
    table = y.toarray() if sparse.issparse(y) else np.asarray(y)
    if table.ndim != 2 or table.shape[1] < 2:
        return None
    numbers = as_numbers("y", y) if table.dtype == object or np.ma.is_masked(y) else table
    row_arrays.refuse_rows("y", numbers, np.isin(numbers, (0, 1)), "0 or 1 if it has several labels a row")
    return table.astype(np.int64) if table.dtype == object else table


def _classes(labels: np.ndarray, model: Model | None) -> np.ndarray:
    """The classes, from the distinct labels and from a warm start's model, which knows only how many there are."""
    if model is None or len(labels) == (count := max(2, model.num_outputs)):
        return labels
    numbers = np.arange(count)
    if labels.dtype.kind in ("biuf" if count == 2 else "iuf") and np.isin(labels, numbers).all():
        if count > 2 and 0 not in labels:
            warn(
                f"y lacks some of the {count} classes of init_model, and a Model keeps no labels, so they are read as "
                "class numbers from 0. If the classes were numbered from 1, give the fitted classifier as init_model."
            )
        return numbers.astype(labels.dtype)
    shown = ", ".join(map(repr, labels[:10].tolist())) + ", ..." * (len(labels) > 10)
    raise ValueError(
        f"The labels in y ({shown}) cannot be matched to the {count} classes of init_model, as a Model keeps no "
        f"labels. Give the fitted classifier as init_model, or number the classes from 0 to {count - 1}."
    )


def _labels(y: Any, warn_of_column: bool) -> np.ndarray:
    if np.ma.is_masked(y):
        row_arrays.refuse_rows("y", np.full(len(y), "masked"), ~y.mask, "known")
    y = column_or_1d(y, warn=warn_of_column)
    if y.dtype.kind == "f":
        row_arrays.refuse_rows("y", y, np.isfinite(y), "finite")
    elif y.dtype == object:
        known = [isinstance(label, str) or (np.isscalar(label) and label == label) for label in y]
        row_arrays.refuse_rows("y", y, np.array(known, bool), "known")
    return y
