"""Saving, loading and validating models."""

import dataclasses
import hashlib
import json
import os
import stat
import struct

import jax
import jax.numpy as jnp
import numpy as np
import paths
import pytest
from forests import assert_same, random_model, walks_are_sound

import hessboost_jax as hb
from hessboost_jax import load, save
from hessboost_jax._formats import model_file
from hessboost_jax._model.merge import adopt
from hessboost_jax._model.model import Model, Trees
from hessboost_jax._model.validate import validate
from hessboost_jax._numerics import keys
from hessboost_jax._objectives.links import OutputSpec

FIXTURES = paths.FIXTURES
PREAMBLE = struct.Struct("<8sIQQ")
RNG = np.random.default_rng(0)
X = np.column_stack([RNG.normal(size=60), RNG.integers(0, 9, 60), 1.7e9 + np.arange(60), 2.0**40 + np.arange(60) % 5])


@pytest.fixture(scope="module")
def model():
    return random_model(hb.fit_bins(X, categorical=[1, 3], missing=-1), rounds=3, spare=1, size=6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.hb"


@pytest.fixture
def content(model, path):
    save(model, path)
    return path.read_bytes()


def split(content):
    """The header and the arrays' bytes, read as docs/file-format.md says."""
    end = PREAMBLE.size + PREAMBLE.unpack_from(content)[2]
    return json.loads(content[PREAMBLE.size : end]), content[end:-32]


def frame(header, data, version=1):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    body = PREAMBLE.pack(b"\x89HBJAX\r\n", version, len(text), PREAMBLE.size + len(text) + len(data) + 32) + text + data
    return body + hashlib.sha256(body).digest()


@pytest.mark.core
def test_a_loaded_model_is_the_saved_one(model, path):
    numeric = hb.fit_bins(X.astype(np.float32), missing=-np.inf)
    ids = hb.fit_bins(2**60 + np.arange(9)[:, None])
    mixed = adopt(random_model(ids), hb.fit_bins(1.7e9 + np.arange(9)[:, None]))[0]
    assert mixed.schema.tables[0].dtype == np.complex128
    for each in (
        model,
        mixed,
        random_model(numeric, head=OutputSpec("binary", link="sigmoid", slope=0.3), averaged=True),
        random_model(numeric, head=OutputSpec("multiclass", 3, False, "softmax"), vector=True),
        random_model(ids, head=OutputSpec("quantile", 2, False, quantiles=(0.1, 0.9))),
        random_model(numeric, rounds=0, spare=0),
    ):
        save(each, path)
        first, loaded = path.read_bytes(), load(str(path))
        assert_same(loaded, each)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(loaded))
        save(loaded, path)
        assert path.read_bytes() == first


def test_the_format_names_every_field():
    def fields(cls):
        return {field.name for field in dataclasses.fields(cls)}

    assert fields(Trees) == set(model_file._TREE_ARRAYS)
    assert fields(Model) == {*model_file._MODEL_ARRAYS, "trees", "schema", "head", "averaged"}
    assert fields(OutputSpec) == {*model_file._HEAD_FIELDS, *model_file._OPTIONAL_IN_HEAD, "function"}
    assert fields(model_file.Schema) - {"tables"} == {*model_file._SCHEMA_FIELDS, *model_file._FRAME_FIELDS} - {"wide"}


@pytest.mark.core
def test_version_1_opens_and_predicts_as_it_did(path):
    expected = json.loads((FIXTURES / "model-v1.json").read_text())
    model = load(FIXTURES / "model-v1.hb")
    assert_same(hb.predict(model, np.array(expected["X"], np.float64)), np.float32(expected["predictions"]))
    save(model, path)
    assert path.read_bytes() == (FIXTURES / "model-v1.hb").read_bytes()


