"""The parameter names of LightGBM and XGBoost. Each list of names is one string, divided by spaces."""

from typing import Any, NamedTuple

from hessboost_jax._formats import param_values as values
from hessboost_jax._formats.param_values import Reader, flag, limit, list_of, number, one_of, whole, word
from hessboost_jax._objectives.builtin import DEFINITIONS
from hessboost_jax._objectives.definition import Peer

LIGHTGBM, XGBOOST = "LightGBM", "XGBoost"


class Setting(NamedTuple):
    """How to read a setting's value, and its names in both libraries, in LightGBM alone and in XGBoost alone."""

    read: Reader
    both: str = ""
    lightgbm: str = ""
    xgboost: str = ""


def _spellings(**meanings: str) -> dict[str, str]:
    return {name: meaning for meaning, names in meanings.items() for name in names.split()}


def peer_of(objective: str, library: str) -> Peer:
    """A built-in objective as this library knows it."""
    return DEFINITIONS[objective].lightgbm if library == LIGHTGBM else DEFINITIONS[objective].xgboost


_PEERS = {(name, library): peer_of(name, library) for name in DEFINITIONS for library in (LIGHTGBM, XGBOOST)}
OBJECTIVES = {theirs: ours for (ours, _), peer in _PEERS.items() for theirs in peer.names.split()}
OBJECTIVE_NOTES = {theirs: note for peer in _PEERS.values() for theirs, note in peer.notes.items()}
NEAREST_OBJECTIVES = {theirs: ours for (ours, _), peer in _PEERS.items() for theirs in peer.nearest_to.split()}
"""For objectives that only the peers have."""
LEVEL_NAMES = {
    each.xgboost.parameter: name for name, each in DEFINITIONS.items() if each.has_quantiles and each.xgboost.parameter
}
"""XGBoost's names for `Config.quantiles`, and the one objective that reads each."""

_BOOSTING = _spellings(gbdt="gbdt gbrt gbtree", rf="rf random_forest", dart="dart", goss="goss")
_GROWTH = _spellings(leafwise="leafwise lossguide", depthwise="depthwise", symmetric="symmetric symmetrictree")

