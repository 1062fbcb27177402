"""The built-in objectives, each defined once. `Config`, metrics, estimators and the peers' formats read this table.

To add one, write its function under `@_define` and put its name in `ObjectiveName`; see docs/extending.md.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hessboost_jax import portable
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._numerics import floats
from hessboost_jax._objectives import aft as failure_time
from hessboost_jax._objectives import cox as partial_likelihood
from hessboost_jax._objectives import distributions, families, labels, ranking, ranks, scores
from hessboost_jax._objectives.definition import Definition, Peer
from hessboost_jax._objectives.families import Pair
from hessboost_jax._objectives.formula import Formula, ScoredRows, deviance, mean_of
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._objectives.resolved import LogLink, ResolvedObjective, offsets
from hessboost_jax._objectives.smooth import div, exp, flush, log, log1p, mul
from hessboost_jax._settings.hyper import Hyper

if TYPE_CHECKING:
    from hessboost_jax._settings.config import Config

ObjectiveName = Literal[
    "regression",
    "regression_l1",
    "huber",
    "quantile",
    "expectile",
    "mape",
    "squared_log_error",
    "poisson",
    "gamma",
    "tweedie",
    "binary",
    "cross_entropy",
    "multiclass",
    "lambdarank",
    "pairwise",
    "normal",
    "lognormal",
    "cox",
    "aft",
]
"""The keys of `DEFINITIONS`, for type checkers."""
DEFINITIONS: dict[str, Definition] = {}

_HALF_ULP = 2.0**-24
_LEAST_RATE = np.float32(2.0**-8)


def names_where(test: Callable[[Definition], Any]) -> tuple[str, ...]:
    """The names of the objectives whose definitions pass `test`."""
    return tuple(name for name, definition in DEFINITIONS.items() if test(definition))


def objectives_by_setting() -> dict[str, tuple[str, ...]]:
    """For each setting that counts only with some objectives, their names."""
    settings = dict.fromkeys(setting for definition in DEFINITIONS.values() for setting in definition.settings)
    return {key: tuple(name for name in DEFINITIONS if key in DEFINITIONS[name].settings) for key in settings}


def _define(**facts: Any) -> Callable[[Callable[[OutputSpec, Config], ResolvedObjective]], Definition]:
    """Enters a `Definition` in the table, with the decorated function as `build`, under that function's name."""

    def enter(build: Callable[[OutputSpec, Config], ResolvedObjective]) -> Definition:
        return DEFINITIONS.setdefault(build.__name__, Definition(name=build.__name__, build=build, **facts))

    return enter


@_define(
    metric="rmse",
    lightgbm=Peer("regression regression_l2 l2 mean_squared_error mse l2_root root_mean_squared_error rmse"),
    xgboost=Peer("reg:squarederror reg:linear", in_files="reg:squarederror reg:linear"),
)
def regression(head: OutputSpec, config: Config) -> ResolvedObjective:
    return families.on_residual(head, lambda error, *_: error)


@_define(
    metric="mae",
    quantile_leaves=True,
    lightgbm=Peer("regression_l1 l1 mean_absolute_error mae"),
    xgboost=Peer("reg:absoluteerror", section=None),
)
def regression_l1(head: OutputSpec, config: Config) -> ResolvedObjective:
    return families.on_residual(head, lambda error, *_: jnp.sign(flush(error)), (0.5,) * head.outputs)


@_define(
    metric=mean_of(lambda rows, hyper: scores.huber(rows.errors, hyper.huber_delta)),
    parameter="huber_delta",
    warns_without_parameter=True,
    lightgbm=Peer("huber", nearest_to="fair", parameter="alpha"),
    xgboost=Peer(
        in_files="reg:pseudohubererror",
        nearest_to="reg:pseudohubererror",
        parameter="huber_slope",
        section="pseudo_huber_param",
    ),
)
def huber(head: OutputSpec, config: Config) -> ResolvedObjective:
    return families.on_residual(head, lambda error, _, hyper: jnp.clip(error, -hyper.huber_delta, hyper.huber_delta))


