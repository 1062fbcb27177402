"""The record that says all that the library knows of a built-in objective. `builtin` holds one for each."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from hessboost_jax._objectives.formula import Formula
from hessboost_jax._objectives.labels import LabelRule, Survival
from hessboost_jax._objectives.links import DISTRIBUTIONS, OutputSpec
from hessboost_jax._objectives.resolved import ResolvedObjective

if TYPE_CHECKING:
    from hessboost_jax._settings.config import Config


@dataclasses.dataclass(frozen=True)
class Peer:
    """An objective as LightGBM or XGBoost knows it. Each list of names is one string, divided by spaces.

    Attributes:
        names: What `from_params` takes for it. Empty if the peer lacks it.
        in_files: The objectives of model files that are imported as this one; by default the first of `names`. An
            export writes the first, or without any, another objective with the same link.
        nearest_to: The peer's objectives that we lack, for which `from_params` suggests this one.
        parameter: The peer's name for `Definition.parameter`.
        defaults: The peer's defaults that come with the objective, by the keys of `param_names.SETTINGS`.
        notes: For some of `names`, what works differently here. `from_params` warns of it.
        metric: The peer's default metric, where it is not ours.
        metric_note: How our metric of the objective's name differs from the peer's.
        section: The section of XGBoost's file that holds the objective's parameters; None if it has none.
        entries: What that section always holds.
        links_levels: Whether the peer passes several levels through a link that we lack, so they cannot be imported.
    """

    names: str = ""
    _: dataclasses.KW_ONLY
    in_files: str = ""
    nearest_to: str = ""
    parameter: str = ""
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    metric: str = ""
    metric_note: str = ""
    section: str | None = "reg_loss_param"
    entries: Mapping[str, str] = dataclasses.field(default_factory=dict)
    links_levels: bool = False

    @property
    def file_names(self) -> list[str]:
        return self.in_files.split() or self.names.split()[:1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Definition:
    """A built-in objective.

    Attributes:
        name: The value of `Config.objective`, which model files keep.
        build: `(head, config) -> ResolvedObjective`: the gradients, the starting margin and the rule for leaves.
        kind: Which estimator takes it. A ranking objective needs queries.
        link: One of `links.LINKS`.
        labels: What labels must be, or `config -> LabelRule`; None if any finite label will do.
        survival: For labels [rows, 2] that tell of a time, how they do. It has their rule.
        multi_target: Whether labels may be [rows, outputs], for one output each.
        metric: The name of the default metric, or the formula of a new one, which takes the objective's name.
        metric_aliases: Other names of that new metric.
        settings: The fields of `Config` and `Hyper` that count only with the objectives that list them. With
            "quantiles" it has an output for each level, and with "num_classes" one for each class.
        parameter: The field of `Config` or `Hyper` that the peers' model files hold.
        warns_without_parameter: Whether that is a field of `Hyper` without which the peer would score another loss.
        quantile_leaves: Whether leaves are quantiles of the residuals in place of Newton steps, as LightGBM's
            `RenewTreeOutput` makes them.
        lightgbm: Its names and habits in LightGBM.
        xgboost: The same for XGBoost.
    """

    name: str
    build: Callable[[OutputSpec, "Config"], ResolvedObjective]
    kind: Literal["regression", "classification", "ranking", "distribution", "survival"] = "regression"
    link: str = "identity"
    labels: LabelRule | Callable[["Config"], LabelRule] | None = None
    survival: Survival | None = None
    multi_target: bool = True
    metric: str | Formula
    metric_aliases: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    parameter: str = ""
    warns_without_parameter: bool = False
    quantile_leaves: bool = False
    lightgbm: Peer = Peer()
    xgboost: Peer = Peer()

    @property
    def has_quantiles(self) -> bool:
        """Whether it has an output for each level in `Config.quantiles`."""
        return "quantiles" in self.settings

    @property
    def alpha(self) -> str | None:
        """The setting that `alpha` stands for, in LightGBM's parameters and in the regressor."""
        return self.parameter if self.has_quantiles or self.lightgbm.parameter == "alpha" else None

    @property
    def in_label_units(self) -> bool:
        """Whether margins are on the labels' own scale, so that float32 must resolve the labels' variation."""
        return (self.kind == "regression" and self.link == "identity") or self.link == "normal"

    def resolve(self, config: "Config", label_shape: tuple[int, ...]) -> ResolvedObjective:
        """The objective for these settings and labels of this shape."""
        resolved = self.build(self._output_spec(config, label_shape), config)
        metric = self.metric if isinstance(self.metric, str) else self.name
        rule = self.labels(config) if callable(self.labels) else self.labels
        rule = rule if self.survival is None else self.survival.rule
        return dataclasses.replace(resolved, metric=metric, labels=rule, survival=self.survival)

    def _output_spec(self, config: "Config", shape: tuple[int, ...]) -> OutputSpec:
        if self.survival is not None:
            if shape[1:] != (2,):
                raise ValueError(
                    f"y must have shape [rows, 2] for objective={self.name!r}: {self.survival.columns}; got {shape}."
                )
            return OutputSpec(self.name, link=self.link, distribution=config.aft_loss_distribution)
        if len(shape) > (2 if self.multi_target else 1):
            wanted = "[rows] or [rows, outputs]" if self.multi_target else "[rows]"
            raise ValueError(f"y must have shape {wanted} for objective={self.name!r}; got {shape}.")
        if self.has_quantiles:
            levels = np.asarray(config.quantiles)
            each = tuple(levels.ravel().tolist())
            return OutputSpec(self.name, levels.size, levels.ndim == 0, self.link, quantiles=each)
        if "num_classes" in self.settings:
            if config.num_classes is None:
                raise ValueError(f"objective={self.name!r} needs num_classes in the Config; only fit infers it.")
            return OutputSpec(self.name, config.num_classes, False, self.link)
        if self.link in DISTRIBUTIONS:
            return OutputSpec(self.name, 2, False, self.link)
        slope = config.sigmoid if self.link == "sigmoid" else 1.0
        return OutputSpec(self.name, shape[1] if len(shape) == 2 else 1, len(shape) == 1, self.link, slope)
