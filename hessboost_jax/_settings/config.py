"""The static settings."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import numpy as np

from hessboost_jax._numerics.pytrees import Replaceable
from hessboost_jax._objectives.builtin import DEFINITIONS, ObjectiveName, objectives_by_setting
from hessboost_jax._objectives.noise import NoiseName
from hessboost_jax._settings import checks
from hessboost_jax._settings.hyper import RANGES
from hessboost_jax._settings.objective import Objective
from hessboost_jax._typing import BackendName
from pallas_kernels.runtime.backends import BACKENDS

OBJECTIVES = tuple(DEFINITIONS)
MAX_LEAVES = 1 << 16
MAX_SYMMETRIC_DEPTH = 12
Growth = Literal["leafwise", "depthwise", "symmetric"]
Precision = Literal["int32", "exact", "packed"]
Boosting = Literal["gbdt", "rf", "dart"]
Sampling = Literal["rows", "query", "goss"]
_CHOICES = {
    "growth": get_args(Growth),
    "precision": get_args(Precision),
    "backend": BACKENDS,
    "boosting": get_args(Boosting),
    "sampling": get_args(Sampling),
    "aft_loss_distribution": get_args(NoiseName),
}
_RANGES = {
    "max_leaves": (2, MAX_LEAVES),
    "max_depth": (1, MAX_LEAVES),
    "num_classes": (2, 1 << 16),
    "packed_levels": (2, 126),
    "max_cat_threshold": (1, 1024),
    "lambdarank_truncation_level": (1, 1 << 29),
}
_FLAGS = (
    *("vector_leaves", "extra_trees", "count_rows"),
    *("boost_from_average", "stochastic_rounding", "renew_leaves", "lambdarank_norm"),
)
# A setting that would be ignored in silence: (setting, the setting it depends on, the values that use it).
_ONLY_WITH = (
    *((name, "objective", users) for name, users in objectives_by_setting().items() if name not in RANGES),
    ("packed_levels", "precision", ("packed",)),
    ("stochastic_rounding", "precision", ("packed",)),
    ("renew_leaves", "precision", ("packed",)),
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Replaceable):
    """The settings that fix a shape or select code. Changing one compiles a new program."""

    objective: ObjectiveName | Objective = "regression"
    """The name of a built-in objective, or an `Objective`."""
    growth: Growth = "leafwise"
    """"leafwise" splits the best leaf next; "depthwise" goes level by level, left to right; "symmetric" gives
    all nodes of a level the same split."""
    max_leaves: int | None = None
    """Leaves per tree, up to 65,536. Unset, it is 31, but depth-wise growth with a `max_depth` may fill that depth. A
    symmetric tree takes the power of two at or below it."""
    max_depth: int | None = None
    """Splits on the longest path, or None for no limit. A symmetric tree has up to 12, and 6 by default."""
    num_classes: int | None = None
    """The number of classes of "multiclass". `fit` infers it."""
    precision: Precision = "int32"
    """How gradients become integers: "int32", "exact" or "packed"."""
    backend: BackendName = "auto"
    """"auto", "triton", "mosaic", "cpu", "xla" or "portable". All give the same bits."""
    boosting: Boosting = "gbdt"
    """"gbdt", "rf" (a random forest) or "dart"."""
    sampling: Sampling = "rows"
    """What `Hyper.subsample` draws, "rows" or whole queries ("query"); or "goss"."""
    vector_leaves: bool = False
    """One tree for all outputs, in place of one tree for each. Gains are added over the outputs, and size limits use
    their mean Hessian."""
    extra_trees: bool = False
    """Extremely randomised trees: each node tries one random cut of each feature."""
    count_rows: bool = False
    """Count rows for `Hyper.min_child_samples` and the other limits in rows, in place of estimating them from
    Hessians. It doubles the histograms."""
    boost_from_average: bool = True
    """Start from the best constant, in place of zero."""
    monotone_constraints: Sequence[int] | None = None
    """-1, 0 or 1 for each feature."""
    interaction_constraints: Sequence[Sequence[int]] | None = None
    """Sets of feature indices. Each path of a tree stays within one set."""
    max_cat_threshold: int = 32
    """The most levels that a sorted categorical split sends left."""
    quantiles: float | Sequence[float] = 0.9
    """The level of a quantile or an expectile, or a sequence of levels for one output each."""
    sigmoid: float = 1.0
    """The slope of the logistic function in "binary", "lambdarank" and "pairwise"."""
    label_gain: Sequence[float] | None = None
    """The gain of each relevance grade; 2**grade - 1 by default. Its length sets the range of the labels, and it must
    not fall."""
    lambdarank_truncation_level: int = 30
    """Only pairs with a row ranked this high count."""
    lambdarank_norm: bool = True
    """Damp pairs by the gap between their margins, and normalise each query's gradients, as LightGBM does."""
    aft_loss_distribution: NoiseName = "normal"
    """The distribution of the noise in the logarithm of the time, in "aft": "normal", "logistic" or "extreme"."""
    packed_levels: int = 30
    """Steps over the range of the gradients, and of the Hessians, in "packed" precision."""
    stochastic_rounding: bool = True
    """In "packed" precision, round at random in place of to the nearest level."""
    renew_leaves: bool = True
    """In "packed" precision, compute leaf values from the unrounded gradients."""

    def __post_init__(self) -> None:
        vars(self).update(self._normalised())
        self._refuse_conflicts()

    def __repr__(self) -> str:
        changed = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return f"Config({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def leaf_limit(self) -> int:
        """The most leaves that a tree can have under `max_leaves` and `max_depth`."""
        full = 1 << min(self.max_depth or 17, 17)
        if self.growth == "symmetric":
            most = min(full, self.max_leaves or (full if self.max_depth else 64))
            return 1 << (most.bit_length() - 1)
        fills_depth = self.growth == "depthwise" and self.max_depth is not None
        return min(full, self.max_leaves or (full if fills_depth else 31))

    def _normalised(self) -> dict[str, Any]:
        """The fields, checked and hashable."""
        values: dict[str, Any] = {name: checks.choice(name, getattr(self, name), _CHOICES[name]) for name in _CHOICES}
        values |= {name: checks.flag(name, getattr(self, name)) for name in _FLAGS}
        for name, limits in _RANGES.items():
            if getattr(self, name) is not None or getattr(Config, name) is not None:
                values[name] = checks.whole(name, getattr(self, name), *limits)
        if callable(self.objective):
            raise TypeError("objective is a bare function; wrap it: Config(objective=Objective(loss)).")
        if not isinstance(self.objective, Objective):
            checks.choice("objective", self.objective, OBJECTIVES)
        values["sigmoid"] = checks.real("sigmoid", self.sigmoid, 0)
        if np.ndim(self.quantiles):  # type: ignore[arg-type]
            levels = checks.sequence("quantiles", self.quantiles)
            values["quantiles"] = tuple(checks.real("quantiles", level, 0, 1) for level in levels)
        else:
            values["quantiles"] = checks.real("quantiles", self.quantiles, 0, 1)
        if self.label_gain is not None:
            gains = checks.sequence("label_gain", self.label_gain, ordered=True)
            values["label_gain"] = tuple(checks.real("label_gain", gain, high=1e30) for gain in gains)
            if min(gains, default=0) < 0:
                raise ValueError(f"label_gain must not be negative; got {min(gains)}.")
        if self.monotone_constraints is not None:
            name = "monotone_constraints"
            signs = checks.sequence(name, self.monotone_constraints, ordered=True)
            values[name] = tuple(checks.whole(name, sign, -1, 1) for sign in signs)
        if self.interaction_constraints is not None:
            name = "interaction_constraints"
            sets = [checks.sequence(f"each set of {name}", each) for each in checks.sequence(name, getattr(self, name))]
            values[name] = tuple(tuple(sorted({checks.whole(name, index, 0) for index in each})) for each in sets)
        for name in ("quantiles", "label_gain", "interaction_constraints"):
            if values.get(name) == ():
                raise ValueError(f"{name} is empty; leave it out, or give at least one entry.")
        return values

    def _refuse_conflicts(self) -> None:
        if self.growth == "symmetric" and self.leaf_limit > 1 << MAX_SYMMETRIC_DEPTH:
            raise ValueError(f"growth='symmetric' makes up to {MAX_SYMMETRIC_DEPTH} levels; lower max_depth.")
        if self.leaf_limit > MAX_LEAVES:
            raise ValueError(
                f"growth='depthwise' with max_depth={self.max_depth} could make more than {MAX_LEAVES:,} leaves; "
                "set max_leaves."
            )
        for name, other, users in _ONLY_WITH:
            if getattr(self, name) != getattr(Config, name) and getattr(self, other) not in users:
                raise ValueError(
                    f"{name}={getattr(self, name)!r} has no effect with {other}={getattr(self, other)!r}; "
                    f"it needs {other}={' or '.join(map(repr, users))}."
                )
        if self.packed_levels % 2:
            raise ValueError(f"packed_levels must be even, as half are for each sign; got {self.packed_levels}.")
        if self.boosting == "rf" and self.sampling == "goss":
            raise ValueError("boosting='rf' cannot go with sampling='goss': a forest's gradients never change.")
        if self.vector_leaves and any(self.monotone_constraints or ()):
            raise ValueError("vector_leaves=True cannot go with monotone_constraints; use one tree per output.")
        if not self.renew_leaves and isinstance(self.objective, str) and DEFINITIONS[self.objective].quantile_leaves:
            raise ValueError(f"renew_leaves=False cannot go with objective={self.objective!r}, which renews leaves.")