@pytest.mark.parametrize("name", ["lognormal", "aft"])
def test_version_2_opens_and_predicts_as_it_did(name, path):
    expected, stored = json.loads((FIXTURES / "model-v2.json").read_text()), FIXTURES / f"model-v2-{name}.hb"
    model = load(stored)
    assert_same(hb.predict(model, np.float32(expected["X"])), np.float32(expected[name]))
    save(model, path)
    assert path.read_bytes() == stored.read_bytes() and PREAMBLE.unpack_from(path.read_bytes())[1] == 2


def test_a_users_link_is_given_again(model, path):
    custom = model.replace(head=OutputSpec("custom", link="custom", function=jnp.abs))
    save(custom, path)
    assert_same(load(path, link=jnp.abs), custom)
    assert load(path).head == OutputSpec("custom", link="custom")
    with pytest.raises(TypeError, match="link must be a function"):
        load(path, link="abs")
    save(model, path)
    with pytest.raises(ValueError, match="has the identity link"):
        load(path, link=jnp.abs)


def test_what_cannot_be_saved(model, path):
    with pytest.raises(ValueError, match="stack of models"):
        save(jax.tree.map(lambda array: np.asarray(array)[None], model), path)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda model: save(model, path))(model)
    with pytest.raises(ValueError, match="would not load: a leaf value is not finite"):
        save(hb.with_leaves(model, np.full(model.leaves.shape, np.nan)), path)
    with pytest.raises(TypeError, match="model must be"):
        save(path, model)
    with pytest.raises(TypeError, match="path must be"):
        save(model, None)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        save(model, path / "inside")
    with pytest.raises(ValueError, match="is a folder"):
        save(model, path.parent)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(model, path, content, monkeypatch, step, failure):
    def fail(*_):
        raise failure

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(os, step, fail)
        save(model.replace(averaged=True), path)
    assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="modes and links are POSIX's")
def test_files_follow_the_umask_and_links(model, path):
    link = path.with_name("latest")
    link.symlink_to(path)
    old = os.umask(0o027)
    try:
        save(model, link)
    finally:
        os.umask(old)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.skipif(os.name != "posix", reason="modes and links are POSIX's")
@pytest.mark.parametrize("write", [save, hb.save_encoding, hb.to_lightgbm, hb.to_xgboost])
def test_a_replaced_file_keeps_its_mode_and_a_protected_one_its_content(write, tmp_path, monkeypatch):
    model, path = random_model(hb.fit_bins(X[:, :1].astype(np.float32))), tmp_path / "model.json"
    for mode in (0o600, 0o666):
        path.write_bytes(b"old")
        path.chmod(mode)
        write(model, path)
        assert path.read_bytes() != b"old" and stat.S_IMODE(path.stat().st_mode) == mode
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # File modes would not bind the superuser.
    with pytest.raises(PermissionError, match="write-protected"):
        write(model, path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_a_file_with_the_temporary_name_is_left_alone(model, path, monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda _: "0")
    (theirs := path.with_name(".hessboost-0.tmp")).write_bytes(b"theirs")
    with pytest.raises(FileExistsError):
        save(model, path)
    assert theirs.read_bytes() == b"theirs"


def test_bad_files_name_their_cause(path, content):
    header, data = split(content)
    huge = header | {"arrays": [{"name": "leaves", "dtype": "float32", "shape": [10**6, 10**6]}]}
    for bad, cause in (
        (b"", "empty"),
        (b"tree\nversion=v4\n" * 9, "not a hessboost_jax model"),
        (content[:5], "truncated"),
        (content[:-1], "truncated"),
        (content + b"\n", "damaged"),
        (content[:-40] + bytes([content[-40] ^ 1]) + content[-39:], "checksum"),
        (frame(header, data, version=3), "version 3, which is newer"),
        (frame(header, data, version=0), "damaged"),
        (frame(b"[" * 100_000, data), "not valid JSON"),
        (frame(header | {"names": []}, data), "unknown entry 'names'"),
        (frame(header, data + b"\0"), "belong to no array"),
        (frame(huge, data), "needs 4,000,000,000,000 bytes"),
    ):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=f"Cannot load .*model.hb: .*{cause}"):
            load(path)


