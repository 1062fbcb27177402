"""Models as values: `stack`, `combine` and `slice_rounds`."""

import dataclasses
import functools

import forests
import jax
import jax.numpy as jnp
import numpy as np
import paths
import pytest
import runs
from forests import assert_same, random_model
from jax.sharding import NamedSharding, PartitionSpec
from sharded_runs import mesh

import hessboost_jax as hb
from hessboost_jax._model.validate import validate
from hessboost_jax._objectives.links import OutputSpec

CLASSES = OutputSpec("multiclass", 3, False, "softmax")
KINDS = {"plain": {}, "classes": {"head": CLASSES}, "vector": {"head": CLASSES, "vector": True}}
WEIGHTS = [0.7, -1.3, 2.0]
TIMES = 1_700_000_000 + 30 * np.arange(40)
predict_each = jax.jit(jax.vmap(functools.partial(hb.predict, raw=True), (0, None)))


def rows(seed):
    """Each seed has other cut points, and other levels in column 6: from 20 to 60 of them."""
    x = runs.table(64, seed)[0]
    x[:, 6] = x[:, 6] % (20 + 20 * (seed % 3)) + 5 * (seed % 3)
    return x


X = np.concatenate([rows(seed) for seed in range(4)])


@functools.cache
def members(kind="plain", seed=0, averaged=(False,) * 3):
    """Three models with other bins, levels, rounds, spare rounds and tree sizes."""
    sizes = ({"size": 12}, {"rounds": 2, "spare": 0, "size": 5}, {"rounds": 3, "spare": 1, "size": 9})
    bins = (hb.fit_bins(rows(n), categorical=(5, 6)) for n in range(3))
    return [
        random_model(own, 3 * seed + n, averaged=averaged[n], **sizes[n], **KINDS[kind]) for n, own in enumerate(bins)
    ]


def margins(model, x=X):
    """By the walk in NumPy, as float64."""
    rounds, total = int(model.num_rounds), forests.walk(model, x, 0, int(model.num_rounds)).astype(float)
    base = np.asarray(model.starting_margin).reshape(model.head.shape(1))
    return base + (total - base) / rounds if model.averaged else total


def assert_sum(model, parts, weights, x=X, of=margins):
    expected = sum(weight * np.asarray(of(part, x), float) for weight, part in zip(weights, parts, strict=True))
    # A dozen float32 terms of size 1 to 10, each rounded by the product and by the sum.
    np.testing.assert_allclose(hb.predict(model, x, raw=True), expected, atol=1e-5)


def raw(model, x):
    return hb.predict(model, x, raw=True)


def member(stack, number):
    return jax.tree.map(lambda array: np.asarray(array)[number], stack)


@pytest.mark.parametrize(
    ("kind", "forest"),
    [pytest.param("plain", False, marks=pytest.mark.core), runs.slow("vector", True), runs.slow("classes", False)],
)
def test_a_vmapped_predict_of_a_stack_has_each_members_bits(kind, forest):
    for seed in range(3):
        models = members(kind, seed, (forest,) * 3)
        stack = hb.stack(models)
        assert_same(predict_each(stack, X), np.stack([raw(model, X) for model in models]))
        for number in range(3):
            validate(member(stack, number))
    assert len({model.levels.shape for model in models}) > 1
    assert_same(jax.jit(hb.stack)(models), stack)


@pytest.mark.parametrize("kind", [pytest.param("plain", marks=pytest.mark.core), runs.slow("classes"), "vector"])
def test_combine_is_the_weighted_sum_of_margins(kind):
    for seed in range(4):
        models, weights = members(kind, seed, (False, False, True)), np.random.default_rng(seed).normal(size=3)
        model = hb.combine(models, weights=weights)
        validate(model)
        assert (model.max_rounds, model.num_rounds, model.averaged) == (13, 10, False)
        assert_sum(model, models, weights)
    assert_sum(hb.combine(models), models, [1 / 3] * 3)
    np.testing.assert_allclose(model.shrinkage[:10], np.repeat(0.1 * weights / [1, 1, 3], [5, 2, 3]), rtol=1e-6)


