"""The record of a prepared run, and the types of the arguments that it is made from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import Array

from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.schema import Schema
from hessboost_jax._fit.callbacks import Callback
from hessboost_jax._fit.checkpoint import Checkpoint
from hessboost_jax._model.merge import Lookup
from hessboost_jax._model.model import Model
from hessboost_jax._model.resize import round_capacity
from hessboost_jax._objectives.metrics import Metric
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._typing import ArrayLike, PyTree

Labels: TypeAlias = ArrayLike | PyTree
"""`y`. Only an `Objective` takes a pytree of per-row arrays."""
Metrics: TypeAlias = str | Metric | Callable[..., Any] | Sequence[str | Metric | Callable[..., Any]]
Schedule: TypeAlias = Callable[[Array], PyTree]
"""A function of the round, such as an `optax.Schedule`. For `loss_params` it returns a pytree."""
Schedules: TypeAlias = Schedule | Mapping[str, Schedule]
History: TypeAlias = dict[str, dict[str, np.ndarray]]
"""`history[validation set][metric]`: float32[rounds]."""
_LEAST_ROUNDS = 128
_FREE_LEAVES = 1 << 15


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """Checked settings and binned rows, from `prepare`. Fields that are not listed here are arguments of `fit`.

    Attributes:
        hyper: In cross-validation, the members' settings along a leading axis.
        host_metrics: Those of `metrics` that JAX cannot trace.
        rising: If there are such, the names of the others for which higher is better.
        start: float32[outputs], the margin that `base_score` stands for.
        margin: For a warm start, the raw predictions of `model` for the training rows.
        bin_settings: The arguments of `fit_bins` that a checkpoint must match.
        lookup: In a padded warm start, the bins in the terms of `model`.
        unpadded: If this run is padded, the run as the caller gave it, with only the shape of its binned rows. Its
            model is the one that is returned, and its rows and settings are those by which a checkpoint knows it.
    """

    config: Config
    hyper: Hyper
    data: Dataset
    _: dataclasses.KW_ONLY
    num_rounds: int = 0
    seed: int = 0
    valid: dict[str, Dataset] = dataclasses.field(default_factory=dict)
    metrics: tuple[str | Metric, ...] | None = None
    host_metrics: tuple[Metric, ...] = ()
    rising: frozenset[str] = frozenset()
    patience: int | None = None
    min_delta: float = 0.0
    callbacks: tuple[Callback, ...] = ()
    start: np.ndarray | None = None
    schedule: dict[str, Schedule] = dataclasses.field(default_factory=dict)
    model: Model | None = None
    margin: Array | None = None
    lookup: Lookup | None = None
    checkpoint: Checkpoint | None = None
    progress: bool | None = None
    bin_settings: dict[str, int] = dataclasses.field(default_factory=dict)
    unpadded: "Run | None" = None

    @property
    def compiled_metrics(self) -> tuple[str | Metric, ...] | None:
        """Those that the compiled loop computes."""
        return self.metrics and tuple(metric for metric in self.metrics if metric not in self.host_metrics)

    @property
    def first_round(self) -> int:
        """The rounds that a warm start's model has already."""
        return 0 if self.model is None else int(self.model.num_rounds)

    @property
    def max_rounds(self) -> int:
        """The tree buffer's capacity, which most changes of `num_rounds` leave as it is."""
        leaves = max(self.config.leaf_limit, 0 if self.model is None else self.model.leaves.shape[2])
        per_round = leaves * resolve_objective(self.config, self.data).head.outputs
        return round_capacity(max(_LEAST_ROUNDS, self.first_round + self.num_rounds), per_round, _FREE_LEAVES)

    @property
    def schema(self) -> Schema:
        """That of the model which this run gives."""
        return (self.data.bins if self.model is None else self.model).schema