# A key is the field of Config or Hyper, or the argument of fit, where there is one.
SETTINGS = {
    "objective": Setting(word, "objective", "objective_type app application loss"),
    "boosting": Setting(one_of(_BOOSTING), "", "boosting boosting_type boost", "booster"),
    "growth": Setting(one_of(_GROWTH), "growth", xgboost="grow_policy"),
    "extra_trees": Setting(flag, lightgbm="extra_trees extra_tree"),
    "count_rows": Setting(flag, "count_rows"),
    "path_smooth": Setting(lambda name, value: number(name, value) or None, lightgbm="path_smooth"),
    "random_strength": Setting(number, "random_strength"),
    "max_leaves": Setting(whole, "max_leaves", "num_leaves num_leaf max_leaf max_leaf_nodes"),
    "max_depth": Setting(limit, "max_depth"),
    "num_classes": Setting(whole, "num_class", "num_classes"),
    "sampling": Setting(one_of({"bagging": "rows", "goss": "goss"}), lightgbm="data_sample_strategy"),
    "bagging_by_query": Setting(flag, lightgbm="bagging_by_query"),
    "vector_leaves": Setting(
        one_of({"one_output_per_tree": False, "multi_output_tree": True}), xgboost="multi_strategy"
    ),
    "boost_from_average": Setting(flag, "boost_from_average"),
    "monotone_constraints": Setting(list_of(whole), "monotone_constraints", "mc monotone_constraint monotonic_cst"),
    "interaction_constraints": Setting(values.column_sets, "interaction_constraints"),
    "max_cat_threshold": Setting(whole, "max_cat_threshold"),
    "alpha": Setting(number, "alpha"),
    **{name: Setting(values.levels, xgboost=name) for name in LEVEL_NAMES},
    "sigmoid": Setting(number, lightgbm="sigmoid"),
    "label_gain": Setting(list_of(number), lightgbm="label_gain"),
    "ndcg_exp_gain": Setting(flag, xgboost="ndcg_exp_gain"),
    "lambdarank_truncation_level": Setting(whole, "", "lambdarank_truncation_level", "lambdarank_num_pair_per_sample"),
    "lambdarank_norm": Setting(flag, "", "lambdarank_norm", "lambdarank_normalization"),
    "precision": Setting(lambda name, value: "packed" if flag(name, value) else "int32", lightgbm="use_quantized_grad"),
    "packed_levels": Setting(whole, lightgbm="num_grad_quant_bins"),
    "stochastic_rounding": Setting(flag, lightgbm="stochastic_rounding"),
    "renew_leaves": Setting(flag, lightgbm="quant_train_renew_leaf"),
    "learning_rate": Setting(number, "learning_rate eta", "shrinkage_rate"),
    "reg_lambda": Setting(number, "reg_lambda lambda", "lambda_l2 l2_regularization"),
    "reg_alpha": Setting(number, "reg_alpha", "lambda_l1 l1_regularization"),
    "min_child_weight": Setting(
        number, "min_child_weight", "min_sum_hessian_in_leaf min_sum_hessian_per_leaf min_sum_hessian min_hessian"
    ),
    "min_child_samples": Setting(
        whole, lightgbm="min_data_in_leaf min_data_per_leaf min_data min_child_samples min_samples_leaf"
    ),
    "min_split_gain": Setting(number, "", "min_gain_to_split min_split_gain", "gamma min_split_loss"),
    "subsample": Setting(number, "subsample", "bagging_fraction sub_row bagging"),
    "subsample_freq": Setting(limit, lightgbm="bagging_freq subsample_freq"),
    "colsample_bytree": Setting(number, "colsample_bytree", "feature_fraction sub_feature"),
    "colsample_bylevel": Setting(number, xgboost="colsample_bylevel"),
    "colsample_bynode": Setting(number, "colsample_bynode", "feature_fraction_bynode sub_feature_bynode"),
    "max_delta_step": Setting(
        lambda name, value: max(number(name, value), 0), "max_delta_step", "max_tree_output max_leaf_output"
    ),
    "scale_pos_weight": Setting(number, "scale_pos_weight"),
    "tweedie_variance_power": Setting(number, "tweedie_variance_power"),
    "poisson_max_delta_step": Setting(number, lightgbm="poisson_max_delta_step"),
    "aft_loss_distribution": Setting(word, xgboost="aft_loss_distribution"),
    "aft_loss_distribution_scale": Setting(number, xgboost="aft_loss_distribution_scale"),
    "cat_smooth": Setting(number, lightgbm="cat_smooth"),
    "cat_l2": Setting(number, lightgbm="cat_l2"),
    "max_cat_to_onehot": Setting(whole, "max_cat_to_onehot"),
    "min_data_per_group": Setting(whole, lightgbm="min_data_per_group"),
    "top_rate": Setting(number, lightgbm="top_rate"),
    "other_rate": Setting(number, lightgbm="other_rate"),
    "drop_rate": Setting(number, "rate_drop", "drop_rate"),
    "skip_drop": Setting(number, "skip_drop"),
    "max_drop": Setting(limit, lightgbm="max_drop"),
    "uniform_drop": Setting(flag, lightgbm="uniform_drop"),
    "num_rounds": Setting(
        whole,
        "n_estimators num_boost_round num_round nrounds",
        "num_iterations num_iteration n_iter num_tree num_trees num_rounds max_iter",
    ),
    "max_bins": Setting(whole, "max_bin", "max_bins"),
    "sample_size": Setting(whole, lightgbm="bin_construct_sample_cnt subsample_for_bin"),
    "min_data_in_bin": Setting(whole, lightgbm="min_data_in_bin"),
    "seed": Setting(lambda name, value: whole(name, value) % 2**32, "seed random_state", "random_seed"),
    "metrics": Setting(values.metrics, "", "metric metrics metric_types", "eval_metric"),
    "eval_at": Setting(list_of(whole), lightgbm="eval_at ndcg_eval_at ndcg_at map_eval_at map_at"),
    "patience": Setting(limit, "early_stopping_rounds", "early_stopping_round early_stopping n_iter_no_change"),
    "min_delta": Setting(number, lightgbm="early_stopping_min_delta"),
    "base_score": Setting(values.levels, xgboost="base_score"),
    "first_metric_only": Setting(flag, lightgbm="first_metric_only"),
    "categorical": Setting(
        values.columns, lightgbm="categorical_feature cat_feature categorical_column cat_column categorical_features"
    ),
    "feature_types": Setting(values.column_types, xgboost="feature_types"),
    "missing": Setting(number, xgboost="missing"),
    "zero_as_missing": Setting(flag, lightgbm="zero_as_missing"),
}
KEYS = {name: key for key, setting in SETTINGS.items() for name in " ".join(setting[1:]).split()}
OWNERS = {
    name: library
    for setting in SETTINGS.values()
    for library, names in ((LIGHTGBM, setting.lightgbm), (XGBOOST, setting.xgboost))
    for name in names.split()
}
"""The library of each name that only one of them has."""
XGBOOST_HABITS = ("eta", "lambda", "alpha", "rate_drop")
"""XGBoost's main names, which LightGBM takes too."""

