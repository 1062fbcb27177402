"""XGBoost, LightGBM and Falcata on a workload."""

import abc
import gc
import importlib
import statistics
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax import Array

from benchmarks.speed.measuring import Measurement, on_gpu, peak_rise, timed
from benchmarks.speed.workloads import CLASSES, Problem

T = TypeVar("T")
PEERS = ("xgboost", "falcata", "lightgbm")
_UNTIMED_ROUNDS = 5


def modes(library: str) -> tuple[str | None, ...]:
    """Falcata has two ways to quantise gradients on a GPU, and either can be the faster."""
    return ("fixedpoint", "stochastic") if library == "falcata" and on_gpu() else (None,)


def measure(library: str, mode: str | None, problem: Problem, rounds: int, repeats: int) -> Measurement:
    peer = _XGBoost(problem) if library == "xgboost" else _LightGBM(library, mode, problem)
    rates = problem.workload.learning_rates

    def untimed_pass() -> None:
        data = peer.dataset()
        booster = peer.booster(data, rates[0])
        peer.boost(booster, data, range(min(rounds, _UNTIMED_ROUNDS)))

    gc.collect()
    peak_bytes = None
    if peer.cuda:
        peak_bytes = peak_rise(untimed_pass)
    else:
        untimed_pass()
    data, binning_s = peer.timed(peer.dataset)

    def train(rate: float) -> tuple[Any, float, float]:
        booster, making_s = peer.timed(lambda: peer.booster(data, rate))
        first_s = peer.timed(lambda: peer.boost(booster, data, range(1)))[1]
        rest_s = peer.timed(lambda: peer.boost(booster, data, range(1, rounds)))[1]
        return booster, making_s + first_s, rest_s * rounds / (rounds - 1)

    setups, trainings = [], []
    for rate in rates if problem.workload.is_sweep else rates * repeats:
        booster, setup_s, train_s = train(rate)
        setups.append(setup_s)
        trainings.append(train_s)
    combine: Callable[[list[float]], float] = statistics.median
    if problem.workload.is_sweep:
        combine = sum
    return Measurement(
        train_s=combine(trainings),
        setup_s=combine(setups),
        binning_s=binning_s,
        peak_bytes=peak_bytes,
        score=problem.score(peer.predict(booster)),
    )


class _Peer(abc.ABC):
    """A library set up for one problem."""

    def __init__(self, library: str, problem: Problem) -> None:
        self.module, self.problem = importlib.import_module(library), problem
        self.cuda = on_gpu() and library != "lightgbm"
        self.cupy: Any = importlib.import_module("cupy") if self.cuda else None
        self.x = self.share(problem.train.x)

    def share(self, array: Array) -> Any:
        """The array where the library trains; on the GPU, without a copy."""
        return self.cupy.from_dlpack(array) if self.cuda else np.asarray(array)

    def wait(self) -> None:
        if self.cuda:
            self.cupy.cuda.Device().synchronize()

    def timed(self, call: Callable[[], T]) -> tuple[T, float]:
        def finish() -> T:
            result = call()
            self.wait()
            return result

        self.wait()
        return timed(finish)

    @abc.abstractmethod
    def dataset(self) -> Any: ...

    @abc.abstractmethod
    def booster(self, data: Any, learning_rate: float) -> Any: ...

    @abc.abstractmethod
    def boost(self, booster: Any, data: Any, rounds: range) -> None: ...

    @abc.abstractmethod
    def predict(self, booster: Any) -> np.ndarray: ...


class _XGBoost(_Peer):
    def __init__(self, problem: Problem) -> None:
        super().__init__("xgboost", problem)
        if self.cuda and not self.module.build_info()["USE_CUDA"]:
            raise RuntimeError("This XGBoost was built without CUDA. Install xgboost in place of xgboost-cpu.")
        workload = problem.workload
        objectives: dict[str, dict[str, Any]] = {
            "binary": {"objective": "binary:logistic"},
            "multiclass": {"objective": "multi:softprob", "num_class": CLASSES},
            "lambdarank": {
                "objective": "rank:ndcg",
                "lambdarank_pair_method": "topk",
                "lambdarank_num_pair_per_sample": 30,
            },
        }
        self.y = self.share(problem.train.y)
        self.params = objectives[workload.objective] | {
            "device": "cuda" if self.cuda else "cpu",
            "tree_method": "hist",
            "grow_policy": "depthwise" if workload.max_depth else "lossguide",
            "max_depth": workload.max_depth or 0,
            "max_leaves": workload.max_leaves or 0,
            "max_cat_threshold": 32,
        }

    def dataset(self) -> Any:
        coded = self.problem.workload.categorical
        types = ["c" if column in coded else "q" for column in range(self.x.shape[1])] if coded else None
        return self.module.QuantileDMatrix(
            self.x, self.y, qid=self.problem.train.query, feature_types=types, enable_categorical=bool(coded)
        )

    def booster(self, data: Any, learning_rate: float) -> Any:
        return self.module.Booster(self.params | {"eta": learning_rate}, [data])

    def boost(self, booster: Any, data: Any, rounds: range) -> None:
        for number in rounds:
            booster.update(data, number)

    def predict(self, booster: Any) -> np.ndarray:
        prediction = booster.inplace_predict(self.share(self.problem.held_out.x))
        return self.cupy.asnumpy(prediction) if self.cuda else prediction


class _LightGBM(_Peer):
    """LightGBM, or Falcata, which keeps its interface."""

    def __init__(self, library: str, mode: str | None, problem: Problem) -> None:
        super().__init__(library, problem)
        workload = problem.workload
        self.y = np.asarray(problem.train.y)
        self.params = {
            "objective": workload.objective,
            "num_class": CLASSES if workload.objective == "multiclass" else 1,
            "device_type": "cuda" if self.cuda else "cpu",
            "max_depth": workload.max_depth or -1,
            "num_leaves": 2**workload.max_depth if workload.max_depth else workload.max_leaves,
            "lambda_l2": 1,
            "min_data_in_leaf": 1,
            "min_sum_hessian_in_leaf": 1,
            "verbose": -1,
        }
        if mode:
            self.params |= {"quant_mode": mode, "cuda_precision": "fp32"}

    def dataset(self) -> Any:
        query = self.problem.train.query
        return self.module.Dataset(
            self.x,
            self.y,
            group=None if query is None else np.bincount(query),
            categorical_feature=self.problem.workload.categorical or "auto",
            params=self.params,
        ).construct()

    def booster(self, data: Any, learning_rate: float) -> Any:
        return self.module.Booster(self.params | {"learning_rate": learning_rate}, data)

    def boost(self, booster: Any, data: Any, rounds: range) -> None:
        for _ in rounds:
            booster.update()

    def predict(self, booster: Any) -> np.ndarray:
        return booster.predict(np.asarray(self.problem.held_out.x))
