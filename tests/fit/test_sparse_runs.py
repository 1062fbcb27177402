"""Runs that keep their matrices sparse, against the same tables as dense arrays."""

import tracemalloc

import jax
import numpy as np
import pytest
import runs
from sparse_tables import HYPER, table

import hessboost_jax as hb
from hessboost_jax._fit.prepare import prepare
from pallas_kernels.sparse_rows import SparseRows

sparse = pytest.importorskip("scipy.sparse")
pytestmark = pytest.mark.usefixtures("cpp")


def both(function, *tables):
    runs.assert_same_bytes(function(*map(sparse.csr_array, tables)), expected := function(*tables))
    return expected


def test_only_a_thin_matrix_on_the_cpu_backend_stays_sparse():
    x, y = table()

    def is_sparse(x, config=None, **options):
        return isinstance(prepare(sparse.csr_array(x), y, config, None, **options).data.words, SparseRows)

    assert is_sparse(x) and is_sparse(x, valid=(x[:9], y[:9]))
    assert not is_sparse(x + 1) and not is_sparse(x, hb.Config(backend="xla")) and not is_sparse(x, valid=(x, y))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        runs.slow({"boosting": "dart", "growth": "depthwise", "max_depth": 5}),
        runs.slow({"precision": "exact", "monotone_constraints": (1, 0, 1, *[0] * 297)}),
        runs.slow({"objective": "multiclass", "vector_leaves": True}),
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_model_and_the_history_are_those_of_the_dense_table(settings):
    (x, y), (held, held_y) = table(), table(700, 1)
    if "objective" in settings:
        y, held_y = (np.digitize(each, [0, 2]) for each in (y, held_y))
    sampled = HYPER.replace(subsample=0.7, colsample_bytree=0.8, colsample_bynode=0.8)
    for hyper, missing in ((HYPER, None), (sampled, None), (HYPER.replace(min_child_samples=40), 0)):

        def fit(x, held, hyper=hyper, missing=missing):
            options = {"valid": (held, held_y), "categorical": [3], "missing": missing, "return_history": True}
            return hb.fit(x, y, hb.Config(**settings), hyper, num_rounds=12, **options)

        model = both(fit, x, held)[0]
        assert {0, 2, 3, 4, 5} <= set(np.ravel(model.trees.feature).tolist()) or hyper is not HYPER


@pytest.mark.slow
def test_many_rows_and_more_splits_than_marks():
    x, y = table(40_000)
    model = both(lambda x: hb.fit(x, y, hb.Config(max_leaves=600), HYPER, num_rounds=3, max_bins=1000), x)
    assert model.trees.num_leaves.min() == 600


@pytest.mark.slow
def test_warm_starts_folds_and_a_toy_table():
    (x, y), (other, other_y) = table(), table(seed=2)
    first = hb.fit(other, other_y, hyper=HYPER, num_rounds=3, categorical=[3])
    both(
        lambda x, held: hb.fit(x, y, hyper=HYPER, num_rounds=3, model=first, valid=(held, other_y[:99]), patience=1),
        x,
        other[:99],
    )
    # Without the wide column the two share their keys, so the edges are searched as they are.
    narrow = np.delete(x, 4, 1)
    for rows in (narrow, np.delete(other, 4, 1)):
        model = hb.fit(rows, y, hyper=HYPER, num_rounds=2)
        both(lambda x, model=model: hb.fit(x, y, hb.Config(boosting="dart"), HYPER, num_rounds=3, model=model), narrow)
    both(lambda x: hb.cross_validate(x, y, hb.Config(), HYPER, num_rounds=4, folds=3).predictions, x)
    both(lambda x: hb.fit(x, y[:500], hyper=HYPER, num_rounds=3), x[:500])


@pytest.mark.slow
def test_a_checkpoint_passes_between_the_two_forms(tmp_path, monkeypatch):
    monkeypatch.setattr("hessboost_jax._data.binning._BLOCK_CELLS", 300 * 700)
    x, y = table()
    for rounds, form in ((3, sparse.csr_array), (5, np.array), (8, sparse.csr_array)):
        model = hb.fit(form(x), y, hyper=HYPER, num_rounds=rounds, checkpoint=tmp_path)
    runs.assert_same_bytes(model, hb.fit(x, y, hyper=HYPER, num_rounds=8))
    x[5, 0] = 0
    with pytest.raises(ValueError, match="X differs"):
        hb.fit(sparse.csr_array(x), y, hyper=HYPER, num_rounds=9, checkpoint=tmp_path)


def test_a_run_holds_nothing_of_the_size_of_columns_times_bins():
    rng, features = np.random.default_rng(0), 40_000
    x = sparse.csr_array(
        (rng.normal(size=6000), rng.integers(features, size=(2, 6000)) // [[40], [1]]), (1000, features)
    )
    tracemalloc.start()
    run = prepare(x, np.arange(1000), None, None, valid=(x[:50], np.arange(50)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = sum(array.nbytes for array in jax.tree.leaves((run.data, run.valid)))
    # Padded edges alone would take 1,020 bytes for each column.
    assert peak < 400 * features and held < 100 * features


def test_only_the_columns_that_a_model_uses_are_made_dense(monkeypatch):
    (x, y), held = table(), table(700, 1)[0]
    model, widths = hb.fit(x, y, hyper=HYPER, num_rounds=2, categorical=[3]), []
    assert model.schema.tables and {3, 4} <= set(np.ravel(model.trees.feature).tolist())
    toarray = sparse.csr_array.toarray
    monkeypatch.setattr(sparse.csr_array, "toarray", lambda self: widths.append(self.shape[1]) or toarray(self))
    for function in (hb.predict, hb.leaf_index):
        both(lambda x, function=function: function(model, x), held)
    assert max(widths) < 100


@pytest.mark.slow
def test_an_imported_model_reads_its_columns_of_a_sparse_matrix_by_its_own_rules():
    lightgbm, (x, y) = pytest.importorskip("lightgbm"), table()
    params = {"num_leaves": 8, "zero_as_missing": True, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(params, lightgbm.Dataset(x[:, ::-1], y, categorical_feature=[296]), 5)
    model, held = hb.from_lightgbm(booster), table(700, 1)[0][:, ::-1]
    # LightGBM adds in float64.
    np.testing.assert_allclose(both(lambda x: hb.predict_stages(model, x), held)[-1], booster.predict(held), atol=1e-5)


@pytest.mark.slow
def test_dense_and_binned_validation_sets_beside_a_sparse_run():
    (x, y), (held, held_y) = table(), table(700, 1)
    for valid in ((held, held_y), hb.dataset(hb.fit_bins(x), held, held_y)):
        both(lambda x, valid=valid: hb.fit(x, y, hyper=HYPER, num_rounds=3, valid=valid, return_history=True), x)


def test_histograms_that_would_not_fit_are_refused():
    x = sparse.csr_array((np.ones(50), (np.arange(50), np.arange(50))), (50, 2**17))
    with pytest.raises(ValueError, match=r"histograms would take 8\.00 GiB"):
        hb.fit(x, np.arange(50), hb.Config(max_leaves=4096), max_bins=2)
