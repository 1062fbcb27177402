"""The settings that `autofit` tries. They were chosen on the tuning half of the tables in benchmarks/autofit."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from hessboost_jax._numerics import hashing
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper

_BEST_FIRST: dict[str, Any] = {"max_leaves": 32}
_EXTRA: dict[str, Any] = {"max_leaves": 32, "extra_trees": True}
_SYMMETRIC: dict[str, Any] = {"max_leaves": 64, "growth": "symmetric"}
_COMMON = {
    "learning_rate": 0.02,
    "subsample": 0.75,
    "colsample_bynode": 0.4,
    "min_child_samples": 5,
    "min_data_per_group": 10,
    "max_cat_to_onehot": 1 << 16,
}
_RANDOM_CUTS = {"learning_rate": 0.03, "colsample_bynode": 1, "min_child_samples": 2}
_LEVELS = {
    "learning_rate": 0.04,
    "subsample": 0.8,
    "colsample_bynode": 0.8,
    "min_child_samples": 1,
    "min_child_weight": 0,
}
_SORTED = {"max_cat_to_onehot": 4}
_LOOSE = {
    "subsample": 0.9,
    "colsample_bynode": 0.7,
    "min_child_samples": 1,
    "reg_lambda": 0.3,
    "cat_l2": 3,
    "cat_smooth": 3,
}
_PORTFOLIO: tuple[tuple[dict[str, Any], dict[str, Any], float], ...] = (
    (_EXTRA, _RANDOM_CUTS, 2),
    (_EXTRA, _RANDOM_CUTS | _SORTED | _LOOSE, 2),
    (_BEST_FIRST, {}, 2),
    (_SYMMETRIC, _LEVELS | _SORTED | {"random_strength": 0}, 0),
    (_EXTRA, _SORTED | {"max_leaves": 4, "learning_rate": 0.06, "colsample_bynode": 1}, 0),
    (_BEST_FIRST, {"min_child_samples": 2, "reg_lambda": 3}, 0),
    (_SYMMETRIC, _LEVELS | {"max_depth": 4}, 0),
    (_EXTRA, _RANDOM_CUTS | {"learning_rate": 0.035, "reg_lambda": 3}, 0.5),
)
"""Changes to `Config` and to `Hyper`, and `Setting.pace`. Each distinct `Config` is a program to compile."""
_CHOSEN = {
    Config: {"boosting", "sampling", "max_depth"}.union(*(entry[0] for entry in _PORTFOLIO)),
    Hyper: set(_COMMON).union(*(entry[1] for entry in _PORTFOLIO)),
}
_IN_HESSIAN_UNITS = ("reg_lambda", "cat_l2", "min_child_weight")
"""Not `cat_smooth`. It is also the least rows of a level, so scaled by large weights it would rule out every level."""
_UNEVEN = 4
"""Balancing two classes takes the mean weight to at most twice the median, which is not worth doubled histograms."""
_RISE, _HIGHEST_RATE = 0.16, 0.3


class Setting(NamedTuple):
    """One entry of the portfolio.

    Attributes:
        pace: If not 0, its trees begin as stumps and gain so many leaves each stage. So it fits the main effects
            first, and interactions only if the table has enough of them to keep it from stopping.
    """

    config: Config
    hyper: Hyper
    pace: float

    def at_stage(self, stage: int) -> Hyper:
        """The learning rate rises, so that no one rate has to suit all tables.

        A noisy table stops while the steps are still small, and a clean one gets far without thousands of rounds.
        """
        rate, leaves = self.hyper.learning_rate * (1 + _RISE * stage), self.hyper.max_leaves
        if self.pace:
            leaves = min(2 + int(self.pace * stage), self.config.leaf_limit)
            rate = max(rate, self.hyper.learning_rate * 8 / leaves)  # A stump does little, so it takes a longer step.
        return self.hyper.replace(learning_rate=min(rate, _HIGHEST_RATE), max_leaves=leaves)


def refuse_chosen(settings: Config | Hyper) -> None:
    """Raises if the caller set a field that the portfolio would overwrite."""
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        if field.name in _CHOSEN[type(settings)] and np.any(getattr(settings, field.name) != field.default):
            raise ValueError(
                f"autofit chooses {field.name} itself, but it is set to {getattr(settings, field.name)!r}. Leave it "
                "out, or compare settings of your own with cross_validate."
            )


def default_size(cells: int) -> int:
    """How many settings a table of so many rows times columns gets."""
    return len(_PORTFOLIO) if cells <= 1 << 22 else 6 if cells <= 1 << 25 else 3


def are_uneven(weights: np.ndarray) -> bool:
    """Whether these positive weights call for `count_rows`.

    Without it rows are estimated from Hessians, and a typical row passes for the median weight over the mean.
    """
    return math.fsum(weights) > _UNEVEN * len(weights) * float(np.median(weights))


def portfolio(count: int, config: Config, hyper: Hyper, rows: int = 0, typical_weight: float = 1.0) -> list[Setting]:
    """The first `count` settings, on top of the caller's. Past the end of the list come variations of its entries."""
    # One tree for all classes costs less than one for each, and scored as well.
    if config.objective == "multiclass" and not any(config.monotone_constraints or ()):
        config = config.replace(vector_leaves=True)
    settings, scale = [], 1 if rows <= 1 << 16 else 2 if rows <= 1 << 17 else 4  # More rows can fill more leaves.
    for number in range(count):
        kind, changes, pace = _PORTFOLIO[number % len(_PORTFOLIO)]
        own = hyper.replace(**_COMMON | changes)
        own = own if number < len(_PORTFOLIO) else _varied(own, number)
        # Weights multiply the Hessians, so the penalties follow their scale.
        own = own.replace(**{name: getattr(own, name) * typical_weight for name in _IN_HESSIAN_UNITS})
        settings.append(Setting(config.replace(**kind | {"max_leaves": kind["max_leaves"] * scale}), own, pace * scale))
    return settings


def _varied(hyper: Hyper, number: int) -> Hyper:
    rows, columns, penalty = hashing.uniform(hashing.draw(np.uint32(number), np.arange(3))).tolist()
    return hyper.replace(
        subsample=round(0.5 + rows / 2, 2),
        colsample_bynode=round(0.15 + 0.8 * columns, 2),
        reg_lambda=hyper.reg_lambda * (1 << int(5 * penalty)) / 4,
    )
