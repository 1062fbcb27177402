"""grow and append, against train_step, update, and sums in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from runs import ROUNDS, ROWS, SAMPLED, assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb

step = jax.jit(hb.train_step)
X, Y, COLUMNS = runs.arrays("regression")
NAMES = [name for name in runs.RUNS if not name.endswith(("-dart", "-depthwise"))]
"""Every precision and objective but Huber's. Several of them grow depth-wise too."""


@pytest.fixture(scope="module")
def data():
    return runs.datasets("regression")[0]


@pytest.fixture(scope="module")
def state(data):
    return step(runs.start("regression", data), data, SAMPLED)[0]


@pytest.fixture(scope="module")
def tree(state, data):
    return hb.grow(state, data, SAMPLED)[0]


def in_halves(state, data, hyper, **gradients):
    return hb.append(state, data, hb.grow(state, data, hyper, **gradients)[0])


@pytest.mark.parametrize("name", runs.slow_but(NAMES, "regression", "categories"))
def test_grow_then_append_has_the_bytes_of_train_in_every_round(name):
    data, x = runs.datasets(name)[0], runs.arrays(name)[0]
    state = runs.start(name, data)
    for _ in range(ROUNDS):
        before, (tree, leaf) = state, hb.grow(state, data, runs.RUNS[name].hyper)
        state = hb.append(state, data, tree)
    # The buffer holds every round, and `test_step` shows that `train` has the bytes of `train_step`.
    assert_same_bytes(state, runs.trained(name)[0])
    assert_same_bytes(leaf, hb.leaf_index(tree, x))
    if not tree.averaged:
        assert_same_bytes(state.margin, np.asarray(before.margin) + np.asarray(hb.predict(tree, x, raw=True)))


@pytest.mark.slow
def test_huber_in_bins_of_two_bytes():
    run, data = runs.RUNS["huber-dart"], runs.datasets("huber-dart")[0]
    state = hb.init(jax.random.key(0), run.config.replace(boosting="gbdt"), data, 5)
    for _ in range(5):
        state, found = step(state, data, run.hyper)[0], in_halves(state, data, run.hyper)
        assert_same_bytes(found, state)
    assert state.round == 5


def test_with_gradients_the_pair_is_update(state, data):
    rng = np.random.default_rng(0)
    grad, hess = rng.normal(size=ROWS) - Y, rng.integers(-2, 3, ROWS)
    for each in (hess, -0.5):
        expected = hb.update(state, data, SAMPLED, grad, np.broadcast_to(each, ROWS))[0]
        assert_same_bytes(in_halves(state, data, SAMPLED, grad=grad, hess=each), expected)
        assert_same_bytes(hb.update(state, data, SAMPLED, grad, each)[0], expected)
        assert expected.round == 2


def test_the_tree_is_an_ordinary_model(tree, tmp_path):
    hb.save(tree, tmp_path / "tree")
    assert_same_bytes(hb.load(tmp_path / "tree"), tree)
    assert (tree.num_rounds, tree.starting_margin, tree.shrinkage) == (1, 0, np.float32(0.1))


@pytest.mark.parametrize("seed", range(4))
def test_any_leaves_and_scale_are_added_as_numpy_adds_them(state, data, tree, seed):
    rng = np.random.default_rng(seed)
    values, scale = rng.normal(size=tree.leaves.shape).astype(np.float32), np.float32(rng.normal())
    new = hb.append(state, data, hb.with_leaves(tree, values), scale=scale)
    leaf = np.asarray(hb.leaf_index(tree, X))[:, 0]
    assert_same_bytes(new.margin, np.asarray(state.margin) + (values * scale)[0, 0, leaf, 0])
    assert_same_bytes(new.margin, hb.predict(new.model, X, raw=True))
    assert new.model.shrinkage[1] == np.float32(0.1) * scale
    assert step(new, data, SAMPLED)[0].round == 3


