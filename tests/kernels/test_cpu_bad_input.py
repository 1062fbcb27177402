"""The C++ with damaged arguments. It may refuse them or compute nonsense; tests/sanitize checks its bounds."""

import collections

import jax
import numpy as np
import pytest
import runs

import hessboost_jax as hb
from pallas_kernels import native

sparse = pytest.importorskip("scipy.sparse")
pytestmark = pytest.mark.usefixtures("cpp")
EXTREMES = {
    "i": [-(2**31), -70_000, -2, -1, 0, 1, 2, 7, 255, 256, 300, 65_536, 2**30, 2**31 - 1],
    "f": [np.nan, np.inf, -np.inf, 0, -1, 1e-40, 3e38],
    "u": [0, 255],
    "b": [False, True],
}


@pytest.fixture(scope="module")
def calls():
    """The results and the arguments of real calls, by name: the last one for each list of shapes."""
    seen, call = collections.defaultdict(dict), native.call

    def recording(name, results, *arrays, **options):
        def keep(*values):
            seen[name][tuple(each.shape for each in values)] = results, [np.array(each) for each in values]

        jax.debug.callback(keep, *arrays)
        return call(name, results, *arrays, **options)

    x, y = runs.table(700, 0)
    config = hb.Config(max_leaves=6, boosting="dart", interaction_constraints=[range(7)], backend="cpu")
    options = {"num_rounds": 3, "categorical": (5, 6), "max_bins": 300}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HESSBOOST_JAX_CACHE", "off")
        patch.setattr(native, "call", recording)
        jax.clear_caches()
        model = hb.fit(x, y, config, runs.SAMPLED, **options)
        hb.fit(sparse.hstack([np.nan_to_num(x), sparse.random(700, 300, 0.01, random_state=0)]), y, config, **options)
        data = hb.shard(
            hb.dataset(hb.fit_bins(x, categorical=[5]), x, y), jax.make_mesh((2,), ("rows",), devices=jax.devices()[:2])
        )
        for each in (config.replace(extra_trees=True), hb.Config(growth="symmetric", max_depth=2, backend="cpu")):
            hb.train(hb.init(jax.random.key(0), each.replace(boosting="gbdt"), data, 2), data, runs.SAMPLED, 2)
        for rows in (x[:1], x):
            jax.block_until_ready([function(model, rows) for function in (hb.predict, hb.leaf_index, hb.shap_values)])
        jax.effects_barrier()
    jax.clear_caches()
    return {name: list(each.values()) for name, each in seen.items()}


def run(name, results, arrays):
    return jax.device_get(jax.jit(lambda *arrays: native.call(name, results, *arrays))(*arrays))


def with_extremes(rng, arrays):
    arrays = [each.copy() for each in arrays]
    for place in rng.choice([place for place, each in enumerate(arrays) if each.size], rng.integers(1, 3)):
        flat = arrays[place].reshape(-1)
        hits = rng.integers(flat.size, size=rng.choice([1, 3, 1 + flat.size // 4]))
        flat[hits] = rng.choice(EXTREMES[flat.dtype.kind], len(hits))
    return arrays


@pytest.mark.parametrize("name", native.CALLS)
def test_any_values(calls, name):
    rng, accepted = np.random.default_rng(0), 0
    for results, arrays in calls[name]:
        function = jax.jit(lambda *arrays, results=results: native.call(name, results, *arrays))
        expected = jax.device_get(function(*arrays))
        for _ in range(300):
            try:
                jax.block_until_ready(function(*with_extremes(rng, arrays)))
                accepted += 1
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                assert "The cpu backend was called wrongly" in str(error)
        runs.assert_same_bytes(function(*arrays), expected)
    assert accepted > 100


@pytest.mark.parametrize("name", native.CALLS)
def test_any_shapes(calls, name):
    """One axis of one argument or result is longer, shorter or empty."""
    rng, refused = np.random.default_rng(0), 0
    for attempt in range(40):
        parts, structure = jax.tree.flatten(calls[name][attempt % len(calls[name])])
        old = parts[place := rng.integers(len(parts))]
        shape, axis = list(old.shape), rng.integers(old.ndim)
        shape[axis] = max(0, rng.choice([0, shape[axis] - 1, shape[axis] + 1]))
        parts[place] = np.resize(old, shape) if isinstance(old, np.ndarray) else native.shaped(*shape, dtype=old.dtype)
        try:
            run(name, *structure.unflatten(parts))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            assert "The cpu backend was called wrongly" in str(error)
            refused += 1
    assert refused > 15


@pytest.mark.parametrize("name", native.CALLS)
def test_a_wrong_type_or_rank_is_refused(calls, name):
    results, (first, *others) = calls[name][0]
    for wrong in (first.astype(np.int16), first[None]):
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"Wrong buffer (dtype|rank)"):
            run(name, results, [wrong, *others])


def test_a_failed_allocation_is_an_exception():
    """A histogram of 2**49 bytes, which is more than a process can address."""
    features, outputs, zeros = 2**20, 2**10, lambda *shape, dtype=np.int32: np.zeros(shape, dtype)
    rows = zeros(2, 8), zeros(0), zeros(0), zeros(0, 3), zeros(0, 2), zeros(0, 0, dtype=np.uint8)
    table = np.tile(np.int32([1, 2**16, 0, 0]), (features, 1)), zeros(features, 0), np.int32([2**16 - 1])
    plan = zeros(0, features, dtype=bool), np.int32([outputs, 0, 0]), zeros(4)
    reals = np.float32([[0] * 11 + [1] * 5])
    inputs = zeros(1, outputs, 2, 2), np.ones((1, 2), bool), reals, zeros(1, 8) + 2
    results = [native.shaped(1, *shape) for shape in ((1, 5), (2, 5), (1, 2**11), (), (2,))]
    with pytest.raises(jax.errors.JaxRuntimeError, match="The cpu backend ran out of memory"):
        run("grow", results, [*rows, *table, *plan, *inputs])