# Each library's defaults that differ from ours, as that library reads them. The GENERAL ones are taken only on request.
GENERAL_DEFAULTS: dict[str, dict[str, Any]] = {
    LIGHTGBM: {"reg_lambda": 0},
    XGBOOST: {"max_depth": 6, "learning_rate": 0.3, "min_child_weight": 1, "min_child_samples": 0},
}
CATEGORY_DEFAULTS: dict[str, dict[str, Any]] = {
    LIGHTGBM: {"max_cat_to_onehot": 4},
    XGBOOST: {"max_cat_to_onehot": 4, "max_cat_threshold": 64, "cat_smooth": 0, "cat_l2": 0, "min_data_per_group": 0},
}
DEFAULTS_WITH: dict[tuple[str, str, str], dict[str, Any]] = {
    (LIGHTGBM, "boosting", "dart"): {"uniform_drop": False},
    (LIGHTGBM, "precision", "packed"): {"packed_levels": 4, "renew_leaves": False},
    (XGBOOST, "boosting", "dart"): {"drop_rate": 0, "skip_drop": 0, "max_drop": 0},
    **{(library, "objective", name): dict(peer.defaults) for (name, library), peer in _PEERS.items()},
}
"""The defaults that come with a library, a setting and its value."""


def _names(names: str) -> frozenset[str]:
    return frozenset(names.split())


THREADS = _names("n_jobs nthread nthreads num_thread num_threads")
UNBALANCED = _names("is_unbalance unbalance unbalanced_sets")
NO_EFFECT = THREADS | _names(
    "verbosity verbose silent device device_type gpu_id gpu_device_id "
    "gpu_device_id_list gpu_platform_id gpu_use_dp num_gpu fail_on_invalid_gpu_id predictor use_rmm deterministic "
    "force_col_wise force_row_wise histogram_pool_size hist_pool_size max_cached_hist_node is_enable_sparse is_sparse "
    "enable_sparse sparse sparse_threshold enable_bundle is_enable_bundle bundle feature_pre_filter two_round "
    "two_round_loading use_two_round_loading pre_partition is_pre_partition precise_float_parser save_binary "
    "is_save_binary is_save_binary_file header has_header metric_freq output_freq is_provide_training_metric "
    "training_metric is_training_metric train_metric snapshot_freq save_period importance_type "
    "saved_feature_importance_type validate_parameters use_label_encoder enable_categorical seed_per_iteration "
    "disable_default_eval_metric debug_synchronize num_machines num_machine local_listen_port local_port port time_out "
    "machines workers nodes machine_list_filename machine_list_file machine_list mlist predict_disable_shape_check "
    # These tune only what is refused below.
    "linear_lambda fair_c huber_slope top_k topk cegb_tradeoff refit_decay_rate refresh_leaf lambdarank_bias_norm "
    "pred_early_stop_freq pred_early_stop_margin"
)
OTHER_SEEDS = _names(
    "bagging_seed bagging_fraction_seed feature_fraction_seed drop_seed data_random_seed data_seed extra_seed "
    "objective_seed"
)


