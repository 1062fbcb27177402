"""A state takes no round once its model or its rows are not those that its margin stands for."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from runs import ROUNDS, ROWS, SAMPLED, assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb
from hessboost_jax._boosting import checksums
from hessboost_jax._sharding.meshes import EVERYWHERE, on_each_device

step = jax.jit(hb.train_step)
X, Y, COLUMNS = runs.arrays("regression")
OTHER_MODEL = r"edited or replaced.*rebind.*init\(model=\.\.\.\)"


@pytest.fixture(scope="module")
def data():
    return runs.datasets("regression")[0]


@pytest.fixture(scope="module")
def state(data):
    return step(step(runs.start("regression", data), data, SAMPLED)[0], data, SAMPLED)[0]


def halved(model):
    return hb.with_leaves(model, 0.5 * hb.leaves(model))


def with_trees(name, change):
    return lambda model: model.replace(trees=model.trees.replace(**{name: change(getattr(model.trees, name))}))


def cut(data, rows):
    return jax.tree.map(lambda array: array[rows] if array.shape[:1] == (data.num_rows,) else array, data)


EDITS = {
    "halved leaves": halved,
    "negated leaves": lambda model: hb.with_leaves(model, -hb.leaves(model)),
    "one leaf": lambda model: hb.with_leaves(model, hb.leaves(model).at[1, 0, 14].add(1e-6)),
    "base": lambda model: model.replace(base=model.base + 1),
    "threshold": with_trees("threshold", lambda x: x.at[0, 0, 3].add(1)),
    "feature": with_trees("feature", lambda x: x.at[1, 0, 0].set((x[1, 0, 0] + 1) % 7)),
    "missing values": with_trees("missing_left", jnp.logical_not),
    "fewer rounds": lambda model: model.replace(num_rounds=model.num_rounds - 1),
    "another run's": lambda _: runs.start("regression", runs.datasets("regression")[0]).model,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_model_sets_the_status(state, data, edit):
    edited = state.replace(model=EDITS[edit](state.model))
    for failed in (step(edited, data, SAMPLED)[0], hb.update(edited, data, SAMPLED, Y, np.ones(ROWS))[0]):
        assert_same_bytes(failed.model, edited.model)
        with pytest.raises(ValueError, match=OTHER_MODEL):
            hb.check(failed)
        assert step(failed.replace(status=jnp.int32(0)), data, SAMPLED)[0].status == failed.status


def test_the_remedy_for_an_edited_model(state, data):
    model = halved(state.model)
    assert_same_bytes(step(state.replace(model=jax.device_get(state.model)), data, SAMPLED), step(state, data, SAMPLED))
    again = step(runs.start("regression", data, model=model), data, SAMPLED)[0]
    assert (again.status, again.round) == (0, 3)
    assert_same_bytes(again.margin, hb.predict(again.model, X, raw=True))


def test_train_reads_the_model_and_the_rows(data):
    fresh, valid = runs.start("regression", data), {"valid": runs.datasets("regression")[1]}
    moved = fresh.replace(model=EDITS["base"](fresh.model))
    for state, rows, message in ((moved, data, OTHER_MODEL), (fresh, cut(data, np.arange(ROWS)[::-1]), "other rows")):
        with pytest.raises(ValueError, match=f"after 0 rounds.*{message}"):
            hb.check(hb.train(state, rows, SAMPLED, ROUNDS, valid=valid)[0])


def test_a_model_in_another_buffer(state, data):
    trimmed = state.replace(model=hb.trim(state.model))
    assert checksums.of_model(trimmed.model) == state.checksums.model
    with pytest.raises(ValueError, match=r"room for 0 more.*init\(model=\.\.\.\)"):
        hb.train(trimmed, data, SAMPLED, 1)
    for leaves in (state.model.leaves[:0], state.model.leaves[:, :, :4], np.zeros((ROUNDS, 3, 15, 1), np.float32)):
        with pytest.raises(ValueError, match=OTHER_MODEL):
            hb.train_step(state.replace(model=state.model.replace(leaves=leaves)), data, SAMPLED)


@pytest.mark.slow
def test_categories_and_levels_are_part_of_a_model():
    model = runs.fitted("categories")[0]
    edits = with_trees("categories", lambda x: x.at[5, 0, 2, 1].add(1))(model), model.replace(levels=model.levels + 1)
    assert len({int(checksums.of_model(each)) for each in (model, *edits)}) == 3


def test_an_edited_model_is_not_saved_in_a_checkpoint(state, data, tmp_path):
    pytest.importorskip("orbax.checkpoint")
    with pytest.raises(ValueError, match=OTHER_MODEL):
        hb.Checkpoint(tmp_path).save(state.replace(model=halved(state.model)), data, SAMPLED)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_refitted_model_fails_in_its_own_member_alone(state, data):
    refitted = hb.refit(state.model, X, 2 * Y, state.config, SAMPLED)
    models = jax.tree.map(lambda *arrays: jnp.stack(arrays), state.model, refitted)
    states = jax.vmap(lambda model: hb.train_step(state.replace(model=model), data, SAMPLED)[0])(models)
    assert states.round.tolist() == [3, 2]
    with pytest.raises(ValueError, match=f"1 of 2 members:\nmember 1.*{OTHER_MODEL}"):
        hb.check(states)


@pytest.mark.slow
def test_dart_may_rescale_its_own_rounds():
    data, hyper = runs.datasets("huber-dart")[0], hb.Hyper(skip_drop=0, drop_rate=0.9)
    state = runs.start("huber-dart", data)
    for _ in range(4):
        state, info = step(state, data, hyper)
    assert state.status == 0 and info.learning_rate < 0.1
    with pytest.raises(ValueError, match=OTHER_MODEL):
        hb.check(step(state.replace(model=halved(state.model)), data, hyper)[0])


@pytest.mark.slow
def test_on_a_mesh(state, data):
    sharded = hb.shard(data, mesh(2))
    assert hb.train_step(state, sharded, SAMPLED)[0].status == 0
    with pytest.raises(ValueError, match=OTHER_MODEL):
        hb.check(hb.train_step(state.replace(model=halved(state.model)), sharded, SAMPLED)[0])
    with pytest.raises(ValueError, match="other rows"):
        hb.check(hb.train_step(state, hb.shard(cut(data, np.arange(ROWS)[::-1]), mesh(2)), SAMPLED)[0])


def test_minibatches_in_a_scan_are_other_rows(data):
    batches = jax.vmap(lambda rows: cut(data, rows))(np.arange(2000).reshape(4, 500))
    state = hb.init(jax.random.key(0), hb.Config(max_leaves=2), cut(data, np.arange(500)), 4)
    state, infos = jax.lax.scan(lambda state, batch: hb.train_step(state, batch, hb.Hyper()), state, batches)
    assert (infos.status == 0).tolist() == [True, False, False, False]
    assert_same_bytes(state.margin, hb.predict(state.model, X[:500], raw=True))
    with pytest.raises(ValueError, match=r"after 1 rounds.*other rows"):
        hb.check(state)


OTHER_ROWS = {
    "two rows exchanged": lambda data: cut(data, np.r_[1, 0, 2:ROWS]),
    "one bin": lambda data: dataclasses.replace(data, words=data.words.at[-1, 0].add(1)),
    "edges": lambda data: dataclasses.replace(data, bins=dataclasses.replace(data.bins, edges=data.bins.edges - 1)),
}


@pytest.mark.parametrize("edit", OTHER_ROWS)
def test_edited_rows_set_the_status(state, data, edit):
    rows = OTHER_ROWS[edit](data)
    for failed in (step(state, rows, SAMPLED)[0], hb.update(state, rows, SAMPLED, Y, np.ones(ROWS))[0]):
        with pytest.raises(ValueError, match=r"after 2 rounds.*other rows"):
            hb.check(failed)


def test_labels_and_weights_may_change(state, data):
    state = step(state, data.replace(y=-Y, weight=COLUMNS["weight"][::-1]), SAMPLED)[0]
    assert (state.status, state.round) == (0, 3)
    assert_same_bytes(state.margin, hb.predict(state.model, X, raw=True))


def test_a_reordered_validation_set_is_scored_on_its_own_rows(data):
    valid = cut(runs.datasets("regression")[1], np.arange(runs.HELD_OUT)[::-1])
    history = hb.train(runs.start("regression", data), data, SAMPLED, ROUNDS, valid={"valid": valid})[1]
    assert_same_bytes(history["valid"], runs.trained("regression")[1])


def test_the_checksums_of_many_rows_are_equal_on_any_mesh(data, monkeypatch):
    monkeypatch.setattr(checksums, "SAMPLE_ROWS", 101)

    def both(rows):
        return jnp.stack([checksums.of_sample(rows), checksums.of_rows(rows)])

    whole = jax.jit(lambda rows: both(rows))(data)
    monkeypatch.setattr(checksums, "_BLOCK_CELLS", 999)
    plain = jax.jit(both)
    assert_same_bytes(plain(data), whole)
    for row, sampled in ((0, True), (1, False), (20, True), (ROWS - 1, True)):
        found = plain(dataclasses.replace(data, words=data.words.at[row, 0].add(1)))
        assert (found != whole).tolist() == [sampled, True]
    for rows in (data, data.replace(group=np.arange(ROWS) % 77)):
        part = hb.shard(rows, mesh(4)).slots
        found = jax.jit(lambda part: on_each_device(both, mesh(4), (part.specs(),), EVERYWHERE, part))(part)
        assert_same_bytes(found, whole)


def test_a_state_pickled_without_checksums_can_be_continued(state, data):
    old = jax.tree.map(lambda array: array, state)
    del vars(old)["checksums"]
    old = pickle.loads(pickle.dumps(old))
    assert jax.tree.structure(old) == jax.tree.structure(state)
    found, expected = step(old, data, SAMPLED)[0], step(state, data, SAMPLED)[0]
    assert_same_bytes((found.model, found.margin), (expected.model, expected.margin))
    assert step(old.replace(model=halved(old.model)), data, SAMPLED)[0].status != 0
    assert step(found, cut(data, np.arange(ROWS)[::-1]), SAMPLED)[0].status != 0
