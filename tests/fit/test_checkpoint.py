"""Checkpoints: a resumed run has the bytes of an unbroken one, and no other run's checkpoint is taken."""

import dataclasses
import functools
import hashlib
import json
import os
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import paths
import pytest
import runs
import sharded_runs
from runs import HELD_OUT, ROWS, SAMPLED, assert_same_bytes

import hessboost_jax as hb
from hessboost_jax._boosting import loop
from hessboost_jax._fit import identity, resume
from hessboost_jax._sharding import processes

pytest.importorskip("orbax.checkpoint")
pytestmark = pytest.mark.filterwarnings("error:The checkpoint")

FIXTURE = paths.FIXTURES / "checkpoint-v1"
HASTY = SAMPLED.replace(learning_rate=0.7, min_child_samples=2)
X, Y, COLUMNS = runs.arrays("regression")
VALID = runs.arrays("regression", HELD_OUT, 1)


def fit(checkpoint=None, **options):
    """Every call shares one compiled loop."""
    options = {"X": X, "y": Y, "config": runs.RUNS["regression"].config, "hyper": HASTY, **COLUMNS} | options
    return hb.fit(checkpoint=checkpoint, return_history=True, **{"valid": VALID, "patience": 5} | options)


unbroken = functools.cache(fit)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def saved_rounds(folder):
    return [int(hb.load(folder / name / "model.hb").num_rounds) for name in names(folder)]


@pytest.fixture
def rounds_asked(monkeypatch):
    """The rounds that each compiled call is asked for, which tell resuming from starting again."""
    sizes, run = [], loop.run
    monkeypatch.setattr(
        loop, "run", mock.Mock(wraps=run, side_effect=lambda *args: (sizes.append(args[7]), run(*args))[1])
    )
    return sizes


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    fit(hb.Checkpoint(folder, every=2, seconds=None), num_rounds=4)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    """Checkpoints of rounds 2 and 4."""
    return shutil.copytree(original, tmp_path / "run")


def test_early_stopping_counts_on_across_a_resume(tmp_path, rounds_asked):
    model, history = expected = unbroken()
    best = int(model.num_rounds)
    assert np.isfinite(history["valid"]["rmse"]).sum() == best + 5 < 100
    assert fit(tmp_path, num_rounds=best + 2)[0].num_rounds == best
    rounds_asked.clear()
    assert_same_bytes(fit(hb.Checkpoint(tmp_path, every=1)), expected)
    assert rounds_asked == [1, 1, 1]
    assert_same_bytes(fit(tmp_path), expected)
    assert len(rounds_asked) == 3


@pytest.mark.slow
def test_dart_going_on_from_a_model_with_other_bins(tmp_path, rounds_asked):
    old = unbroken(num_rounds=4)[0]
    options = {"model": old, "hyper": SAMPLED.replace(skip_drop=0, drop_rate=0.3)}
    run = functools.partial(runs.fit, "huber-dart", **options)
    expected = run(num_rounds=12)
    run(num_rounds=5, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="run: model differs"):
        run(checkpoint=tmp_path, model=hb.with_leaves(old, hb.leaves(old) / 2))
    rounds_asked.clear()
    assert_same_bytes(run(num_rounds=12, checkpoint=tmp_path), expected)
    assert sum(rounds_asked) == 7


def test_only_the_rounds_to_come_may_have_another_schedule(tmp_path, monkeypatch):
    run = loop.run  # Without its tables, so that the loop is not compiled once more.
    monkeypatch.setattr(loop, "run", lambda *arguments: run(*arguments[:5], {}, *arguments[6:]))
    fit(tmp_path, num_rounds=4, schedule=lambda number: 0.5)
    with pytest.raises(ValueError, match="schedule of learning_rate gave other values in the first 4 rounds"):
        fit(tmp_path, num_rounds=5, schedule=lambda number: jax.numpy.where(number < 3, 0.5, 0))
    fit(tmp_path, num_rounds=5, schedule=lambda number: jax.numpy.where(number < 4, 0.5, 0))
    assert len(names(tmp_path)) == 2


