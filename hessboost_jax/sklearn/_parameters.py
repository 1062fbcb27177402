"""The estimators' parameters, and the settings that they stand for."""

import dataclasses
import numbers
import re
from typing import Any, Literal

import numpy as np

from hessboost_jax._boosting.start import MAX_ROUNDS
from hessboost_jax._data.bins import MAX_BINS, SAMPLE_SIZE
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Boosting, Config, Growth, Precision, Sampling
from hessboost_jax._settings.hyper import RANGES, Hyper
from hessboost_jax._settings.objective import Objective
from hessboost_jax._typing import BackendName, ImportanceKind, PyTree

IMPORTANCE_KINDS: dict[str, ImportanceKind] = {"split": "count", "gain": "gain"}
_CONFIG_FIELDS = {field.name for field in dataclasses.fields(Config)}
_RENAMED = {"boosting": "boosting_type", "max_leaves": "num_leaves", "quantiles": "alpha", "huber_delta": "alpha"}


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Parameters:
    """What all three estimators take. A name that `Config` or `Hyper` has means the same here."""

    objective: str | Objective | None = None
    n_estimators: int = 100
    learning_rate: float = Hyper.learning_rate
    num_leaves: int | None = None
    max_depth: int | None = -1
    growth: Growth = Config.growth
    boosting_type: Boosting = Config.boosting
    early_stopping_rounds: int | None = None
    min_child_samples: int = Hyper.min_child_samples
    min_child_weight: float = Hyper.min_child_weight
    min_split_gain: float = Hyper.min_split_gain
    reg_alpha: float = Hyper.reg_alpha
    reg_lambda: float = Hyper.reg_lambda
    max_delta_step: float = Hyper.max_delta_step
    subsample: float = Hyper.subsample
    subsample_freq: int = Hyper.subsample_freq
    colsample_bytree: float = Hyper.colsample_bytree
    colsample_bylevel: float = Hyper.colsample_bylevel
    colsample_bynode: float = Hyper.colsample_bynode
    sampling: Sampling = Config.sampling
    top_rate: float = Hyper.top_rate
    other_rate: float = Hyper.other_rate
    drop_rate: float = Hyper.drop_rate
    skip_drop: float = Hyper.skip_drop
    max_drop: int = Hyper.max_drop
    max_bin: int = 255
    subsample_for_bin: int = SAMPLE_SIZE
    missing: float | None = None
    cat_smooth: float = Hyper.cat_smooth
    cat_l2: float = Hyper.cat_l2
    max_cat_to_onehot: int = Hyper.max_cat_to_onehot
    max_cat_threshold: int = Config.max_cat_threshold
    min_data_per_group: int = Hyper.min_data_per_group
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    boost_from_average: bool = Config.boost_from_average
    loss_params: PyTree = None
    precision: Precision = Config.precision
    backend: BackendName = Config.backend
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    importance_type: Literal["split", "gain"] = "split"
    verbose: int | None = None
    n_jobs: int | None = None


def settings(parameters: Parameters, **fixed: Any) -> tuple[Config, Hyper, dict[str, Any]]:
    """`fit`'s config, hyper and options. `fixed` has the fields of the first two that the estimator works out."""
    values = {field.name: getattr(parameters, field.name) for field in dataclasses.fields(parameters)} | fixed
    values |= {"boosting": parameters.boosting_type, "max_leaves": parameters.num_leaves}
    values["max_depth"] = _limit("max_depth", parameters.max_depth)
    if parameters.boosting_type == "goss":
        values |= {"boosting": "gbdt", "sampling": "goss"}
    if _limit("subsample_freq", parameters.subsample_freq) is None:
        values |= {"subsample": 1.0, "subsample_freq": 1}
    checks.choice("importance_type", parameters.importance_type, tuple(IMPORTANCE_KINDS))
    try:
        config = Config(**{name: values.pop(name) for name in _CONFIG_FIELDS & values.keys()})
        hyper = Hyper(**{name: values[name] for name in (*RANGES, "loss_params") if name in values})
    except (TypeError, ValueError) as error:
        message = re.sub(r"\w+", lambda word: _RENAMED.get(word[0], word[0]), str(error))
        raise type(error)(message) from None
    options = {
        "num_rounds": checks.whole("n_estimators", parameters.n_estimators, 0, MAX_ROUNDS),
        "max_bins": checks.whole("max_bin", parameters.max_bin, 2, MAX_BINS),
        "sample_size": checks.whole("subsample_for_bin", parameters.subsample_for_bin, 1, 1 << 24),
        "patience": _limit("early_stopping_rounds", parameters.early_stopping_rounds),
        "missing": parameters.missing,
        "seed": _seed(parameters.random_state),
        "progress": None if parameters.verbose is None else bool(parameters.verbose > 0),
    }
    return config, hyper, options


def _limit(name: str, value: Any) -> int | None:
    """As in LightGBM, 0 and below switch a limit off."""
    if value is None or (isinstance(value, numbers.Integral) and int(value) <= 0):
        return None
    return checks.whole(name, value, 1, MAX_ROUNDS)


def _seed(state: Any) -> int:
    if isinstance(state, np.random.RandomState | np.random.Generator):
        return int.from_bytes(state.bytes(4), "little")
    return 0 if state is None else checks.whole("random_state", state, 0, 2**32 - 1)
