"""From LightGBM's and XGBoost's parameters to our settings."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sized
from typing import Any, Literal, NamedTuple

from hessboost_jax._data.bins import MAX_BINS, SAMPLE_SIZE
from hessboost_jax._formats import param_names as names
from hessboost_jax._formats.param_names import LIGHTGBM, XGBOOST
from hessboost_jax._objectives.builtin import DEFINITIONS, names_where, objectives_by_setting
from hessboost_jax._objectives.metrics import normalise_metrics
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import MAX_LEAVES, Config
from hessboost_jax._settings.hyper import RANGES, Hyper

# Settings that count only when another has certain values: (settings, the other, its values).
_ONLY_WITH = (
    # A wrong num_classes is left for Config to refuse.
    *(((key,), "objective", users) for key, users in objectives_by_setting().items() if key != "num_classes"),
    (("packed_levels", "stochastic_rounding", "renew_leaves"), "precision", ("packed",)),
    (("top_rate", "other_rate"), "sampling", ("goss",)),
    (("drop_rate", "skip_drop", "max_drop", "uniform_drop"), "boosting", ("dart",)),
)
_DEFAULTS = {"ours": None, "lightgbm": LIGHTGBM, "xgboost": XGBOOST}
_CONFIG_FIELDS = tuple(field.name for field in dataclasses.fields(Config))


class Settings(NamedTuple):
    """The result of `from_params`, for `fit(X, y, config, hyper, **options)`."""

    config: Config
    hyper: Hyper
    options: dict[str, Any]


@dataclasses.dataclass
class _Draft:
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


def from_params(params: Mapping[str, Any], *, defaults: Literal["ours", "lightgbm", "xgboost"] = "ours") -> Settings:
    """Turns LightGBM's or XGBoost's parameters into `(config, hyper, options)`.

    Values are converted to act as they do in their own library. A misspelt or unsupported name or value is an error.
    One warning names all that has no effect, or works differently here.

    Args:
        params: Names and values. None counts as left out.
        defaults: "ours" keeps this library's defaults for the size of trees, `learning_rate`, `reg_lambda`,
            `min_child_weight` and `min_child_samples`. Other settings have the peer's, if the parameters tell which
            peer that is. "lightgbm" or "xgboost" names the peer, and takes its defaults for those five too.

    Returns:
        A named tuple of a `Config`, a `Hyper` and a dict of keyword arguments, for
        `fit(X, y, config, hyper, **options)`.

    Examples:
        >>> params = {"objective": "binary:logistic", "max_depth": 4, "n_estimators": 50}
        >>> config, hyper, options = hb.from_params(params)
        >>> config.objective, config.growth, options
        ('binary', 'depthwise', {'num_rounds': 50})
    """
    if not isinstance(params, Mapping):
        raise TypeError(f"params must be a dict of names and values; got {type(params).__name__}.")
    draft = _Draft()
    for name, value in params.items():
        _read(draft, name, value)
    named = _DEFAULTS[checks.choice("defaults", defaults, _DEFAULTS)]
    library = _library(draft, [name for name, value in params.items() if value is not None], named)
    if named is not None:
        draft.values, draft.all_defaults = names.GENERAL_DEFAULTS[named] | draft.values, True
    for translate in (_defaults, _objective, _tree_size, _boosting, _sampling, _columns, _metrics):
        translate(draft, library)
    _drop_unused(draft)
    settings = _build(draft)
    if library == XGBOOST and settings.config.objective == "multiclass":
        settings = _with_xgboost_softmax(draft, settings)
    unused = [f"these have no effect here: {', '.join(draft.unused)}"] if draft.unused else []
    if messages := unused + draft.notes:
        warnings.warn(f"from_params: {'; '.join(messages)}.", stacklevel=2)
    return settings


def _read(draft: _Draft, name: str, value: Any) -> None:
    known = {*names.KEYS, *names.NO_EFFECT, *names.OTHER_SEEDS, *names.UNSUPPORTED}
    if name not in known:
        if name in (*_CONFIG_FIELDS, *RANGES):
            raise ValueError(f"{name!r} is this library's own setting; set it with replace on the result's parts.")
        hint = checks.suggestion(str(name).lower(), sorted(known))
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


def _put_read(draft: _Draft, key: str, value: Any, name: str) -> None:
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


def _library(draft: _Draft, given: list[str], named: str | None) -> str | None:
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


def _defaults(draft: _Draft, library: str | None) -> None:
    """Fills in what the peer would, before anything is converted."""
    if library is None:
        return
    values = draft.values
    if library == XGBOOST and values.get("drop_rate") and values.get("boosting", "gbdt") == "gbdt":
        values["boosting"] = "dart"
    if values.get("precision") == "packed" and DEFINITIONS[values.get("objective", "regression")].quantile_leaves:
        # These objectives set their leaves themselves, in LightGBM too.
        values.setdefault("renew_leaves", True)
    for (owner, key, value), defaults in names.DEFAULTS_WITH.items():
        if owner == library and values.get(key) == value:
            values = defaults | values
    draft.values = names.CATEGORY_DEFAULTS[library] | values


def _objective(draft: _Draft, library: str | None) -> None:
    values = draft.values
    objective, spelling = values.get("objective", "regression"), values.pop("spelling", None)
    if spelling in names.OBJECTIVE_NOTES:
        draft.notes.append(f"with {spelling!r}, {names.OBJECTIVE_NOTES[spelling]}")
    definition = DEFINITIONS[objective]
    for name, reader in names.LEVEL_NAMES.items():
        if reader != objective:
            draft.drop(name, f"unused with objective={objective!r}")
        elif name in values:
            draft.move(name, "quantiles", values[name])
    if "alpha" in values:
        key = definition.alpha if library == LIGHTGBM else "reg_alpha"
        if key is None:
            readers = " and ".join(sorted(names_where(lambda each: each.lightgbm.parameter == "alpha"), reverse=True))
            draft.drop("alpha", f"LightGBM reads it only for {readers}; the L1 penalty is reg_alpha")
        else:
            draft.move("alpha", key, values["alpha"])
    if values.get("num_classes") in (0, 1) and "num_classes" not in definition.settings:
        del values["num_classes"]
    if values.get("ndcg_exp_gain") is False:
        draft.move("ndcg_exp_gain", "label_gain", tuple(range(256)))
    values.pop("ndcg_exp_gain", None)
    if library != XGBOOST:
        return
    # One of XGBoost's general settings may serve as the objective's parameter too, as max_delta_step does.
    if (shared := definition.xgboost.parameter) in values and shared in draft.given:
        draft.put(definition.parameter, values[shared], draft.given[shared])
    if objective in ("regression", "cross_entropy") and values.get("scale_pos_weight", 1) != 1:
        raise ValueError(f"scale_pos_weight is not supported with objective={spelling or objective!r}; use weight=.")


def _tree_size(draft: _Draft, library: str | None) -> None:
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
        leaves = None if values.get("growth") == "depthwise" else 1 << depth
    elif library is None and leaves is None and (depth or 0) >= 5:
        draft.notes.append(
            "max_depth limits leaf-wise trees of 31 leaves, as in LightGBM; for XGBoost's, add grow_policy='depthwise'"
        )
    values |= {"max_depth": depth or None, "max_leaves": leaves}


def _boosting(draft: _Draft, library: str | None) -> None:
    values = draft.values
    if values.get("boosting") == "goss":
        draft.move("boosting", "sampling", "goss")
    if values.get("boosting") != "dart":
        return
    if library == XGBOOST:
        draft.notes.append("DART scales trees as LightGBM's does, not as XGBoost's")
    if values.pop("uniform_drop", True) is False:
        draft.notes.append("DART always drops rounds uniformly, as with uniform_drop=True")


def _sampling(draft: _Draft, library: str | None) -> None:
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


def _columns(draft: _Draft, library: str | None) -> None:
    values = draft.values
    if "feature_types" in values:
        draft.move("feature_types", "categorical", values["feature_types"])
    # Our limits include their value. XGBoost's exclude it, and LightGBM counts a bin for missing values as a level.
    if values.get("max_cat_to_onehot", 0) > 0:
        values["max_cat_to_onehot"] -= 1
    if library == XGBOOST and values["max_cat_threshold"] > 1:
        values["max_cat_threshold"] -= 1
    if values.pop("zero_as_missing", False):
        draft.put("missing", 0, "zero_as_missing")
    if values.get("sample_size") == SAMPLE_SIZE:
        del values["sample_size"]
    if values.pop("min_data_in_bin", 1) > 1:
        draft.unused.append("min_data_in_bin (a bin may hold one row)")
    if library == XGBOOST and values.get("max_bins") == 256:
        values["max_bins"] = 255
        draft.notes.append("max_bin=256 is taken as 255, so that the bins and the one for missing values fit a byte")
    if library == XGBOOST and "interaction_constraints" in values:
        draft.notes.append(
            "a feature in no set of interaction_constraints is not used, unlike in XGBoost; give it a set of its own"
        )


def _metrics(draft: _Draft, library: str | None) -> None:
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
    if "ndcg" in metrics:
        ranks = (values.get("lambdarank_truncation_level", 32),) if library == XGBOOST else (1, 2, 3, 4, 5)
        place = metrics.index("ndcg")
        metrics[place : place + 1] = [f"ndcg@{rank}" for rank in sorted(values.pop("eval_at", ranks))]
    draft.drop("eval_at", "it needs metric='ndcg'")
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


def _drop_unused(draft: _Draft) -> None:
    for keys, other, users in _ONLY_WITH:
        if (value := draft.values.get(other, getattr(Config, other))) not in users:
            for key in keys:
                draft.drop(key, f"unused with {other}={value!r}")


def _build(draft: _Draft) -> Settings:
    values = draft.values
    try:
        config = Config(**{key: values.pop(key) for key in _CONFIG_FIELDS if key in values})
        hyper = Hyper(**{key: values.pop(key) for key in RANGES if key in values})
        checks.whole("num_rounds", values.get("num_rounds", 0), 0)
        checks.whole("max_bins", values.get("max_bins", 2), 2, MAX_BINS)
        checks.whole("sample_size", values.get("sample_size", 1), 1, 1 << 24)
    except ValueError as error:
        key = str(error).replace("=", " ").split()[0]
        name = draft.given.get(key, key)
        raise ValueError(str(error) if name == key else f"{error} It was given as {name}.") from None
    return Settings(config, hyper, values)


def _with_xgboost_softmax(draft: _Draft, settings: Settings) -> Settings:
    """Settings under which our softmax grows XGBoost's trees.

    XGBoost's Hessian is 2p(1 - p), and ours is p(1 - p) K / (K - 1) for K classes. With r the ratio of the two, its
    leaf -G / (rH + l) is our -G / (H + l / r) divided by r, and so is its gain.
    """
    hyper, classes = settings.hyper, settings.config.num_classes
    if classes is None:
        draft.notes.append("without num_class, steps are up to twice as large as XGBoost's; give num_class")
        return settings
    ratio = 2 * (classes - 1) / classes
    divided = ("learning_rate", "reg_lambda", "min_child_weight", "cat_l2")
    changes = {name: getattr(hyper, name) / ratio for name in divided}
    changes |= {name: getattr(hyper, name) * ratio for name in ("min_split_gain", "max_delta_step")}
    return settings._replace(hyper=hyper.replace(**changes))