def test_traced_combinations_have_the_same_bits_in_a_scan_and_a_vmap():
    models, weights = members(), np.float32([WEIGHTS, [1, 0, 0]])

    @jax.jit
    def combined(models, weights):
        return jax.lax.map(jax.vmap(lambda own: hb.combine(models, weights=list(own))), weights[None])

    found = member(combined(models, weights), 0)
    for number, own in enumerate(weights):
        validate(member(found, number))
        assert_same(raw(member(found, number), X), raw(hb.combine(models, weights=own), X))


def test_traced_models_of_one_run_need_no_more_room_for_levels():
    model = members()[0]
    shapes = jax.eval_shape(lambda model: hb.combine([model, hb.slice_rounds(model, 1, 3)]), model)
    assert shapes.levels.shape == model.levels.shape


def test_the_gradient_in_a_weight_is_that_models_margin_with_its_start():
    models, pull = members(), np.random.default_rng(0).normal(size=len(X)).astype(np.float32) + 1

    def score(weights, leaves):
        return (raw(hb.combine([hb.with_leaves(models[0], leaves), *models[1:]], weights=weights), X) * pull).sum()

    by_weight, by_leaf = jax.jit(jax.grad(score, (0, 1)))(np.float32(WEIGHTS), models[0].leaves)
    # Float32 sums over 256 rows.
    np.testing.assert_allclose(by_weight, [margins(model) @ pull for model in models], rtol=1e-4)
    np.testing.assert_allclose(by_leaf.sum((1, 2, 3)), [0.7 * pull.sum()] * 5 + [0, 0], rtol=1e-4)


@pytest.mark.parametrize("explicit", [runs.slow(False), True])
def test_a_stack_combines_as_its_members_do_even_if_it_is_divided_over_devices(explicit):
    stack, expected = hb.stack(members()), raw(hb.combine(members()), X)
    assert_same(raw(hb.combine(stack), X), expected)
    divided = jax.device_put(stack, NamedSharding(mesh(3, explicit=explicit), PartitionSpec("rows")))
    assert_same(raw(hb.combine(divided), X), expected)
    assert_same(raw(jax.device_get(jax.jit(hb.combine)(divided)), X), expected)


def test_a_combination_saves_exports_and_explains(tmp_path):
    pytest.importorskip("flatbuffers")
    models = members(averaged=(False, False, True))
    model = hb.combine(models, weights=WEIGHTS)
    hb.save(model, tmp_path / "model.hb")
    assert_same(hb.load(tmp_path / "model.hb"), model)
    blob = jax.export.export(jax.jit(lambda x: hb.predict(model, x)))(X).serialize()
    assert_same(jax.export.deserialize(blob).call(X), hb.predict(model, X))
    # Shapley values are linear in the model. The forest goes in as a sum, to share one program.
    parts = [*models[:2], models[2].replace(averaged=False, leaves=np.asarray(models[2].leaves) / np.float32(3))]
    parts = [member(hb.stack([part, model]), 0) for part in parts]
    expected = sum(weight * np.asarray(hb.shap_values(part, X)) for weight, part in zip(WEIGHTS, parts, strict=True))
    np.testing.assert_allclose(hb.shap_values(model, X), expected, atol=2e-5)  # Float32 sums in another order.


def through_peer(peer, model, x, folder):
    """The margins that LightGBM or XGBoost gives for the exported model."""
    import peers

    if peer == "lightgbm":
        hb.to_lightgbm(model, folder / "model.txt")
        return peers.lgb.Booster(model_file=folder / "model.txt").predict(x)
    hb.to_xgboost(model, folder / "model.json")
    return peers.xgb.Booster(model_file=folder / "model.json").predict(peers.matrix(x))


@pytest.mark.parametrize("peer", ["lightgbm", "xgboost"])
def test_a_combination_goes_to_the_peers(peer, tmp_path):
    models = [random_model(hb.fit_bins(rows(n)[:, :4]), n, averaged=n == 1, size=5 + n) for n in range(3)]
    expected = sum(weight * margins(model, X[:, :4]) for weight, model in zip(WEIGHTS, models, strict=True))
    found = through_peer(peer, hb.combine(models, weights=WEIGHTS), X[:, :4], tmp_path)
    np.testing.assert_allclose(found, expected, atol=1e-5)  # As in assert_sum.


