"""From LightGBM's and XGBoost's parameters to our settings."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from hessboost_jax._data.bins import MAX_BINS, SAMPLE_SIZE
from hessboost_jax._formats import param_draft as shared
from hessboost_jax._formats import param_names as names
from hessboost_jax._formats.param_draft import CONFIG_FIELDS, Draft
from hessboost_jax._formats.param_names import LIGHTGBM, XGBOOST
from hessboost_jax._objectives.builtin import DEFINITIONS, names_where
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import RANGES, Hyper

_DEFAULTS = {"ours": None, "lightgbm": LIGHTGBM, "xgboost": XGBOOST}


class Settings(NamedTuple):
    """The result of `from_params`, for `fit(X, y, config, hyper, **options)`."""

    config: Config
    hyper: Hyper
    options: dict[str, Any]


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
    draft = Draft()
    for name, value in params.items():
        shared.read(draft, name, value)
    named = _DEFAULTS[checks.choice("defaults", defaults, _DEFAULTS)]
    library = shared.library_of(draft, [name for name, value in params.items() if value is not None], named)
    if named is not None:
        draft.values, draft.all_defaults = names.GENERAL_DEFAULTS[named] | draft.values, True
    steps = (shared.tree_size, shared.boosting, shared.sampling, shared.columns, _limits, shared.metrics, _min_delta)
    for translate in (_defaults, _objective, *steps):
        translate(draft, library)
    shared.drop_unused(draft)
    settings = _build(draft)
    if library == XGBOOST and settings.config.objective == "multiclass":
        settings = _with_xgboost_softmax(draft, settings)
    if remarks := draft.remarks():
        warnings.warn(f"from_params: {remarks}.", stacklevel=2)
    return settings


def _defaults(draft: Draft, library: str | None) -> None:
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


def _objective(draft: Draft, library: str | None) -> None:
    values = draft.values
    objective, spelling = values.get("objective", "regression"), values.get("spelling")
    if spelling in names.OBJECTIVE_NOTES:
        draft.notes.append(f"with {spelling!r}, {names.OBJECTIVE_NOTES[spelling]}")
    definition = DEFINITIONS[objective]
    shared.objective_settings(draft, library)
    if "alpha" in values:
        key = definition.alpha if library == LIGHTGBM else "reg_alpha"
        if key is None:
            readers = " and ".join(sorted(names_where(lambda each: each.lightgbm.parameter == "alpha"), reverse=True))
            draft.drop("alpha", f"LightGBM reads it only for {readers}; the L1 penalty is reg_alpha")
        else:
            draft.move("alpha", key, values["alpha"])
    if values.get("num_classes") in (0, 1) and "num_classes" not in definition.settings:
        del values["num_classes"]
    if library != XGBOOST:
        return
    # One of XGBoost's general settings may serve as the objective's parameter too, as max_delta_step does.
    if (general := definition.xgboost.parameter) in values and general in draft.given:
        draft.put(definition.parameter, values[general], draft.given[general])
    if objective in ("regression", "cross_entropy") and values.get("scale_pos_weight", 1) != 1:
        raise ValueError(f"scale_pos_weight is not supported with objective={spelling or objective!r}; use weight=.")


def _limits(draft: Draft, library: str | None) -> None:
    values = draft.values
    # Our limits include their value. XGBoost's exclude it, and LightGBM counts a bin for missing values as a level.
    if values.get("max_cat_to_onehot", 0) > 0:
        values["max_cat_to_onehot"] -= 1
    if library == XGBOOST and values["max_cat_threshold"] > 1:
        values["max_cat_threshold"] -= 1
    if values.get("sample_size") == SAMPLE_SIZE:
        del values["sample_size"]
    if library == XGBOOST and values.get("max_bins") == 256:
        values["max_bins"] = 255
        draft.notes.append("max_bin=256 is taken as 255, so that the bins and the one for missing values fit a byte")


def _min_delta(draft: Draft, library: str | None) -> None:
    if draft.values.get("min_delta") == 0:
        del draft.values["min_delta"]
    if "patience" not in draft.values:
        draft.drop("min_delta", "it needs early_stopping_rounds")


def _build(draft: Draft) -> Settings:
    values = draft.values
    try:
        config = Config(**{key: values.pop(key) for key in CONFIG_FIELDS if key in values})
        hyper = Hyper(**{key: values.pop(key) for key in RANGES if key in values})
        checks.whole("num_rounds", values.get("num_rounds", 0), 0)
        checks.whole("max_bins", values.get("max_bins", 2), 2, MAX_BINS)
        checks.whole("sample_size", values.get("sample_size", 1), 1, 1 << 24)
    except ValueError as error:
        key = str(error).replace("=", " ").split()[0]
        name = draft.given.get(key, key)
        raise ValueError(str(error) if name == key else f"{error} It was given as {name}.") from None
    return Settings(config, hyper, values)


def _with_xgboost_softmax(draft: Draft, settings: Settings) -> Settings:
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
