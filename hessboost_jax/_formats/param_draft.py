"""A peer's parameters on their way to our settings: the steps that `from_params` and the estimators share."""

import dataclasses
import math
from collections.abc import Collection, Sized
from typing import Any

import numpy as np

from hessboost_jax._formats import param_names as names
from hessboost_jax._formats.param_names import LIGHTGBM, XGBOOST
from hessboost_jax._objectives.builtin import DEFINITIONS, objectives_by_setting
from hessboost_jax._objectives.metrics import normalise_metrics
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import MAX_LEAVES, Config
from hessboost_jax._settings.hyper import RANGES

CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(Config))
# Settings that count only when another has certain values: (settings, the other, its values).
_ONLY_WITH = (
    # A wrong num_classes is left for Config to refuse.
    *(((key,), "objective", users) for key, users in objectives_by_setting().items() if key != "num_classes"),
    (("packed_levels", "stochastic_rounding", "renew_leaves"), "precision", ("packed",)),
    (("top_rate", "other_rate"), "sampling", ("goss",)),
    (("drop_rate", "skip_drop", "max_drop", "uniform_drop"), "boosting", ("dart",)),
)


@dataclasses.dataclass
class Draft:
    """Values by our names, the name that each was given under, and what the warning will say."""

    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    given: dict[str, str] = dataclasses.field(default_factory=dict)
    unused: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    all_defaults: bool = False

    def put(self, key: str, value: Any, name: str) -> None:
        if key in self.values and self.values[key] != value:
            raise ValueError(
                f"{self.given[key]} and {name} both set {key}, to {self.values[key]!r} and {value!r}; keep one."
            )
        self.values[key] = value
        self.given.setdefault(key, name)

    def move(self, source: str, key: str, value: Any) -> None:
        """Sets `key` in place of `source`."""
        del self.values[source]
        self.put(key, value, self.given[source])

    def drop(self, key: str, reason: str) -> None:
        if self.values.pop(key, None) is not None:
            self.unused.append(f"{self.given[key]} ({reason})")

    def remarks(self) -> str:
        """All that a warning has to say, or nothing."""
        unused = [f"these have no effect here: {', '.join(self.unused)}"] if self.unused else []
        return "; ".join(unused + self.notes)


def read(draft: Draft, name: str, value: Any) -> None:
    """Checks one name, and puts its value."""
    if name not in names.KNOWN:
        if name in (*CONFIG_FIELDS, *RANGES):
            raise ValueError(f"{name!r} is this library's own setting; set it with replace on the result's parts.")
        hint = checks.suggestion(str(name).lower(), sorted(names.KNOWN))
        raise ValueError(f"{name!r} is not a training parameter of LightGBM or XGBoost.{hint}")
    key = names.KEYS.get(name)
    if key == "objective" and callable(value):
        raise TypeError(f"{name} is a function written for another library; use Config(objective=Objective(loss)).")
    if value is None:
        if key == "objective":
            draft.notes.append(f"{name} is None, so it is 'regression'; a classifier needs it named")
    elif key is not None:
        value = names.SETTINGS[key].read(name, value)
        if value is not None and not (key == "missing" and isinstance(value, float) and math.isnan(value)):
            _put_read(draft, key, value, name)
    elif name in names.NO_EFFECT:
        draft.unused.append(name)
    elif name in names.OTHER_SEEDS:
        draft.unused.append(f"{name} (seed decides every draw)")
    else:
        _refuse_unless_off(name, value)


def _put_read(draft: Draft, key: str, value: Any, name: str) -> None:
    """Puts a value. An objective's spelling is kept besides, as it tells the library."""
    if key == "objective":
        if value not in names.OBJECTIVES:
            nearest = names.NEAREST_OBJECTIVES.get(value)
            hint = f" The nearest is {nearest!r}." if nearest else checks.suggestion(value, names.OBJECTIVES)
            raise ValueError(f"{name}={value!r} is not supported.{hint} For your own loss, use Objective.")
        draft.values["spelling"], value = value, names.OBJECTIVES[value]
    draft.put(key, value, name)


def _refuse_unless_off(name: str, value: Any) -> None:
    entry = names.UNSUPPORTED[name]
    empty = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) == 0
    if empty or (entry.off and entry.read(name, value) in entry.off):
        return
    allowed = f", or set it to {' or '.join(map(repr, entry.off))}" if entry.off else ""
    raise ValueError(f"{name}={value!r} is not supported; leave it out{allowed}. {entry.advice}".rstrip())


def library_of(draft: Draft, given: list[str], named: str | None) -> str | None:
    """Whose parameters these are, if the objective, the caller or the names tell."""
    if (spelling := draft.values.get("spelling")) is not None:
        library = XGBOOST if ":" in spelling else LIGHTGBM
        if named not in (None, library):
            raise ValueError(f"defaults names {named}, but objective={spelling!r} is {library}'s.")
        return library
    if named is not None:
        return named
    owners = {names.OWNERS[name] for name in given if name in names.OWNERS}
    if "tree_method" in given or (not owners and any(name in names.XGBOOST_HABITS for name in given)):
        owners.add(XGBOOST)
    return owners.pop() if len(owners) == 1 else None


def objective_settings(draft: Draft, library: str | None) -> None:
    """XGBoost's names for the levels of quantiles and for the gains of grades, and its starting score."""
    values, objective = draft.values, draft.values.get("objective", "regression")
    # With this objective XGBoost's predictions are margins, and so is its base_score.
    if values.pop("spelling", None) == "binary:logitraw" and "base_score" in values:
        values["base_score"] = (1 / (1 + np.exp(-np.asarray(values["base_score"], np.float64)))).tolist()
    for name, reader in names.LEVEL_NAMES.items():
        if reader != objective:
            draft.drop(name, f"unused with objective={objective!r}")
        elif name in values:
            draft.move(name, "quantiles", values[name])
    if values.get("ndcg_exp_gain") is False:
        draft.move("ndcg_exp_gain", "label_gain", tuple(range(256)))
    values.pop("ndcg_exp_gain", None)


