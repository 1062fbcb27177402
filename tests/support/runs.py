"""Seeded data and named training runs. Tests that use the same name share its compiled program."""

import functools
import hashlib
from typing import NamedTuple

import jax
import numpy as np
import pytest

import hessboost_jax as hb
from hessboost_jax import portable

ROWS, HELD_OUT, FEATURES, ROUNDS = 2001, 700, 7, 100
SAMPLED = hb.Hyper(
    subsample=0.8, subsample_freq=2, colsample_bytree=0.9, colsample_bylevel=0.9, colsample_bynode=0.8, reg_alpha=0.01
)
DEPTHWISE = {"growth": "depthwise", "max_depth": 4}
SYMMETRIC = {"growth": "symmetric", "max_leaves": 16}
CATEGORIES = SAMPLED.replace(min_data_per_group=20, cat_smooth=2)


class Run(NamedTuple):
    config: hb.Config
    hyper: hb.Hyper = SAMPLED
    categorical: tuple[int, ...] = ()
    max_bins: int = 255
    outputs: int = 1
    weighted: bool = True


def pseudo_huber(margin, y, scale):
    error = portable.div(portable.add(margin, -y), scale)
    return portable.sqrt(portable.add(portable.mul(error, error), 1))


def config(objective, **settings):
    classes = 3 if objective == "multiclass" else None
    return hb.Config(objective=objective, num_classes=classes, **{"max_leaves": 15} | settings)


RUNS = {
    **{name: Run(config(name)) for name in ("regression", "binary", "multiclass", "poisson")},
    **{
        f"{name}-depthwise": Run(config(name, **DEPTHWISE))
        for name in ("regression", "binary", "multiclass", "poisson")
    },
    "l1-goss": Run(
        config("regression_l1", sampling="goss", monotone_constraints=(0, 1, 1, 0, 0, 0, 0)),
        hb.Hyper(learning_rate=0.2),
    ),
    "huber-dart": Run(config("huber", boosting="dart"), SAMPLED.replace(max_drop=5, max_delta_step=0.5), max_bins=600),
    "quantiles": Run(config("quantile", quantiles=(0.1, 0.5, 0.9), **DEPTHWISE)),
    "mape-goss": Run(config("mape", sampling="goss"), hb.Hyper(learning_rate=0.2)),
    "expectiles": Run(config("expectile", quantiles=(0.2, 0.9), **DEPTHWISE)),
    "gamma-exact": Run(config("gamma", precision="exact")),
    "tweedie-packed": Run(config("tweedie", precision="packed", **DEPTHWISE)),
    "entropy-forest": Run(config("cross_entropy", boosting="rf")),
    "packed-constant": Run(
        config("regression", precision="packed", packed_levels=16, stochastic_rounding=False, renew_leaves=False),
        weighted=False,
    ),
    "ranking": Run(config("lambdarank", sampling="query"), SAMPLED.replace(min_child_samples=5)),
    "categories": Run(
        config("binary", sigmoid=0.7),
        SAMPLED.replace(scale_pos_weight=2, min_data_per_group=20, cat_smooth=2),
        categorical=(4, 5, 6),
    ),
    "vector-leaves": Run(config("multiclass", vector_leaves=True, precision="exact", **DEPTHWISE), categorical=(5,)),
    "two-outputs": Run(config("regression", vector_leaves=True), outputs=2),
    "constrained": Run(
        config(
            "regression", monotone_constraints=(1, -1, 0, 1, 0, 0, 0), interaction_constraints=((0, 1), (1, 2, 3), (5,))
        )
    ),
    "normal": Run(config("normal")),
    "lognormal-vector": Run(config("lognormal", vector_leaves=True, **DEPTHWISE)),
    "squared-log": Run(config("squared_log_error")),
    "pairwise": Run(config("pairwise"), SAMPLED.replace(min_child_samples=5)),
    "cox": Run(config("cox")),
    **{
        f"aft-{noise}": Run(
            config("aft", aft_loss_distribution=noise), SAMPLED.replace(aft_loss_distribution_scale=0.8)
        )
        for noise in ("normal", "logistic", "extreme")
    },
    "symmetric": Run(config("binary", **SYMMETRIC), CATEGORIES, categorical=(4, 5, 6)),
    "symmetric-monotone": Run(
        config("regression", monotone_constraints=(1, -1, 0, 1, 0, 0, 0), precision="packed", **SYMMETRIC),
        SAMPLED.replace(path_smooth=5),
        max_bins=600,
    ),
    "symmetric-extra-vector": Run(
        config("multiclass", vector_leaves=True, extra_trees=True, count_rows=True, precision="exact", **SYMMETRIC),
        CATEGORIES,
        categorical=(4, 5),
    ),
    "symmetric-quantiles": Run(
        config("quantile", quantiles=(0.1, 0.9), interaction_constraints=((0, 1, 2), (2, 5)), **SYMMETRIC)
    ),
    "extra-counted-smoothed": Run(
        config("binary", extra_trees=True, count_rows=True),
        CATEGORIES.replace(path_smooth=10),
        categorical=(4, 5),
        max_bins=600,
    ),
    "smoothed-monotone": Run(
        config("poisson", monotone_constraints=(1, -1, 0, 1, 0, 0, 0), **DEPTHWISE), SAMPLED.replace(path_smooth=30)
    ),
    "own-loss": Run(config(hb.Objective(pseudo_huber, min_hessian=0.1)), SAMPLED.replace(loss_params=1.5)),
}
METRICS = {
    "binary": ["average_precision"],
    "regression": ["r2"],
    "poisson": ["poisson-nloglik", "tweedie-nloglik@1.3", "rmsle"],
    "pairwise": ["map@5"],
    "cox": ["concordance"],
    "aft-normal": ["concordance"],
}
"""Metrics that are no run's default, by a run that they suit."""
SPINE = [
    f"{name}{growth}" for name in ("regression", "binary", "multiclass", "poisson") for growth in ("", "-depthwise")
]