def test_unused_leaves_may_hold_anything(state, data):
    tree = hb.grow(state, data, SAMPLED.replace(max_leaves=4))[0]
    values = np.array(tree.leaves)
    values[:, :, 4:] = np.nan
    assert_same_bytes(hb.append(state, data, hb.with_leaves(tree, values)), hb.append(state, data, tree))


@pytest.mark.parametrize("name", ["multiclass", runs.slow("vector-leaves")])
def test_a_scale_for_each_output(name):
    data, scale = runs.datasets(name)[0], np.float32([0.5, 0, -3])
    state = runs.start(name, data)
    tree = hb.grow(state, data, SAMPLED)[0]
    assert_same_bytes(hb.append(state, data, tree), step(state, data, SAMPLED)[0])
    added = np.asarray(hb.predict(tree, runs.arrays(name)[0], raw=True)) * scale
    assert_same_bytes(hb.append(state, data, tree, scale=scale).margin, np.asarray(state.margin) + added)


def test_the_slope_in_scale_at_zero(state, data, tree):
    slope = jax.grad(lambda scale: jnp.sum((hb.append(state, data, tree, scale=scale).margin - data.y) ** 2) / 2)(0.0)
    expected = np.dot(np.asarray(state.margin) - Y, hb.predict(tree, X))
    assert slope == pytest.approx(expected, rel=1e-4)  # A float32 sum of 2,001 terms.


def test_a_failed_grow_gives_no_round_and_append_the_status_of_the_step(state, data):
    edited = state.replace(model=hb.with_leaves(state.model, -state.model.leaves))
    for case, cause in [
        ((state, data.replace(y=np.full(ROWS, 3e38))), "not finite"),
        ((state, data.take(np.arange(ROWS)[::-1])), "other rows.*rebind"),
        ((edited, data), "edited or replaced.*rebind"),
        ((runs.trained("regression")[0], data), "buffer is full"),
    ]:
        tree, leaf = hb.grow(*case, SAMPLED)
        assert tree.num_rounds == 0 and not np.any(leaf) and not np.any(hb.predict(tree, X))
        assert_same_bytes(hb.append(*case, tree), step(*case, SAMPLED)[0])
        with pytest.raises(ValueError, match=cause):
            hb.check(hb.append(*case, tree))


def test_what_append_cannot_add_sets_the_status(state, data, tree):
    other = hb.dataset(hb.fit_bins(X + np.float32(0.01)), X, Y, **COLUMNS)
    edited = state.replace(model=hb.with_leaves(state.model, -state.model.leaves))
    for given, rows, added, cause in [
        (state, data, hb.grow(runs.start("regression", other), other, SAMPLED)[0], "grown on other bins"),
        (state, data, tree.replace(base=state.model.base), "not one round that starts from margin 0"),
        (state, data, tree.replace(num_rounds=np.int32(0)), "not one round"),
        (state, data, hb.with_leaves(tree, np.full(tree.leaves.shape, np.inf)), "not finite"),
        (state, data.take(np.arange(ROWS)[::-1]), tree, "other rows"),
        (edited, data, tree, "edited or replaced"),
        (runs.trained("regression")[0], data, tree, "buffer is full"),
    ]:
        failed = hb.append(given, rows, added)
        assert_same_bytes((failed.model, failed.margin), (given.model, given.margin))
        with pytest.raises(ValueError, match=cause):
            hb.check(failed)


def test_a_tree_with_other_levels_sets_the_status():
    data = runs.datasets("categories")[0]
    state = runs.start("categories", data)
    tree = hb.grow(state, data, runs.RUNS["categories"].hyper)[0]
    with pytest.raises(ValueError, match="grown on other bins"):
        hb.check(hb.append(state, data, tree.replace(levels=tree.levels.at[0, 0].add(-1))))


