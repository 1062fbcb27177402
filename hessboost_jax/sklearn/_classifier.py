"""The classifier."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from hessboost_jax._data import row_arrays
from hessboost_jax._model.model import Model
from hessboost_jax._objectives.builtin import names_where
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._settings.objective import Objective
from hessboost_jax._typing import Features
from hessboost_jax._warnings import warn
from hessboost_jax.sklearn._base import Estimator, as_weights
from hessboost_jax.sklearn._evaluation import EvalSet


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class HessboostClassifier(ClassifierMixin, Estimator):
    """Gradient-boosted trees for two classes or more, with labels of any type that sorts.

    `class_weight` is "balanced" or a dict by label, and multiplies the weights of the training rows. The other
    parameters are LightGBM's, or fields of `Config` and `Hyper`. The trained `Model` is `model_`; it numbers the
    classes as `classes_` does.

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
    vector_leaves: bool = False

    def _learn_labels(self, y: Any, weight: Any, init_model: Any) -> dict[str, Any]:
        y = _labels(y, warn_of_column=False)
        check_classification_targets(y)
        if isinstance(init_model, HessboostClassifier):
            self.classes_: np.ndarray = init_model.classes_
        else:
            self.classes_ = _classes(
                np.unique(y), init_model.model_ if isinstance(init_model, Estimator) else init_model
            )
        self.n_classes_ = count = len(self.classes_)
        objective = self._objective(
            "multiclass" if count > 2 else "binary", names_where(lambda each: each.link in ("sigmoid", "softmax"))
        )
        if isinstance(objective, Objective) and (objective.link is None or objective.outputs not in (1, count)):
            raise ValueError(
                f"A classifier's Objective needs a link that gives probabilities, and outputs={count}; or outputs=1 "
                "for two classes."
            )
        if count > 2 and (
            objective in names_where(lambda each: each.link == "sigmoid") or getattr(objective, "outputs", count) == 1
        ):
            raise ValueError(f"This objective is for two classes, but y has {count}.")
        return {"objective": objective, "num_classes": max(count, 2) if objective == "multiclass" else None}

    def _row_arrays(self, rows: EvalSet, training: bool) -> tuple[Any, dict[str, Any]]:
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
        """Margins: [rows] for two classes, where above 0 means `classes_[1]`; else [rows, classes]."""
        margin = self._predict(X, raw=True)
        margin = margin.reshape(len(margin), self.model_.num_outputs)
        return margin if margin.shape[1] > 2 else margin[:, 0] if margin.shape[1] == 1 else margin[:, 1] - margin[:, 0]

    def predict_proba(self, X: Features) -> np.ndarray:
        """[rows, classes]."""
        chance = self._predict(X)
        if self.n_classes_ == 1:
            return np.ones((len(chance), 1))
        return np.column_stack([1 - chance, chance]) if self.model_.num_outputs == 1 else chance

    def predict(self, X: Features) -> np.ndarray:
        """The likeliest class of each row."""
        likeliest = self.predict_proba(X).argmax(1)
        return self.classes_[likeliest]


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
