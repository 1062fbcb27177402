"""rebind, whose margins must be what predict gives for the rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from runs import ROUNDS, ROWS, SAMPLED, assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb

step = jax.jit(hb.train_step)
X, Y, COLUMNS = runs.arrays("regression")
NAMES = [name for name in runs.RUNS if not name.endswith("-depthwise")]


@pytest.fixture(scope="module")
def data():
    return runs.datasets("regression")[0]


@pytest.fixture(scope="module")
def state(data):
    return step(step(runs.start("regression", data), data, SAMPLED)[0], data, SAMPLED)[0]


def assert_margins_are_predictions(state, x):
    hb.check(state)
    assert_same_bytes(state.margin, hb.predict(state.model, x, raw=True))


@pytest.mark.parametrize("name", runs.slow_but(NAMES, "regression", "categories"))
def test_unchanged_rows_change_no_bit(name):
    state = runs.trained(name)[0]
    assert_same_bytes(hb.rebind(state, runs.datasets(name)[0]), state)


@pytest.mark.parametrize("seed", range(3))
def test_a_step_on_other_rows(state, data, seed):
    index = np.random.default_rng(seed).integers(0, ROWS, ROWS)
    batch = data.take(index)
    moved = step(hb.rebind(state, batch), batch, SAMPLED)[0]
    assert_margins_are_predictions(moved, X[index])
    assert moved.round == 3
    with pytest.raises(ValueError, match=r"other rows.*rebind"):
        hb.check(step(state, batch, SAMPLED)[0])


def test_an_edited_model_goes_on(state, data):
    halved = hb.with_leaves(state.model, state.model.leaves / 2)
    new = step(hb.rebind(state.replace(model=halved), data), data, SAMPLED)[0]
    assert_margins_are_predictions(new, X)
    assert_same_bytes(new.model.leaves[:2], halved.leaves[:2])
    assert new.round == 3


def test_the_key_the_status_and_the_stop(state, data):
    key = jax.random.key(5)
    assert hb.rebind(state, data, key=key).seed == hb.init(key, state.config, data, ROUNDS).seed != state.seed
    stopped = state.replace(stopped=np.True_, best=state.best.replace(rounds=np.int32(1), score=np.float32(2)))
    assert_same_bytes(hb.rebind(stopped, data), state)
    assert hb.rebind(state.replace(status=np.int32(1)), data).status == 1


def test_a_traced_index_out_of_range_fails_in_its_own_member_alone(state, data):
    index = np.int32([[0, ROWS - 1], [0, ROWS], [-1, 0]])
    states = jax.jit(jax.vmap(lambda index: hb.rebind(state, data.take(index).take(np.arange(2)))))(index)
    assert_same_bytes(np.asarray(states.margin)[0], np.asarray(state.margin)[index[0]])
    with pytest.raises(ValueError, match=r"2 of 3 members:\nmember 1.*index given to take was out of range"):
        hb.check(states)


def test_other_bins_need_the_margin_of_the_earlier_rounds(state):
    x, score = runs.table(ROWS, 7)
    bare = hb.dataset(hb.fit_bins(x), x, score, **COLUMNS)
    batch = bare.replace(margin=hb.predict(state.model, x, raw=True))
    with pytest.raises(ValueError, match="raw predictions are needed"):
        hb.rebind(state, bare)
    with pytest.raises(ValueError, match="call rebind outside jit"):
        hb.check(jax.jit(hb.rebind)(state, batch))
    moved = hb.rebind(state, batch)
    assert_margins_are_predictions(moved, x)
    assert_same_bytes(hb.rebind(moved, batch), moved)
    with pytest.raises(ValueError, match="those were edited"):
        hb.rebind(moved.replace(model=hb.with_leaves(moved.model, moved.model.leaves / 2)), batch)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["init", "rebind"])
def test_a_stream_after_other_bins_with_other_named_levels_and_wide_columns(start):
    pd = pytest.importorskip("pandas")

    def frame(seed):
        rng = np.random.default_rng(seed)
        level, time = rng.integers(seed, seed + 8, 600), 1_700_000_000 + rng.integers(0, 99, 600)
        x = pd.DataFrame({"kind": [f"k{each}" for each in level], "time": time, "size": rng.normal(size=600)})
        return x, level % 3 + (time % 100 > 50) + x["size"].to_numpy()

    config, hyper = hb.Config(max_leaves=6), hb.Hyper(learning_rate=0.3, min_data_per_group=5, cat_smooth=1)
    (old_x, old_y), (x, y), key = frame(0), frame(3), jax.random.key(0)
    old = hb.dataset(hb.fit_bins(old_x), old_x, old_y)
    state = hb.train(hb.init(key, config, old, 12), old, hyper, 4)[0]
    data = hb.dataset(hb.fit_bins(x), x, y, margin=hb.predict(state.model, x, raw=True))
    index = np.random.default_rng(0).integers(0, 600, (8, 200))
    first = data.take(index[0])
    if start == "init":
        state = hb.init(key, config, first, 12, model=state.model, margin=first.margin)
    else:
        state = hb.rebind(state, first)
    assert state.model.schema != data.bins.schema and data.bins.schema.tables

    @jax.jit
    def stream(state, data):
        def on_batch(state, index):
            batch = data.take(index)
            state = hb.rebind(state, batch)
            return hb.append(state, batch, hb.grow(state, batch, hyper)[0]), None

        return jax.lax.scan(on_batch, state, index)[0]

    end = stream(state, data)
    assert end.round == 12
    assert_margins_are_predictions(end, x.iloc[index[-1]])
    assert_same_bytes(hb.rebind(end, data.take(index[-1])), end)

    # The margin of this batch stands for four rounds, so it cannot cover a later one that rows cannot walk.
    trees = end.model.trees.replace(threshold=end.model.trees.threshold.at[6].add(1))
    with pytest.raises(ValueError, match="cannot walk the rounds after"):
        hb.rebind(end.replace(model=end.model.replace(trees=trees)), first)
    # Back in the first bins, it stands for all.
    back = old.replace(margin=hb.predict(end.model, old_x, raw=True))
    assert_margins_are_predictions(hb.rebind(end, back), old_x)
    with pytest.raises(ValueError, match="call rebind outside jit"):
        hb.check(jax.jit(hb.rebind)(end, back))


def test_other_levels_in_the_same_shapes_are_not_misread():
    state, (x, y, columns) = runs.trained("categories")[0], runs.arrays("categories")
    # Every level of one column moves to the next one's bin, and the edges stay as they are.
    x = x + np.float32([[0, 0, 0, 0, 0, 1, 0]])
    bins = hb.fit_bins(x, weight=columns["weight"], categorical=[4, 5, 6])
    batch = hb.dataset(bins, x, y, **columns, margin=hb.predict(state.model, x, raw=True))
    assert_margins_are_predictions(hb.rebind(state, batch), x)


def test_minibatches_with_categories_in_one_scan_come_close_to_the_full_batch():
    name, traces = "categories", []
    (data, valid), (x, y, columns) = runs.datasets(name), runs.arrays(name, runs.HELD_OUT, 1)
    index = np.random.default_rng(0).integers(0, ROWS, (ROUNDS, ROWS // 4))

    def on_batch(state, index):
        traces.append(index)
        batch = data.take(index)
        return hb.train_step(hb.rebind(state, batch), batch, runs.RUNS[name].hyper.replace(subsample=1))

    state, infos = jax.lax.scan(on_batch, runs.start(name, data.take(index[0])), index)
    hb.check(infos)
    assert len(traces) == 1 and state.round == ROUNDS and np.any(np.asarray(state.model.trees.feature) == 5)

    def loss(model):
        return -np.average(np.log(np.abs(1 - y - np.asarray(hb.predict(model, x)))), weights=columns["weight"])

    assert loss(state.model) < 1.1 * loss(runs.trained(name)[0].model)
    assert_margins_are_predictions(hb.rebind(state, valid), x)


@pytest.mark.slow
def test_dart_goes_on_as_if_it_had_not_been_rebound():
    data, hyper = runs.datasets("huber-dart")[0], runs.RUNS["huber-dart"].hyper.replace(skip_drop=0, drop_rate=0.5)
    plain = rebound = runs.start("huber-dart", data)
    for _ in range(6):
        plain, rebound = step(plain, data, hyper)[0], step(hb.rebind(rebound, data), data, hyper)[0]
    assert_same_bytes(rebound, plain)


@pytest.mark.parametrize("explicit", [False, runs.slow(True)])
def test_onto_a_mesh_between_meshes_and_back(state, data, explicit):
    index = np.arange(ROWS)[::-1]
    moved = hb.rebind(state, hb.shard(data.take(index), mesh(4, explicit=explicit)))
    assert_same_bytes(moved.margin, np.asarray(state.margin)[index])
    if explicit:
        sharded = hb.shard(data, mesh(3, explicit=True))
        moved = hb.rebind(moved, sharded)
        moved = jax.jit(hb.rebind)(moved, sharded)
        assert_same_bytes(step(moved, sharded, SAMPLED)[0].model, step(state, data, SAMPLED)[0].model)
    assert_same_bytes(hb.rebind(moved, data), state)


def test_wrong_arguments_are_named(state, data):
    narrow = hb.dataset(hb.fit_bins(X[:, :3]), X[:, :3], Y)
    classes = state.replace(model=runs.trained("categories")[0].model)
    for call, error, message in [
        (lambda: hb.rebind(state, X), TypeError, "batch must be a hessboost_jax.Dataset"),
        (lambda: hb.rebind(state, data, key=3), TypeError, "jax.random.key"),
        (lambda: hb.rebind(state, narrow), ValueError, "number of features: 7 in the model, 3 in the data"),
        (lambda: hb.rebind(state, data.replace(y=np.ones((ROWS, 2)))), ValueError, "labels need margins"),
        (lambda: hb.rebind(state, data.replace(margin=np.ones((ROWS, 2)))), ValueError, "margin must have shape"),
        (lambda: hb.rebind(classes, data), ValueError, "with the sigmoid link"),
        (lambda: hb.rebind(state.replace(model=state.model.replace(averaged=True)), data), ValueError, "forest"),
    ]:
        with pytest.raises(error, match=message):
            call()

    def margin(leaves):
        return jnp.sum(hb.rebind(state.replace(model=hb.with_leaves(state.model, leaves)), data).margin)

    with pytest.raises(TypeError, match="stop_gradient"):
        jax.eval_shape(jax.grad(margin), state.model.leaves)