class Unsupported(NamedTuple):
    """A setting that works only at the values that switch it off. An empty value always does."""

    names: str
    read: Reader = word
    off: tuple[Any, ...] = ()
    advice: str = ""


_UNSUPPORTED = (
    Unsupported(
        "linear_tree linear_trees xgboost_dart_mode one_drop reg_sqrt pred_early_stop lambdarank_unbiased",
        flag,
        (False,),
    ),
    Unsupported("use_missing lambdarank_score_normalization", flag, (True,)),
    Unsupported(
        "monotone_penalty monotone_splits_penalty ms_penalty mc_penalty cegb_penalty_split "
        "lambdarank_position_bias_regularization",
        number,
        (0,),
    ),
    Unsupported(
        "pos_bagging_fraction pos_sub_row pos_subsample pos_bagging neg_bagging_fraction neg_sub_row neg_subsample "
        "neg_bagging multi_error_top_k",
        number,
        (1,),
    ),
    Unsupported(" ".join(UNBALANCED), flag, (False,), "Set scale_pos_weight, or use HessboostClassifier."),
    Unsupported("num_parallel_tree", whole, (1,), "For a random forest, set boosting='rf'."),
    Unsupported("monotone_constraints_method monotone_constraining_method mc_method", word, ("basic",)),
    Unsupported("tree_method", word, ("auto", "hist", "gpu_hist")),
    Unsupported("tree_learner tree tree_type tree_learner_type", word, ("serial", "feature", "data")),
    Unsupported("updater updater_seq", word, ("grow_quantile_histmaker", "grow_gpu_hist")),
    Unsupported("process_type", word, ("default",)),
    Unsupported("task task_type", word, ("train", "training")),
    Unsupported("sampling_method", word, ("uniform",), "The nearest is data_sample_strategy='goss'."),
    Unsupported("sample_type", word, ("uniform",)),
    Unsupported("normalize_type", word, ("tree",)),
    Unsupported("lambdarank_pair_method", word, ("topk",)),
    Unsupported("class_weight", advice="Pass a weight for each row to fit as weight=."),
    Unsupported("input_model model_input model_in", advice="Pass a model to fit as model=."),
    Unsupported(
        "feature_contri feature_contrib fc fp feature_penalty feature_weights cegb_penalty_feature_lazy "
        "cegb_penalty_feature_coupled max_bin_by_feature forcedsplits_filename fs forced_splits_filename "
        "forced_splits_file forced_splits forcedbins_filename auc_mu_weights callbacks feature_selector"
    ),
    Unsupported(
        "config config_file data train train_data train_data_file data_filename valid test valid_data valid_data_file "
        "test_data test_data_file valid_filenames label_column label weight_column weight group_column group group_id "
        "query_column query query_id ignore_column ignore_feature blacklist parser_config_file output_model "
        "model_output model_out",
        advice="Pass arrays to fit, and write its result with save.",
    ),
)
UNSUPPORTED = {name: entry for entry in _UNSUPPORTED for name in entry.names.split()}
KNOWN = frozenset({*KEYS, *NO_EFFECT, *OTHER_SEEDS, *UNSUPPORTED})
"""Every training parameter of either library."""
