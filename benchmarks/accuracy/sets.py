"""Data sets, their folds and their losses."""

import dataclasses
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import mean_poisson_deviance, mean_squared_error

from benchmarks import metrics

LOSS_NAMES = {
    "binary": "log loss",
    "multiclass": "log loss",
    "regression": "MSE",
    "poisson": "Poisson deviance",
    "ranking": "1 - NDCG@10",
}


class Fold(NamedTuple):
    """Row numbers, ascending."""

    train: np.ndarray
    test: np.ndarray


@dataclasses.dataclass(frozen=True)
class DataSet:
    """Rows on the host.

    Attributes:
        x: float64[rows, features]. Categorical columns hold codes, and NaN where the level is missing.
        query: For ranking, the ascending query number of each row.
    """

    task: str
    x: np.ndarray
    y: np.ndarray
    query: np.ndarray | None
    categorical: list[int]

    @property
    def objective(self) -> str:
        return "lambdarank" if self.task == "ranking" else self.task

    @property
    def num_classes(self) -> int | None:
        return int(self.y.max()) + 1 if self.task == "multiclass" else None

    def take(self, rows: np.ndarray) -> "DataSet":
        query = None if self.query is None else self.query[rows]
        return dataclasses.replace(self, x=self.x[rows], y=self.y[rows], query=query)

    def loss(self, prediction: np.ndarray) -> float:
        prediction = prediction.astype(np.float64)
        if not np.isfinite(prediction).all():
            raise ValueError("Some predictions are not finite.")
        if self.query is not None:
            return 1 - metrics.ndcg(self.y, prediction, self.query)
        function = {"regression": mean_squared_error, "poisson": mean_poisson_deviance}.get(self.task, metrics.log_loss)
        return float(function(self.y, prediction))


def read_tasks(folder: Path) -> dict[str, str]:
    return {name: entry["task"] for name, entry in json.loads((folder / "index.json").read_text()).items()}


def load(folder: Path, name: str, task: str) -> DataSet:
    if task not in LOSS_NAMES:
        raise ValueError(f"The task of {name} is {task!r}; it must be one of {', '.join(LOSS_NAMES)}.")
    frame, query = pd.read_parquet(folder / f"{name}.parquet"), None
    if task == "ranking":
        frame = frame.sort_values("query", kind="stable")
        query = pd.factorize(frame.pop("query"))[0]
    y = frame.pop("target").to_numpy(np.float64)
    coded = frame.select_dtypes("category").columns
    for column in coded:
        frame[column] = frame[column].cat.codes.where(frame[column].notna())
    x = np.ascontiguousarray(frame.to_numpy(np.float64, na_value=np.nan))
    return DataSet(task, x, y, query, [frame.columns.get_loc(column) for column in coded])


def make_folds(data: DataSet, folds: int, repeats: int) -> list[Fold]:
    """Shuffled folds that keep each query whole. Training folds lose a few rows, so that all have one size."""
    unit = np.arange(len(data.y)) if data.query is None else data.query
    sizes, splits = np.bincount(unit), []
    for repeat in range(repeats):
        place = np.random.default_rng(repeat).permutation(len(sizes))
        shuffled_sizes = sizes[np.argsort(place)]
        fold_at_place = (np.cumsum(shuffled_sizes) - shuffled_sizes) * folds // len(unit)
        order = np.argsort(place[unit], kind="stable")
        fold_of = fold_at_place[place[unit[order]]]
        splits += [(order[fold_of != fold], order[fold_of == fold]) for fold in range(folds)]
    if not all(len(test) for _, test in splits):
        raise ValueError(f"There are too few rows or queries for {folds} folds.")
    size = min(len(train) for train, _ in splits)
    return [Fold(np.sort(train[:size]), np.sort(test)) for train, test in splits]