@_define(
    multi_target=False,
    metric=mean_of(lambda rows, _: scores.pinball(rows.errors, rows.head.quantiles)),
    settings=("quantiles",),
    parameter="quantiles",
    quantile_leaves=True,
    lightgbm=Peer("quantile", parameter="alpha"),
    xgboost=Peer("reg:quantileerror", parameter="quantile_alpha", section="quantile_loss_param"),
)
def quantile(head: OutputSpec, config: Config) -> ResolvedObjective:
    levels = np.array(head.quantiles)
    above, below = (np.float32(value).reshape(head.shape(1)) for value in (1 - levels, -levels))

    def slope(error: Array, y: Array, hyper: Hyper) -> Array:
        # A row at its label needs a slope of its own, or no split would part it from those on one side. A margin that
        # nears a label by shrunken steps has arrived once the next step would be lost in rounding.
        step = mul(jnp.abs(error), jnp.maximum(hyper.learning_rate, _LEAST_RATE))
        return jnp.where(step <= mul(jnp.abs(y), _HALF_ULP), 0, jnp.where(error > 0, above, below))

    return families.on_residual(head, slope, head.quantiles)


def _side_weights(head: OutputSpec, error: Array) -> Array:
    """For errors in the shape of the margins: the level where the margin is below the label, else 1 - level."""
    levels = np.array(head.quantiles).reshape(head.shape(1))
    return jnp.where(error >= 0, (1 - levels).astype(np.float32), levels.astype(np.float32))


def _expectile_loss(rows: ScoredRows, _: Hyper) -> Array:
    head, errors = rows.head, rows.errors
    return mul(mul(head.by_output(_side_weights(head, head.by_row(errors))), errors), errors)


@_define(
    multi_target=False,
    metric=mean_of(_expectile_loss),
    settings=("quantiles",),
    parameter="quantiles",
    xgboost=Peer(
        "reg:expectileerror",
        parameter="expectile_alpha",
        notes={"reg:expectileerror": "training starts at the labels' exact expectile, and several levels can cross"},
        section="expectile_loss_param",
        links_levels=True,
    ),
)
def expectile(head: OutputSpec, config: Config) -> ResolvedObjective:
    def derivatives(error: Array) -> Pair:
        error = flush(error)
        weight = _side_weights(head, error)
        return mul(weight, error), weight

    def gradients(margin: Array, data: Dataset, _: Hyper) -> Pair:
        return derivatives(margin - families.labels_like(margin, data))

    def start(data: Dataset) -> Array:
        residuals = families.residuals(head, data)

        # The loss is piecewise quadratic, so Newton's method ends once no row changes its side.
        def newton_step(_: Array, margin: Array) -> Array:
            grad, hess = derivatives(margin.reshape(head.shape(1)) - residuals)
            return flush(margin - div(families.mean(head, grad, data), families.mean(head, hess, data)))

        return lax.fori_loop(0, families.START_STEPS, newton_step, families.mean(head, residuals, data))

    return ResolvedObjective(head, gradients, start)


def _relative(value: Array, y: Array) -> Array:
    """`value` over max(1, |y|). A label that is not finite, as a row of weight 0 may hold, counts as 1."""
    size = jnp.abs(y)
    return div(value, jnp.where((size > 1) & (size <= floats.HUGE), size, 1))


@_define(
    multi_target=False,
    metric=mean_of(lambda rows, _: _relative(jnp.abs(rows.errors), rows.labels)),
    metric_aliases=("mean_absolute_percentage_error",),
    quantile_leaves=True,
    lightgbm=Peer("mape mean_absolute_percentage_error"),
    xgboost=Peer(metric_note="the metric 'mape' divides by max(1, |y|) as LightGBM's does, not by |y|"),
)
def mape(head: OutputSpec, config: Config) -> ResolvedObjective:
    # As in LightGBM, 1 / max(1, |y|) weighs the gradients and the medians, but not the Hessians.
    return families.on_residual(
        head,
        lambda error, y, _: _relative(jnp.sign(flush(error)), y),
        leaf_quantiles=(0.5,),
        quantile_weights=lambda data: _relative(jnp.ones(data.num_rows, jnp.float32), flush(data.y)),
    )


@_define(labels=labels.ABOVE_MINUS_ONE, metric="rmsle", xgboost=Peer("reg:squaredlogerror", section=None))
def squared_log_error(head: OutputSpec, config: Config) -> ResolvedObjective:
    def gradients(margin: Array, data: Dataset, _: Hyper) -> Pair:
        margin = jnp.maximum(flush(margin), scores.NEAR_MINUS_ONE)
        error, size = flush(log1p(margin) - log1p(data.y)), flush(margin + np.float32(1))
        # The loss is concave far above the label. The floor is XGBoost's.
        return div(error, size), jnp.maximum(div(div(np.float32(1) - error, size), size), np.float32(1e-6))

    def start(data: Dataset) -> Array:
        best, offset = flush(exp(families.mean(head, log1p(data.y), data)) - np.float32(1)), offsets(head, data)
        return best if offset is None else best - families.mean(head, flush(offset), data)

    return ResolvedObjective(head, gradients, start)


