"""The two libraries at the same settings."""

import dataclasses
from typing import Any

import numpy as np

import hessboost_jax as hb
from benchmarks.accuracy.sets import DataSet, Fold
from benchmarks.options import OURS

LIBRARIES = (OURS, "lightgbm")
_ROUNDS, _LEAVES, _BINS = 100, 31, 255
# LightGBM knows these names as aliases of its own.
_HYPER: dict[str, Any] = {"learning_rate": 0.1, "reg_lambda": 1.0, "min_child_samples": 20, "min_child_weight": 1e-3}


@dataclasses.dataclass(frozen=True)
class Learner:
    """A library with the settings that the command line can vary.

    Attributes:
        native_categories: Split categorical columns by level, in place of reading their codes as numbers.
        levels: The levels of "packed" precision, or None for another precision.
    """

    library: str
    native_categories: bool
    precision: str
    levels: int | None

    def describe(self, data: DataSet) -> str:
        """The settings that can change this library's losses on `data`."""
        categories = "native" if self._categorical(data) else "codes"
        unquantised = self.precision if self.library == OURS else "float"
        return f"categories={categories} precision={f'packed{self.levels}' if self.levels else unquantised}"

    def loss(self, data: DataSet, fold: Fold) -> float:
        fit_and_predict = self._ours if self.library == OURS else self._lightgbm
        test = data.take(fold.test)
        return test.loss(fit_and_predict(data.take(fold.train), data.num_classes, test.x))

    def _categorical(self, data: DataSet) -> list[int]:
        return data.categorical if self.native_categories else []

    def _ours(self, train: DataSet, num_classes: int | None, x: np.ndarray) -> np.ndarray:
        config = hb.Config(
            objective=train.objective, num_classes=num_classes, max_leaves=_LEAVES, precision=self.precision
        )
        model = hb.fit(
            train.x,
            train.y,
            config.replace(packed_levels=self.levels) if self.levels else config,
            hb.Hyper(**_HYPER),
            num_rounds=_ROUNDS,
            group=train.query,
            categorical=self._categorical(train) or None,
            max_bins=_BINS,
        )
        return np.asarray(hb.predict(model, x))

    def _lightgbm(self, train: DataSet, num_classes: int | None, x: np.ndarray) -> np.ndarray:
        import lightgbm

        params = _HYPER | {"objective": train.objective, "num_class": num_classes or 1}
        params |= {"num_leaves": _LEAVES, "max_bin": _BINS, "verbose": -1}
        if self.levels:
            params |= {"use_quantized_grad": True, "num_grad_quant_bins": self.levels, "quant_train_renew_leaf": True}
        data = lightgbm.Dataset(
            train.x,
            train.y,
            group=None if train.query is None else np.unique(train.query, return_counts=True)[1],
            categorical_feature=self._categorical(train) or "auto",
        )
        return np.asarray(lightgbm.train(params, data, _ROUNDS).predict(x))
