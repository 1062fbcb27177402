"""The other libraries' objectives as an `OutputSpec`, and back. Their names are in each `Definition`."""

import dataclasses
import math
import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from hessboost_jax._formats.exchange.limits import brief, require
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.builtin import DEFINITIONS
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._settings.hyper import RANGES, Hyper

_LINKS = {name: definition.link for name, definition in DEFINITIONS.items()} | {"custom": "identity"}
# The peers' objectives that no definition claims, but whose predictions we can make, are imported as "custom".
_LIGHTGBM = dict.fromkeys(("custom", "fair"), "custom") | {
    theirs: ours for ours, definition in DEFINITIONS.items() for theirs in definition.lightgbm.file_names
}
_XGBOOST = {"binary:logitraw": "custom"} | {
    theirs: ours for ours, definition in DEFINITIONS.items() for theirs in definition.xgboost.file_names
}
_STAND_INS = {"identity": "regression", "exp": "poisson", "sigmoid": "binary", "softmax": "multiclass"}
"""For each link, the objective that is written for one that the peer lacks."""


def _head(objective: str, outputs: int, quantiles: Sequence[float]) -> OutputSpec:
    link = _LINKS[objective]
    levels = (
        tuple(quantiles)
        if objective in DEFINITIONS and DEFINITIONS[objective].has_quantiles and len(quantiles) == outputs
        else ()
    )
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


def xgboost_levels_key(name: str) -> tuple[str, str] | None:
    """The section and the key under which XGBoost's file has the levels of this objective, if it has levels."""
    definition = DEFINITIONS.get(_XGBOOST.get(name, ""))
    if definition is None or not definition.has_quantiles:
        return None
    return str(definition.xgboost.section), definition.xgboost.parameter


def from_xgboost(name: str, outputs: int, quantiles: Sequence[float], version: tuple[int, ...]) -> OutputSpec:
    """The head of an objective's name, as that version of XGBoost predicts."""
    require(name in _XGBOOST, _unsupported(name))
    head = _head(_XGBOOST[name], outputs, quantiles)
    require(
        outputs == 1 or head.objective == "custom" or not DEFINITIONS[head.objective].xgboost.links_levels,
        f"with several levels, {name} has a link that this library lacks; train a model for each level",
    )
    if head.objective == "quantile" and outputs > 1 and version >= (3, 4):
        return dataclasses.replace(head, link="sorted")
    return head


def _exported(head: OutputSpec, known: Mapping[str, str]) -> str:
    """The head's objective if the peer knows it with this link, else a stand-in; "custom" for bare margins."""
    require(
        head.link in _STAND_INS,
        f"it predicts a {head.link} distribution, which the file cannot hold. Save it with hessboost_jax.save",
    )
    if head.objective in known.values() and _LINKS[head.objective] == head.link:
        return head.objective
    return "custom" if head.link == "identity" else _STAND_INS[head.link]


def _parameter(head: OutputSpec, hyper: Hyper | None) -> float | None:
    """The value of the objective's field of `Hyper`; None if it has none, or if that is unknown."""
    if hyper is not None and not isinstance(hyper, Hyper):
        raise TypeError(f"hyper must be the Hyper that trained the model; got {type(hyper).__name__}.")
    definition = DEFINITIONS.get(head.objective)
    if hyper is None or definition is None or definition.link != head.link or definition.parameter not in RANGES:
        return None
    name = definition.parameter
    value = getattr(hyper, name)
    require(not is_traced(value) and np.ndim(value) == 0, f"hyper.{name} must be one number, known on the host")
    return float(value)


def warn_of_unknown_loss(head: OutputSpec, hyper: Hyper | None, library: str) -> None:
    """Warns the exporter's caller if the file lacks a parameter that defines the loss."""
    definition = DEFINITIONS.get(head.objective)
    if (
        hyper is None
        and definition
        and definition.warns_without_parameter
        and getattr(definition, library.lower()).file_names
    ):
        name = definition.parameter
        warnings.warn(
            f"A model does not keep {name}, so the file lacks it. Predictions are right, but {library} will take its "
            f"own default to score or train the model. Pass the Hyper that trained it, or hyper=Hyper({name}=...).",
            stacklevel=3,
        )


def lightgbm_parameters(head: OutputSpec, hyper: Hyper | None) -> Mapping[str, float]:
    """The objective's parameters that are known, by LightGBM's names."""
    result = {"sigmoid": head.slope} if head.link == "sigmoid" else {}
    value = head.quantiles[0] if len(head.quantiles) == 1 else None
    value = value if (given := _parameter(head, hyper)) is None else given
    if value is not None and head.objective in DEFINITIONS and (key := DEFINITIONS[head.objective].lightgbm.parameter):
        result[key] = value
    return result


def to_lightgbm(head: OutputSpec) -> str:
    """The `objective` of a header. With "custom", LightGBM predicts margins."""
    require(head.link != "sorted", "its quantiles are sorted after the trees, which LightGBM cannot do")
    ours = _exported(head, _LIGHTGBM)
    name = ours if ours == "custom" else DEFINITIONS[ours].lightgbm.file_names[0]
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
    ours = _exported(head, _XGBOOST)
    # XGBoost may sort several levels or pass them through a link, so those go as bare outputs.
    if ours == "custom" or (DEFINITIONS[ours].has_quantiles and len(head.quantiles) != 1):
        ours = _STAND_INS["identity"]
    peer = DEFINITIONS[ours].xgboost
    known = dict(peer.entries)
    if DEFINITIONS[ours].has_quantiles:
        known[peer.parameter] = str(list(head.quantiles))
    if ours == "aft":
        known["aft_loss_distribution"] = head.distribution
    if head.link == "softmax":
        known["num_class"] = str(head.outputs)
    if (value := _parameter(head, hyper)) is not None and ours == head.objective:
        known[peer.parameter] = repr(value)
    return {"name": peer.file_names[0], **({} if peer.section is None else {peer.section: known})}
