"""Reformatted, damaged and mutated files of LightGBM and XGBoost."""

import json
import re
import struct
import tracemalloc

import numpy as np
import pytest
from forests import assert_same, walks_are_sound
from peers import CLASSES, PAIR, X, frame, train_lightgbm, train_xgboost

import hessboost_jax as hb
from hessboost_jax._formats.exchange import limits

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")


@pytest.fixture(scope="module")
def text():
    return train_lightgbm(x=frame(), rounds=2, num_leaves=8).model_to_string()


@pytest.fixture(scope="module")
def booster():
    return train_xgboost(x=frame(), rounds=2, max_depth=3, booster="dart", rate_drop=0.5)


@pytest.fixture
def document(booster):
    return json.loads(booster.save_raw("json"))


def test_line_ends_marks_and_tree_sizes_change_nothing(text):
    model = hb.from_lightgbm(text.encode())
    for content in (
        text.replace("\n", "\r\n").encode(),
        text.replace("\n", " \n").encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        re.sub("tree_sizes=.*", "tree_sizes=1 999999999999", text).encode(),
        re.sub("tree_sizes=.*\n", "", text).strip().encode(),
    ):
        assert_same(hb.from_lightgbm(content), model)


def test_reformatted_json_changes_nothing(booster, document):
    model, pretty = hb.from_xgboost(booster), json.dumps(document, indent=2)
    backwards = json.loads(pretty, object_pairs_hook=lambda pairs: dict(pairs[::-1]))
    for content in (
        pretty.replace("\n", "\r\n").encode("utf-8-sig"),
        f"\n{pretty}\n".encode("utf-16"),
        re.sub(r"\.0\b", "", pretty).encode(),
        json.dumps(json.loads(pretty, parse_int=float)).encode(),
        json.dumps(backwards, ensure_ascii=False).encode(),
    ):
        assert_same(hb.from_xgboost(content), model)


@pytest.mark.parametrize(
    ("pattern", "replacement", "cause"),
    [
        ("^tree", "forest", "not a LightGBM model"),
        ("version=v4", "version=v5", "format is 'v5'"),
        ("(?s)end of trees.*", "", "truncated"),
        (r"(?s)\[metric.*", "", "truncated"),
        (r"\]\]\n$", "", "pandas_categorical: its JSON is truncated"),
        ("pandas_categorical:.*", "pandas_categorical:[[1], [2]]", "does not fit the columns"),
        ('"w"', '"q"', "a category twice"),
        ('"w"', "null", "not all text"),
        ("Tree=0", "Tree=1", "tree 0: it is absent"),
        (r"left_child=\S+", "left_child=0", "tree 0: .*cycle"),
        (r"left_child=\S+", "left_child=7", "child is out of range"),
        (r"split_feature=\S+", "split_feature=6", "feature is out of range"),
        (r"leaf_value=\S+", "leaf_value=1e300", "leaf value is not finite"),
        (r"leaf_value=\S+", "leaf_value=0,5", "leaf_value has an entry that is no float64"),
        (r"leaf_value=\S+", "leaf_value=", "leaf_value has 7 entries, not 8"),
        (r"\nthreshold=\S+", "\nthreshold=nan", "threshold is NaN"),
        (r"decision_type=\S+", "decision_type=12", "decision_type is unknown"),
        ("num_leaves=8", "num_leaves=2000000000", "num_leaves is 2000000000, but must be from 1 to 1,048,576"),
        ("num_leaves=8", "num_leaves=8\nnum_leaves=8", "given twice"),
        ("max_feature_idx=5", "max_feature_idx=99999999", "max_feature_idx is 99999999"),
        ("objective=regression", "objective=multiclass num_class:3", "does not suit 1 trees"),
        ("objective=regression", "objective=binary", "no positive sigmoid"),
    ],
)
def test_bad_text_names_its_cause(text, pattern, replacement, cause, tmp_path):
    (path := tmp_path / "model.txt").write_bytes(re.sub(pattern, replacement, text, count=1).encode())
    with pytest.raises(ValueError, match=f"Cannot import .*model.txt: .*{cause}"):
        hb.from_lightgbm(path)


def stumps(*trees):
    header = "tree\nversion=v4\nnum_class=1\nnum_tree_per_iteration=1\nmax_feature_idx=0\nfeature_names=a\n"
    blocks = "".join(f"Tree={number}\nnum_cat=0\n{tree}\n" for number, tree in enumerate(trees))
    return f"{header}feature_infos=[0:1]\n{blocks}end of trees\nend of parameters"


