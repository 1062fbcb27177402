"""The ranker."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self, Unpack

import numpy as np
from jax import Array
from sklearn.utils.validation import check_consistent_length, column_or_1d

from hessboost_jax._data import row_arrays
from hessboost_jax._data.queries import Queries, find_queries
from hessboost_jax._fit.callbacks import Callbacks
from hessboost_jax._fit.padding import bucket, pad_rows
from hessboost_jax._fit.run import Metrics
from hessboost_jax._formats import param_draft
from hessboost_jax._model.model import Model
from hessboost_jax._objectives import ranks
from hessboost_jax._objectives.builtin import names_where
from hessboost_jax._programs.program import program
from hessboost_jax._settings.config import Config
from hessboost_jax._typing import ArrayLike, Features
from hessboost_jax.sklearn._base import Estimator, as_numbers, as_weights, settle_l1, settle_objective
from hessboost_jax.sklearn._evaluation import EvalPair, EvalSet, PerSet, evaluation_sets
from hessboost_jax.sklearn._parameters import takes_ported_names
from hessboost_jax.sklearn._ported_calls import PortedFit, either
from hessboost_jax.sklearn._prediction import PredictOptions
from hessboost_jax.sklearn._translation import Given

_SCORED_RANKS = 10


@takes_ported_names
@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class HessboostRanker(Estimator):
    """Gradient-boosted trees that order the rows of each query, by LambdaRank.

    The parameters are LightGBM's or XGBoost's, or fields of `Config` and `Hyper`. The trained `Model` is `model_`. With
    scikit-learn's metadata routing on, pipelines and searches pass `qid` to `fit` and `score`.

    Examples:
        >>> import numpy as np
        >>> from hessboost_jax.sklearn import HessboostRanker
        >>> X = np.random.default_rng(0).normal(size=(301, 7))
        >>> grades, qid = np.digitize(X[:, 0], [0, 1]), np.arange(301) % 29
        >>> ranker = HessboostRanker(n_estimators=20).fit(X, grades, qid=qid)
        >>> ranker.score(X, grades, qid=qid) > 0.9
        True
    """

    label_gain: Sequence[float] | None = None
    lambdarank_truncation_level: int = Config.lambdarank_truncation_level
    lambdarank_norm: bool = Config.lambdarank_norm
    sigmoid: float = Config.sigmoid

    __metadata_request__fit: ClassVar = {"qid": True}
    __metadata_request__score: ClassVar = {"qid": True}

    def fit(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: ArrayLike | float | None = None,
        *,
        qid: ArrayLike | None = None,
        group: ArrayLike | None = None,
        init_score: ArrayLike | None = None,
        eval_set: EvalPair | Sequence[EvalPair] | None = None,
        eval_X: Features | tuple[Features, ...] | None = None,
        eval_y: ArrayLike | tuple[ArrayLike, ...] | None = None,
        eval_names: Sequence[str] | None = None,
        eval_sample_weight: PerSet | None = None,
        eval_init_score: PerSet | None = None,
        eval_qid: PerSet | None = None,
        eval_group: PerSet | None = None,
        eval_metric: Metrics | None = None,
        categorical_feature: Sequence[int | str] | Literal["auto"] | None = None,
        init_model: Model | Estimator | None = None,
        callbacks: Callbacks | None = None,
        **ported: Unpack[PortedFit],
    ) -> Self:
        """Trains on relevance grades. The arguments not listed here are those of `HessboostRegressor.fit`.

        Args:
            qid: One query id for each row, in any order. Cross-validation can split it with the rows.
            group: In place of `qid`, the sizes of the queries, whose rows then follow each other.
            eval_qid: A list with an entry for each evaluation set, like `eval_group`.

        Returns:
            This estimator, fitted.
        """
        per_set = {"eval_sample_weight": eval_sample_weight, "eval_init_score": eval_init_score}
        init_score, init_model, *lists = either(ported, init_score=init_score, init_model=init_model, **per_set)
        per_set = dict(zip(per_set, lists, strict=True))
        sets = evaluation_sets(
            eval_set, eval_X, eval_y, eval_names, **per_set, eval_group=eval_group, eval_qid=eval_qid
        )
        rows = EvalSet(X, y, sample_weight, init_score, group, qid)
        return self._fit(rows, sets, eval_metric, categorical_feature, init_model, callbacks, ported)

    def _learn_labels(self, rows: EvalSet, given: Given, init_model: Any) -> EvalSet:
        settle_objective(given, "lambdarank", names_where(lambda each: each.kind == "ranking"))
        settle_l1(given)
        return rows

    def _row_arrays(self, rows: EvalSet, training: bool) -> tuple[Any, dict[str, Any]]:
        y = column_or_1d(as_numbers("y", rows.y), dtype=np.float32, warn=True)
        if (rows.qid is None) == (rows.group is None):
            raise ValueError(
                "Give either qid, a query id for each row, or group, the sizes of the queries; for evaluation sets, "
                "eval_qid or eval_group. Pipelines and searches pass qid on once you call "
                "sklearn.set_config(enable_metadata_routing=True)."
            )
        ids = _ids(rows.group, len(y)) if rows.qid is None else row_arrays.query_ids(rows.qid)
        weight = None if rows.weight is None else as_weights(rows.weight, len(y))
        return y, {"weight": weight, "offset": rows.offset, "group": ids}

    def _label_gain(self) -> Any:
        given = param_draft.Draft()
        for name in ("label_gain", "ndcg_exp_gain"):
            param_draft.read(given, name, getattr(self, name, None))
        param_draft.objective_settings(given, None)
        return given.values.get("label_gain")

    def predict(self, X: Features, **options: Unpack[PredictOptions]) -> np.ndarray:
        """[rows]. Within a query, higher ranks first. The options are those of `HessboostRegressor.predict`."""
        return self._predict(X, **options)

    def score(
        self,
        X: Features,
        y: ArrayLike,
        sample_weight: ArrayLike | float | None = None,
        *,
        qid: ArrayLike | None = None,
        group: ArrayLike | None = None,
    ) -> float:
        """The metric "ndcg@10". `qid` and `group` are as in `fit`."""
        y, others = self._row_arrays(EvalSet(X, y, sample_weight, None, group, qid), False)
        gains = ranks.label_gains(Config(objective="lambdarank", label_gain=self._label_gain()))
        (rule, holds, _), weight = ranks.grade_rule(gains), as_weights(sample_weight, len(y)).astype(np.float32)
        row_arrays.refuse_rows("y", y, holds(y), rule, row_arrays.counted(weight))
        check_consistent_length(scores := self.predict(X).astype(np.float32), y)
        arrays, queries = pad_rows((scores, y, weight), find_queries(others["group"], len(y)), bucket(len(y)))
        return float(_ndcg(queries, tuple(gains.tolist()), *arrays))


@program(static=(1,))
def _ndcg(queries: Queries, gains: tuple[float, ...], scores: Array, y: Array, weight: Array) -> Array:
    return ranks.ndcg(queries, np.array(gains, np.float32), _SCORED_RANKS, scores, y, weight)


def _ids(group: Any, rows: int) -> np.ndarray:
    sizes = np.asarray(group)
    counts = sizes.ndim == 1 and sizes.dtype.kind in "iuf" and np.all((sizes >= 1) & (sizes == np.floor(sizes)))
    if not counts or sizes.sum(dtype=np.float64) != rows or len(sizes) == rows > 1:
        raise ValueError(
            f"group must hold the sizes of the queries, which add up to the {rows} rows and are not all 1. For a query "
            "id for each row, use qid."
        )
    return np.repeat(np.arange(len(sizes)), sizes.astype(np.int64))
