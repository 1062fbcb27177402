"""Padding changes no bit, and similar calls share programs. `train` by hand, which never pads, is the oracle."""

import jax
import numpy as np
import pytest
import runs
from forests import assert_same

import hessboost_jax as hb
from hessboost_jax._fit import padding
from hessboost_jax._fit.run import Run
from hessboost_jax._objectives.resolve import resolve_objective

pd = pytest.importorskip("pandas")

X, SCORE = runs.table(301, 0)
CONFIG, HYPER = hb.Config(max_leaves=9, max_depth=4), hb.Hyper(min_child_samples=3, min_data_per_group=5)


def frame(rows, seed=0, prefix="x"):
    """Its names, its levels and the cut points of its wide column all follow from the arguments."""
    x, score = runs.table(rows, seed)
    columns = {"a": x[:, 0], "b": x[:, 2], "wide": 2**40 + np.nan_to_num(50 * x[:, 1]).astype(np.int64)}
    columns["kind"] = [f"{prefix}{seed}-{level}" for level in x[:, 5]]
    return pd.DataFrame(columns).add_prefix(prefix), score


def by_hand(x, y, valid, rounds, model=None):
    bins = hb.fit_bins(x)
    margins = [None if model is None else hb.predict(model, rows, raw=True) for rows in (x, valid[0])]
    data, held_out = hb.dataset(bins, x, y), hb.dataset(bins, *valid, margin=margins[1])
    state = hb.init(jax.random.key(0), CONFIG, data, 16, model=model, margin=margins[0])
    state, history = hb.train(state, data, HYPER, rounds, valid={"valid": held_out})
    return hb.trim(state.model), history


def fit(x, y, valid, rounds=8, config=CONFIG, **options):
    return hb.fit(x, y, config, HYPER, num_rounds=rounds, valid=valid, return_history=True, **options)


@pytest.mark.filterwarnings("ignore:.*levels that training never saw")
@pytest.mark.parametrize("warm", [False, runs.slow(True)])
def test_padding_changes_no_bit(warm):
    """Rows, columns, the schema, the limits of a tree and the validation set are all padded here."""
    old = fit(*frame(290, 3), frame(100, 3))[0] if warm else None
    found = fit(*frame(301), frame(120), model=old)
    assert (found[0].trees.num_leaves.max(), found[0].trees.depth.max()) == (9, 4)
    assert_same(found, by_hand(*frame(301), frame(120), 8, old))


@pytest.mark.parametrize("name", [runs.slow(name) for name in runs.RUNS])
def test_padding_changes_no_bit_in_any_kind_of_run(name):
    state, history = runs.trained(name)
    assert_same(runs.fitted(name), (hb.trim(state.model), history))


@pytest.mark.slow
def test_a_depthwise_limit_on_leaves_is_padded_too():
    config, data = hb.Config(growth="depthwise", max_leaves=11), hb.dataset(hb.fit_bins(X), X, SCORE)
    state, _ = hb.train(hb.init(jax.random.key(0), config, data, 8), data, HYPER, 8)
    assert_same(hb.fit(X, SCORE, config, HYPER, num_rounds=8), state.model)


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="older versions compile to copy an array")
def test_other_rows_names_levels_leaves_and_lengths_compile_nothing(compiles):
    model, _ = fit(*frame(301), frame(120))
    fit(*frame(301), frame(120), model=model)
    for call in (hb.predict, hb.leaf_index, hb.shap_values):
        call(model, frame(60)[0])
    compiles.clear()
    x, y = frame(311, 1, "other")
    model, _ = fit(x, y, (x[:77], y[:77]), 23, CONFIG.replace(max_leaves=14, max_depth=None))
    for rounds in (5, 140):
        model, _ = fit(x[7:], y[7:], (x[:115], y[:115]), rounds, model=model)
    assert hb.predict(model, x[:57]).shape == (57,)
    assert hb.leaf_index(model, x[:57]).shape == (57, 168)
    assert hb.shap_values(model, x[:57]).shape == (57, 5)
    assert compiles == []


def test_a_warm_start_shares_the_loop_of_a_cold_one(compiles):
    model, _ = fit(*frame(301), frame(120))
    compiles.clear()
    fit(*frame(301), frame(120), model=model)
    assert "jit(run)" not in compiles


def test_many_validation_sets_are_scored_by_one_piece_of_code():
    (x, y), sizes = frame(301), range(101, 121)
    sets = {str(size): frame(size) for size in sizes}
    history = fit(x, y, sets)[1]
    for name in ("101", "120"):
        assert_same(history[name], fit(x, y, sets[name])[1]["valid"])
    data = hb.dataset(hb.fit_bins(X), X, SCORE)
    state = hb.init(jax.random.key(0), CONFIG, data, 8)

    def loops(count):
        valid = {str(number): data for number in range(count)}
        return str(jax.make_jaxpr(lambda: hb.train(state, data, HYPER, 8, valid=valid))()).count("while[")

    assert loops(20) == loops(3) == loops(1)


def test_rows_are_padded_by_at_most_a_sixteenth_once_they_cost():
    counts = np.random.default_rng(0).integers(8193, 1 << np.random.default_rng(1).integers(14, 30, 500)).tolist()
    assert all(count <= padding.bucket(count) <= count * 17 / 16 for count in counts)


@pytest.mark.parametrize(
    ("config", "hyper", "metrics", "shape"),
    [
        (hb.Config(), hb.Hyper(), None, (512, 16)),
        (hb.Config(), hb.Hyper(colsample_bynode=0.5), None, (512, 7)),
        (hb.Config(monotone_constraints=[1] * 7), hb.Hyper(), None, (512, 7)),
        (hb.Config(objective=hb.Objective(runs.pseudo_huber)), hb.Hyper(), None, (301, 7)),
        (hb.Config(), hb.Hyper(), (hb.Metric(max),), (301, 7)),
    ],
)
def test_what_padding_could_change_is_left_alone(config, hyper, metrics, shape):
    data = padding.pad(Run(config, hyper, hb.dataset(hb.fit_bins(X), X, SCORE), metrics=metrics)).data
    assert (data.num_rows, data.bins.schema.num_features) == shape


@pytest.mark.slow
def test_padded_queries_give_the_same_gradients_past_the_first_band():
    config = hb.Config(objective="lambdarank", lambdarank_truncation_level=40)
    data = hb.dataset(hb.fit_bins(X), X, np.digitize(SCORE, [0, 1, 2]), group=np.minimum(np.arange(301) % 29, 23))
    padded = padding.pad(Run(config, hb.Hyper(), data)).data
    gradients, margin = jax.jit(resolve_objective(config, data).gradients), np.resize(X[:, 4], 512).astype(np.float32)
    expected, found = (gradients(np.nan_to_num(margin[: rows.num_rows]), rows, None) for rows in (data, padded))
    assert_same(np.array(found), np.pad(expected, ((0, 0), (0, 512 - 301))))
