"""The runs of `runs` on a mesh, and what one device gives for them."""

import math

import jax
import numpy as np
import pytest
import runs

import hessboost_jax as hb

ROUNDS, PATIENCE = 30, 2


def mesh(*shape, explicit=False):
    """Axes "rows", or "members" and "rows"."""
    devices, names = jax.devices()[: math.prod(shape)], ("members", "rows")[-len(shape) :]
    if len(devices) < math.prod(shape):
        pytest.skip(f"needs {math.prod(shape)} devices")
    if explicit:
        return jax.make_mesh(shape, names, (jax.sharding.AxisType.Explicit,) * len(shape), devices=devices)
    return jax.sharding.Mesh(np.reshape(devices, shape), names)


def hyper(name):
    """Steps so long that the validation score soon stops improving."""
    return runs.RUNS[name].hyper.replace(learning_rate=0.6)


def patience(name):
    return None if runs.RUNS[name].config.boosting == "dart" else PATIENCE


def train(name, data, valid):
    """The state, and the validation curve."""
    state = hb.init(jax.random.key(0), runs.RUNS[name].config, data, ROUNDS)
    state, history = hb.train(state, data, hyper(name), ROUNDS, valid={"valid": valid}, patience=patience(name))
    hb.check(state)
    (curve,) = history["valid"].values()
    return state, curve


def expected(name):
    """The model and the curve of `train`, from `fit` on one device and early stopping by hand."""
    model, history = runs.fit(name, hyper=hyper(name), num_rounds=ROUNDS)
    ((metric, curve),) = history.items()
    loss = -curve if metric.startswith("ndcg") else curve
    for done in range(1, ROUNDS + 1 if patience(name) else 0):
        if done - (best := 1 + int(loss[:done].argmin())) >= PATIENCE:
            curve[done:] = np.nan
            return runs.fit(name, hyper=hyper(name), num_rounds=best)[0], curve
    return model, curve


def check(name, mesh):
    """Trains on `mesh` and compares. Returns the state."""
    state, curve = train(name, *(hb.shard(each, mesh) for each in runs.datasets(name)))
    model, wanted = expected(name)
    runs.assert_same_bytes((hb.trim(state.model), curve), (model, wanted))
    runs.assert_same_bytes(state.margin, hb.predict(model, runs.arrays(name)[0], raw=True))
    return state
