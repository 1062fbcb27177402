"""LightGBM's and XGBoost's parameters as our settings. A warning that a test does not expect fails it."""

import json
import warnings

import numpy as np
import pytest
from runs import slow

from hessboost_jax import Config, Hyper, fit, from_params, predict
from hessboost_jax._formats import param_names

pytestmark = pytest.mark.filterwarnings("error:from_params")
XGB = {"objective": "reg:squarederror"}
LGB = {"objective": "l2"}
CATEGORY_FIELDS = ("max_cat_to_onehot", "cat_smooth", "cat_l2", "min_data_per_group")
NDCG_1_TO_5 = tuple(f"ndcg@{rank}" for rank in range(1, 6))


def check(params, config=None, hyper=None, options=None):
    """Compares all but the categorical settings, which depend on the peer and have their own tests."""
    result = from_params(params)
    assert result.config.replace(max_cat_threshold=Config.max_cat_threshold) == Config(**config or {})
    others = result.hyper.replace(**{name: getattr(Hyper, name) for name in CATEGORY_FIELDS})
    assert vars(others) == vars(Hyper(**hyper or {}))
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
            {"objective": "multi:softprob", "num_class": 2, "multi_strategy": "multi_output_tree", "gamma": 2},
            {"objective": "multiclass", "num_classes": 2, "vector_leaves": True},
            {"min_split_gain": 2},
        ),
        ({"objective": "multiclass", "num_class": 10}, {"objective": "multiclass", "num_classes": 10}),
        ({"objective": "count:poisson"}, {"objective": "poisson"}, {"max_delta_step": 0.7}),
        ({"objective": "count:poisson", "max_delta_step": 0}, {"objective": "poisson"}, {"poisson_max_delta_step": 0}),
        ({"use_quantized_grad": True}, {"precision": "packed", "packed_levels": 4, "renew_leaves": False}),
        (
            {"use_quantized_grad": True, "objective": "l1"},
            {"precision": "packed", "packed_levels": 4, "objective": "regression_l1"},
        ),
        ({"metric": "ndcg"}, {}, {}, {"metrics": NDCG_1_TO_5}),
        ({"objective": "lambdarank"}, {"objective": "lambdarank"}),
        (
            {"objective": "lambdarank", "early_stopping": 3, "first_metric_only": True},
            {"objective": "lambdarank"},
            {},
            {"patience": 3},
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
        (XGB | {"base_score": "[5E-1]"}, {}, {}, {"base_score": 0.5}),
        ({"early_stopping": 3, "early_stopping_min_delta": 0.5}, {}, {}, {"patience": 3, "min_delta": 0.5}),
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
        ("early_stopping_min_delta .*needs", [{"early_stopping_min_delta": 0.5}]),
        ("bagging_seed", [{"bagging_seed": 3}]),
        ("objective is None", [{"objective": None}]),
        ("grow_policy", [{"max_depth": 8}, {"max_depth": 8}]),
        ("taken as 255", [XGB | {"max_bin": 256}, {}, {}, {"max_bins": 255}]),
        ("DART", [XGB | {"rate_drop": 0.2}, {"boosting": "dart"}, {"drop_rate": 0.2, "skip_drop": 0, "max_drop": 0}]),
        ("DART", [{"booster": "dart"}, {"boosting": "dart"}, {"drop_rate": 0, "skip_drop": 0, "max_drop": 0}]),
        ("uniform_drop", [{"boosting": "dart"}, {"boosting": "dart"}]),
        ("give num_class", [{"objective": "multi:softprob"}, {"objective": "multiclass"}]),
        ("lambdarank", [{"objective": "rank:ndcg"}, {"objective": "lambdarank", "lambdarank_truncation_level": 32}]),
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
        ({"base_score": "half"}, "base_score must be a number"),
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


def quietly(params, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return from_params(params, **options)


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
        objective="binary", growth="depthwise", max_depth=3, max_cat_threshold=63
    )


def comparable(settings):
    # XGBoost reports float32 values, and Config has several spellings of one tree size.
    hyper = {name: np.float32(value) for name, value in vars(settings.hyper).items() if value is not None}
    return settings.config.replace(max_leaves=settings.config.leaf_limit), hyper


@pytest.mark.parametrize(
    "params",
    [
        LGB,
        *({"objective": name} for name in ("binary", "huber", "quantile", "poisson", "tweedie", "lambdarank")),
        *(
            LGB | more
            for more in ({"boosting": "dart"}, {"data_sample_strategy": "goss"}, {"use_quantized_grad": True})
        ),
    ],
    ids=str,
)
def test_what_is_left_out_is_what_lightgbm_fills_in(params):
    lightgbm = pytest.importorskip("lightgbm")
    x = np.random.default_rng(0).random((50, 2))
    booster = lightgbm.train(
        params | {"verbose": -1, "num_threads": 1}, lightgbm.Dataset(x, x[:, 0] > 0.5, group=[50]), 1
    )
    lines = booster.model_to_string().split("parameters:\n")[1].split("\n\nend of")[0].splitlines()
    full = dict(line[1:-1].split(": ") for line in lines)
    assert comparable(quietly(params, defaults="lightgbm")) == comparable(quietly(full))


@pytest.mark.filterwarnings("ignore:.*booster=dart")
@pytest.mark.parametrize(
    "params",
    [
        XGB,
        *({"objective": name} for name in ("binary:logistic", "count:poisson", "reg:tweedie")),
        *(XGB | more for more in ({"booster": "dart"}, {"grow_policy": "lossguide"})),
    ],
    ids=str,
)
def test_what_is_left_out_is_what_xgboost_fills_in(params):
    xgboost = pytest.importorskip("xgboost")
    x = np.random.default_rng(0).random((50, 2))
    learner = json.loads(xgboost.train(params | {"nthread": 1}, xgboost.DMatrix(x, x[:, 0]), 1).save_config())[
        "learner"
    ]
    booster, full = learner["gradient_booster"], {}
    for section in (booster.get("gbtree", booster)["tree_train_param"], booster.get("dart_train_param", {})):
        full |= section
    full |= learner["objective"].get("tweedie_regression_param", {})
    expected = quietly(full | params | {"min_child_samples": 0})
    assert comparable(quietly(params, defaults="xgboost")) == comparable(expected)


def test_five_general_defaults_stay_ours_unless_the_peer_is_named():
    config, hyper, _ = from_params(XGB)
    assert (config.growth, config.leaf_limit, hyper.learning_rate) == ("leafwise", 31, 0.1)
    assert (hyper.min_child_weight, hyper.min_child_samples, from_params(LGB).hyper.reg_lambda) == (1e-3, 20, 1)
    assert vars(from_params({}).hyper) == vars(Hyper()) and Hyper().max_cat_to_onehot == 4
    assert from_params({"max_depth": 8}, defaults="xgboost").config.leaf_limit == 256
    for defaults, message in (("lightgbm", "names LightGBM, but .* is XGBoost's"), ("xgb", "defaults must be")):
        with pytest.raises(ValueError, match=message):
            from_params(XGB, defaults=defaults)


@pytest.mark.parametrize("metric", ["ndcg", "ndcg@7"])
def test_ndcg_has_the_ranks_that_each_peer_gives_it(metric):
    lightgbm, xgboost = pytest.importorskip("lightgbm"), pytest.importorskip("xgboost")
    rng = np.random.default_rng(0)
    x, y, history = rng.random((100, 2)), rng.integers(0, 2, 100), {}
    rows, params = lightgbm.Dataset(x, y, group=[100]), {"objective": "lambdarank", "metric": "ndcg"}
    params |= {"eval_at": [7]} if "@" in metric else {}
    lightgbm.train(params | {"verbose": -1}, rows, 1, [rows], callbacks=[lightgbm.record_evaluation(history)])
    assert from_params(params).options["metrics"] == tuple(history["training"])

    rows, (ours,) = xgboost.DMatrix(x, y, qid=np.zeros(100)), from_params({"eval_metric": metric}).options["metrics"]
    booster = xgboost.train({"eval_metric": [ours, "ndcg@100"], "max_depth": 2, "nthread": 1}, rows, 1)
    cut, whole = (word.split(":")[1] for word in booster.eval(rows).split()[1:])
    booster = xgboost.train({"eval_metric": metric, "max_depth": 2, "nthread": 1}, rows, 1)
    assert booster.eval(rows).split(":")[1] == cut != whole


def both_margins(params, x, y, *, rounds=1, coded=False):
    """The training margins of our model from these parameters, and of their own library's."""
    peer = "xgboost" if ":" in params["objective"] else "lightgbm"
    library, categorical = pytest.importorskip(peer), [0] if coded else None
    config, hyper, options = from_params(params, defaults=peer)
    ours = predict(fit(x, y, config, hyper, num_rounds=rounds, categorical=categorical, **options), x, raw=True)
    if peer == "lightgbm":
        rows = library.Dataset(x, y, categorical_feature=categorical)
        return ours, library.train(params | {"verbose": -1, "num_threads": 1}, rows, rounds).predict(x, raw_score=True)
    rows = library.DMatrix(x, y, feature_types=["c"] if coded else None, enable_categorical=True)
    return ours, library.train(params | {"nthread": 1}, rows, rounds).predict(rows, output_margin=True)


# Our gradients are rounded to integers, and XGBoost adds in float32.
CLOSE = {"rtol": 0, "atol": 1e-4}
XGB_STUMP = XGB | {"max_depth": 1, "eta": 1, "lambda": 0}


@pytest.mark.parametrize("stump", [LGB | {"num_leaves": 2, "eta": 1, "cat_l2": 0}, slow(XGB_STUMP)], ids=["lgb", "xgb"])
def test_one_level_is_split_from_the_rest_only_below_max_cat_to_onehot(stump):
    x = np.repeat(np.float32([0, 1, 2, 3]), [150, 160, 170, 180])[:, None]
    for limit, separated in (({"max_cat_to_onehot": 4}, True), ({}, True), ({"max_cat_to_onehot": 5}, False)):
        ours, theirs = both_margins(stump | limit, x, 1.0 * (x[:, 0] >= 2), coded=True)
        np.testing.assert_allclose(ours, theirs, **CLOSE)
        assert np.allclose(ours, x[:, 0] >= 2, **CLOSE) == separated


def test_xgboosts_categorical_splits_have_no_smoothing_and_a_strict_threshold():
    config, hyper, _ = from_params(XGB)
    assert [config.max_cat_threshold, *(getattr(hyper, name) for name in CATEGORY_FIELDS)] == [63, 3, 0, 0, 0]
    config, hyper, _ = from_params(LGB)
    assert [config.max_cat_threshold, *(getattr(hyper, name) for name in CATEGORY_FIELDS)] == [32, 3, 10, 10, 100]
    assert [from_params(peer | {"max_cat_threshold": 9}).config.max_cat_threshold for peer in (XGB, LGB)] == [8, 9]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [3, 4])