def test_the_interval_in_rounds_and_how_many_are_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(hb.Checkpoint("new/run", every=3, seconds=None, keep=3), num_rounds=10, patience=500)
    assert saved_rounds(tmp_path / "new" / "run") == [6, 9, 10]


def test_the_interval_in_seconds(tmp_path, rounds_asked, monkeypatch):
    monkeypatch.setattr(resume, "time", types.SimpleNamespace(monotonic=lambda: 25.0 * sum(rounds_asked)))
    monkeypatch.setattr("hessboost_jax._fit.host_loop._CHUNK_SECONDS", 0)
    fit(hb.Checkpoint(tmp_path, keep=9), num_rounds=7, patience=500)
    assert saved_rounds(tmp_path) == [3, 6, 7]


def changed(array):
    array = array.copy()
    array[np.flatnonzero(COLUMNS["weight"])[0]] += 1
    return array


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"X": changed(X)}, r"run: X differs"),
        ({"y": changed(Y)}, r"run: y differs\. Give"),
        ({"weight": changed(COLUMNS["weight"])}, "weight differs"),
        ({"seed": 1}, "seed differs"),
        ({"max_bins": 254}, "max_bins was 255 and is now 254"),
        ({"hyper": HASTY.replace(reg_lambda=0.3)}, r"run: hyper.reg_lambda was 1.0 and is now 0.3\. Give"),
        ({"hyper": HASTY.replace(loss_params=1.0)}, "hyper.loss_params was not given"),
        ({"config": runs.config("regression", max_depth=9)}, "config.max_depth was None and is now 9"),
        ({"patience": 6}, "patience was 5 and is now 6"),
        ({"metrics": "mae"}, r"metrics was None and is now \['mae'\]"),
        ({"valid": (VALID[0], -VALID[1], VALID[2])}, r"run: y of valid\['valid'\] differs\. Give"),
        ({"valid": {"test": VALID}}, r"run: valid was \['valid'\] and is now \['test'\]\. Give"),
        ({"schedule": lambda number: 0.7}, r"schedule was \[\]"),
        ({"num_rounds": 3}, "has run 4 rounds, which is more than num_rounds=3"),
    ],
)
def test_another_run_is_refused_by_name(folder, options, message):
    with pytest.raises(ValueError, match=message):
        fit(folder, **options)
    assert saved_rounds(folder) == [2, 4]


def test_settings_for_categories_do_not_count_without_any(folder, rounds_asked):
    resumed = fit(folder, num_rounds=4, hyper=HASTY.replace(max_cat_to_onehot=3))
    assert not rounds_asked
    assert_same_bytes(resumed, unbroken(num_rounds=4))


def test_the_backend_and_the_types_of_equal_values_may_change(folder, rounds_asked):
    config = runs.config("regression", backend="xla")
    found = fit(folder, config=config, hyper=HASTY.replace(learning_rate=np.float32(0.7)), num_rounds=4)
    assert rounds_asked == []
    assert_same_bytes(found, unbroken(num_rounds=4))


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_harm_to_any_file_is_seen(folder, harm):
    files = [path for path in (folder / "checkpoint-000002").rglob("*") if path.is_file()]
    assert len(files) > 5
    for path in files:
        content = path.read_bytes()
        path.unlink()
        if harm != "remove":
            middle = content.index(b'"done": 4') + 8 if path.name == "manifest.json" else len(content) // 2
            rest = bytes([content[middle] ^ 1]) + content[middle + 1 :] if harm == "flip" else b""
            path.write_bytes(content[:middle] + rest)
        warns = pytest.warns(UserWarning, match="000002 is damaged: .*Going on from checkpoint-000001")
        with warns, pytest.raises(ValueError, match="has run 2 rounds"):
            fit(folder, num_rounds=1)
        path.write_bytes(content)


def test_a_damaged_checkpoint_never_pushes_out_a_whole_one(folder, rounds_asked):
    (folder / "checkpoint-000002" / "model.hb").write_bytes(b"")
    (folder / "checkpoint-000003.partial").mkdir()
    (folder / "checkpoint-notes").mkdir()
    with pytest.warns(UserWarning, match="000003.partial is half-written; .*000002 is damaged: model.hb"):
        found = fit(folder, num_rounds=4)
    assert sum(rounds_asked) == 2
    assert_same_bytes(found, unbroken(num_rounds=4))
    assert names(folder) == ["checkpoint-000001", "checkpoint-000004", "checkpoint-notes"]