def test_every_flipped_byte_and_every_cut_is_caught(path, content):
    for place in range(len(content)):
        for bad in (content[:place], content[:place] + bytes([content[place] ^ 16]) + content[place + 1 :]):
            path.write_bytes(bad)
            with pytest.raises(ValueError, match="Cannot load"):
                load(path)


def loads_soundly(path, content):
    path.write_bytes(content)
    try:
        loaded = load(path)
    except ValueError as error:
        assert str(error).startswith("Cannot load")
        return None
    walks_are_sound(loaded)
    return loaded


def test_mutated_arrays_with_a_right_checksum(path, content):
    rng, (header, data), accepted = np.random.default_rng(1), split(content), 0
    for _ in range(1500):
        changed = bytearray(data)
        for place in rng.integers(0, len(data) // 4, rng.integers(1, 3)) * 4:
            value = rng.choice([*range(-7, 8), 2**31 - 1, -(2**31), 255 << 23])
            changed[place : place + 4] = struct.pack("<i", value)
        if loads_soundly(path, frame(header, bytes(changed))) is not None:
            accepted += 1
    assert 100 < accepted < 1400


def test_every_header_entry_replaced_with_a_right_checksum(path, content):
    header, data = split(content)
    odd = (None, True, -1, 0, 3, 2**70, 10**400, 0.5, float("nan"), "x", "inf", [], [[]], [2**62, 0], {}, {"a": 1})

    def variants(node):
        yield from odd
        if isinstance(node, dict):
            for key, child in node.items():
                yield {name: value for name, value in node.items() if name != key}
                yield from (node | {key: variant} for variant in variants(child))
        elif isinstance(node, list):
            for place, child in enumerate(node):
                yield node[:place] + node[place + 1 :]
                yield from ([*node[:place], variant, *node[place + 1 :]] for variant in variants(child))

    loaded = [loads_soundly(path, frame(variant, data)) for variant in variants(header)]
    accepted = [hash((each.schema, each.head)) for each in loaded if each is not None]
    # Only a few entries are free, such as the missing value and the slope.
    assert 10 < len(accepted) < 40 and len(set(accepted)) > 5


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("left", (0, 0, 0), 0, "cycle, in tree 0 of round 0"),
        ("left", (2, 0, 0), 9, "child is out of range, in tree 0 of round 2"),
        ("right", (0, 0, 0), -7, "child is out of range"),
        ("right", (0, 0, 0), -1, "two parents"),
        ("feature", (0, 0, 0), 4, "feature is out of range"),
        ("feature", (1, 0, 0), 1, "feature is not zero past"),
        ("depth", (0, 0), 2**30, "depth is wrong"),
        ("depth", (3, 0), 1, "depth is wrong"),
        ("num_leaves", (0, 0), 7, "number of leaves"),
        ("num_leaves", (3, 0), 1, "unused round"),
        ("leaf_rows", (0, 0, 0), -1, "negative"),
        ("levels", (0, 1), 0, "levels of column 1 are not sorted"),
        ("levels", (0, 0), keys.MISSING, "level of column 1 is out of range"),
        ("levels", (1, 5), 5, "level of column 3 is out of range"),
        ("num_rounds", (), 5, "room for 4"),
        ("base", (0,), 255 << 23, "starting margin"),
    ],
)
def test_each_broken_rule_is_named(model, name, place, value, cause):
    broken = jax.tree.map(np.array, model)
    (vars(broken) | vars(broken.trees))[name][place] = value
    with pytest.raises(ValueError, match=cause):
        validate(broken)


def test_leaves_must_keep_their_numbers(model):
    swapped = model.trees.replace(left=model.trees.right, right=model.trees.left)
    with pytest.raises(ValueError, match="not numbered in order"):
        validate(model.replace(trees=swapped))


def test_deep_trees_are_valid():
    validate(random_model(hb.fit_bins(X), size=700, rounds=3))
