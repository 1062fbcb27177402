"""Gradient-boosted trees as pure JAX functions, with the same bits on every device."""

from hessboost_jax import _moved, portable
from hessboost_jax._autofit.autofit import autofit
from hessboost_jax._autofit.report import AutofitReport
from hessboost_jax._boosting.halves import append, grow
from hessboost_jax._boosting.histogram import histogram
from hessboost_jax._boosting.loop import train
from hessboost_jax._boosting.rebind import rebind
from hessboost_jax._boosting.refit import refit
from hessboost_jax._boosting.start import init
from hessboost_jax._boosting.state import Info, State, check
from hessboost_jax._boosting.step import train_step, update
from hessboost_jax._data.bins import Bins, fit_bins
from hessboost_jax._data.dataset import Dataset, dataset
from hessboost_jax._explain.dependence import partial_dependence
from hessboost_jax._explain.interactions import shap_interactions
from hessboost_jax._explain.plots import plot_history, plot_importance, plot_partial_dependence, plot_tree
from hessboost_jax._explain.shap import shap_values
from hessboost_jax._explain.table import tree_table
from hessboost_jax._fit.checkpoint import Checkpoint
from hessboost_jax._fit.cross_validate import cross_validate
from hessboost_jax._fit.cv_result import CrossValidation
from hessboost_jax._fit.fit import fit
from hessboost_jax._fit.interrupt import Interrupted
from hessboost_jax._formats import exported as _exported
from hessboost_jax._formats.encoding import save_encoding
from hessboost_jax._formats.exchange.lightgbm_reader import from_lightgbm
from hessboost_jax._formats.exchange.lightgbm_writer import to_lightgbm
from hessboost_jax._formats.exchange.xgboost_reader import from_xgboost
from hessboost_jax._formats.exchange.xgboost_writer import to_xgboost
from hessboost_jax._formats.model_file import load, save
from hessboost_jax._formats.params import from_params
from hessboost_jax._model.combine import combine
from hessboost_jax._model.importance import feature_importance
from hessboost_jax._model.model import Model, leaves, trim, with_leaves
from hessboost_jax._model.predict import encode, leaf_index, predict, predict_stages
from hessboost_jax._model.slicing import slice_rounds
from hessboost_jax._model.soft import soft_predict
from hessboost_jax._model.stack import stack
from hessboost_jax._objectives.metrics import Metric
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.grid import grid
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._settings.objective import Objective
from hessboost_jax._sharding.bins import fit_joint_bins
from hessboost_jax._sharding.sharded import shard
from hessboost_jax._uncertainty.conformal import Calibration, conformal, predict_interval
from hessboost_jax._uncertainty.quantiles import predict_quantiles

_moved.register()
_exported.register()

__version__ = "0.1.0"
__all__ = [
    "AutofitReport",
    "Bins",
    "Calibration",
    "Checkpoint",
    "Config",
    "CrossValidation",
    "Dataset",
    "Hyper",
    "Info",
    "Interrupted",
    "Metric",
    "Model",
    "Objective",
    "State",
    "append",
    "autofit",
    "check",
    "combine",
    "conformal",
    "cross_validate",
    "dataset",
    "encode",
    "feature_importance",
    "fit",
    "fit_bins",
    "fit_joint_bins",
    "from_lightgbm",
    "from_params",
    "from_xgboost",
    "grid",
    "grow",
    "histogram",
    "init",
    "leaf_index",
    "leaves",
    "load",
    "partial_dependence",
    "plot_history",
    "plot_importance",
    "plot_partial_dependence",
    "plot_tree",
    "portable",
    "predict",
    "predict_interval",
    "predict_quantiles",
    "predict_stages",
    "rebind",
    "refit",
    "save",
    "save_encoding",
    "shap_interactions",
    "shap_values",
    "shard",
    "slice_rounds",
    "soft_predict",
    "stack",
    "to_lightgbm",
    "to_xgboost",
    "train",
    "train_step",
    "tree_table",
    "trim",
    "update",
    "with_leaves",
]
