"""The estimators' parameters: their own, which are declared, and any other name of LightGBM or XGBoost."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator

from hessboost_jax._data.bins import SAMPLE_SIZE
from hessboost_jax._fit.callbacks import Callbacks
from hessboost_jax._fit.run import Metrics
from hessboost_jax._formats.param_names import KNOWN, THREADS
from hessboost_jax._settings import checks
from hessboost_jax._settings.config import Boosting, Config, Growth, Precision, Sampling
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._settings.objective import Objective
from hessboost_jax._typing import BackendName, PyTree
from pallas_kernels.runtime import cores

Class = TypeVar("Class", bound=type["Parameters"])


@dataclasses.dataclass(kw_only=True, repr=False, eq=False)
class Parameters(BaseEstimator):
    """What all three estimators take. A name that `Config` or `Hyper` has means the same here.

    None stands for the default. With `autofit=True`, `fit` trains by `hessboost_jax.autofit`, which chooses the trees'
    settings and the rounds, and keeps its report as `autofit_report_`.
    """

    objective: str | Objective | None = None
    autofit: bool = False
    n_estimators: int = 100
    learning_rate: float = Hyper.learning_rate
    num_leaves: int | None = None
    max_depth: int | None = -1
    growth: Growth = Config.growth
    extra_trees: bool = Config.extra_trees
    count_rows: bool = Config.count_rows
    boosting_type: Boosting = Config.boosting
    early_stopping_rounds: int | None = None
    min_delta: float = 0.0
    eval_metric: Metrics | None = None
    callbacks: Callbacks | None = None
    min_child_samples: int = Hyper.min_child_samples
    min_child_weight: float = Hyper.min_child_weight
    min_split_gain: float = Hyper.min_split_gain
    path_smooth: float | None = None
    random_strength: float = Hyper.random_strength
    reg_alpha: float = Hyper.reg_alpha
    reg_lambda: float = Hyper.reg_lambda
    max_delta_step: float = Hyper.max_delta_step
    subsample: float = Hyper.subsample
    subsample_freq: int = Hyper.subsample_freq
    colsample_bytree: float = Hyper.colsample_bytree
    colsample_bylevel: float = Hyper.colsample_bylevel
    colsample_bynode: float = Hyper.colsample_bynode
    sampling: Sampling = Config.sampling
    top_rate: float = Hyper.top_rate
    other_rate: float = Hyper.other_rate
    drop_rate: float = Hyper.drop_rate
    skip_drop: float = Hyper.skip_drop
    max_drop: int = Hyper.max_drop
    max_bin: int = 255
    subsample_for_bin: int = SAMPLE_SIZE
    missing: float | None = None
    cat_smooth: float = Hyper.cat_smooth
    cat_l2: float = Hyper.cat_l2
    max_cat_to_onehot: int = Hyper.max_cat_to_onehot
    max_cat_threshold: int = Config.max_cat_threshold
    min_data_per_group: int = Hyper.min_data_per_group
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    boost_from_average: bool = Config.boost_from_average
    base_score: float | Sequence[float] | None = None
    loss_params: PyTree = None
    precision: Precision = Config.precision
    backend: BackendName = Config.backend
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    importance_type: Literal["split", "gain", "weight", "total_gain"] = "split"
    verbose: int | None = None
    n_jobs: int | None = None

    # The parameters that were given besides the declared ones. They are kept apart, as scikit-learn's checks allow a
    # constructor no attribute that its signature lacks. It has no annotation, which would make it a field.
    _ported = MappingProxyType[str, Any]({})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The declared parameters, and those of LightGBM and XGBoost that were given."""
        return super().get_params(deep) | {name: getattr(self, name) for name in self._ported}

    def set_params(self, **params: Any) -> Self:
        """Sets parameters, under any name that the constructor takes."""
        declared = super().get_params(deep=False)
        ported = {name: params.pop(name) for name in list(params) if name in KNOWN and name not in declared}
        super().set_params(**params)
        self._port(ported)
        return self

    def _limit_threads(self) -> contextlib.AbstractContextManager[None]:
        """To `n_jobs`, under any of its names. As in LightGBM, 0 and -1 are all cores, and -2 is all but one."""
        given = (getattr(self, name, None) for name in sorted(THREADS))
        jobs = next((int(each) for each in given if isinstance(each, int | float | np.number)), 0)
        if jobs in (0, -1):
            return contextlib.nullcontext()
        return cores.at_most(jobs if jobs > 0 else max(1, cores.of_machine() + 1 + jobs))

    def _port(self, params: Mapping[str, Any]) -> None:
        if params:
            self.__dict__["_ported"] = {**self._ported, **params}
        for name in params:
            self.__dict__.pop(name, None)  # An attribute that was assigned would hide it.

    if not TYPE_CHECKING:  # A type checker would take any misspelt attribute for a parameter.

        def __getattr__(self, name: str) -> Any:
            # The second lookup raises the first one's error again, which may be a property's `NotFittedError`.
            return self._ported[name] if name in self._ported else object.__getattribute__(self, name)


def takes_ported_names(cls: Class) -> Class:
    """Lets the constructor of a dataclass take the peers' names too.

    There are hundreds, so they are not fields, and the signature that scikit-learn reads leaves them out. They are only
    stored, as `clone` requires, and `fit` reads them.
    """
    declared, initialise = {field.name for field in dataclasses.fields(cls)}, cls.__init__

    @functools.wraps(initialise)
    def __init__(self: Parameters, **params: Any) -> None:
        for name in sorted(params.keys() - declared - KNOWN):
            hint = checks.suggestion(name, sorted(declared | KNOWN))
            raise TypeError(f"{name!r} is not a parameter of {cls.__name__}, of LightGBM or of XGBoost.{hint}")
        initialise(self, **{name: value for name, value in params.items() if name in declared})
        self._port({name: value for name, value in params.items() if name not in declared})

    cls.__init__ = __init__  # type: ignore[method-assign, assignment]
    return cls
