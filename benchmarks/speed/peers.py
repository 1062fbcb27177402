"""XGBoost, bonsai, LightGBM and Falcata on a workload."""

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
PEERS = ("xgboost", "bonsai", "falcata", "lightgbm")
_UNTIMED_ROUNDS = 5
_LIGHTGBM_NAMES = {
    "min_child_weight": "min_sum_hessian_in_leaf",
    "min_child_samples": "min_data_in_leaf",
    "max_leaves": "num_leaves",
    "subsample": "bagging_fraction",
    "colsample_bytree": "feature_fraction",
    "colsample_bynode": "feature_fraction_bynode",
}
_BONSAI_NAMES = {
    "learning_rate": "booster.learning_rate",
    "min_child_weight": "tree.min_child_hess",
    "min_child_samples": "tree.min_data_in_leaf",
    "colsample_bytree": "tree.feature_fraction",
}


def modes(library: str, problem: Problem) -> tuple[str | None, ...]:
    """Falcata has two ways to quantise gradients on a GPU, and either can be the faster."""
    if library == "bonsai" and not Bonsai.suits(problem):
        return ()
    return ("fixedpoint", "stochastic") if library == "falcata" and on_gpu() else (None,)


def measure(library: str, mode: str | None, problem: Problem, rounds: int, repeats: int) -> Measurement:
    kinds = {"xgboost": XGBoost, "bonsai": Bonsai}
    peer = kinds[library](problem) if library in kinds else _LightGBM(library, mode, problem)
    members = problem.workload.members

    def untimed_pass() -> None:
        peer.train(peer.dataset(), members[0], min(rounds, _UNTIMED_ROUNDS))

    gc.collect()
    peak_bytes = None
    if peer.cuda:
        peak_bytes = peak_rise(untimed_pass)
    else:
        untimed_pass()
    data, binning_s = peer.timed(peer.dataset)

    setups, trainings = [], []
    for member in members if problem.workload.is_sweep else members * repeats:
        booster, setup_s, rest_s = peer.train(data, member, rounds)
        setups.append(setup_s)
        trainings.append(rest_s * rounds / (rounds - 1))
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

    def share(self, array: Any) -> Any:
        """A device array where the library trains; on the GPU, without a copy. A table stays on the host."""
        if not isinstance(array, Array):
            return array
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
    def train(self, data: Any, member: dict[str, Any], rounds: int) -> tuple[Any, float, float]:
        """A booster, the seconds until its first round is done, and those of its other rounds."""

    @abc.abstractmethod
    def predict(self, booster: Any) -> np.ndarray: ...

    def held_out_on_host(self) -> Any:
        x = self.problem.held_out.x
        return np.asarray(x) if isinstance(x, Array) else x


class _RoundByRound(_Peer):
    def train(self, data: Any, member: dict[str, Any], rounds: int) -> tuple[Any, float, float]:
        booster, making_s = self.timed(lambda: self.booster(data, member))
        first_s = self.timed(lambda: self.boost(booster, data, range(1)))[1]
        return booster, making_s + first_s, self.timed(lambda: self.boost(booster, data, range(1, rounds)))[1]

    @abc.abstractmethod
    def booster(self, data: Any, member: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    def boost(self, booster: Any, data: Any, rounds: range) -> None: ...


class Bonsai(_Peer):
    """bonsai-gbt trains in one call, so its first round is timed as a run of its own."""

    def __init__(self, problem: Problem) -> None:
        super().__init__("bonsai", problem)
        depth, growth = problem.workload.max_depth, "depthwise" if problem.workload.max_depth else "leafwise"
        self.params = {
            "dispatch.grower_name": f"cuda_{growth}" if self.cuda else growth,
            "dispatch.objective_name": "logloss",
            "tree.max_depth": depth or 255,  # Its highest.
            "tree.max_leaves": 2**depth if depth else problem.workload.max_leaves,
        }

    @staticmethod
    def suits(problem: Problem) -> bool:
        """It reads dense numbers only, and has no sampling by node."""
        workload, dense = problem.workload, isinstance(problem.train.x, Array | np.ndarray)
        known = workload.members[0].keys() <= _BONSAI_NAMES.keys()
        return dense and known and workload.objective == "binary" and not workload.levels

    def dataset(self) -> Any:
        return self.module.Dataset(self.x, np.asarray(self.problem.train.y), device="cuda" if self.cuda else "cpu")

    def train(self, data: Any, member: dict[str, Any], rounds: int) -> tuple[Any, float, float]:
        params = self.params | {_BONSAI_NAMES[name]: value for name, value in member.items()}
        first_s = self.timed(lambda: self.module.train(params | {"booster.n_iters": 1}, data))[1]
        booster, all_s = self.timed(lambda: self.module.train(params | {"booster.n_iters": rounds}, data))
        return booster, first_s, all_s - first_s

    def predict(self, booster: Any) -> np.ndarray:
        return booster.predict(self.held_out_on_host())


class XGBoost(_RoundByRound):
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
            self.x, self.y, qid=self.problem.train.query, feature_types=types, enable_categorical=True
        )

    def booster(self, data: Any, member: dict[str, Any]) -> Any:
        """XGBoost has our names for the settings, and no limit on a leaf's rows."""
        own = {name: value for name, value in member.items() if name != "min_child_samples"}
        return self.module.Booster(self.params | own, [data])

    def boost(self, booster: Any, data: Any, rounds: range) -> None:
        for number in rounds:
            booster.update(data, number)

    def predict(self, booster: Any) -> np.ndarray:
        prediction = booster.inplace_predict(self.share(self.problem.held_out.x))
        return self.cupy.asnumpy(prediction) if self.cuda else prediction


class _LightGBM(_RoundByRound):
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
            params=self._params(self.problem.workload.members[0]),
        ).construct()

    def booster(self, data: Any, member: dict[str, Any]) -> Any:
        return self.module.Booster(self._params(member), data)

    def _params(self, member: dict[str, Any]) -> dict[str, Any]:
        own = {_LIGHTGBM_NAMES.get(name, name): value for name, value in member.items()}
        return self.params | own | ({"bagging_freq": 1} if member.get("subsample", 1) < 1 else {})

    def boost(self, booster: Any, data: Any, rounds: range) -> None:
        for _ in rounds:
            booster.update()

    def predict(self, booster: Any) -> np.ndarray:
        return booster.predict(self.held_out_on_host())