def chain(splits, decision=10, left=None, right=None):
    def line(values):
        return " ".join(map(str, values))

    return (
        f"num_leaves={splits + 1}\nleaf_value={'0 ' * (splits + 1)}\nsplit_feature={'0 ' * splits}\n"
        f"threshold={'-1 ' * splits}\ndecision_type={f'{decision} ' * splits}\n"
        f"left_child={line(left or range(-1, -splits - 1, -1))}\n"
        f"right_child={line(right or [*range(1, splits), ~splits])}"
    )


def test_trees_that_no_model_can_hold():
    with pytest.raises(ValueError, match="cycle that the root does not reach"):
        hb.from_lightgbm(stumps(chain(3, left=[-1, 2, 1], right=[-2, -3, -4])))
    with pytest.raises(ValueError, match="some of its splits have zero_as_missing"):
        hb.from_lightgbm(stumps(chain(1, 6), chain(1, 10)))


def test_a_deep_tree_loads_and_a_small_file_cannot_ask_for_much_memory():
    assert hb.from_lightgbm(stumps(chain(5000))).trees.depth[0, 0] == 5000
    content = stumps(chain(200_000), *["num_leaves=1\nleaf_value=0"] * 400)
    with pytest.raises(ValueError, match="beyond the limit of 2,147,483,648"):
        hb.from_lightgbm(content)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("left_children", 0, "tree 0: .*cycle"),
        ("left_children", 15, "child is out of range"),
        ("right_children", 1, "two parents"),
        ("left_children", -1, "not one tree"),
        ("left_children", 1.5, "left_children in tree 0 is not a list of whole numbers"),
        ("split_indices", 6, "feature is out of range"),
        ("split_indices", 4, "column 4 is used both as a number and as a category"),
        ("split_conditions", "1", "not a list of numbers"),
        ("split_conditions", float("nan"), "threshold is NaN"),
        ("categories", 99, "category code of column . is not from 0"),
        ("categories_sizes", 10**15, "segments of its categories"),
        ("tree_info", 1, "tree_info does not give"),
        ("weight_drop", 1e300, "leaf value is not finite"),
        ("version", 4, "from XGBoost 4"),
        ("num_nodes", "9999999999", "num_nodes in the tree_param of tree 0 is 9999999999"),
        ("num_trees", "3", "has 2 trees, but num_trees is 3"),
        ("num_target", "70000", "num_target .* must be from 0 to 65,536"),
        ("base_score", "[1,2]", "2 values for 1 outputs"),
        ("base_score", "half", "base_score is 'half'"),
        ("feature_names", "d", "names are not one for each"),
    ],
)
def test_a_bad_entry_names_its_cause(document, key, value, cause):
    pattern = f'("{key}": \\[?)("[^"]*"|[^,\\]]+)'
    content = re.sub(pattern, lambda match: match[1] + json.dumps(value), json.dumps(document), count=1)
    with pytest.raises(ValueError, match=f"Cannot import this bytes: .*{cause}"):
        hb.from_xgboost(content.encode())


