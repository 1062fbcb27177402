"""init, train_step, update and check, and their agreement with train and fit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from runs import ROUNDS, ROWS, SAMPLED, SPINE, assert_same_bytes

import hessboost_jax as hb

step = jax.jit(hb.train_step)


@pytest.fixture(scope="module")
def data():
    return runs.datasets("regression")[0]


@pytest.fixture(scope="module")
def state(data):
    return hb.train_step(runs.start("regression", data), data, SAMPLED)[0]


@pytest.mark.parametrize("name", SPINE)
def test_every_way_to_train_gives_the_same_bytes(name, tmp_path):
    data, (expected, history) = runs.datasets(name)[0], runs.trained(name)
    state = runs.start(name, data)
    # Outside jit a step is traced anew, and that way is the same for every objective.
    ways = (hb.train_step if name == "regression" else step), step
    for number in range(ROUNDS):
        # One run serves both, as a wrong bit in any round reaches the end. Spells of 3 meet both rounds of a bag.
        state, info = ways[number // 3 % 2](state, data, SAMPLED)
        assert jax.device_get((info.round, info.status)) == (number, 0)
    assert_same_bytes(state, expected)
    assert_same_bytes(runs.fitted(name), (expected.model, history))
    hb.save(expected.model, tmp_path / "model")
    assert_same_bytes(hb.load(tmp_path / "model"), expected.model)
    assert_same_bytes(hb.predict(hb.load(tmp_path / "model"), runs.arrays(name)[0], raw=True), expected.margin)


def test_a_new_hyper_compiles_nothing(state, data, compiles):
    first = hb.train_step(state, data, SAMPLED)[0]
    compiles.clear()
    other = hb.Hyper(learning_rate=1, reg_lambda=np.float64(3), min_child_samples=np.int64(50), max_depth=2.0)
    second = hb.train_step(state, data, other)[0]
    assert compiles == []
    assert runs.digest(first.margin) != runs.digest(second.margin)
    jax.jit(lambda x: x + 1)(1)
    assert compiles


def test_update_on_the_objectives_gradients_is_train_step(state, data):
    found, info = hb.update(state, data, SAMPLED, state.margin - data.y, -np.ones(ROWS))
    assert_same_bytes((found, info), hb.train_step(state, data, SAMPLED))
    assert np.log2(info.grad_grain[0]) % 1 == 0
    assert info.num_leaves.tolist() == [15]


def test_leaves_are_newton_steps_of_unrounded_gradients(state, data):
    rng, hyper = np.random.default_rng(0), hb.Hyper(learning_rate=0.3, reg_lambda=2, reg_alpha=1, max_delta_step=0.2)
    grad, hess = (rng.normal(size=ROWS) + data.y / 10).astype(np.float32), rng.uniform(size=ROWS).astype(np.float32)
    model = hb.update(state, data, hyper, grad, hess)[0].model
    leaf = np.asarray(hb.leaf_index(model, runs.arrays("regression")[0]))[:, 1]
    total, curvature = (np.bincount(leaf, np.float64(data.weight) * x) for x in (grad, hess))
    expected = 0.3 * np.clip(-np.sign(total) * np.maximum(np.abs(total) - 1, 0) / (curvature + 2), -0.2, 0.2)
    np.testing.assert_allclose(hb.leaves(model)[1, 0, :, 0], expected, rtol=1e-5)  # A few float32 roundings.
    np.testing.assert_array_equal(model.trees.leaf_rows[1, 0], np.bincount(leaf[np.asarray(data.weight) > 0]))


def unchecked(tree, **changes):
    """A copy with values that only a trace could have let in."""
    result = jax.tree.map(lambda leaf: leaf, tree)
    vars(result).update(changes)
    return result


FAULTS = {
    "was not finite": lambda data: (data.replace(y=jnp.full(ROWS, 3e38)), SAMPLED),
    "other rows": lambda data: (hb.dataset(data.bins, runs.table(ROWS, 5)[0], data.y, weight=data.weight), SAMPLED),
    "label or an offset": lambda data: (unchecked(data, y=data.y.at[:9].set(jnp.nan)), SAMPLED),
    "weight is negative": lambda data: (unchecked(data, weight=data.weight.at[3].set(-1)), SAMPLED),
    "every weight is zero": lambda data: (unchecked(data, weight=data.weight * 0), SAMPLED),
    "out of range": lambda data: (data, unchecked(SAMPLED, subsample=float("nan"))),
    "conflicts with the Config": lambda data: (data, unchecked(SAMPLED, max_leaves=16)),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_wrong_value_under_jit_sets_a_lasting_status_and_leaves_the_model_whole(state, data, cause):
    failed, info = step(state, *FAULTS[cause](data))
    assert info.status == failed.status != 0
    failed = step(failed, data, SAMPLED)[0]
    assert_same_bytes((failed.model, failed.margin), (state.model, state.margin))
    with pytest.raises(ValueError, match=f"after 1 rounds.*{cause}"):
        hb.check(failed)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_gradient_that_is_not_finite(state, data, value):
    ones = np.ones(ROWS)
    odd = np.where(np.arange(ROWS) == np.argmax(data.weight), value, 1)
    for pair in ((odd, ones), (ones, odd)):
        failed = hb.update(state, data, hb.Hyper(), *pair)[0]
        assert_same_bytes(failed.model, state.model)
        with pytest.raises(ValueError, match="not finite"):
            hb.check(failed)


def test_a_full_buffer(data):
    full = runs.trained("regression")[0]
    failed = step(full, data, SAMPLED)[0]
    assert_same_bytes((failed.model, failed.margin), (full.model, full.margin))
    with pytest.raises(ValueError, match="buffer is full"):
        hb.check(failed)
    with pytest.raises(ValueError, match="room for 0 more"):
        hb.train(full, data, SAMPLED, 1)


@pytest.mark.core
@pytest.mark.parametrize("through", ["learning_rate", "y", "weight", "grad"])
def test_differentiating_through_training_is_an_error(data, through):
    def margin(scale):
        state = runs.start("regression", data)
        if through == "grad":
            return hb.update(state, data, SAMPLED, scale * data.y, jnp.ones(ROWS))[0].margin.sum()
        if through == "learning_rate":
            return hb.train(state, data, hb.Hyper(learning_rate=scale), 2)[0].margin.sum()
        return hb.train_step(state, data.replace(**{through: scale * getattr(data, through)}), SAMPLED)[0].margin.sum()

    with pytest.raises(TypeError, match="stop_gradient"):
        jax.eval_shape(jax.grad(margin), 0.5)
    assert jax.eval_shape(jax.grad(lambda x: x * margin(jax.lax.stop_gradient(x))), 0.5).shape == ()


def test_x64_changes_nothing(state, data):
    expected = hb.train_step(state, data, SAMPLED)
    jax.config.update("jax_enable_x64", True)
    try:
        again = runs.datasets("regression")[0]
        found = hb.train_step(hb.train_step(runs.start("regression", again), again, SAMPLED)[0], again, SAMPLED)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert_same_bytes(found, expected)


def test_wrong_arguments_are_named(state, data):
    key, x = jax.random.key(0), runs.table(10, 0)[0]
    for call, error, message in [
        (lambda: hb.init(0, hb.Config(), data, 5), TypeError, "jax.random.key"),
        (lambda: hb.init(key, hb.Config(), data, 0), ValueError, "max_rounds"),
        (lambda: hb.init(key, hb.Config(objective="binary"), data, 5), ValueError, "0 or 1.*row 0"),
        (lambda: hb.init(key, hb.Config(objective="multiclass"), data, 5), ValueError, "num_classes"),
        (lambda: hb.init(key, hb.Config(), data, 5, margin=data.y), ValueError, "model, which is None"),
        (lambda: hb.train_step(state, hb.dataset(data.bins, x, x[:, 4] > 0), SAMPLED), ValueError, r"\(10, 7\)"),
        (lambda: hb.train_step(state, data.replace(y=np.ones((ROWS, 2))), SAMPLED), ValueError, "labels need margins"),
        (lambda: hb.train_step(state, data, hb.Config()), TypeError, "hyper must be"),
        (lambda: hb.train_step(state, data, hb.Hyper(max_leaves=99)), ValueError, "can only lower"),
        (lambda: hb.update(state, data, SAMPLED, np.ones((ROWS, 1)), np.ones(ROWS)), ValueError, "grad must have"),
        (lambda: hb.predict(state.model, x[:, :6]), ValueError, "7 features"),
        (lambda: jax.jit(hb.check)(state), TypeError, "outside jit"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_update_needs_no_labels(data):
    x, y, columns = runs.arrays("regression")
    bare, config = hb.dataset(data.bins, x, **columns), runs.RUNS["regression"].config
    assert_same_bytes(data.replace(y=None), bare)
    state = runs.start("regression", bare)
    assert not np.any(state.margin)
    found = hb.update(state, bare, SAMPLED, -y, 1.0)
    assert_same_bytes(found, step(state, data, SAMPLED))
    assert found[0].round == 1
    for call in (
        lambda: hb.train_step(state, bare, SAMPLED),
        lambda: hb.train(state, data, SAMPLED, 1, valid={"valid": bare}),
        lambda: hb.fit(x, None),
        lambda: hb.fit(x, y, valid=(x, None)),
        lambda: hb.cross_validate(x, None, config, SAMPLED, split="stratified"),
        lambda: hb.refit(state.model, x, None, config, SAMPLED),
        lambda: hb.init(jax.random.key(0), hb.Config(objective=hb.Objective(max, start=max)), bare, 1),
    ):
        with pytest.raises(TypeError, match="needs labels"):
            call()


def test_without_labels_the_config_gives_the_outputs(data):
    def margin(config):
        return hb.init(jax.random.key(0), config, data.replace(y=None), 1).margin

    assert jax.eval_shape(margin, hb.Config(objective="multiclass", num_classes=4)).shape == (ROWS, 4)
    assert np.all(margin(hb.Config(objective=hb.Objective(max, outputs=2, start=(1, 2)))) == np.float32([[1, 2]]))


def test_check_takes_the_statuses_that_a_scan_returns(state, data):
    good, bad = step(state, data, SAMPLED)[1], step(state, *FAULTS["was not finite"](data))[1]
    hb.check(good)
    hb.check(np.zeros((2, 3), np.int32))
    for given, message in [
        (bad, "stopped: a gradient"),
        (jax.tree.map(lambda *arrays: np.stack(arrays), good, bad, bad), r"2 of 3 statuses:\nfirst at \[1\]: a grad"),
        (jnp.array([[0, 2, 2], [1, 1, 1]]), r"5 of 6.*\nfirst at \[0, 1\]: the tree buffer.*\nfirst at \[1, 0\]: a gr"),
    ]:
        with pytest.raises(ValueError, match=message):
            hb.check(given)
    for given in (state.margin, state.model, (state, good)):
        with pytest.raises(TypeError, match="integer array of statuses"):
            hb.check(given)
