"""The settings that `autofit` tries. They were chosen on the tuning half of the tables in benchmarks/autofit."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from hessboost_jax._numerics import hashing
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper

MOST_LEAVES = 32
_LEAFWISE = {"max_leaves": MOST_LEAVES}
_ONE_HOT = {"max_cat_to_onehot": 1 << 16}
_COMMON = {
    "learning_rate": 0.02,
    "subsample": 0.75,
    "colsample_bynode": 0.4,
    "min_child_samples": 5,
    "min_data_per_group": 10,
}
_PORTFOLIO: tuple[tuple[dict[str, Any], dict[str, Any]], ...] = (
    (_LEAFWISE, {"max_leaves": 12}),
    (_LEAFWISE, {"max_leaves": 32, "min_child_samples": 2, "reg_lambda": 3, **_ONE_HOT}),
    (_LEAFWISE, {"max_leaves": 3, "learning_rate": 0.05}),
    (_LEAFWISE, {"max_leaves": 12, "colsample_bynode": 0.15, "learning_rate": 0.03, **_ONE_HOT}),
    (_LEAFWISE, {"max_leaves": 2, "learning_rate": 0.08, "subsample": 0.5, **_ONE_HOT}),
    (_LEAFWISE, {"max_leaves": 12, **_ONE_HOT}),
    (_LEAFWISE, {"max_leaves": 12, "reg_lambda": 20, "learning_rate": 0.03, **_ONE_HOT}),
)
"""Changes to `Config` and to `Hyper`, the most useful first. Each distinct `Config` is a program to compile."""
_CHOSEN = {
    Config: {"boosting", "sampling", "growth", "max_depth"}.union(*(kind for kind, _ in _PORTFOLIO)),
    Hyper: {"max_depth", "cat_l2", "min_child_weight"}.union(_COMMON, *(changes for _, changes in _PORTFOLIO)),
}
_IN_HESSIAN_UNITS = ("reg_lambda", "cat_l2", "min_child_weight")
_RISE, _HIGHEST_RATE = 0.16, 0.3


class Setting(NamedTuple):
    """One entry of the portfolio. `hyper.learning_rate` is that of the first stage."""

    config: Config
    hyper: Hyper

    def at_stage(self, stage: int) -> Hyper:
        """The learning rate rises, so that no one rate has to suit all tables.

        A noisy table stops while the steps are still small, and a clean one gets far without thousands of rounds.
        """
        return self.hyper.replace(learning_rate=min(self.hyper.learning_rate * (1 + _RISE * stage), _HIGHEST_RATE))


def refuse_chosen(settings: Config | Hyper) -> None:
    """Raises if the caller set a field that the portfolio would overwrite."""
    for field in dataclasses.fields(settings):  # type: ignore[arg-type]
        if field.name in _CHOSEN[type(settings)] and np.any(getattr(settings, field.name) != field.default):
            raise ValueError(
                f"autofit chooses {field.name} itself, but it is set to {getattr(settings, field.name)!r}. Leave it "
                "out, or compare settings of your own with cross_validate."
            )


def default_size(cells: int) -> int:
    """How many settings a table of so many rows times columns gets. An ensemble gains least on the largest."""
    return len(_PORTFOLIO) if cells <= 1 << 22 else 6 if cells <= 1 << 25 else 3


def portfolio(count: int, config: Config, hyper: Hyper, typical_weight: float = 1.0) -> list[Setting]:
    """The first `count` settings, on top of the caller's. Past the end of the list come variations of its entries."""
    # One tree for all classes costs less than one for each, and scored as well.
    if config.objective == "multiclass" and not any(config.monotone_constraints or ()):
        config = config.replace(vector_leaves=True)
    settings = []
    for number in range(count):
        kind, changes = _PORTFOLIO[number % len(_PORTFOLIO)]
        own = hyper.replace(**_COMMON | changes)
        own = own if number < len(_PORTFOLIO) else _varied(own, number)
        # Weights multiply the Hessians, so the penalties follow their scale.
        own = own.replace(**{name: getattr(own, name) * typical_weight for name in _IN_HESSIAN_UNITS})
        settings.append(Setting(config.replace(**kind), own))
    return settings


def _varied(hyper: Hyper, number: int) -> Hyper:
    rows, columns, penalty = hashing.uniform(hashing.draw(np.uint32(number), np.arange(3))).tolist()
    return hyper.replace(
        subsample=round(0.5 + rows / 2, 2),
        colsample_bynode=round(0.15 + 0.8 * columns, 2),
        reg_lambda=hyper.reg_lambda * (1 << int(5 * penalty)) / 4,
    )