def table(rows, seed):
    """Features with missing values, of which the last three have 3, 12 and 300 levels; and a noisy score."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, FEATURES)).astype(np.float32)
    x[:, 4:] = rng.integers(0, [3, 12, 300], (rows, 3))
    score = np.sin(2 * x[:, 0]) * x[:, 1] + x[:, 2] + np.cos(5 * x[:, 4:]).sum(1) / 2 + rng.normal(size=rows) / 2
    x[rng.random(x.shape) < 0.04] = np.nan
    return x, score


def survival_labels(objective, score):
    """Times with many ties. Of five rows one is censored; for "aft", one more has only an upper bound, and one both."""
    time, kind = np.ceil(10 * np.exp(score / 2)), np.arange(len(score)) % 5
    if objective == "cox":
        return np.stack([time, kind > 0], 1)
    return time[:, None] * np.array([[0.7, np.inf], [0, 1.5], [0.8, 1.3], [1, 1], [1, 1]])[kind]


def labels(run, score):
    objective = "lambdarank" if run.config.objective == "pairwise" else run.config.objective
    if objective in ("cox", "aft"):
        return survival_labels(objective, score)
    if objective in ("binary", "multiclass", "lambdarank"):
        return np.digitize(score, {"binary": [0], "multiclass": [-0.7, 0.7], "lambdarank": [0, 1, 2]}[objective])
    if objective in ("poisson", "tweedie", "squared_log_error"):
        return np.floor(np.exp(score / 2))
    if objective in ("gamma", "lognormal"):
        return np.exp(score / 2)
    if objective == "cross_entropy":
        return 1 / (1 + np.exp(-score))
    return score if run.outputs == 1 else np.stack([score, np.abs(score)], 1)


def arrays(name, rows=ROWS, seed=0):
    """X, y and the other columns of a run."""
    run, (x, score), rng = RUNS[name], table(rows, seed), np.random.default_rng(seed + 100)
    columns = {}
    if run.weighted:
        columns["weight"] = rng.uniform(0.5, 2, rows) * (rng.random(rows) > 0.05)
    if run.config.objective == "poisson":
        columns["offset"] = rng.normal(size=rows) / 5
    if run.config.objective in ("lambdarank", "pairwise"):
        columns["group"] = rng.integers(0, rows // 20, rows)
    return x, labels(run, score), columns


def datasets(name):
    """The training set and a validation set."""
    run, sets = RUNS[name], (arrays(name), arrays(name, HELD_OUT, 1))
    weight = sets[0][2].get("weight")
    bins = hb.fit_bins(sets[0][0], weight=weight, categorical=run.categorical, max_bins=run.max_bins)
    return tuple(hb.dataset(bins, x, y, **columns) for x, y, columns in sets)


def start(name, data, **options):
    return hb.init(jax.random.key(0), RUNS[name].config, data, ROUNDS, **options)


def fit(name, x=None, y=None, hyper=None, **options):
    """The model and the validation history. The number of rounds and `hyper` compile nothing new."""
    run, (own_x, own_y, columns) = RUNS[name], arrays(name)
    defaults = {"valid": arrays(name, HELD_OUT, 1), "categorical": run.categorical, "max_bins": run.max_bins}
    x, y = own_x if x is None else x, own_y if y is None else y
    model, history = hb.fit(x, y, run.config, hyper or run.hyper, return_history=True, **columns | defaults | options)
    return model, history["valid"]


def train(name):
    """The same by hand: the state, and the validation history."""
    data, valid = datasets(name)
    state, history = hb.train(start(name, data), data, RUNS[name].hyper, ROUNDS, valid={"valid": valid})
    hb.check(state)
    return state, history["valid"]


def scored(name, data, valid):
    """The history of a few rounds under the run's `METRICS`."""
    return hb.train(start(name, data), data, RUNS[name].hyper, 5, valid={"valid": valid}, metrics=METRICS[name])[1]


fitted, trained = functools.cache(fit), functools.cache(train)


def digest(tree):
    arrays = map(np.asarray, jax.tree.leaves(tree))
    return [(a.shape, a.dtype.name, hashlib.sha256(a.tobytes()).hexdigest()[:16]) for a in arrays]


def assert_same_bytes(found, expected):
    assert digest(found) == digest(expected)


def slow(*values):
    """A case that runs only with --slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(names, *quick):
    """The cases `names`, of which only `quick` run without --slow."""
    assert set(quick) <= set(names)
    return [name if name in quick else slow(name) for name in names]