@_define(
    link="exp",
    labels=labels.NON_NEGATIVE,
    metric=deviance(lambda _: 1, labels.NON_NEGATIVE),
    settings=("poisson_max_delta_step",),
    parameter="poisson_max_delta_step",
    lightgbm=Peer("poisson", parameter="poisson_max_delta_step"),
    xgboost=Peer(
        "count:poisson",
        parameter="max_delta_step",
        defaults={"max_delta_step": 0.7},
        section="poisson_regression_param",
    ),
)
def poisson(head: OutputSpec, config: Config) -> ResolvedObjective:
    def terms(margin: Array, y: Array, hyper: Hyper) -> Pair:
        mean = exp(margin)
        return mean - y, mul(mean, exp(hyper.poisson_max_delta_step))

    return families.on_log_link(head, terms, lambda hyper: LogLink(jnp.float32(1), exp(hyper.poisson_max_delta_step)))


@_define(
    link="exp",
    labels=labels.POSITIVE,
    metric=deviance(lambda _: 2, labels.POSITIVE),
    metric_aliases=("gamma_deviance", "gamma-deviance"),
    lightgbm=Peer("gamma"),
    xgboost=Peer("reg:gamma"),
)
def gamma(head: OutputSpec, config: Config) -> ResolvedObjective:
    def terms(margin: Array, y: Array, _: Hyper) -> Pair:
        ratio = mul(y, exp(-margin))
        return np.float32(1) - ratio, ratio

    return families.on_log_link(head, terms, lambda _: LogLink(jnp.float32(2), jnp.float32(1)))


@_define(
    link="exp",
    labels=labels.NON_NEGATIVE,
    metric=deviance(lambda hyper: hyper.tweedie_variance_power, labels.NON_NEGATIVE),
    parameter="tweedie_variance_power",
    warns_without_parameter=True,
    lightgbm=Peer("tweedie", parameter="tweedie_variance_power"),
    xgboost=Peer("reg:tweedie", parameter="tweedie_variance_power", section="tweedie_regression_param"),
)
def tweedie(head: OutputSpec, config: Config) -> ResolvedObjective:
    def terms(margin: Array, y: Array, hyper: Hyper) -> Pair:
        low, high = (flush(np.float32(k) - hyper.tweedie_variance_power) for k in (1, 2))
        observed, expected = mul(y, exp(mul(low, margin))), exp(mul(high, margin))
        return expected - observed, mul(high, expected) - mul(low, observed)

    return families.on_log_link(head, terms, lambda hyper: LogLink(hyper.tweedie_variance_power, jnp.float32(1)))


@_define(
    kind="classification",
    link="sigmoid",
    labels=labels.BINARY,
    metric="logloss",
    settings=("sigmoid", "scale_pos_weight"),
    parameter="scale_pos_weight",
    lightgbm=Peer("binary", in_files="binary multiclassova", parameter="scale_pos_weight"),
    xgboost=Peer(
        "binary:logistic binary:logitraw",
        nearest_to="binary:hinge",
        parameter="scale_pos_weight",
        notes={"binary:logitraw": "predict gives probabilities; pass raw=True for margins"},
    ),
)
def binary(head: OutputSpec, config: Config) -> ResolvedObjective:
    return families.logistic(head, scaled=True)


@_define(
    link="sigmoid",
    labels=labels.PROBABILITY,
    metric="logloss",
    lightgbm=Peer(
        "cross_entropy xentropy", in_files="cross_entropy xentropy", nearest_to="cross_entropy_lambda xentlambda"
    ),
    xgboost=Peer("reg:logistic", metric="rmse"),
)
def cross_entropy(head: OutputSpec, config: Config) -> ResolvedObjective:
    return families.logistic(head, scaled=False)


@_define(
    kind="classification",
    link="softmax",
    labels=lambda config: labels.classes(config.num_classes),
    multi_target=False,
    metric="logloss",
    settings=("num_classes",),
    lightgbm=Peer("multiclass softmax", nearest_to="multiclassova multiclass_ova ova ovr"),
    xgboost=Peer(
        "multi:softprob multi:softmax",
        in_files="multi:softprob multi:softmax",
        notes={"multi:softmax": "predict gives probabilities; take their argmax for classes"},
        section="softmax_multiclass_param",
    ),
)
def multiclass(head: OutputSpec, config: Config) -> ResolvedObjective:
    classes = head.outputs

    def one_hot(data: Dataset) -> Array:
        return (data.y.astype(jnp.int32)[:, None] == jnp.arange(classes, dtype=jnp.int32)[None]).astype(jnp.float32)

    def gradients(margin: Array, data: Dataset, _: Hyper) -> Pair:
        p = portable.softmax(margin)
        return p - one_hot(data), mul(mul(p, np.float32(1) - p), classes / (classes - 1))

    def start(data: Dataset) -> Array:
        shares = families.mean(head, one_hot(data), data)
        return families.match_means(head, data, shares, lambda p: log(jnp.maximum(p, families.LEAST_MEAN)))

    return ResolvedObjective(head, gradients, start)