@pytest.mark.parametrize("peer", ["lightgbm", "xgboost"])
def test_imported_forests_dart_and_boosted_trees_combine_and_go_back(peer, tmp_path):
    import peers

    x = peers.X[:256]
    if peer == "lightgbm":
        dart = peers.train_lightgbm(boosting="dart", drop_rate=0.5, skip_drop=0)
        boosters = dart, peers.train_lightgbm(boosting="rf", bagging_fraction=0.6, bagging_freq=1, max_bin=40)
        models, theirs = [hb.from_lightgbm(booster) for booster in boosters], x
    else:
        boosters = peers.plain_xgboost(), peers.train_xgboost(max_depth=2, max_bin=9)
        models, theirs = [hb.from_xgboost(booster) for booster in boosters], peers.matrix(x)
    model = hb.combine(models, weights=[0.3, 0.8])
    expected = 0.3 * boosters[0].predict(theirs) + 0.8 * boosters[1].predict(theirs)
    np.testing.assert_allclose(hb.predict(model, x), expected, atol=peers.TOLERANCE)
    np.testing.assert_allclose(through_peer(peer, model, x, tmp_path), expected, atol=peers.TOLERANCE)
    assert model.schema.takes_float32


@pytest.mark.slow
def test_trained_dart_and_boosted_models_combine():
    models = [runs.fitted(name, num_rounds=8)[0] for name in ("huber-dart", "regression", "l1-goss")]
    assert_sum(hb.combine(models, weights=WEIGHTS), models, WEIGHTS)
    assert_same(predict_each(hb.stack(models), X), np.stack([raw(model, X) for model in models]))


def wide_rows(seed, numeric, coded):
    rng = np.random.default_rng(seed)
    return np.stack([rng.choice(column, 64) for column in (numeric, coded, np.arange(9.0))], 1)


def wide_models():
    """Two with other tables, and one with none."""
    far = 1_700_000_000 + 256 * np.arange(-9, 9)
    tables = [wide_rows(0, TIMES, TIMES), wide_rows(1, TIMES + 7, TIMES + 300), wide_rows(2, far, np.arange(20))]
    return [random_model(hb.fit_bins(x, categorical=[1]), n) for n, x in enumerate(tables)], np.concatenate(tables)


def named_models():
    pd = pytest.importorskip("pandas")
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame({"a": rng.normal(size=64), "shop": pd.Categorical(rng.choice(list(shops), 64)), "c": 1.0 * n})
        for n, shops in enumerate(("bcd", "abxy", "dyz"))
    ]
    everything = pd.concat(frames).astype({"shop": "category"})
    return [random_model(hb.fit_bins(frame), n) for n, frame in enumerate(frames)], everything


@pytest.mark.filterwarnings("ignore:.*training never saw")
@pytest.mark.parametrize("make", [wide_models, named_models])
def test_other_wide_columns_and_named_levels_are_united_on_the_host(make):
    models, x = make()
    assert len({model.schema for model in models}) == 3
    stack = hb.stack(models)
    assert_same(predict_each(stack, hb.encode(stack, x)), np.stack([raw(model, x) for model in models]))
    model = hb.combine(models, weights=WEIGHTS)
    validate(model)
    assert_sum(model, models, WEIGHTS, x, raw)
    assert jax.eval_shape(lambda weights: hb.combine(models, weights=weights), np.ones(3)).schema == model.schema
    for call in (hb.stack, hb.combine):
        with pytest.raises(TypeError, match=f"only the host can unite. Call {call.__name__} outside jit"):
            jax.eval_shape(call, models)


def with_schema(model, **changes):
    return model.replace(schema=dataclasses.replace(model.schema, **changes))


def with_head(model, **changes):
    return model.replace(head=dataclasses.replace(model.head, **changes))


@pytest.mark.parametrize("call", [hb.stack, hb.combine])
def test_an_error_names_what_differs(call):
    model = with_schema(members("classes")[0], names=tuple("abcdefg"))
    others = {
        "number of features: 7 in": with_schema(model, num_features=8),
        r"categorical features: \[5, 6\] in": with_schema(model, categorical=(4, 6)),
        "name of column 1: 'b' in": with_schema(model, names=tuple("acbdefg")),
        "columns of times": with_schema(model, times={0: "datetime"}),
        "missing value: None in": with_schema(model, missing=0),
        "import rules": with_schema(model, rules="xgboost"),
        "shape of a row's margins": members()[0],
        "link: 'softmax' in": with_head(model, link="exp"),
        "slope": with_head(model, slope=2.0),
        "link function": with_head(model, function=jnp.exp),
        "kind of leaf": members("vector")[0],
    }
    for cause, other in others.items():
        with pytest.raises(ValueError, match=rf"Cannot {call.__name__} .*{cause}.*models\[2\]"):
            call([model, model, other])
    for models, error, cause in (
        ([], ValueError, "at least one"),
        ({"a": model}, TypeError, "list or a tuple"),
        ([model, 1], TypeError, r"models\[1\] must be a hessboost_jax.Model"),
        ([model, hb.stack([model])], ValueError, r"models\[1\] is a stack"),
    ):
        with pytest.raises(error, match=cause):
            call(models)


