"""Validation sets, early stopping and warm starts."""

import collections
import functools

import jax
import numpy as np
import pytest
import runs
from runs import HELD_OUT, ROWS, RUNS, SAMPLED, assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb
from hessboost_jax._boosting import early_stopping
from hessboost_jax._objectives.links import OutputSpec

HASTY = SAMPLED.replace(learning_rate=0.7, min_child_samples=2)


def hits(prediction, y, weight):
    return jax.numpy.where((prediction > 0.5) == (y > 0), weight, 0).sum() / weight.sum()


METRICS = ["auc", "logloss", hb.Metric(hits, higher_is_better=True)]


def train_watched(state, data, valid, patience):
    return hb.train(state, data, HASTY, 10, valid={"valid": valid, "train": data}, metrics=METRICS, patience=patience)


def test_patience_keeps_the_best_round_over_several_calls():
    data, valid = runs.datasets("binary")
    state, curves = runs.start("binary", data), []
    for _ in range(6):
        state, history = train_watched(state, data, valid, 12)
        curves.append(history)
    hb.check(state)
    history = jax.tree.map(lambda *parts: np.concatenate(parts), *curves)
    best = np.nanargmax(history["valid"]["auc"]) + 1
    assert (state.stopped, state.round) == (True, best)
    for curve in jax.tree.leaves(history):
        assert np.array_equal(np.isnan(curve), np.arange(60) >= best + 12)

    x, y, columns = runs.arrays("binary")
    assert_same_bytes(hb.predict(state.model, x, raw=True), state.margin)
    assert not any(np.any(array[best:]) for array in jax.tree.leaves((state.model.trees, hb.leaves(state.model))))
    p, weight = np.float64(hb.predict(state.model, x)), columns["weight"]
    expected = np.average(-np.log(np.where(y, p, 1 - p)), weights=weight), hits(p, y, weight)
    found = [history["train"][name][best - 1] for name in ("logloss", "hits")]
    np.testing.assert_allclose(found, expected, rtol=1e-5)  # Float32.

    # A stopped state is the state of a shorter run, and can be continued.
    unstopped = train_watched(runs.start("binary", data), data, valid, 99)[0]
    for _ in range(best // 10):
        unstopped = train_watched(unstopped, data, valid, 99)[0]
    assert_same_bytes(hb.leaves(unstopped.model)[:best], hb.leaves(state.model)[:best])
    with pytest.raises(ValueError, match=r"init\(model="):
        hb.check(train_watched(state.replace(model=unstopped.model), data, valid, 12)[0])


def test_traced_validation_labels_that_cannot_be_scored_set_the_status():
    data, valid = runs.datasets("binary")

    @jax.jit
    def train(y):
        return hb.train(
            runs.start("binary", data), data, HASTY, 10, valid={"valid": valid.replace(y=y)}, metrics="auc", patience=3
        )[0]

    for label, message in ((np.nan, "after 0 rounds.*label"), (1, "after 3 rounds.*never finite")):
        with pytest.raises(ValueError, match=message):
            hb.check(train(np.full(HELD_OUT, label, np.float32)))


@pytest.mark.parametrize("patience", [3, 500])
def test_fit_returns_the_best_round_whether_or_not_patience_runs_out(patience):
    model, history = runs.fit("regression", hyper=HASTY, patience=patience)
    best = np.nanargmin(history["rmse"]) + 1
    assert 1 < best < 90
    assert np.isfinite(history["rmse"]).sum() == min(100, best + patience)
    assert_same_bytes(model, runs.fit("regression", hyper=HASTY, num_rounds=best)[0])


def training_rows_first(**options):
    x, y, _ = runs.arrays("regression")
    valid = {"train": (x, y), "valid": runs.arrays("regression", HELD_OUT, 1)}
    return runs.fit("regression", hyper=HASTY, patience=3, valid=valid, **options)


def test_early_stopping_passes_over_the_training_set():
    assert_same_bytes(training_rows_first(), runs.fit("regression", hyper=HASTY, patience=3))


@pytest.mark.parametrize("metrics", [None, runs.slow(["rmse", "mae"])])
def test_a_checkpoint_with_a_best_score_of_the_training_set_ends_by_that_set(tmp_path, monkeypatch, metrics):
    pytest.importorskip("orbax.checkpoint")
    fit = functools.partial(training_rows_first, metrics=metrics)
    with monkeypatch.context() as patch:
        patch.setattr(early_stopping, "watched_set", lambda *_: 0)
        expected = fit(num_rounds=20)
        fit(num_rounds=3, checkpoint=tmp_path / "first")
    assert_same_bytes(fit(num_rounds=20, checkpoint=tmp_path / "first"), expected)
    fit(num_rounds=3, checkpoint=tmp_path / "second")
    assert_same_bytes(fit(checkpoint=tmp_path / "second"), fit())


def test_which_sets_are_the_training_set():
    data, valid = runs.datasets("regression")
    (x, y, _), held_out = runs.arrays("regression"), np.asarray(data.weight) == 0
    words = jax.tree.map(lambda array: array[::-1] if array is data.words else array, data)
    for sets, expected in [
        ((data, valid), 1),
        ((valid, data), 0),
        ((data, hb.dataset(data.bins, x, y), valid), 2),
        ((data.replace(y=np.where(held_out, 9, y)), valid), 1),
        ((data,), 0),
        ((data, data), 0),
        ((data, data.replace(weight=held_out), valid), 1),
        ((data, data.replace(y=-y), valid), 1),
        ((data, hb.dataset(data.bins, x[::-1], y), valid), 1),
        ((data, words, valid), 1),
    ]:
        assert early_stopping.watched_set(data, sets) == expected


@pytest.mark.slow
@pytest.mark.parametrize("devices", [0, 3])
def test_the_training_set_is_passed_over_when_traced_or_sharded(devices):
    data, valid = runs.datasets("regression")
    sets = collections.OrderedDict(whole=data)
    data = hb.shard(data, mesh(devices)) if devices else data
    sets |= {"train": data, "valid": valid}

    @jax.jit
    def train(data, sets):
        return hb.train(runs.start("regression", data), data, HASTY, 50, valid=sets, patience=3)[0]

    state = train(data, sets)
    assert_same_bytes(hb.trim(state.model), runs.fit("regression", hyper=HASTY, patience=3)[0])
    assert (state.stopped, hb.train_step(state, data, HASTY)[0].status) == (True, 0)


def test_a_set_with_other_bins_is_refused():
    data, (x, y) = runs.datasets("regression")[0], runs.table(HELD_OUT, 1)
    state = runs.start("regression", data)
    for columns, message in ((x, "other columns or bins"), (x[:, :3], "3 features, but training has 7")):
        with pytest.raises(ValueError, match=rf"valid\['mine'\].*{message}"):
            hb.train(state, data, SAMPLED, 1, valid={"mine": hb.dataset(hb.fit_bins(columns), columns, y)})


def test_a_dict_that_jit_may_have_sorted_gets_a_warning():
    data, valid = runs.datasets("regression")

    def train(sets):
        return hb.train(runs.start("regression", data), data, SAMPLED, 0, valid=sets, patience=1)

    with pytest.warns(UserWarning, match=r"first of \['train', 'valid'\]"):
        jax.eval_shape(train, {"valid": valid, "train": data})
    assert list(jax.eval_shape(train, collections.OrderedDict(valid=valid, train=data))[1]) == ["train", "valid"]


@pytest.mark.parametrize("name", ["categories", runs.slow("huber-dart"), runs.slow("entropy-forest")])
def test_25_rounds_and_35_more_are_60(name, tmp_path):
    expected, history = runs.fit(name, num_rounds=60)
    hb.save(runs.fit(name, num_rounds=25)[0], tmp_path / "model")
    found, later = runs.fit(name, num_rounds=35, model=hb.load(tmp_path / "model"))
    assert_same_bytes((found, later), (expected, {metric: curve[25:] for metric, curve in history.items()}))


@pytest.mark.parametrize("name", ["categories", runs.slow("huber-dart"), runs.slow("entropy-forest")])
def test_init_finds_the_margin_of_a_model_with_the_same_bins(name):
    model = runs.fitted(name)[0]
    state = runs.start(name, runs.datasets(name)[0], model=model)
    assert_same_bytes(state.margin, hb.predict(model, runs.arrays(name)[0], raw=True))


@pytest.mark.parametrize("name", ["regression", runs.slow("huber-dart")])
def test_a_warm_start_with_new_rows_levels_and_a_larger_tree(name):
    x, (new_x, new_y, _) = runs.arrays(name)[0], runs.arrays(name, seed=7)
    old = runs.fit("categories", num_rounds=10)[0]
    old = old.replace(head=runs.fitted(name)[0].head)
    new_x[:, 5] += 5
    config = RUNS[name].config.replace(max_leaves=16)
    data = hb.dataset(hb.fit_bins(new_x, categorical=[4, 5, 6], max_levels=31), new_x, new_y)
    with pytest.raises(ValueError, match="margin= to init"):
        hb.init(jax.random.key(0), config, data, 30, model=old)
    state = hb.init(jax.random.key(0), config, data, 30, model=old, margin=hb.predict(old, new_x, raw=True))
    state = hb.train(state, data, hb.Hyper(skip_drop=0, min_data_per_group=10), 20)[0]
    assert_same_bytes(hb.predict(state.model, new_x, raw=True), state.margin)
    assert_same_bytes(hb.predict(state.model, x, raw=True, rounds=10), hb.predict(old, x, raw=True))
    assert np.std(state.margin - new_y) < 0.95 * np.std(hb.predict(old, new_x, raw=True) - new_y)
    assert 5 in np.asarray(state.model.trees.feature[10:])


def test_a_model_that_does_not_suit_is_refused():
    model, data = runs.fitted("regression")[0], runs.datasets("regression")[0]
    for config, rows, rounds, message in [
        (hb.Config(), data, 99, "100 rounds, but max_rounds=99"),
        (hb.Config(boosting="rf"), data, 200, "not a random forest"),
        (hb.Config(objective="binary"), data.replace(y=np.ones(ROWS)), 200, "objective='regression'"),
        (hb.Config(), data.replace(y=np.ones((ROWS, 2))), 200, "1 outputs"),
    ]:
        with pytest.raises(ValueError, match=message):
            hb.init(jax.random.key(0), config, rows, rounds, model=model)
    linked = model.replace(head=OutputSpec("custom", link="custom", function=np.exp))
    with pytest.raises(ValueError, match="custom link"):
        hb.init(jax.random.key(0), hb.Config(), data, 200, model=linked)
    with pytest.raises(ValueError, match="give its config too"):
        hb.fit(*runs.table(ROWS, 0), model=model.replace(head=OutputSpec("quantile", quantiles=(0.1,))))