def tree_size(draft: Draft, library: str | None) -> None:
    """`max_depth`, `max_leaves` and `growth`."""
    values = draft.values
    depth, leaves = values.pop("max_depth", None), values.pop("max_leaves", None)
    as_xgboost = (library == XGBOOST or "growth" in values) and draft.given.get("max_leaves") not in names.OWNERS
    if as_xgboost and (depth, leaves) != (None, None):
        values.setdefault("growth", "depthwise")
    if leaves == 0 or (leaves is None and depth is not None and as_xgboost):
        if not depth or depth >= MAX_LEAVES.bit_length():
            raise ValueError(
                f"A tree needs a size of at most {MAX_LEAVES:,} leaves: set max_leaves above 0, or max_depth from 1 "
                f"to {MAX_LEAVES.bit_length() - 1}."
            )
        leaves = None if values.get("growth", "leafwise") != "leafwise" else 1 << depth
    elif library is None and leaves is None and (depth or 0) >= 5:
        draft.notes.append(
            "max_depth limits leaf-wise trees of 31 leaves, as in LightGBM; for XGBoost's, add grow_policy='depthwise'"
        )
    values |= {"max_depth": depth or None, "max_leaves": leaves}


def boosting(draft: Draft, library: str | None) -> None:
    """GOSS and DART."""
    values = draft.values
    if values.get("boosting") == "goss":
        draft.move("boosting", "sampling", "goss")
    if values.get("boosting") != "dart":
        return
    if library == XGBOOST:
        draft.notes.append("DART scales trees as LightGBM's does, not as XGBoost's")
    if values.pop("uniform_drop", True) is False:
        draft.notes.append("DART always drops rounds uniformly, as with uniform_drop=True")


def sampling(draft: Draft, library: str | None) -> None:
    """The sampling of rows."""
    values = draft.values
    never = values.get("subsample_freq", 0 if library == LIGHTGBM else 1) == 0
    if never:
        values.pop("subsample_freq", None)
        if 0 < values.get("subsample", 1) < 1:
            draft.drop("subsample", "LightGBM samples rows only if bagging_freq is above 0")
    by_query = values.pop("bagging_by_query", False)
    if values.get("sampling") == "goss":
        if by_query or values.get("subsample", 1) != 1:
            raise ValueError(f"GOSS cannot go with {draft.given['bagging_by_query' if by_query else 'subsample']}.")
    elif by_query:
        values["sampling"] = "query"


def columns(draft: Draft, library: str | None) -> None:
    """Categorical columns, missing values and bins."""
    values = draft.values
    if "feature_types" in values:
        draft.move("feature_types", "categorical", values["feature_types"])
    if values.pop("zero_as_missing", False):
        draft.put("missing", 0, "zero_as_missing")
    if values.pop("min_data_in_bin", 1) > 1:
        draft.unused.append("min_data_in_bin (a bin may hold one row)")
    if library == XGBOOST and "interaction_constraints" in values:
        draft.notes.append(
            "a feature in no set of interaction_constraints is not used, unlike in XGBoost; give it a set of its own"
        )


def metrics(draft: Draft, library: str | None) -> None:
    """The metrics, with the one that early stopping follows first."""
    values = draft.values
    metrics = ["ndcg" if name == "lambdarank" else name for name in values.pop("metrics", ())]
    # fit refuses metrics without a validation set, so the peer's default is named only where one is implied.
    # Unless it was asked for, it would also collide with a caller's own `metrics=`.
    implied = "eval_at" in values or (draft.all_defaults and values.get("patience"))
    if not metrics and library is not None and implied:
        metrics = names.peer_of(values.get("objective", "regression"), library).metric.split()
    for name in metrics:
        if library is not None and name in DEFINITIONS and (note := names.peer_of(name, library).metric_note):
            draft.notes.append(note)
    # LightGBM scores both at each rank of eval_at. XGBoost's names carry their own.
    ranked = [name for name in metrics if name == "ndcg" or (name == "map" and library != XGBOOST)]
    ranks: Any = (values.get("lambdarank_truncation_level", 32),) if library == XGBOOST else (1, 2, 3, 4, 5)
    ranks = sorted(values.pop("eval_at", ranks)) if ranked else ranks
    for name in ranked:
        place = metrics.index(name)
        metrics[place : place + 1] = [f"{name}@{rank}" for rank in ranks]
    draft.drop("eval_at", "it needs the metric 'ndcg' or 'map'")
    first_only = values.pop("first_metric_only", False)
    if not values.get("patience"):
        values.pop("patience", None)
    elif library == XGBOOST:
        # XGBoost stops on its last metric, and fit on its first.
        metrics = metrics[-1:] + metrics[:-1]
    elif len(metrics) > 1 and not first_only:
        draft.notes.append(f"early stopping watches only the first metric, {metrics[0]}")
    if metrics:
        values["metrics"] = normalise_metrics(list(dict.fromkeys(metrics)))


def drop_unused(draft: Draft, keep: Collection[str] = ()) -> None:
    """Drops the settings that another switches off, apart from those to `keep`."""
    for keys, other, users in _ONLY_WITH:
        if (value := draft.values.get(other, getattr(Config, other))) not in users:
            for key in (key for key in keys if key not in keep):
                draft.drop(key, f"unused with {other}={value!r}")
