"""LightGBM's and XGBoost's parameters as our settings. A warning that a test does not expect fails it."""

import json
import warnings

import numpy as np
import pytest

from hessboost_jax import Config, Hyper, from_params
from hessboost_jax._formats import param_names

pytestmark = pytest.mark.filterwarnings("error:from_params")
XGB = {"objective": "reg:squarederror"}
LGB = {"objective": "l2"}


def check(params, config=None, hyper=None, options=None):
    result = from_params(params)
    assert result.config == Config(**config or {})
    assert vars(result.hyper) == vars(Hyper(**hyper or {}))
    assert result.options == (options or {})


def depthwise(**fields):
    return {"growth": "depthwise", **fields}


@pytest.mark.core
@pytest.mark.parametrize(
    "case",
    [
        ({},),
        (
            {"application": "Binary", "num_leaf": "63", "lambda_l2": "1e-2", "max_depth": -1, "num_trees": 7.0},
            {"objective": "binary", "max_leaves": 63},
            {"reg_lambda": 0.01},
            {"num_rounds": 7},
        ),
        (
            {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree", "gamma": 2},
            {"objective": "multiclass", "num_classes": 3, "vector_leaves": True},
            {"min_split_gain": 2},
        ),
        ({"objective": "gamma", "num_class": 1}, {"objective": "gamma"}),
        ({"objective": "quantile", "alpha": 0.2}, {"objective": "quantile", "quantiles": 0.2}),
        ({"objective": "huber", "alpha": 2}, {"objective": "huber"}, {"huber_delta": 2}),
        ({"alpha": 3}, {}, {"reg_alpha": 3}),
        (
            {"objective": "reg:quantileerror", "alpha": 0.2, "quantile_alpha": np.array([0.1, 0.9])},
            {"objective": "quantile", "quantiles": (0.1, 0.9)},
            {"reg_alpha": 0.2},
        ),
        (
            {"objective": "count:poisson", "max_delta_step": 0.2},
            {"objective": "poisson"},
            {"max_delta_step": 0.2, "poisson_max_delta_step": 0.2},
        ),
        ({"objective": "poisson", "max_delta_step": -1}, {"objective": "poisson"}),
        (LGB | {"max_depth": 8}, {"max_depth": 8}),
        (LGB | {"max_depth": 0},),
        (XGB | {"max_depth": 8}, depthwise(max_depth=8)),
        ({"eta": 0.3, "max_depth": 8}, depthwise(max_depth=8), {"learning_rate": 0.3}),
        ({"eta": 0.3, "max_depth": 8, "num_leaves": 9}, {"max_depth": 8, "max_leaves": 9}, {"learning_rate": 0.3}),
        (XGB | {"max_depth": 8, "max_leaves": 0}, depthwise(max_depth=8)),
        (XGB | {"max_depth": 0, "max_leaves": 40}, depthwise(max_leaves=40)),
        ({"grow_policy": "lossguide", "max_depth": 6}, {"max_depth": 6, "max_leaves": 64}),
        ({"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 255}, {"max_leaves": 255}),
        (XGB | {"subsample": 0.5}, {}, {"subsample": 0.5}),
        ({"bagging_fraction": 0.5, "bagging_freq": 3}, {}, {"subsample": 0.5, "subsample_freq": 3}),
        ({"bagging_freq": 0, "subsample": 1.0},),
        ({"bagging_by_query": "true", "data_sample_strategy": "bagging"}, {"sampling": "query"}),
        ({"boosting": "goss", "top_rate": 0.3}, {"sampling": "goss"}, {"top_rate": 0.3}),
        ({"boosting_type": "random_forest"}, {"boosting": "rf"}),
        ({"boosting": "dart", "max_drop": -1, "uniform_drop": True}, {"boosting": "dart"}, {"max_drop": 0}),
        (
            {"use_quantized_grad": 1, "num_grad_quant_bins": 4, "quant_train_renew_leaf": "false"},
            {"precision": "packed", "packed_levels": 4, "renew_leaves": False},
        ),
        *[({"mc": form}, {"monotone_constraints": (1, -1, 0)}) for form in ("1,-1,0", "(1, -1, 0)", [1, -1, 0])],
        ({"monotone_constraints": "()", "interaction_constraints": "", "categorical_feature": "auto"},),
        *[
            ({"interaction_constraints": form}, {"interaction_constraints": [[0, 1], [2]]})
            for form in ("[0,1],[2]", "[[0, 1], [2]]", [(0, 1), {2}])
        ],
        ({"interaction_constraints": "[0,1]"}, {"interaction_constraints": [[0, 1]]}),
        (
            {"objective": "lambdarank", "label_gain": "0,1,5", "ndcg_eval_at": [10, 3]},
            {"objective": "lambdarank", "label_gain": (0, 1, 5)},
            {},
            {"metrics": ("ndcg@3", "ndcg@10")},
        ),
        ({"metric": "l2, auc,l2", "early_stopping": 0}, {}, {}, {"metrics": ("l2", "auc")}),
        ({"metric": {"rmse", "l1", "huber", "auc"}}, {}, {}, {"metrics": ("auc", "huber", "l1", "rmse")}),
        ({"metric": "None", "missing": np.nan, "seed": None},),
        (
            {"eval_metric": ["auc", "logloss"], "early_stopping_rounds": 5},
            {},
            {},
            {"metrics": ("logloss", "auc"), "patience": 5},
        ),
        ({"cat_feature": "0,3", "zero_as_missing": True}, {}, {}, {"categorical": (0, 3), "missing": 0}),
        ({"feature_types": ["q", "c"], "missing": -np.inf}, {}, {}, {"categorical": (1,), "missing": -np.inf}),
        (LGB | {"max_bin": 256, "seed": -1}, {}, {}, {"max_bins": 256, "seed": 2**32 - 1}),
        ({"eta": "0.5", "learning_rate": np.float32(0.5)}, {}, {"learning_rate": 0.5}),
        (
            {
                "linear_tree": "false",
                "tree_method": "hist",
                "path_smooth": 0.0,
                "feature_contri": [],
                "base_score": None,
            },
        ),
    ],
    ids=lambda case: ",".join(case[0]),
)
def test_translation(case):
    check(*case)


@pytest.mark.parametrize(
    ("message", "case"),
    [
        ("no effect here: verbosity, n_jobs, device", [{"verbosity": -1, "n_jobs": 4, "device": "cuda"}]),
        ("bagging_fraction .*bagging_freq", [{"bagging_fraction": 0.5}]),
        ("subsample .*bagging_freq", [LGB | {"subsample": 0.5}]),
        ("alpha .*reg_alpha", [LGB | {"alpha": 0.5}]),
        (
            "drop_rate .*num_grad_quant_bins|num_grad_quant_bins .*drop_rate",
            [{"drop_rate": 1, "num_grad_quant_bins": 4}],
        ),
        ("bagging_seed", [{"bagging_seed": 3}]),
        ("objective is None", [{"objective": None}]),
        ("grow_policy", [{"max_depth": 8}, {"max_depth": 8}]),
        ("taken as 255", [XGB | {"max_bin": 256}, {}, {}, {"max_bins": 255}]),
        ("DART", [XGB | {"rate_drop": 0.2}, {"boosting": "dart"}, {"drop_rate": 0.2}]),
        ("uniform_drop", [{"boosting": "dart", "uniform_drop": False}, {"boosting": "dart"}]),
        ("raw=True", [{"objective": "binary:logitraw"}, {"objective": "binary"}]),
        ("in no set", [XGB | {"interaction_constraints": [[1]]}, {"interaction_constraints": [[1]]}]),
        ("first metric", [{"metric": "l1,l2", "early_stopping": 2}, {}, {}, {"metrics": ("l1", "l2"), "patience": 2}]),
    ],
)
def test_one_warning_names_what_is_not_followed(message, case):
    with pytest.warns(UserWarning, match=message) as caught:
        check(*case)
    assert len(caught) == 1 and caught[0].filename == __file__


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"num_leafs": 3}, "Did you mean 'num_lea"),
        ({"lerning_rate": None}, "Did you mean 'learning_rate'"),
        ({"precision": "exact"}, "own setting"),
        ({"objective": "binary:logistc"}, "Did you mean 'binary:logistic'"),
        ({"objective": "reg:pseudohubererror"}, "nearest is 'huber'"),
        ({"objective": len}, "Objective"),
        ({"objective": "binary", "app": "l2"}, "objective and app"),
        ({"booster": "gblinear"}, "booster must be one of"),
        ({"grow_policy": "lossguided"}, "Did you mean 'lossguide'"),
        ({"metric": "acu"}, "Did you mean 'auc'"),
        ({"eval_metric": len}, "function"),
        ({"eta": 0.1, "learning_rate": 0.2}, "eta and learning_rate both set"),
        (XGB | {"alpha": 1, "reg_alpha": 2}, "reg_alpha and alpha both set"),
        ({"zero_as_missing": True, "missing": -1}, "both set missing"),
        ({"linear_tree": True}, "linear_tree=True is not supported"),
        ({"tree_method": "exact"}, "'hist'"),
        ({"is_unbalance": "true"}, "scale_pos_weight"),
        ({"base_score": 0.5}, "offset="),
        ({"feature_weights": np.ones(3)}, "not supported"),
        ({"lambda_l2": -1}, "reg_lambda must be .* given as lambda_l2"),
        ({"num_leaves": 1}, "given as num_leaves"),
        ({"num_leaves": 7.5}, "num_leaves must be a whole number"),
        ({"max_bin": 1}, "given as max_bin"),
        ({"eta": "fast"}, "eta must be a number"),
        ({"eta": True}, "eta must be a number"),
        ({"eta": np.nan}, "eta"),
        ({"max_delta_step": np.nan}, "max_delta_step"),
        ({"bagging_fraction": 1.5}, "given as bagging_fraction"),
        ({"use_quantized_grad": "perhaps"}, "true or false"),
        (XGB | {"max_depth": 0}, "needs a size"),
        (XGB | {"max_depth": 30}, "needs a size"),
        ({"objective": "reg:logistic", "scale_pos_weight": 3}, "weight="),
        ({"boosting": "goss", "bagging_freq": 1, "sub_row": 0.5}, "GOSS cannot go with sub_row"),
        ({"monotone_constraints": {"age": 1}}, "not by name"),
        ({"monotone_constraints": "1,,0"}, "must be a number"),
        ({"categorical_feature": "name:a,b"}, "not by name"),
        ({"interaction_constraints": "[[0, 1]"}, "lists of indices"),
        ({"interaction_constraints": [0, 1]}, "each set"),
        ([("eta", 1)], "must be a dict"),
    ],
)
def test_errors_name_the_cause(params, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_params(params)


def test_every_training_name_of_lightgbm_is_known_and_its_aliases_agree():
    lightgbm = pytest.importorskip("lightgbm")

    def meaning(name):
        kinds = (param_names.NO_EFFECT, param_names.OTHER_SEEDS)
        return param_names.KEYS.get(name), param_names.UNSUPPORTED.get(name), *(name in kind for kind in kinds)

    for name, aliases in lightgbm.basic._ConfigAliases._get_all_param_aliases().items():
        assert len({meaning(alias) for alias in aliases}) == 1, name
        assert any(meaning(name)) or "predict" in name or name.startswith("convert_") or name == "output_result", name


def quietly(params):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return from_params(params)


def test_the_full_settings_of_real_models_are_read():
    lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
    x = np.random.default_rng(0).random((50, 2))
    booster = lightgbm.train({"verbose": -1, "num_threads": 1, "lambda": 3}, lightgbm.Dataset(x, x[:, 0]), 1)
    lines = booster.model_to_string().split("parameters:\n")[1].split("\n\nend of")[0].splitlines()
    config, hyper, options = quietly(dict(line[1:-1].split(": ") for line in lines))
    assert (config, hyper.reg_lambda, options["max_bins"]) == (Config(max_leaves=31), 3, 255)
    assert quietly(lightgbm.LGBMRegressor(n_estimators=9).get_params()).options == {"num_rounds": 9}

    booster = xgboost.train({"nthread": 1}, xgboost.DMatrix(x, x[:, 0]), 1)
    config, hyper, _ = quietly(json.loads(booster.save_config())["learner"]["gradient_booster"]["tree_train_param"])
    assert (config.growth, config.leaf_limit, hyper.min_child_weight) == ("depthwise", 64, 1)
    assert quietly(xgboost.XGBClassifier(max_depth=3).get_params()).config == Config(
        objective="binary", growth="depthwise", max_depth=3
    )