def test_with_none_whole_the_run_starts_afresh_and_keeps_what_it_cannot_tell_for_its_own(folder):
    for path in folder.glob("*/manifest.json"):
        path.write_text("[]")
    before = contents(folder)
    with pytest.warns(UserWarning, match="starts afresh"):
        assert_same_bytes(fit(folder, num_rounds=4), unbroken(num_rounds=4))
    assert before.items() < contents(folder).items()


def contents(folder):
    """Every file's bytes, every link's target, and None for every folder."""
    return {
        path.relative_to(folder): path.readlink()
        if path.is_symlink()
        else path.read_bytes()
        if path.is_file()
        else None
        for path in folder.rglob("*")
    }


def test_nothing_is_removed_for_its_name(folder, rounds_asked):
    for name in (
        "checkpoint-100000.old/model.safetensors",
        "checkpoint-000003.partial/model.safetensors",
        "checkpoint-000004.old/manifest.json",
        "checkpoint-000005",
        "checkpoint-000500/notes.txt",
        "checkpoint-000600/manifest.json",
        "checkpoint-000600/arrays/weights",
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    for name in ("checkpoint-000700.old", "checkpoint-000800.partial"):
        (folder / name).mkdir()
    (folder / "checkpoint-000006").symlink_to("nowhere")
    hb.save(unbroken(num_rounds=4)[0], folder / "checkpoint-000500" / "model.hb")
    theirs = {path: value for path, value in contents(folder).items() if path.parts[0] > "checkpoint-000002"}
    rounds_asked.clear()
    fit(hb.Checkpoint(folder, keep=1), num_rounds=5)
    assert sum(rounds_asked) == 1
    assert {path: value for path, value in contents(folder).items() if path.parts[0] != "checkpoint-000007"} == theirs
    assert hb.load(folder / "checkpoint-000007" / "model.hb").num_rounds == 5


@pytest.mark.parametrize("name", ["notes.txt", "arrays/notes.txt", "model.hb"])
def test_a_checkpoint_that_the_user_saved_something_in_stays(folder, name):
    hb.save(unbroken(num_rounds=4)[0], folder / "checkpoint-000001" / name)
    before = contents(folder / "checkpoint-000001")
    fit(hb.Checkpoint(folder, keep=1), num_rounds=5)
    assert names(folder) == ["checkpoint-000001", "checkpoint-000003"]
    assert contents(folder / "checkpoint-000001") == before


def test_another_runs_damaged_checkpoints_are_refused_and_kept(folder):
    for path in folder.glob("*/arrays/_METADATA"):
        path.unlink()
    before, data = contents(folder), runs.datasets("regression")[0]
    with pytest.raises(ValueError, match="another run: seed differs"):
        fit(folder, seed=1)
    with pytest.raises(ValueError, match=r"another run: hyper\.learning_rate"):
        hb.Checkpoint(folder).save(runs.start("regression", data), data, HASTY.replace(learning_rate=0.1))
    assert contents(folder) == before


def test_another_runs_older_and_unfinished_checkpoints_stay(folder, tmp_path):
    fit(other := tmp_path / "other", num_rounds=1, seed=1)
    theirs = ["checkpoint-000000", "checkpoint-000001.old", "checkpoint-000002.partial"]
    for name in theirs:
        shutil.copytree(other / "checkpoint-000001", folder / name)
    with pytest.warns(UserWarning, match="half-written"):
        fit(hb.Checkpoint(folder, keep=1), num_rounds=5)
    assert all(contents(folder / name) == contents(other / "checkpoint-000001") for name in theirs)
    assert "checkpoint-000002" not in names(folder)


def test_what_a_kill_left_is_removed_by_that_run_alone(folder, tmp_path, monkeypatch):
    def copy_and_save(model, path):
        shutil.copytree(path.parent, tmp_path / "torn", dirs_exist_ok=True)
        hb.save(model, path)

    with monkeypatch.context() as patch:
        patch.setattr("hessboost_jax._formats.model_file.save", copy_and_save)
        fit(tmp_path / "same", num_rounds=1)
    (folder / "checkpoint-000001").rename(folder / "checkpoint-000001.old")
    shutil.rmtree(folder / "checkpoint-000001.old" / "arrays")
    for place in (folder, tmp_path / "other"):
        shutil.copytree(tmp_path / "torn", place / "checkpoint-000003.partial")
    with pytest.warns(UserWarning, match="half-written"):
        fit(folder, num_rounds=5)
    assert names(folder) == ["checkpoint-000002", "checkpoint-000004"]
    with pytest.warns(UserWarning, match="half-written"):
        fit(tmp_path / "other", num_rounds=1, seed=1)
    assert names(tmp_path / "other") == ["checkpoint-000003.partial", "checkpoint-000004"]


def protect(folder, monkeypatch):
    """Makes `folder` read-only in the eyes of `os.access`. File modes would not bind the superuser."""
    access = os.access
    monkeypatch.setattr(
        os, "access", lambda path, mode: access(path, mode) and not (mode & os.W_OK and Path(path) == folder)
    )


def test_a_finished_run_in_a_read_only_folder_gives_its_result(folder, tmp_path, rounds_asked, monkeypatch):
    fit(stopped := tmp_path / "stopped")
    expected, before = (unbroken(num_rounds=4), unbroken()), contents(tmp_path)
    protect(folder, monkeypatch), protect(stopped, monkeypatch), rounds_asked.clear()
    assert_same_bytes((fit(folder, num_rounds=4), fit(stopped)), expected)
    with pytest.raises(PermissionError, match="Cannot write checkpoints"):
        fit(folder, num_rounds=5)
    assert rounds_asked == [] and contents(tmp_path) == before


def test_a_read_only_checkpoint_stays(folder, monkeypatch):
    protect(folder / "checkpoint-000001", monkeypatch)
    fit(hb.Checkpoint(folder, keep=1), num_rounds=5)
    assert saved_rounds(folder) == [2, 5]


def test_a_linked_checkpoint_resumes_and_stays_without_a_warning(folder, tmp_path, rounds_asked):
    expected, before = unbroken(num_rounds=7), contents(folder)
    (linked := tmp_path / "linked").mkdir()
    (linked / "checkpoint-000002").symlink_to(folder / "checkpoint-000002")
    rounds_asked.clear()
    assert_same_bytes(fit(hb.Checkpoint(linked, every=1, keep=1), num_rounds=7), expected)
    assert sum(rounds_asked) == 3
    assert names(linked) == ["checkpoint-000002", "checkpoint-000005"] and contents(folder) == before


def rewrite(folder, change):
    """Edits the newest manifest as another release would have written it, by the rule in the docs."""
    path = folder / "checkpoint-000002" / "manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["sha256"]
    change(manifest)
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    path.write_text(json.dumps(manifest | {"sha256": digest}))


def test_a_newer_format_is_refused_and_not_passed_over(folder):
    rewrite(folder, lambda manifest: manifest.update(version=2))
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        fit(folder)


def test_a_setting_newer_than_the_checkpoint_had_its_default(folder):
    rewrite(folder, lambda manifest: manifest["fields"]["run"]["hyper"].pop("reg_lambda"))
    assert_same_bytes(fit(folder, num_rounds=4), unbroken(num_rounds=4))
    with pytest.raises(ValueError, match=r"reg_lambda was 1\.0"):
        fit(folder, hyper=HASTY.replace(reg_lambda=2))


def fit_fixture_data(checkpoint, num_rounds):
    """Whole numbers, which every machine makes alike. The fixture is this run after 6 rounds."""

    def table(number):
        x = (number[:, None] * np.array([37, 53, 7, 11, 29, 3, 17]) % np.array([101, 47, 11, 23, 59, 7, 31])) * 1.0
        return x.astype(np.float32), x[:, 0] + x[:, 1] * (x[:, 2] % 3) + number * 41 % 13, 1.0 + number % 3

    (x, y, weight), (x_valid, y_valid, weight_valid) = table(np.arange(ROWS)), table(ROWS + np.arange(HELD_OUT))
    config, valid = hb.Config(max_leaves=15), (x_valid, y_valid, {"weight": weight_valid})
    hyper = hb.Hyper(learning_rate=0.5, subsample=0.75)
    return fit(checkpoint, X=x, y=y, weight=weight, config=config, hyper=hyper, valid=valid, num_rounds=num_rounds)


def test_a_checkpoint_of_format_version_1_still_resumes(tmp_path, rounds_asked):
    found = fit_fixture_data(shutil.copytree(FIXTURE, tmp_path / "run"), 10)
    assert sum(rounds_asked) == 4
    assert_same_bytes(found, fit_fixture_data(None, 10))


def test_odd_names_and_other_tools_folders(tmp_path, rounds_asked):
    folder = tmp_path / "quantiles=[0.1,0.9]"
    for name in ("checkpoint-000002", "checkpoint-100000"):
        (folder / name).mkdir(parents=True)
        (folder / name / "model.safetensors").write_text("theirs")
    fit(hb.Checkpoint(folder, keep=1), num_rounds=2)
    found = fit(hb.Checkpoint(folder, keep=1), num_rounds=4)
    assert sum(rounds_asked) == 4
    assert_same_bytes(found, unbroken(num_rounds=4))
    assert names(folder) == ["checkpoint-000002", "checkpoint-000003", "checkpoint-100000"]
    with pytest.raises(ValueError, match="backslash"):
        fit(tmp_path / "a\\b")


def test_a_failed_save_does_not_cost_the_run(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("hessboost_jax._formats.model_file.save", full)
    with pytest.warns(UserWarning, match="round 4 could not be saved: No space"):
        assert_same_bytes(fit(tmp_path, num_rounds=4), unbroken(num_rounds=4))


@dataclasses.dataclass(frozen=True)
class Scaled:
    scale: float

    def __call__(self, margin, y, _):
        return self.scale * (margin - y) ** 2


@pytest.mark.parametrize(
    "loss",
    [
        lambda scale: functools.partial(lambda *_, scale: 0, scale=scale),
        lambda scale: functools.partial(lambda *_: 0, np.array([1, scale])),
        lambda scale: lambda *_: scale,
        lambda scale: jax.jit(lambda margin, y, _, scale=scale: 0),
        Scaled,
    ],
)
def test_the_values_that_a_loss_carries_are_settings(loss):
    configs = [hb.Config(objective=hb.Objective(loss(scale))) for scale in (0.1, 0.1, 0.9)]
    for describe in (identity._config, lambda config: dict(processes._describe("config", config))):
        first, same, other = map(describe, configs)
        assert first == same != other


def test_a_state_by_hand_knows_the_model_that_it_went_on_from(tmp_path):
    data, old, checkpoint = runs.datasets("regression")[0], unbroken(num_rounds=4)[0], hb.Checkpoint(tmp_path)
    checkpoint.save(state := runs.start("regression", data, model=old), data, HASTY)
    roomier = hb.init(jax.random.key(0), state.config, data, 128, model=old)
    assert checkpoint.restore(roomier, data, HASTY).round == 4
    with pytest.raises(ValueError, match="run: model differs"):
        checkpoint.restore(runs.start("regression", data, model=hb.with_leaves(old, -hb.leaves(old))), data, HASTY)


def test_a_state_by_hand_removes_no_checkpoint_of_fit(folder):
    data, before = runs.datasets("regression")[0], names(folder)
    fresh, checkpoint = (
        hb.init(jax.random.key(0), runs.RUNS["regression"].config, data, 128),
        hb.Checkpoint(folder, keep=1),
    )
    checkpoint.save(checkpoint.restore(fresh, data, HASTY), data, HASTY)
    assert names(folder)[:-1] == before


def test_a_state_by_hand(folder, tmp_path):
    data, config = runs.datasets("regression")[0], runs.RUNS["regression"].config
    fresh, checkpoint = hb.init(jax.random.key(0), config, data, 128), hb.Checkpoint(tmp_path / "by-hand")
    assert checkpoint.restore(fresh, data, HASTY) is fresh
    checkpoint.save(fresh, data, HASTY)
    assert_same_bytes(checkpoint.restore(fresh, data, HASTY), fresh)

    state = hb.Checkpoint(folder).restore(fresh, data, HASTY)
    assert_same_bytes(hb.trim(state.model), unbroken(num_rounds=4)[0])
    assert_same_bytes(state.margin, hb.predict(state.model, X, raw=True))
    checkpoint.save(state, data, HASTY)
    assert_same_bytes(checkpoint.restore(fresh, data, HASTY), state)

    with pytest.raises(ValueError, match="has 4 rounds, but state has room for 3"):
        checkpoint.restore(fresh.replace(model=jax.tree.map(np.asarray, unbroken(num_rounds=3)[0])), data, HASTY)
    for method in (checkpoint.save, checkpoint.restore):
        with pytest.raises(ValueError, match="y differs"):
            method(state, data.replace(y=-Y), HASTY)
        with pytest.raises(TypeError, match="outside jit"):
            jax.jit(method)(state, data, HASTY)
        with pytest.raises(ValueError, match="this is a sweep"):
            method(jax.tree.map(lambda array: np.stack([array, array]), state), data, HASTY)
        with pytest.raises(ValueError, match="other rows"):
            method(state, hb.dataset(data.bins, X[::-1], Y), HASTY)
    with pytest.raises(ValueError, match="Training stopped"):
        checkpoint.save(state.replace(status=np.int32(1)), data, HASTY)
    with pytest.raises(ValueError, match=r"written by Checkpoint\.save"):
        fit(checkpoint)


def test_from_one_device_to_eight_and_back(tmp_path):
    """The programs are those of `test_sharding.py`."""
    name, checkpoint = "multiclass", hb.Checkpoint(tmp_path)
    hyper, sets, (model, curve) = sharded_runs.hyper(name), runs.datasets(name), sharded_runs.expected(name)
    runs.fit(name, hyper=hyper, num_rounds=2, checkpoint=checkpoint)

    def restore(data):
        fresh = hb.init(jax.random.key(0), runs.RUNS[name].config, data, sharded_runs.ROUNDS)
        return checkpoint.restore(fresh, data, hyper)

    data, valid = (hb.shard(each, sharded_runs.mesh(8)) for each in sets)
    options = {"valid": {"valid": valid}, "patience": sharded_runs.PATIENCE}
    state, history = hb.train(restore(data), data, hyper, sharded_runs.ROUNDS, **options)
    assert_same_bytes((hb.trim(state.model), history["valid"]["logloss"][:-2]), (model, curve[2:]))
    checkpoint.save(state, data, hyper)
    state = restore(sets[0])
    assert state.stopped
    assert_same_bytes((hb.trim(state.model), state.margin), (model, hb.predict(model, runs.arrays(name)[0], raw=True)))


def test_rows_that_move_with_their_queries_are_stored_in_the_callers_order(tmp_path):
    checkpoint, data = hb.Checkpoint(tmp_path), runs.datasets("ranking")[0]
    sharded, fresh = hb.shard(data, sharded_runs.mesh(3)), runs.start("ranking", data)
    state = fresh.replace(sums=np.arange(ROWS, dtype=np.float32)[None])
    checkpoint.save(state, data, SAMPLED)
    moved = checkpoint.restore(runs.start("ranking", sharded), sharded, SAMPLED)
    np.testing.assert_array_equal(moved.margin, np.arange(ROWS))
    checkpoint.save(moved, sharded, SAMPLED)
    assert_same_bytes(checkpoint.restore(fresh, data, SAMPLED), state)


def test_bad_folders_and_intervals(folder, rounds_asked, monkeypatch):
    for checkpoint, error, message in [
        (True, TypeError, "checkpoint must be a folder"),
        ("", ValueError, "local or mounted"),
        ("gs://bucket/run", ValueError, "local or mounted"),
        (folder / "checkpoint-000001" / "model.hb", NotADirectoryError, "is a file"),
        (folder / "checkpoint-000001", ValueError, "give the folder that holds it"),
    ]:
        with pytest.raises(error, match=message):
            fit(checkpoint)
    for name in ("every", "seconds", "keep"):
        with pytest.raises(ValueError, match=f"{name} must"):
            hb.Checkpoint(folder, **{name: 0})
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .\.\[checkpoint\]"):
        fit(folder)
    assert rounds_asked == []
