"""The choice of backend, and the lowering for CUDA on a machine that need not have it."""

import collections
import re
import subprocess
import sys
import tomllib
import warnings

import cards
import jax
import numpy as np
import paths
import pytest
import runs
from cards import kernels, needs_kernels

import hessboost_jax as hb
from hessboost_jax._data.schema import Schema
from hessboost_jax._grower import grower
from hessboost_jax._model.model import empty_model
from pallas_kernels import native
from pallas_kernels.runtime import backends, lowerings
from pallas_kernels.runtime.dispatch import Target

pytestmark = pytest.mark.backends
KERNELS = ["best_feature", "histogram", "make_children", "rank_and_select", "route_rows", "search_splits", "sum_leaves"]
CUDA = Target("cuda")


def lower(platform, name="binary", function=hb.train_step, card="H100", **settings):
    data = runs.datasets(name)[0]
    config = runs.RUNS[name].config.replace(**settings)
    state = jax.eval_shape(lambda: hb.init(jax.random.key(0), config, data, 3))
    with cards.mocked(card):
        # A new function, so that JAX does not reuse what it lowered for another card.
        traced = jax.jit(lambda *args: function(*args)).trace(state, data, hb.Hyper())
        return traced.lower(lowering_platforms=(platform,)).as_text()


@needs_kernels
@pytest.mark.parametrize("lowering", cards.LOWERINGS)
@pytest.mark.parametrize(
    "name", runs.slow_but(["binary", "multiclass-depthwise", "tweedie-packed", "gamma-exact"], "binary")
)
def test_the_step_lowers_for_cuda_with_the_kernels(name, lowering):
    assert kernels(lower("cuda", name, backend=lowering), lowering) == KERNELS


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize("name", ["normal", "squared-log", "aft-logistic", "aft-extreme", *runs.METRICS])
def test_objectives_and_metrics_lower_for_cuda(name):
    def train(state, data, hyper):
        return hb.train(state, data, hyper, 3, valid={"train": data}, metrics=runs.METRICS.get(name))

    assert set(kernels(lower("cuda", name, train))) >= set(KERNELS)


@needs_kernels
@pytest.mark.filterwarnings("error:hessboost_jax is on a slow path")
@pytest.mark.parametrize("card", ["A100", "L4", "RTX 5090"])
def test_auto_trains_and_predicts_with_kernels_on_each_kind_of_card(card):
    def step_and_predict(*args):
        return hb.predict(hb.train_step(*args)[0].model, runs.table(5, 0)[0])

    # On these versions, Triton knows cards only by a list of names.
    unlisted = card == "RTX 5090" and (0, 11) <= jax.__version_info__ < (0, 11, 2)
    lowering = "mosaic" if unlisted else cards.LOWERINGS[0]
    assert kernels(lower("cuda", function=step_and_predict, card=card), lowering) == [*KERNELS, "walk_forest"]


@needs_kernels
def test_mosaic_keeps_hopper_instructions_from_ampere():
    def predict(state, *_):
        return hb.predict(state.model, runs.table(5, 0)[0], backend="mosaic")

    hopper_only = re.compile(r"mbarrier|elect\.sync")
    assert hopper_only.search(lower("cuda", function=predict))
    if jax.__version_info__ >= (0, 11):
        assert not hopper_only.search(lower("cuda", function=predict, card="A100"))
    else:
        with pytest.raises(ValueError, match=r"mosaic needs JAX 0\.11 or newer on a NVIDIA A100"):
            lower("cuda", function=predict, card="A100")


@needs_kernels
def test_members_of_a_sweep_share_each_kernel_call():
    def sweep(state, data, hyper):
        return jax.vmap(hb.train_step, (None, None, 0))(
            state, data, hb.grid(hyper, reg_lambda=[0.0, 1.0, 2.0, 3.0, 4.0])
        )

    text = lower("cuda", function=sweep)
    assert kernels(text) == KERNELS
    histogram = next(line for line in text.splitlines() if kernels(line) == ["histogram"])
    assert f"tensor<{runs.ROWS}x4xi32>, tensor<5x1x{runs.ROWS}x2xi32>" in histogram


@needs_kernels
def test_features_that_a_config_does_not_use_add_no_code():
    def operations(**settings):
        return collections.Counter(re.findall(r"stablehlo\.\w+", lower("cuda", **settings)))

    plain = operations()
    assert operations(monotone_constraints=[0] * 7, max_cat_threshold=500) == plain
    assert (plain["stablehlo.sort"], plain["stablehlo.while"]) == (0, 2)
    for settings in ({"monotone_constraints": [1] * 7}, {"sampling": "goss"}, {"boosting": "dart"}):
        assert operations(**settings).total() > plain.total()