def test_other_files_and_huge_claims_are_refused_without_allocating(text, booster, tmp_path):
    def long(number):
        return b"L" + struct.pack(">q", number)

    raw, entry = bytes(booster.save_raw("ubj")), b"{" + long(1) + b"a"
    with open(large := tmp_path / "large", "wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    tracemalloc.start()
    for read, source, cause in (
        (hb.from_xgboost, b"", "empty"),
        (hb.from_xgboost, tmp_path, "folder"),
        (hb.from_xgboost, large, "size in bytes"),
        (hb.from_lightgbm, large, "size in bytes"),
        (hb.from_xgboost, text.encode(), "neither JSON nor UBJSON"),
        (hb.from_xgboost, b"binf{", "old binary format"),
        (hb.from_xgboost, b"\x80\x04", "pickle"),
        (hb.from_xgboost, b'[{"nodeid": 0}]', "dump_model"),
        (hb.from_xgboost, b'{"a":' + b"[" * 100_000, "nesting is 100001"),
        (hb.from_xgboost, b'{"a":"' + b'\\"' * 100_000, "truncated"),
        (hb.from_xgboost, b'{"a":1,"a":1}', "twice"),
        (hb.from_xgboost, entry + b"[" * 100_000, "nesting is 33"),
        (hb.from_xgboost, entry + b"[$d#" + long(2**40), "length is impossible"),
        (hb.from_xgboost, entry + b"[$Z#" + long(1) + b"}", "no content"),
        (hb.from_xgboost, raw + b"}", "before the file does"),
        (hb.from_lightgbm, b'{"name": "tree"}', "dump_model"),
        (hb.from_lightgbm, (text + text).encode(), "more than one model"),
        (hb.from_lightgbm, text.encode("latin-1"), "not utf-8 text"),
    ):
        with pytest.raises(ValueError, match=cause):
            read(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
    for read in (hb.from_lightgbm, hb.from_xgboost):
        with pytest.raises(TypeError, match="path must be"):
            read(3)
        with pytest.raises(FileNotFoundError):
            read(tmp_path / "absent")


def imports_soundly(read, content):
    try:
        model = read(bytes(content))
    except ValueError as error:
        assert re.fullmatch(r"Cannot import this bytes: .*\.", str(error)), error
        return None
    walks_are_sound(model)
    return model


def test_a_cut_file_is_refused_or_has_lost_nothing(text, booster):
    for read, content in (
        (hb.from_lightgbm, text.encode()),
        *((hb.from_xgboost, booster.save_raw(kind)) for kind in ("json", "ubj")),
    ):
        whole, accepted = read(content), []
        for size in (*range(0, len(content), 7), len(content.rstrip())):
            if model := imports_soundly(read, content[:size]):
                accepted.append(size)
                # A file of LightGBM's other interfaces ends at such a line.
                if not re.search(rb"end of parameters\s*$", content[:size]):
                    assert_same(model, whole)
        assert len(content.rstrip()) in accepted


def test_mutated_bytes(text, booster):
    rng = np.random.default_rng(0)
    for read, content, alphabet in (
        (
            hb.from_lightgbm,
            (text[: text.index("\nfeature_importances")] + "end of parameters").encode(),
            b"0123456789-. e=\n\xff",
        ),
        (hb.from_xgboost, booster.save_raw("json"), b'0123456789-.,E"[]{'),
        (hb.from_xgboost, booster.save_raw("ubj"), b"\0\1\2\x7f\x80\xff[{#$dLlUSZ"),
    ):
        accepted = 0
        for _ in range(700):
            changed = bytearray(content)
            for place in rng.integers(0, len(content) - 9, rng.integers(1, 3)):
                changed[place : place + rng.choice([1, 1, 1, 1, 0, 4])] = [rng.choice(list(alphabet))]
            accepted += imports_soundly(read, changed) is not None
        assert 20 < accepted < 650


def test_each_number_of_a_text_replaced(text):
    rng, odd = np.random.default_rng(1), ["", "-1", "0", "1", "3", "-9", "9" * 20, "4294967296", "1e999", "nan", "x"]
    classes = train_lightgbm(CLASSES, rounds=1, num_leaves=3, objective="multiclass", num_class=3).model_to_string()
    for content in (text, classes):
        content = re.sub(r"\[(?!categorical_f|alpha)\w+: .*\n", "", content)
        variants = (
            content[: number.start()] + word + content[number.end() :]
            for number in re.finditer(r"-?[0-9][0-9.e+-]*", content)
            for word in rng.choice(odd, 2, replace=False)
        )
        accepted = [imports_soundly(hb.from_lightgbm, variant.encode()) is not None for variant in variants]
        assert 0.4 < np.mean(accepted) < 0.8  # Gains, counts and many values may be any number; indices may not.


def test_each_entry_of_a_document_replaced(document):
    rng = np.random.default_rng(2)
    odd = (None, True, -1, 0, 2, 2**31 - 1, 2**63, 10**400, 0.5, float("nan"), "x", "0", "3", "\ud800", [], [[]], {})

    def variants(node):
        yield from (odd[place] for place in rng.choice(len(odd), 4, replace=False))
        if isinstance(node, dict):
            for key, child in node.items():
                yield {name: value for name, value in node.items() if name != key}
                yield from (node | {key: variant} for variant in variants(child))
        elif isinstance(node, list) and node:
            yield node[1:]
            for place in {0, len(node) - 1}:
                yield from ([*node[:place], variant, *node[place + 1 :]] for variant in variants(node[place]))

    vector = train_xgboost(PAIR, X[:, :4], 1, max_depth=2, multi_strategy="multi_output_tree")
    for content in (document, json.loads(vector.save_raw("json"))):
        accepted = [
            imports_soundly(hb.from_xgboost, json.dumps(each).encode()) is not None for each in variants(content)
        ]
        assert 0.2 < np.mean(accepted) < 0.5  # About a third of the changes are harmless, or to entries not read.
