"""Runs that keep their matrices sparse for the CUDA kernels, against XLA on the same tables as dense arrays."""

import cards
import jax
import numpy as np
import pytest
import runs
from sparse_tables import HYPER, table

import hessboost_jax as hb
from hessboost_jax._fit import sparse_runs
from hessboost_jax._fit.prepare import prepare
from pallas_kernels.runtime.backends import choose
from pallas_kernels.sparse_rows import ragged_cells

sparse = pytest.importorskip("scipy.sparse")
SAMPLED = HYPER.replace(subsample=0.7, colsample_bytree=0.8, colsample_bynode=0.8)
SIGNS = (1, 0, 1, *[0] * 297)
CASES = {
    "plain": ({}, {}),
    "wide-sampled": ({"growth": "depthwise", "max_depth": 3}, {"max_bins": 600, "hyper": SAMPLED, "missing": 0}),
    "dart-exact": ({"boosting": "dart", "precision": "exact", "monotone_constraints": SIGNS}, {"patience": None}),
    "rf-extra": (
        {"boosting": "rf", "extra_trees": True, "count_rows": True},
        {"hyper": SAMPLED.replace(path_smooth=2), "patience": None},
    ),
    "multiclass-packed": ({"objective": "multiclass", "precision": "packed"}, {}),
    "categories": ({}, {"categorical": [3], "max_bins": 600}),
    "symmetric": ({"growth": "symmetric"}, {}),
    "vector": ({"objective": "multiclass", "vector_leaves": True}, {}),
}


@pytest.fixture
def kernels(backend, request, monkeypatch):
    """The name of a backend with kernels. The emulator passes for a card."""
    if backend.launch is None:
        pytest.skip("it has no kernels")
    if backend.name == "emulated":
        monkeypatch.setattr(sparse_runs, "_is_for_cuda", lambda: True)
        monkeypatch.setattr(sparse_runs, "_kernels_train", lambda config, _: config.backend == "mosaic")
    return request.getfixturevalue("backend_name")


def reference(function, *tables):
    """With XLA, even where the emulator answers to every name; and on the CPU, which compiles sooner."""
    with jax.default_device(jax.devices("cpu")[0]), pytest.MonkeyPatch.context() as patch:
        patch.setattr("pallas_kernels.runtime.backends.choose", choose)
        return function("xla", *tables)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_model_and_the_history_are_those_of_the_dense_table(kernels, name):
    (x, y), (held, held_y), (settings, options) = table(), table(700, 1), CASES[name]
    if "objective" in settings:
        y, held_y = (np.digitize(each, [0, 2]) for each in (y, held_y))
    options = {"hyper": HYPER, "patience": 2, "num_rounds": 3, "return_history": True} | options

    def fit(backend, x, held):
        return hb.fit(x, y, hb.Config(max_leaves=8, backend=backend, **settings), valid=(held, held_y), **options)

    assert ragged_cells(prepare(sparse.csr_array(x), y, hb.Config(backend=kernels), None).data.words)
    found = fit(kernels, *map(sparse.csr_array, (x, held)))
    runs.assert_same_bytes(found, reference(fit, x, held))
    assert found[0].trees.num_leaves[0].min() > 4


@pytest.mark.slow
def test_warm_starts_and_checkpoints_that_pass_between_backends(kernels, tmp_path):
    (x, y), (other, other_y) = table(), table(seed=2)
    first = jax.device_get(reference(lambda backend: hb.fit(other, other_y, hb.Config(backend=backend), num_rounds=2)))

    def fit(backend, x, rounds, checkpoint=tmp_path):
        config = hb.Config(max_leaves=8, backend=backend)
        return hb.fit(x, y, config, HYPER, num_rounds=rounds, model=first, checkpoint=checkpoint)

    fit(kernels, sparse.csr_array(x), 1)
    reference(fit, x, 2)
    runs.assert_same_bytes(fit(kernels, sparse.csr_array(x), 3), reference(fit, x, 3, None))


@pytest.mark.slow
def test_folds_of_a_toy_table(kernels):
    x, y = table(500)

    def predictions(backend, x):
        return hb.cross_validate(
            x, y, hb.Config(max_leaves=4, backend=backend), HYPER, num_rounds=2, folds=2
        ).predictions

    runs.assert_same_bytes(predictions(kernels, sparse.csr_array(x)), reference(predictions, x))


@pytest.mark.gpu
def test_many_rows_and_more_cells_than_are_common(monkeypatch):
    rng = np.random.default_rng(0)
    rows, words = rng.integers(200_000, size=2_000_000), rng.zipf(1.2, 2_000_000) % 500
    x = sparse.csr_array((rng.normal(size=len(rows)).astype(np.float32), (rows, words)))
    y = x @ rng.normal(size=500)
    assert ragged_cells(prepare(x, y, None, None).data.words) > 50_000
    found = hb.fit(x, y, hb.Config(max_leaves=127), num_rounds=5)
    monkeypatch.setattr(sparse_runs, "stays_sparse", lambda *_: False)
    runs.assert_same_bytes(found, hb.fit(x, y, hb.Config(max_leaves=127), num_rounds=5))


@cards.needs_kernels
def test_which_runs_the_kernels_take(monkeypatch):
    def takes(card, arrays=(), **settings):
        monkeypatch.setattr(sparse_runs, "default_device", lambda: cards.CARDS[card])
        with cards.mocked(card):
            return sparse_runs._kernels_train(hb.Config(**settings), arrays)

    assert takes("H100") and takes("H100", backend="mosaic") and takes("H100", growth="symmetric", max_depth=9)
    assert not takes("T4") and not takes("H100", backend="xla") and not takes("H100", growth="symmetric", max_depth=10)
    assert not takes("H100", jax.device_put(0, jax.devices("cpu")[0]))


@pytest.mark.slow
def test_histograms_that_would_not_fit_are_refused(kernels):
    x = sparse.csr_array((np.ones(50), (np.arange(50), np.arange(50))), (50, 2**17))
    for settings in ({"max_leaves": 4096}, {"growth": "symmetric"}):
        with pytest.raises(ValueError, match="histograms would take"):
            hb.fit(x, np.arange(50), hb.Config(backend=kernels, **settings))