def test_a_traced_scale_fails_in_its_own_member_alone(state, data, tree):
    states = jax.vmap(lambda scale: hb.append(state, data, tree, scale=scale))(np.float32([1, np.nan]))
    assert_same_bytes(jax.tree.map(lambda x: np.asarray(x)[0], states), step(state, data, SAMPLED)[0])
    with pytest.raises(ValueError, match=r"1 of 2 members:\nmember 1.*scale"):
        hb.check(states)


@pytest.mark.slow
def test_a_forest_takes_no_scale():
    data = runs.datasets("entropy-forest")[0]
    state = runs.start("entropy-forest", data)
    append = functools.partial(hb.append, state, data, hb.grow(state, data, SAMPLED)[0])
    for call in (append, lambda scale: hb.check(jax.jit(append)(scale=scale))):
        with pytest.raises(ValueError, match="not 1 in a random forest"):
            call(scale=0.5)


@pytest.mark.slow
def test_a_sweep_of_scans():
    data, hypers = runs.datasets("categories")[0], hb.grid(runs.RUNS["categories"].hyper, learning_rate=[0.7, 0.1])

    def run(hyper):
        start = runs.start("categories", data)
        return jax.lax.scan(lambda state, _: (in_halves(state, data, hyper), None), start, length=ROUNDS)[0]

    assert_same_bytes(jax.tree.map(lambda x: x[1], jax.jit(jax.vmap(run))(hypers)), runs.trained("categories")[0])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "explicit"), [("multiclass", False), ("ranking", True)])
def test_sharded_rows(name, explicit):
    whole, hyper = runs.datasets(name)[0], runs.RUNS[name].hyper
    found = []
    for data in (whole, hb.shard(whole, mesh(4, explicit=explicit))):
        state = in_halves(runs.start(name, data), data, hyper)
        tree, leaf = hb.grow(state, data, hyper)
        state = hb.append(state, data, tree, scale=0.5)
        state = in_halves(state, data.replace(y=None), hyper, grad=np.asarray(state.margin) - 1, hess=2.0)
        found.append((tree, leaf, state.model, state.margin, state.status))
    assert_same_bytes(*found)
    assert state.round == 3


def test_wrong_arguments_are_named(state, data, tree):
    dart = state.replace(config=state.config.replace(boosting="dart"))
    coded = runs.trained("categories")[0].model
    for call, error, message in [
        (lambda: hb.grow(dart, data, SAMPLED), ValueError, "cannot go with boosting='dart'"),
        (lambda: hb.append(dart, data, tree), ValueError, "cannot go with boosting='dart'"),
        (lambda: hb.grow(state, data, SAMPLED, grad=Y), TypeError, "both grad and hess"),
        (lambda: hb.grow(state, data, SAMPLED, grad=1.0, hess=1.0), ValueError, "grad must have the shape"),
        (lambda: hb.update(state, data, SAMPLED, Y, np.ones(1)), ValueError, "hess must have.*or be one number"),
        (lambda: hb.grow(state, data.take([0, 1]), SAMPLED), ValueError, "call rebind"),
        (lambda: hb.append(state, data, (tree, None)), TypeError, "tree must be a hessboost_jax.Model"),
        (lambda: hb.append(state, data, jax.tree.map(lambda x: np.asarray(x)[None], tree)), ValueError, "jax.vmap"),
        (lambda: hb.append(state, data, coded), ValueError, "other bins"),
        (lambda: hb.append(state, data, tree.replace(leaves=np.zeros((1, 1, 16, 1)))), ValueError, "up to 16 leaves"),
        (lambda: hb.append(state, data, tree.replace(averaged=True)), ValueError, "random forest"),
        (lambda: hb.append(state, data, tree, scale=[1, 2]), ValueError, r"have shape \(1,\)"),
        (lambda: hb.append(state, data, tree, scale=np.inf), ValueError, "scale given to append is not finite"),
    ]:
        with pytest.raises(error, match=message):
            call()
