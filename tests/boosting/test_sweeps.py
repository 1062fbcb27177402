"""Members of a sweep against the same runs alone; schedules; and steps inside a user's own loops."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import runs
from jax import lax

import hessboost_jax as hb

ROWS, ROUNDS = 600, 24
CONFIG = hb.Config(objective="multiclass", num_classes=3, max_leaves=12, max_depth=6)
SCHEDULE = {
    "reg_lambda": optax.linear_schedule(20.0, 0.0, 10),
    "colsample_bytree": optax.cosine_decay_schedule(1.0, 10, alpha=0.5),
    "min_child_samples": optax.piecewise_constant_schedule(40, {5: 0.25}),
}
# optax's schedules promote their count implicitly.
SCHEDULE = {name: jax.numpy_dtype_promotion("standard")(function) for name, function in SCHEDULE.items()}
HYPERS = hb.grid(runs.SAMPLED, learning_rate=[0.1, 1.0]).replace(
    max_leaves=np.array([5, 0]), max_depth=np.array([0, 3]), subsample=np.array([0.6, 0.9])
)
PATIENCE = np.array([ROUNDS, 2], np.int32)
(X, Y, COLUMNS), (X_VALID, Y_VALID, _) = runs.arrays("multiclass", ROWS), runs.arrays("multiclass", 300, 1)


def member(tree, *index):
    return jax.tree.map(lambda array: array[index], tree)


@functools.cache
def sets():
    bins = hb.fit_bins(X)
    return hb.dataset(bins, X, Y), hb.dataset(bins, X_VALID, Y_VALID)


def run(seed, weight, y, hyper, patience):
    data = sets()[0].replace(y=y, weight=weight)
    state = hb.init(jax.random.key(seed), CONFIG, data, ROUNDS)
    state, history = hb.train(
        state, data, hyper, ROUNDS, valid={"valid": sets()[1]}, patience=patience, schedule=SCHEDULE
    )
    return state, history, hb.predict(state.model, X_VALID)


@functools.cache
def outer():
    """Seeds, weights and labels: as given, a bootstrap with noisy labels, and a fold."""
    rng = np.random.default_rng(0)
    weights = np.stack([COLUMNS["weight"], rng.poisson(1, ROWS), np.arange(ROWS) % 3 > 0]).astype(np.float32)
    return np.arange(3, dtype=np.uint32), weights, np.stack([Y, np.where(rng.random(ROWS) < 0.2, 0, Y), Y])


sweep = jax.vmap(jax.vmap(run, (None, None, None, 0, 0)), (0, 0, 0, None, None))


@functools.cache
def swept():
    sets()
    return sweep(*outer(), HYPERS, PATIENCE)


def test_each_member_of_a_nested_sweep_has_the_bytes_of_its_run_alone():
    for i, j in np.ndindex(3, 2):
        runs.assert_same_bytes(member(swept(), i, j), run(*member(outer(), i), *member((HYPERS, PATIENCE), j)))


def test_members_keep_their_own_limits_and_stop_on_their_own():
    states, history, _ = swept()
    hb.check(states)
    trees = states.model.trees
    assert trees.num_leaves[:, 0].max() == 5 < trees.num_leaves[:, 1].max()
    assert trees.depth[:, 1].max() == 3 < trees.depth[:, 0].max()
    np.testing.assert_array_equal(states.stopped, [[False, True]] * 3)
    curves = np.asarray(history["valid"]["logloss"])
    np.testing.assert_array_equal(states.round[:, 1], np.nanargmin(curves[:, 1], 1) + 1)
    assert np.all(states.round[:, 0] == ROUNDS) and np.isnan(curves[:, 1, -1]).all()


def test_a_member_fails_alone():
    seeds, weights, labels = outer()
    labels = labels.copy()
    labels[2, 1] = 7
    hypers = jax.tree.map(np.copy, HYPERS)
    hypers.subsample[1] = 2
    expected, found = swept(), sweep(seeds, weights, labels, hypers, PATIENCE)
    np.testing.assert_array_equal(found[0].status != 0, [[False, True], [False, True], [True, True]])
    runs.assert_same_bytes(member(found, slice(2), 0), member(expected, slice(2), 0))
    with pytest.raises(ValueError, match=r"(?s)4 of 6 members.*member 0, 1.*out of range.*member 2, 0.*a label"):
        hb.check(found[0])


def calls(jaxpr, name):
    for equation in jaxpr.eqns:
        if equation.primitive.name == name:
            yield equation
        for value in equation.params.values():
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                yield from calls(inner, name)


def test_members_share_the_binned_rows_and_one_call_of_the_grower():
    data = sets()[0]
    state = jax.eval_shape(lambda: hb.init(jax.random.key(0), CONFIG, data, ROUNDS))
    jaxpr = jax.make_jaxpr(jax.vmap(hb.train_step, (None, None, 0)))(state, data, HYPERS)
    (call,) = calls(jaxpr.jaxpr, "members_call")
    assert call.invars[0].aval.shape == data.words.shape
    assert {len(result.aval.shape) and result.aval.shape[0] for result in call.outvars} == {2 * 3}


def test_a_donated_step_in_while_loop_scan_and_cond_equals_train_with_schedules():
    (seed, weight, y), hyper = member(outer(), 0), member(HYPERS, 0)
    data = sets()[0].replace(y=y, weight=weight)
    tables = {name: jax.vmap(function)(jnp.arange(ROUNDS)) for name, function in SCHEDULE.items()}

    @functools.partial(jax.jit, donate_argnums=0)
    def loop(state):
        def step(state):
            return hb.train_step(state, data, hyper.replace(**member(tables, state.round)))[0]

        def now_and_then(state, wanted):
            return lax.cond(wanted, step, lambda state: state, state), None

        def two_steps(state):
            return lax.scan(now_and_then, state, jnp.array([True, False, True]))[0]

        return lax.while_loop(lambda state: state.round < ROUNDS, two_steps, state)

    before = hb.init(jax.random.key(seed), CONFIG, data, ROUNDS)
    after, expected = loop(before), member(swept()[0], 0, 0)
    assert before.model.leaves.is_deleted()
    runs.assert_same_bytes((after.model, after.margin), (expected.model, expected.margin))


@pytest.mark.slow
def test_fitted_q_iteration_with_binning_inside_one_scan():
    """A corridor of six cells with a reward at the right end, whose values are powers of the discount."""
    cell, action = (part.ravel() for part in np.meshgrid(np.arange(6), [-1, 1]))
    following, x = np.clip(cell + action, 0, 5), np.stack([cell, action], 1).astype(np.float32)
    done = (cell == 5) & (action == 1)
    choices = np.stack([np.stack([following, np.full(12, way)], 1) for way in (-1, 1)], 1).astype(np.float32)
    config, hyper = hb.Config(max_leaves=12), hb.Hyper(learning_rate=1, reg_lambda=0, min_child_samples=1)

    def iterate(best_next, key):
        # The rows come in a new order each time, so the binning cannot be lifted out of the loop.
        order = jax.random.permutation(key, 12)
        rows, target = jnp.asarray(x)[order], jnp.where(done, 1, 0.9 * best_next)[order]
        data = hb.dataset(hb.fit_bins(rows, max_bins=8), rows, target)
        state = hb.train(hb.init(key, config, data, 2), data, hyper, 2)[0]
        return hb.predict(state.model, choices).max(1), (hb.predict(state.model, x), state.status)

    q, status = jax.jit(lambda keys: lax.scan(iterate, jnp.zeros(12), keys)[1])(jax.random.split(jax.random.key(0), 8))
    assert not status.any()
    np.testing.assert_allclose(q[-1], np.where(done, 1, 0.9 ** (6 - following)), atol=1e-5)


def test_a_grid_has_every_combination_with_the_last_field_fastest():
    params = [{"scale": np.full(2, value)} for value in (1.0, 2.0)]
    hypers = hb.grid(hb.Hyper(reg_alpha=3), max_depth=range(1, 4), loss_params=params)
    np.testing.assert_array_equal(hypers.max_depth, [1, 1, 2, 2, 3, 3])
    np.testing.assert_array_equal(hypers.loss_params["scale"], [[1, 1], [2, 2]] * 3)
    np.testing.assert_array_equal(hypers.reg_alpha, [3] * 6)
    assert {len(leaf) for leaf in jax.tree.leaves(hypers)} == {6}


@pytest.mark.parametrize(
    "values, error, message",
    [
        ({"growth": ["leafwise", "depthwise"]}, ValueError, "static setting of Config.*Loop over its values"),
        ({"learning_rat": [0.1]}, ValueError, "Did you mean 'learning_rate'"),
        ({"learning_rate": 0.1}, TypeError, "must be a list of the values to try"),
        ({"learning_rate": []}, ValueError, "no values to try"),
        ({"learning_rate": [0.1, [0.2, 0.3]]}, ValueError, "must be one number"),
        ({"subsample": [0.5, 2]}, ValueError, "subsample must be above 0 and at most 1"),
        ({"loss_params": [np.zeros(2), np.zeros(3)]}, ValueError, "one structure and shape.*Pad them"),
    ],
)
def test_bad_grids(values, error, message):
    with pytest.raises(error, match=message):
        hb.grid(hb.Hyper(), **values)


def test_static_settings_and_stacks_say_what_would_work():
    data = sets()[0]
    with pytest.raises(TypeError, match=r"max_leaves is static.*sweep a field of Hyper"):
        jax.vmap(lambda leaves: hb.Config(max_leaves=leaves))(np.array([4, 8]))
    with pytest.raises(TypeError, match="max_rounds is static"):
        jax.vmap(lambda rounds: hb.init(jax.random.key(0), CONFIG, data, rounds))(np.array([4, 8]))
    with pytest.raises(ValueError, match=r"put the call under jax\.vmap"):
        hb.train_step(member(swept()[0], 0, 0), data, HYPERS)
    with pytest.raises(ValueError, match=r"stack of models.*Use jax\.vmap"):
        hb.predict(swept()[0].model, X)
    with pytest.raises(ValueError, match="precision is a static setting of Config, so it cannot be scheduled"):
        hb.fit(X, Y, schedule={"precision": optax.constant_schedule(1)})
