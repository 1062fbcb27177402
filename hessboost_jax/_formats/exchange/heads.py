"""The other libraries' objectives as heads, and back."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from hessboost_jax._formats.exchange.limits import brief, require
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._settings.hyper import Hyper

_LINKS = {
    **dict.fromkeys(("regression", "regression_l1", "huber", "quantile", "lambdarank", "custom"), "identity"),
    **dict.fromkeys(("poisson", "gamma", "tweedie"), "exp"),
    **dict.fromkeys(("binary", "cross_entropy"), "sigmoid"),
    "multiclass": "softmax",
}
_LIGHTGBM = {name: name for name in _LINKS} | {
    "xentropy": "cross_entropy",
    "multiclassova": "binary",
    "rank_xendcg": "lambdarank",
    "fair": "custom",
    "mape": "custom",
}
_TO_XGBOOST = {
    "regression": "reg:squarederror",
    "regression_l1": "reg:absoluteerror",
    "huber": "reg:pseudohubererror",
    "quantile": "reg:quantileerror",
    "poisson": "count:poisson",
    "gamma": "reg:gamma",
    "tweedie": "reg:tweedie",
    "binary": "binary:logistic",
    "cross_entropy": "reg:logistic",
    "multiclass": "multi:softprob",
    "lambdarank": "rank:ndcg",
}
_XGBOOST = {theirs: ours for ours, theirs in _TO_XGBOOST.items()} | {
    "reg:linear": "regression",
    "multi:softmax": "multiclass",
    "rank:pairwise": "lambdarank",
    "rank:map": "lambdarank",
    **dict.fromkeys(("binary:logitraw", "reg:squaredlogerror", "survival:cox", "survival:aft"), "custom"),
}
_PLAINEST = {"identity": "custom", "sorted": "quantile", "exp": "poisson", "sigmoid": "binary", "softmax": "multiclass"}

# The field of Hyper that an objective reads: its name there, in LightGBM, and in XGBoost.
_PARAMETERS = {
    "huber": ("huber_delta", "alpha", "huber_slope"),
    "tweedie": ("tweedie_variance_power",) * 3,
    "poisson": ("poisson_max_delta_step", "poisson_max_delta_step", "max_delta_step"),
    "binary": ("scale_pos_weight",) * 3,
}
_XGBOOST_SECTIONS = {
    "huber": "pseudo_huber_param",
    "quantile": "quantile_loss_param",
    "poisson": "poisson_regression_param",
    "tweedie": "tweedie_regression_param",
    "multiclass": "softmax_multiclass_param",
    "lambdarank": "lambdarank_param",
}


def _head(objective: str, outputs: int, quantiles: Sequence[float]) -> OutputSpec:
    link = _LINKS[objective]
    levels = tuple(quantiles) if objective == "quantile" and len(quantiles) == outputs else ()
    return OutputSpec(objective, outputs, outputs == 1 and link != "softmax", link, quantiles=levels)


def _unsupported(objective: str) -> str:
    return f"its objective is {brief(objective)}, whose predictions this library cannot make"


def from_lightgbm(line: str, outputs: int, quantiles: Sequence[float]) -> OutputSpec:
    """The head of a header's `objective`, such as "binary sigmoid:1"."""
    name, *options = line.split() or [""]
    settings = {key: value for key, _, value in (option.partition(":") for option in options)}
    require(name in _LIGHTGBM and settings.keys() <= {"sigmoid", "num_class"}, _unsupported(line))
    several = name.startswith("multiclass")
    require(
        name == "custom" or (settings.get("num_class") == str(outputs) if several else outputs == 1),
        f"its objective {brief(line)} does not suit {outputs} trees a round",
    )
    head = _head(_LIGHTGBM[name], outputs, quantiles)
    if head.objective != "binary":
        return head
    try:
        slope = float(settings.get("sigmoid", ""))
    except ValueError:
        slope = math.nan
    require(slope > 0, f"its objective {brief(line)} has no positive sigmoid")
    return dataclasses.replace(head, slope=slope)