def _on_queries(head: OutputSpec, config: Config, terms: Callable[..., Pair]) -> ResolvedObjective:
    def gradients(margin: Array, data: Dataset, _: Hyper) -> Pair:
        return terms(config, data.queries, flush(margin), data.y, data.row_weights > 0)

    return ResolvedObjective(head, gradients, lambda _: jnp.zeros(1, jnp.float32))


_RANKING_SETTINGS = ("sigmoid", "label_gain", "lambdarank_truncation_level", "lambdarank_norm")
_XGBOOST_RANKER = Peer(
    defaults={"lambdarank_truncation_level": 32},
    metric="ndcg",
    section="lambdarank_param",
    entries={"lambdarank_pair_method": "topk"},
)


@_define(
    kind="ranking",
    labels=lambda config: ranks.grade_rule(ranks.label_gains(config)),
    multi_target=False,
    metric="ndcg@10",
    settings=_RANKING_SETTINGS,
    lightgbm=Peer(
        "lambdarank",
        in_files="lambdarank rank_xendcg",
        nearest_to="rank_xendcg xendcg xe_ndcg xe_ndcg_mart xendcg_mart",
        metric="ndcg",
    ),
    xgboost=dataclasses.replace(
        _XGBOOST_RANKER,
        names="rank:ndcg",
        in_files="rank:ndcg rank:map",
        nearest_to="rank:map",
        notes={"rank:ndcg": "the gradients are those of LightGBM's lambdarank"},
    ),
)
def lambdarank(head: OutputSpec, config: Config) -> ResolvedObjective:
    return _on_queries(head, config, ranking.lambdarank)


@_define(
    kind="ranking",
    multi_target=False,
    metric="ndcg@10",
    settings=_RANKING_SETTINGS,
    xgboost=dataclasses.replace(_XGBOOST_RANKER, names="rank:pairwise"),
)
def pairwise(head: OutputSpec, config: Config) -> ResolvedObjective:
    return _on_queries(head, config, ranking.pairwise)


@_define(
    kind="distribution",
    link="normal",
    multi_target=False,
    metric=mean_of(distributions.negative_log_likelihood),
)
def normal(head: OutputSpec, config: Config) -> ResolvedObjective:
    return distributions.normal(head)


@_define(
    kind="distribution",
    link="lognormal",
    labels=labels.POSITIVE,
    multi_target=False,
    metric=mean_of(distributions.negative_log_likelihood, labels.POSITIVE),
)
def lognormal(head: OutputSpec, config: Config) -> ResolvedObjective:
    return distributions.normal(head)


def _lacks_events(y: np.ndarray) -> str:
    return "" if labels.TIME_AND_EVENT.events(y).any() else "there is no event, as every row is censored"


@_define(
    kind="survival",
    link="exp",
    survival=labels.TIME_AND_EVENT,
    multi_target=False,
    metric=Formula(
        partial_likelihood.negative_log_likelihood, labels.TIME_AND_EVENT.rule, _lacks_events, needs_all_rows=True
    ),
    metric_aliases=("cox-nloglik",),
    xgboost=Peer(
        "survival:cox",
        notes={"survival:cox": "y is [rows, 2], a time and an event, in place of times that are negative if censored"},
        section=None,
    ),
)
def cox(head: OutputSpec, config: Config) -> ResolvedObjective:
    # The likelihood does not change when a constant is added to the margins.
    return ResolvedObjective(head, partial_likelihood.gradients, lambda _: jnp.zeros(1, jnp.float32))


@_define(
    kind="survival",
    link="exp",
    survival=labels.TIME_BOUNDS,
    multi_target=False,
    metric=mean_of(failure_time.negative_log_likelihood, labels.TIME_BOUNDS.rule),
    metric_aliases=("aft-nloglik",),
    settings=("aft_loss_distribution", "aft_loss_distribution_scale"),
    parameter="aft_loss_distribution_scale",
    warns_without_parameter=True,
    xgboost=Peer("survival:aft", parameter="aft_loss_distribution_scale", section="aft_loss_param"),
)
def aft(head: OutputSpec, config: Config) -> ResolvedObjective:
    return failure_time.aft(head)