def test_other_refusals():
    with pytest.raises(ValueError, match=r"kind of ensemble.*combine\(\[forest\]\)"):
        hb.stack(members(averaged=(False, False, True)))
    with pytest.raises(ValueError, match="a stack with one leading axis"):
        hb.combine(members()[0])
    for weights, cause in (([1, 2], r"shape \(3,\)"), (1.0, r"shape \(3,\)"), ([1, np.nan, 1], "finite")):
        with pytest.raises(ValueError, match=cause):
            hb.combine(members(), weights=weights)
    blurred = random_model(hb.fit_bins(wide_rows(0, TIMES, [2**24, 5]).astype(np.float32), categorical=[1]))
    precise = random_model(hb.fit_bins(wide_rows(0, TIMES, [2**24, 2**24 + 1]), categorical=[1]))
    with pytest.raises(ValueError, match=r"Column 1 is wide in models\[1\].*models\[0\] reads them all as one"):
        hb.combine([blurred, precise])


def test_models_of_other_losses_with_one_link_go_together_under_neither_name():
    model = members()[0]
    assert hb.stack([model, model]).head.objective == "regression"
    mixed = hb.stack([with_head(model, objective="quantile", quantiles=(level,)) for level in (0.1, 0.9)])
    assert (mixed.head.objective, mixed.head.quantiles) == ("custom", ())


@pytest.mark.parametrize(
    ("kind", "forest"),
    [pytest.param("plain", False, marks=pytest.mark.core), ("vector", True), runs.slow("classes", False)],
)
def test_every_slice_predicts_as_its_range_of_rounds(kind, forest):
    model = members(kind, 0, (forest,) * 3)[0]
    ends = np.array([(start, stop) for stop in range(6) for start in range(stop + 1)], np.int32)
    beyond = np.int32([(-2, 3), (2, 99), (4, 1)])
    traced = jax.jit(jax.vmap(hb.slice_rounds, (None, 0, 0)))(model, *np.concatenate([ends, beyond]).T)
    for number, (start, stop) in enumerate([*ends, (0, 3), (2, 5), (4, 4)]):
        parts = hb.slice_rounds(model, start, stop), member(traced, number)
        assert [part.max_rounds for part in parts] == [stop - start, 7]
        for part in parts:
            validate(part)
            assert_same(raw(part, X), hb.predict(model, X, raw=True, rounds=(start, stop)))


def test_a_slice_of_a_traced_model_is_differentiable_and_stops_at_the_rounds_in_use():
    model = members()[0]
    part = jax.jit(lambda model: hb.slice_rounds(model, 3, 7))(model)
    assert (part.max_rounds, part.num_rounds) == (4, 2)
    slope = jax.jit(jax.grad(lambda leaves: hb.slice_rounds(hb.with_leaves(model, leaves), 1, 3).leaves.sum()))
    np.testing.assert_array_equal(slope(model.leaves)[:, 0, 0, 0], [0, 1, 1, 0, 0, 0, 0])


def test_a_slice_keeps_wide_columns_and_refuses_bad_ends():
    model = hb.load(paths.FIXTURES / "model-v1.hb")
    assert_same(hb.slice_rounds(model, 0, model.num_rounds), hb.trim(model))
    model = members()[0]
    for ends, error, cause in (
        ((0, 6), ValueError, "stop must be from 0 to 5"),
        ((-1, 2), ValueError, "start must be from 0 to 5"),
        ((3, 2), ValueError, "start must not be after stop"),
        ((0, 2.0), TypeError, "stop must be an integer"),
    ):
        with pytest.raises(error, match=cause):
            hb.slice_rounds(model, *ends)
    with pytest.raises(TypeError, match="start must be an integer scalar"):
        jax.eval_shape(hb.slice_rounds, model, 1.0, 2)