def from_xgboost(name: str, outputs: int, quantiles: Sequence[float], version: tuple[int, ...]) -> OutputSpec:
    """The head of an objective's name, as that version of XGBoost predicts."""
    require(name in _XGBOOST, _unsupported(name))
    head = _head(_XGBOOST[name], outputs, quantiles)
    if name.startswith("survival:"):
        return dataclasses.replace(head, link="exp")
    if head.objective == "quantile" and outputs > 1 and version >= (3, 4):
        return dataclasses.replace(head, link="sorted")
    return head


def _exported(head: OutputSpec) -> str:
    """The head's objective if its link is the usual one, else one that has its link."""
    return head.objective if _LINKS.get(head.objective) == head.link else _PLAINEST[head.link]


def _parameter(head: OutputSpec, hyper: Hyper | None) -> float | None:
    """The value of the objective's field of `Hyper`; None if it has none, or if that is unknown."""
    if hyper is not None and not isinstance(hyper, Hyper):
        raise TypeError(f"hyper must be the Hyper that trained the model; got {type(hyper).__name__}.")
    if hyper is None or head.objective not in _PARAMETERS or _exported(head) != head.objective:
        return None
    name = _PARAMETERS[head.objective][0]
    value = getattr(hyper, name)
    require(not is_traced(value) and np.ndim(value) == 0, f"hyper.{name} must be one number, known on the host")
    return float(value)


def warn_of_unknown_loss(head: OutputSpec, hyper: Hyper | None, library: str) -> None:
    """Warns the exporter's caller if the file lacks a parameter that defines the loss."""
    if hyper is None and head.objective in ("huber", "tweedie"):
        name = _PARAMETERS[head.objective][0]
        warnings.warn(
            f"A model does not keep {name}, so the file lacks it. Predictions are right, but {library} will take its "
            f"own default to score or train the model. Pass the Hyper that trained it, or hyper=Hyper({name}=...).",
            stacklevel=3,
        )


def lightgbm_parameters(head: OutputSpec, hyper: Hyper | None) -> Mapping[str, float]:
    """The objective's parameters that are known, by LightGBM's names."""
    result = {"sigmoid": head.slope} if head.link == "sigmoid" else {}
    if len(head.quantiles) == 1:
        result["alpha"] = head.quantiles[0]
    if (value := _parameter(head, hyper)) is not None:
        result[_PARAMETERS[head.objective][1]] = value
    return result


def to_lightgbm(head: OutputSpec) -> str:
    """The `objective` of a header. With "custom", LightGBM predicts margins."""
    name = _exported(head)
    require(head.link != "sorted", "its quantiles are sorted after the trees, which LightGBM cannot do")
    if head.link == "softmax":
        return f"multiclass num_class:{head.outputs}"
    if head.outputs > 1:
        require(head.link != "exp", "LightGBM has no objective with the exp link and several outputs")
        return f"multiclassova num_class:{head.outputs} sigmoid:{head.slope!r}" if head.link == "sigmoid" else "custom"
    return (
        f"binary sigmoid:{head.slope!r}" if head.link == "sigmoid" and (name == "binary" or head.slope != 1) else name
    )


def to_xgboost(head: OutputSpec, hyper: Hyper | None) -> dict[str, object]:
    """The `objective` of a learner, with the parameters that are known. XGBoost needs their section even if empty."""
    require(head.link != "sorted", "its quantiles are sorted after the trees, which only some versions of XGBoost do")
    ours = _exported(head)
    # Some versions sort several quantiles, so those go as plain outputs.
    if ours == "custom" or (ours == "quantile" and len(head.quantiles) != 1):
        ours = "regression"
    known = {
        "quantile": {"quantile_alpha": str(list(head.quantiles))},
        "multiclass": {"num_class": str(head.outputs)},
        "lambdarank": {"lambdarank_pair_method": "topk"},
    }.get(ours, {})
    if (value := _parameter(head, hyper)) is not None:
        known[_PARAMETERS[ours][2]] = repr(value)
    section = {} if ours == "regression_l1" else {_XGBOOST_SECTIONS.get(ours, "reg_loss_param"): known}
    return {"name": _TO_XGBOOST[ours], **section}
