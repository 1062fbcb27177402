"""`fit`, in padded shapes."""

from typing import Any

import jax
import numpy as np

from hessboost_jax._boosting import validation
from hessboost_jax._boosting.start import init
from hessboost_jax._boosting.status import refuse_conflicts
from hessboost_jax._data.bins import fit_bins
from hessboost_jax._data.dataset import dataset
from hessboost_jax._data.inputs import read_features
from hessboost_jax._fit import fit, padding
from hessboost_jax._fit.diagnostics import warn_if_loss_stalls
from hessboost_jax._fit.host_loop import run_chunks
from hessboost_jax._fit.interrupt import Interrupted
from hessboost_jax._model.model import Model
from hessboost_jax._objectives.metrics import normalise_metrics
from hessboost_jax._settings.config import Config
from hessboost_jax._settings.hyper import Hyper


def fit_padded(
    X: Any,
    y: Any,
    config: Config,
    hyper: Hyper,
    *,
    num_rounds: int = 100,
    valid: dict[str, Any] | None = None,
    metrics: Any = None,
    patience: int | None = None,
    progress: bool | None = None,
    seed: int = 0,
    weight: Any = None,
    group: Any = None,
    offset: Any = None,
    **binning: Any,
) -> tuple[Model, dict[str, dict[str, np.ndarray]]]:
    """The model and the history of `fit` with the same arguments, bit for bit."""
    metrics = normalise_metrics(metrics)
    refuse_conflicts(config, hyper)
    fit.refuse_alike_trees(config, hyper, {})
    x = read_features(X)
    bins = fit_bins(x, weight=weight, seed=seed, **binning)
    data = dataset(bins, x, y, weight=weight, group=group, offset=offset)
    fit.warn_if_labels_blur(config, data, y)
    run = padding.Run(config, hyper, data, fit.valid_sets(valid, bins))
    config, hyper, data, sets = padding.pad(run, metrics)
    state = init(jax.random.key(np.uint32(seed)), config, data, fit.capacity(num_rounds))
    sets = validation.check_valid(state, data, sets, metrics, patience)
    warn_if_loss_stalls(run.config, [run.hyper], run.data, num_rounds)
    try:
        model, history = run_chunks(state, data, hyper, num_rounds, sets, metrics, patience, {}, None, progress, {})
    except Interrupted as stop:
        stop.model = padding.unpad(stop.model, run)
        raise
    return padding.unpad(model, run), history
