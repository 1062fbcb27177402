"""Trees as a table, and the plots."""

import io
import subprocess
import sys

import jax
import numpy as np
import pytest
from forests import random_model

import hessboost_jax as hb
from hessboost_jax._objectives.links import OutputSpec

pd, Figure = pytest.importorskip("pandas"), pytest.importorskip("matplotlib.figure").Figure
THREE = OutputSpec("multiclass", 3, False, "softmax")
NAMES = ["cost in $ and $\\nonsense^^", "_id", "colour\n", "code", "when"]


def frame(seed, rows=200):
    rng = np.random.default_rng(seed)
    columns = [
        np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)).astype(np.float32),
        2**60 + rng.integers(0, 50, rows),
        rng.choice(["red", "$x$", "blue", None, f"only {seed}"], rows),
        rng.integers(0, 5 + seed, rows) * 3,
        pd.Timestamp("2024-02-28") + pd.to_timedelta(rng.integers(0, 99, rows), "s"),
    ]
    return pd.DataFrame(dict(zip(NAMES, columns, strict=True)))


BINS = hb.fit_bins(frame(0), categorical=["code"])
MODEL = random_model(BINS, rounds=3, head=THREE)


def meets(node, value):
    """Whether a value goes left, read from the words of the condition."""
    if pd.isna(value):
        return node.missing_left
    if node.condition.startswith("<="):
        read = {NAMES[0]: np.float32, "_id": int, "when": pd.Timestamp}[node.feature_name]
        return node.condition == "<= inf" or value <= read(node.condition[3:])
    listed = node.condition.split("{")[1][:-1].split(", ")
    return (str(value) in listed) != node.condition.startswith("not")


def test_walking_the_table_reaches_the_models_leaves():
    table, x = pd.DataFrame(hb.tree_table(MODEL)), frame(1, 60)
    expected = np.asarray(hb.leaf_index(MODEL, x))
    assert table.groupby("tree")["round"].first().tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    for tree, nodes in table.groupby("tree"):
        nodes = list(nodes.itertuples())
        for row, leaf in zip(x.to_dict("records"), expected[:, tree], strict=True):
            node = nodes[0]
            while node.leaf < 0:
                child = nodes[node.left if meets(node, row[node.feature_name]) else node.right]
                assert (child.parent, child.depth) == (node.node, node.depth + 1)
                assert node.rows == nodes[node.left].rows + nodes[node.right].rows
                node = child
            assert (node.leaf, node.value) == (leaf, np.asarray(MODEL.leaves)[tree // 3, tree % 3, leaf, 0])


def test_the_tables_other_columns():
    table = pd.DataFrame(hb.tree_table(MODEL))
    roots, numeric = table[table.node == 0], table[table.feature == 0]
    assert roots.rows.tolist() == np.asarray(MODEL.trees.leaf_rows).sum(-1)[:3].ravel().tolist()
    hessians = np.asarray(MODEL.trees.leaf_hessian).view(np.float32)
    np.testing.assert_allclose(roots.hessian, hessians.sum(-1)[:3].ravel(), rtol=1e-6)  # Float32, in another order.
    gains = np.asarray(MODEL.trees.gain).view(np.float32)
    assert table.gain.dropna().tolist() == gains[gains > 0].tolist()
    assert numeric.threshold.tolist() == [np.float32(text[3:]) for text in numeric.condition]
    for node in table[table.feature == 3].itertuples():
        assert node.categories == [str(level) for level in range(0, 15, 3) if meets(node, level)]


def test_every_frame_library_takes_the_table():
    polars, pyarrow = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    table = hb.tree_table(random_model(BINS, head=THREE, vector=True))
    assert list(table)[-3:] == ["value_0", "value_1", "value_2"]
    assert polars.DataFrame(table).shape == pyarrow.table(table).shape == (len(table["node"]), 20)
    assert pd.DataFrame(hb.tree_table(random_model(BINS, rounds=0))).shape == (0, 18)


def drawn(plot, *args, **options):
    """Saving a plot raises if a name is read as mathematics."""
    ax = plot(*args, **options, ax=Figure().subplots())
    ax.figure.savefig(io.BytesIO(), format="svg")
    return ax


def test_importance():
    ax, counts = drawn(hb.plot_importance, MODEL, kind="count"), pd.Series(hb.tree_table(MODEL)["feature_name"])
    bars = {label.get_text(): bar.get_width() for label, bar in zip(ax.get_yticklabels(), ax.patches, strict=True)}
    assert bars == counts.str.replace("\n", "\\n").value_counts().to_dict()
    top = drawn(hb.plot_importance, MODEL, kind="count", max_features=2)
    assert [bar.get_width() for bar in top.patches] == sorted(bars.values())[-2:]


def test_history():
    history = {"_train": {"$^^$": [3, 2, 1], "mae": [6, 5, 4]}, "$\\x$": {"$^^$": np.array([4, 3, np.nan])}}
    ax = drawn(hb.plot_history, history)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(history)
    np.testing.assert_array_equal(ax.lines[1].get_xydata(), [[1, 4], [2, 3], [3, np.nan]])
    assert [line.get_ydata().tolist() for line in drawn(hb.plot_history, history, metric="mae").lines] == [[6, 5, 4]]


@pytest.mark.parametrize(("tree", "max_depth"), [(0, None), (3, None), (8, 2)])
def test_a_tree_has_a_box_for_each_node(tree, max_depth):
    nodes = pd.DataFrame(hb.tree_table(MODEL)).query(f"tree == {tree} and depth <= {max_depth or 99}")
    boxes = [text for text in drawn(hb.plot_tree, MODEL, tree, max_depth=max_depth).texts if text.get_bbox_patch()]
    assert len({box.get_position() for box in boxes}) == len(nodes)
    expected = [
        f"leaf {node.leaf}: {node.value:.4g}" if node.leaf >= 0 else f"{node.feature_name} {node.condition}"
        for node in nodes.itertuples()
    ]
    found = [box.get_text().split("\n")[0] for box in boxes]
    assert sorted(found) == sorted(text.replace("\n", "\\n") for text in expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hb.plot_tree(MODEL, 9), ValueError, "tree must be"),
        (lambda: hb.plot_tree(random_model(BINS, rounds=0)), ValueError, "no trees"),
        (lambda: hb.plot_tree(random_model(BINS, rounds=1, size=2500)), ValueError, "Set max_depth"),
        (lambda: hb.plot_importance(MODEL, kind="weight"), ValueError, "kind"),
        (lambda: hb.plot_history({}), ValueError, "validation set"),
        (lambda: hb.plot_history(MODEL), TypeError, "return_history"),
        (lambda: hb.plot_history({"valid": {"rmse": [1]}}, metric="mae"), ValueError, "rmse"),
        (lambda: hb.plot_history({"valid": {"rmse": [[1], [2]]}}), ValueError, "several runs"),
        (lambda: jax.jit(hb.tree_table)(MODEL), TypeError, "outside jit"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_missing_packages_name_their_extras():
    program = """
import sys, pytest, hessboost_jax as hb
assert not {"matplotlib", "sklearn"} & set(sys.modules)
class Absent:
    def find_spec(self, name, *_):
        if name in ("matplotlib", "sklearn"):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Absent())
pytest.raises(ImportError, hb.plot_history, {"valid": {"rmse": [1]}}).match(r"\\[plots]")
pytest.raises(ImportError, __import__, "hessboost_jax.sklearn").match(r"\\[sklearn]")
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=hb.__path__[0] + "/..")
