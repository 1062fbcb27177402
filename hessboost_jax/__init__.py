"""Gradient-boosted trees as pure JAX functions, with the same bits on every device."""

from hessboost_jax import portable
from hessboost_jax._data.bins import Bins, fit_bins
from hessboost_jax._data.dataset import Dataset, dataset
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper
from hessboost_jax._settings.objective import Objective
from hessboost_jax._trees.model import Model, leaves, trim, with_leaves
from hessboost_jax._trees.predict import encode, leaf_index, predict, predict_stages
