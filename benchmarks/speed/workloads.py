"""The workloads: rows that are drawn on JAX's default device, and tables from the host."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from sklearn.metrics import roc_auc_score

from benchmarks import metrics, tables

HELD_OUT_ROWS = 500_000
CLASSES = 10
_HELD_OUT_PART = 10
_FEWEST_ROWS = 1_000
_QUERY_SIZES = (20, 200)
_GRADE_EDGES = (0.0, 3.0, 5.5, 8.0)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A task and its trees: depth-wise to `max_depth`, or leaf-wise to `max_leaves`.

    Attributes:
        rows: None for a real table.
        levels: The number of levels in each of the last columns, which are categorical.
        grid: Values of fields of `Hyper`. One model is trained for each combination, and the last is scored.
        table: The name of a table in `benchmarks.tables`, which every library reads from the host.
    """

    rows: int | None
    columns: int = 28
    objective: str = "binary"
    max_depth: int | None = None
    max_leaves: int | None = None
    levels: tuple[int, ...] = ()
    grid: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    table: str | None = None

    @property
    def categorical(self) -> list[int]:
        return list(range(self.columns - len(self.levels), self.columns))

    @property
    def members(self) -> list[dict[str, Any]]:
        """Each model's fields of `Hyper`. Leaves have XGBoost's default limits, or on a table LightGBM's and ours."""
        weight, rows = (1e-3, 20) if self.table else (1, 1)
        fixed = {"learning_rate": 0.1, "min_child_weight": weight, "min_child_samples": rows}
        return [fixed | dict(zip(self.grid, each, strict=True)) for each in itertools.product(*self.grid.values())]

    @property
    def is_sweep(self) -> bool:
        return len(self.members) > 1

    @property
    def metric(self) -> str:
        return {"binary": "AUC", "multiclass": "log loss", "lambdarank": "NDCG@10"}[self.objective]


_MIXED_GRID = {
    "learning_rate": [0.02, 0.05, 0.1, 0.2],
    "max_leaves": [8, 16, 24, 31],
    "subsample": [0.7, 1.0],
    "colsample_bynode": [0.5, 1.0],
}
WORKLOADS = {
    "tall": Workload(10_000_000, max_depth=8),
    "medium": Workload(1_000_000, max_depth=8),
    "leafwise": Workload(1_000_000, max_leaves=255),
    "wide": Workload(400_000, columns=500, max_depth=8),
    "small": Workload(100_000, max_depth=6),
    "cpu": Workload(1_000_000, max_leaves=63),
    "ranking": Workload(1_000_000, objective="lambdarank", max_depth=8),
    "multiclass": Workload(500_000, objective="multiclass", max_depth=8),
    "categorical": Workload(1_000_000, max_depth=8, levels=(4, 8, 16, 32, 100, 250, 500, 1_000)),
    "sweep": Workload(100_000, max_depth=6, grid={"learning_rate": np.linspace(0.1, 0.3, 64).tolist()}),
    "sampled": Workload(500_000, 2_000, max_depth=6, grid={"colsample_bytree": [0.1]}, table="five-values"),
    "weak": Workload(1_000_000, max_depth=8, table="weak"),
    "onehot": Workload(500_000, 4_000, max_leaves=127, table="onehot"),
    "flights": Workload(None, max_leaves=127, table="flights"),
    "adult": Workload(None, max_leaves=31, table="adult"),
    "adult-sweep": Workload(None, max_leaves=31, grid=_MIXED_GRID, table="adult"),
}
DEFAULT_WORKLOADS = ("tall", "medium", "leafwise", "wide", "small")


@dataclasses.dataclass(frozen=True)
class Rows:
    """Features and float32 labels, on the device unless they are a table's; for ranking, ascending query ids."""

    x: Any
    y: Any
    query: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Problem:
    """A workload with the rows that every library is given."""

    workload: Workload
    train: Rows
    held_out: Rows

    def score(self, prediction: np.ndarray) -> float:
        y = np.asarray(self.held_out.y)
        if self.held_out.query is not None:
            return metrics.ndcg(y, prediction, self.held_out.query)
        if self.workload.objective == "multiclass":
            return metrics.log_loss(y, prediction)
        return float(roc_auc_score(y, prediction))


def generate(workload: Workload, scale: float, folder: Path | None = None) -> Problem:
    """`folder` has the real tables, whose rows `scale` leaves as they are."""
    if workload.table is not None:
        if workload.rows is None:
            x, y = tables.real(workload.table, folder)
            cut = len(y) - len(y) // _HELD_OUT_PART
        else:
            cut = max(_FEWEST_ROWS, round(workload.rows * scale))
            x, y = tables.synthetic(workload.table, cut + cut // _HELD_OUT_PART, workload.columns)
        return Problem(workload, Rows(x[:cut], y[:cut], None), Rows(x[cut:], y[cut:], None))

    def make(seed: int, count: int) -> Rows:
        count = max(_FEWEST_ROWS, round(count * scale))
        query = _queries(seed, count) if workload.objective == "lambdarank" else None
        shape = (count if query is None else len(query), workload.columns)
        x, y = jax.block_until_ready(_draw(jax.random.key(seed), shape, workload.objective, workload.levels))
        return Rows(x, y, query)

    return Problem(workload, make(0, workload.rows), make(1, HELD_OUT_ROWS))


def _queries(seed: int, rows: int) -> np.ndarray:
    """Query ids for as many whole queries as fit in `rows`."""
    sizes = np.random.default_rng(seed).integers(*_QUERY_SIZES, size=rows // _QUERY_SIZES[0], endpoint=True)
    sizes = sizes[np.cumsum(sizes) <= rows]
    return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)


def _signal(x: Array) -> Array:
    """Interactions between all the columns, so that trees fill their depth."""
    column = np.arange(x.shape[1])
    frequency, slope = np.float32(1 + column % 3), np.float32(0.3 * (-1) ** column)
    return (jnp.sin(x * frequency[None]) * jnp.roll(x, -5, axis=1) + x * slope[None]).sum(1)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _draw(key: Array, shape: tuple[int, int], objective: str, levels: tuple[int, ...]) -> tuple[Array, Array]:
    rows, numeric = shape[0], shape[1] - len(levels)
    x_key, code_key, noise_key = jax.random.split(key, 3)
    x = jax.random.normal(x_key, (rows, numeric), jnp.float32)
    informative = x[:, :28]
    if objective == "multiclass":
        margins = lax.map(lambda shift: _signal(jnp.roll(informative, shift, axis=1)), jnp.arange(CLASSES))
        return x, jax.random.categorical(noise_key, margins, axis=0).astype(jnp.float32)
    margin = _signal(informative) + jax.random.normal(noise_key, (rows,), jnp.float32)
    if levels:
        codes = jax.random.randint(code_key, (rows, len(levels)), 0, np.array([levels]))
        effects = jnp.asarray(np.random.default_rng(0).standard_normal((len(levels), max(levels)), np.float32))
        effect = effects[np.arange(len(levels))[None], codes]
        margin += (effect * (1 + 0.5 * x[:, : len(levels)])).sum(1)
        x = jnp.concatenate([x, codes.astype(jnp.float32)], axis=1)
    edges = _GRADE_EDGES if objective == "lambdarank" else (0.0,)
    return x, (margin[:, None] > np.array([edges], np.float32)).sum(1).astype(jnp.float32)
