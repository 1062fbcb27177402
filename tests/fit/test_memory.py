"""Runs that the device cannot hold are refused before they allocate."""

import jax
import numpy as np
import pytest

import hessboost_jax as hb
from hessboost_jax._programs import memory

sparse = pytest.importorskip("scipy.sparse")


def test_terabytes_of_binned_rows_are_refused_on_a_real_device():
    if memory.capacity() is None:
        pytest.skip("this device does not say how much memory it has")
    rows, features = 1 << 28, 1 << 14
    bins, x = hb.fit_bins(sparse.eye_array(features)), np.broadcast_to(np.float32(0), (rows, features))
    with pytest.raises(ValueError, match=r"268,435,456 binned rows of 16,384 features would take 4,096\.00 GiB, but"):
        hb.dataset(bins, x)


@pytest.fixture
def small_device(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda: 1 << 28)


@pytest.mark.usefixtures("small_device")
def test_fit_counts_its_validation_sets_and_names_only_what_would_help(monkeypatch):
    monkeypatch.setattr("hessboost_jax._data.dataset.bin_rows", None)
    x, y = sparse.eye_array(100_000, 2048, format="csr"), np.arange(100_000)
    with pytest.raises(ValueError, match=r"200,000 binned rows .* 0\.38 GiB.* has 0\.25 GiB.*fewer rows") as error:
        hb.fit(x, y, hb.Config(backend="xla", max_leaves=4), valid=(x, y))
    assert "max_leaves" not in str(error.value)


@pytest.mark.usefixtures("small_device")
@pytest.mark.parametrize("backend_", ["auto", "xla"])
def test_histograms_beyond_the_device_are_refused_by_fit_and_by_init(backend_):
    x = np.random.default_rng(0).normal(size=(1000, 64)).astype(np.float32)
    config, y = hb.Config(max_leaves=1000, vector_leaves=True, backend=backend_), x[:, :4]
    data = hb.dataset(hb.fit_bins(x), x, y)
    for start in (lambda: hb.fit(x, y, config), lambda: hb.init(jax.random.key(0), config, data, 3)):
        with pytest.raises(ValueError, match=r"histograms would take 0\.49 GiB.*max_leaves.*vector_leaves=False"):
            start()