def test_xgboost_parts_fewer_levels_than_max_cat_threshold(limit):
    x = np.repeat(np.arange(8, dtype=np.float32), 5 + np.arange(8))[:, None]
    y = (x[:, 0] >= 5) + x[:, 0] / 100
    np.testing.assert_allclose(*both_margins(XGB_STUMP | {"max_cat_threshold": limit}, x, y, coded=True), **CLOSE)


def few_values(rows=600):
    """Features that every library bins alike, and a noisy score."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 12, (rows, 2)).astype(np.float32)
    return x, x[:, 0] + x[:, 1] / 2 + rng.normal(size=rows)


def test_softprob_takes_xgboosts_steps():
    x, score = few_values()
    y, earlier = np.argsort(np.argsort(score)) // 60, []
    softprob = {"objective": "multi:softprob", "num_class": 10, "max_depth": 2}
    for more in ({}, {"lambda": 30}, {"alpha": 4}, {"min_child_weight": 17}, {"gamma": 12}, {"max_delta_step": 0.8}):
        # Only differences between classes count.
        ours, theirs = (m - m.mean(1, keepdims=True) for m in both_margins(softprob | more, x, y, rounds=2))
        np.testing.assert_allclose(ours, theirs, **CLOSE, err_msg=str(more))
        assert not any(np.allclose(theirs, other, **CLOSE) for other in earlier)
        earlier.append(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reg:squarederror", "binary:logistic", "count:poisson", "reg:gamma", "reg:tweedie"])
def test_other_objectives_take_xgboosts_steps(name):
    x, score = few_values()
    y = score > 8 if name == "binary:logistic" else np.ceil(np.exp(score / 3))
    ours, theirs = both_margins({"objective": name, "max_depth": 2, "lambda": 5, "gamma": 1}, x, 1.0 * y, rounds=2)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def test_the_size_of_the_sample_for_bins_goes_to_fit():
    assert from_params({"subsample_for_bin": 5000}).options == {"sample_size": 5000}
    assert from_params({"bin_construct_sample_cnt": "200000"}).options == {}
    with pytest.raises(ValueError, match="given as subsample_for_bin"):
        from_params({"subsample_for_bin": 0})


@pytest.mark.parametrize(
    ("objective", "peer", "metrics"), [("lambdarank", "lightgbm", NDCG_1_TO_5), ("reg:logistic", "xgboost", ("rmse",))]
)
def test_early_stopping_takes_the_peers_metric_with_its_defaults(objective, peer, metrics):
    params = {"objective": objective, "early_stopping_rounds": 3}
    assert quietly(params, defaults=peer).options["metrics"] == metrics
    assert "metrics" not in quietly(params).options


def test_the_kinds_of_tree():
    config, hyper, _ = from_params({"extra_tree": "true", "path_smooth": 3, "count_rows": True})
    assert (config, hyper.path_smooth) == (Config(extra_trees=True, count_rows=True), 3)
    for name, value in (("growth", "symmetric"), ("grow_policy", "SymmetricTree")):
        config, hyper, _ = from_params({name: value, "max_depth": 7, "random_strength": 0, "path_smooth": 0})
        assert (config.growth, config.leaf_limit, hyper.random_strength, hyper.path_smooth) == (
            "symmetric",
            128,
            0,
            None,
        )
