"""From a `Config` and a data set to the objective that trains on it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from hessboost_jax._data import row_arrays
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics.pytrees import is_traced
from hessboost_jax._objectives.builtin import DEFINITIONS, names_where
from hessboost_jax._objectives.custom import custom
from hessboost_jax._objectives.labels import FINITE
from hessboost_jax._objectives.resolved import ResolvedObjective
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.objective import Objective
from hessboost_jax._sharding.part import Part


def resolve_objective(config: Config, data: Dataset) -> ResolvedObjective:
    """The objective, once the shapes of the labels and the presence of queries suit it."""
    if data.y is None:
        raise TypeError("The objective needs labels, but y is None. Give y, or your own gradients to update or grow.")
    if isinstance(config.objective, Objective):
        return custom(config.objective)
    if not isinstance(data.y, jax.Array | np.ndarray):
        raise TypeError(f"y must be one array for objective={config.objective!r}; only an Objective takes a pytree.")
    definition = DEFINITIONS[config.objective]
    if definition.kind == "ranking" and data.queries is None:
        raise ValueError(f"objective={config.objective!r} needs group, one query id per row.")
    return definition.resolve(config, data.y.shape)


def starting_objective(config: Config, data: Dataset) -> ResolvedObjective:
    """The objective, for its head and its start. Without labels, that start is 0 unless an `Objective` has numbers."""
    if data.y is not None:
        return resolve_objective(config, data)
    if isinstance(config.objective, Objective):
        if callable(config.objective.start) and config.boost_from_average:
            raise TypeError("The Objective's start function needs labels, but y is None. Give y, or numbers as start.")
        return custom(config.objective)
    definition = DEFINITIONS[config.objective]
    objective = definition.resolve(config, (data.num_rows,) if definition.survival is None else (data.num_rows, 2))
    return dataclasses.replace(objective, start=lambda _: jnp.zeros(objective.head.outputs), labels=None, survival=None)


def check_labels(objective: ResolvedObjective, data: Dataset, name: str = "y") -> None:
    """Raises if the host can see a label that does not suit the objective."""
    if not on_host(data):
        return
    purpose = f"objective={objective.head.objective!r}"
    check_finite(objective, data, name)
    if objective.labels is not None:
        objective.labels.enforce(name, data.y, data.weight, purpose)
    if objective.survival is not None:
        weight = row_arrays.host_weights(data.weight, data.num_rows)
        if not objective.survival.events(np.asarray(data.y, np.float32))[weight > 0].any():
            raise ValueError(
                f"{name} has no event: every row that counts is censored, so there is nothing to learn. For {purpose}, "
                f"its columns are {objective.survival.columns}."
            )


def on_host(data: Dataset) -> bool:
    """Whether the host can see the labels and the weights."""
    return not is_traced(data.y, data.weight) and not isinstance(data, Part)


def check_finite(objective: ResolvedObjective, data: Dataset, name: str = "y") -> None:
    """Raises at an infinite label, which `dataset` lets through where it could be an upper bound of a time."""
    if objective.survival is None and row_arrays.may_be_bounds(data.y) and on_host(data):
        FINITE.enforce(name, data.y, data.weight, f"objective={objective.head.objective!r}")


def with_classes(config: Config, data: Dataset, outputs: int | None = None) -> Config:
    """`config` with `num_classes` from the `outputs` of a model or else from the labels, if it needs one."""
    of_classes = config.objective in names_where(lambda each: "num_classes" in each.settings)
    if not of_classes or config.num_classes is not None or not isinstance(data.y, jax.Array):
        return config
    if outputs is not None:
        return config.replace(num_classes=max(2, outputs))
    y, counted = np.asarray(data.y), row_arrays.counted(data.weight)
    highest = int((y if counted is None else y[counted]).max())
    if highest >= max(len(y), 1 << 10):
        raise ValueError(f"y must number the classes from 0, but it holds {highest} in {len(y)} rows. Renumber them.")
    return config.replace(num_classes=max(2, highest + 1))