@needs_kernels
@pytest.mark.parametrize("name", ["binary", "vector-leaves"])
def test_prediction_lowers_for_cuda_with_its_kernel(name):
    x = runs.table(5, 0)[0]
    assert kernels(lower("cuda", name, lambda state, *_: hb.predict(state.model, x))) == ["walk_forest"]


@needs_kernels
@pytest.mark.parametrize(("leaves", "expected"), [(1 << 16, ["walk_forest"]), ((1 << 16) + 1, [])])
def test_the_walk_leaves_trees_that_its_nodes_cannot_number_to_xla(leaves, expected):
    def predict(state, *_):
        model = empty_model(Schema(1 << 13), state.model.head, state.model.base, None, (1, 1, leaves, 1), False)
        return hb.predict(model, np.zeros((5, 1 << 13), np.float32))

    assert kernels(lower("cuda", function=predict)) == expected


@needs_kernels
def test_histograms_too_large_for_waves_still_take_the_kernels(monkeypatch):
    monkeypatch.setattr(grower, "MAX_HISTOGRAM_CELLS", 0)
    with pytest.raises(ValueError, match=r"histograms would take 0\.00 GiB"):
        lower("cuda", max_leaves=100)
    monkeypatch.setattr(
        grower, "MAX_HISTOGRAM_CELLS", 150 * 256 * runs.datasets("binary")[0].bins.layout.packing.windows * 2
    )
    assert kernels(lower("cuda", max_leaves=100)) == KERNELS


def test_xla_can_be_named_on_cuda():
    assert kernels(lower("cuda", backend="xla")) == []


@pytest.mark.core
def test_a_named_backend_runs_or_raises():
    with pytest.raises(ValueError, match="backend='triton' needs a CUDA device"):
        lower("cpu", backend="triton")


@pytest.mark.core
def test_auto_warns_of_a_jax_that_is_too_old(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 5, 0))
    with pytest.warns(UserWarning, match=r"need JAX 0\.10.* Install 'jax\[cuda13\]>=0\.10"):
        assert backends.choose("auto", CUDA).name == "xla"
    with pytest.raises(ValueError, match=r"need JAX 0\.10"):
        backends.choose("triton", CUDA)


@needs_kernels
def test_auto_warns_of_a_card_that_is_too_old():
    with cards.mocked("T4"), pytest.warns(UserWarning, match="this is a Tesla T4. Use a newer card, or the CPU"):
        assert backends.choose("auto", CUDA).name == "xla"


@needs_kernels
def test_auto_passes_over_a_lowering_that_fails_on_the_card():
    def fail(names):
        def run(lowered, card):
            if any(name in lowered.as_text() for name in names):
                raise RuntimeError("CUDA_ERROR_INVALID_PTX\nand many more lines")

        return run

    with cards.mocked("H100", fail(["gpu.triton"])), warnings.catch_warnings(action="error", category=UserWarning):
        assert backends.choose("auto", CUDA).name == "mosaic"
    with cards.mocked("H100", fail(["gpu.triton", "mosaic_gpu"])):
        with pytest.warns(UserWarning, match=r"mosaic fails .*\(RuntimeError: CUDA_ERROR_INVALID_PTX\)\. Install"):
            assert backends.choose("auto", CUDA).name == "xla"
        with pytest.raises(ValueError, match="CUDA_ERROR_INVALID_PTX"):
            backends.choose("mosaic", CUDA)


def test_the_probe_tells_a_right_result_from_a_wrong_one(backend):
    if backend.launch is None:
        pytest.skip("only kernels are probed")
    from pallas_kernels.runtime.simt import probe

    totals = jax.ShapeDtypeStruct((1024,), "int32")
    probe.run(jax.jit(probe.count_odd_threads, static_argnums=0).lower(backend.launch, totals), jax.devices()[0])
    with pytest.raises(RuntimeError, match="wrong result"):
        probe.run(jax.jit(lambda x: x + 1).lower(totals), jax.devices()[0])


@pytest.mark.core
def test_auto_warns_of_other_slow_paths_unless_xla_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(native, "PATH", tmp_path / "none.so")
    monkeypatch.setattr(native, "_loaded", native._loaded.__wrapped__)
    for platform, cause in (("cpu", r"not built\. Install a C\+\+ compiler"), ("other", "has no kernels")):
        with pytest.warns(UserWarning, match=cause):
            assert backends.choose("auto", Target(platform)).name == "xla"
        with warnings.catch_warnings(action="error"):
            backends.choose("xla", Target(platform))
            backends.choose("auto", Target(platform, exporting=True))


def test_the_cuda_extras_and_the_remedy_name_the_same_versions():
    extras = tomllib.loads((paths.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [*extras["cuda"], *extras["cuda12"]] == [f"jax[cuda{major}]{lowerings.REQUIREMENT}" for major in (13, 12)]


@pytest.mark.core
def test_importing_loads_no_pallas():
    code = (
        "import sys, hessboost_jax; print([name for name in sys.modules if name.startswith('jax.experimental.pallas')])"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
