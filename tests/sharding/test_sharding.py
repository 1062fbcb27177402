"""Training on a mesh gives the bytes of one device. `test_sharding_slow.py` has every run on every mesh."""

import functools
import math
import re

import cards
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import sharded_runs
from jax.sharding import NamedSharding, PartitionSpec
from runs import ROWS, assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb
from hessboost_jax._boosting import data_parallel
from hessboost_jax._numerics import sums
from hessboost_jax._objectives.metrics import resolve_metrics
from hessboost_jax._objectives.resolve import resolve_objective
from hessboost_jax._settings.hyper import on_device
from hessboost_jax._sharding.meshes import EVERYWHERE, on_each_device
from hessboost_jax._sharding.sharded import into_slots


def test_multiclass_with_sampling_and_early_stopping_on_eight_devices():
    assert sharded_runs.check("multiclass", mesh(8)).stopped


@pytest.mark.slow
def test_a_sweep_of_binary_folds_over_one_axis_with_rows_over_another():
    devices = mesh(2, 3, explicit=True)
    data, weight = hb.shard(runs.datasets("binary")[0], devices, axis="rows"), runs.arrays("binary")[2]["weight"]
    weights, rates = np.float32([weight, weight * (np.arange(ROWS) % 5 > 0)]), [0.1, 0.6]

    def member(hyper, weight):
        fold = data.replace(weight=weight)
        return hb.train(runs.start("binary", fold), fold, hyper, 4)[0]

    members = (hb.grid(runs.SAMPLED, learning_rate=rates), weights)
    states = jax.vmap(member)(*jax.device_put(members, NamedSharding(devices, PartitionSpec("members"))))
    assert states.sums.sharding.spec == PartitionSpec("members", None, "rows")
    for number, rate in enumerate(rates):
        fold, valid = runs.datasets("binary")
        fold = fold.replace(weight=weights[number])
        # The program of `runs.train`, whose first rounds do not depend on the later ones.
        hyper = runs.SAMPLED.replace(learning_rate=rate)
        expected = hb.train(runs.start("binary", fold), fold, hyper, runs.ROUNDS, valid={"valid": valid})[0]
        assert_same_bytes(np.asarray(states.model.leaves)[number, :4], expected.model.leaves[:4])
    with pytest.raises(ValueError, match="'members'"):
        jax.vmap(lambda weight: hb.shard(runs.datasets("binary")[0], devices).replace(weight=weight))(
            jax.device_put(weights, NamedSharding(devices, PartitionSpec("members")))
        )


def collectives(text):
    """The kind and the operands' shapes of each, in a compiled program."""
    return re.findall(r"= (\S+|\(.*?\)) (all-\w+|collective-\w+|reduce-scatter)[-\w]*\(", text)


def test_steps_with_goss_and_quantile_leaves_exchange_only_sums():
    """The run starts from a state of unsharded data. Queries, which this objective ignores, shuffle the slots."""
    name, rounds = "l1-goss", 8
    plain, hyper = runs.datasets(name)[0], runs.RUNS[name].hyper
    data = hb.shard(plain.replace(group=np.arange(ROWS) % 77), mesh(4))
    state = data_parallel.placed(runs.start(name, plain), data)
    state = jax.tree.map(
        lambda x: x if np.ndim(x) and len(x.devices()) > 1 else np.asarray(x), jax.tree.map(jnp.asarray, state)
    )
    step = jax.jit(hb.train_step).lower(state, data, hyper).compile()
    for _ in range(rounds):
        state = step(state, data, hyper)[0]
    model = runs.fit(name, num_rounds=rounds)[0]
    assert_same_bytes((hb.trim(state.model), state.margin), (model, hb.predict(model, runs.arrays(name)[0], raw=True)))
    assert_same_bytes(data_parallel.unplaced(state).sums[0], state.margin)
    found, slots = collectives(step.as_text()), data.placement.size
    assert {kind for _, kind in found} == {"all-reduce"}
    sizes = {
        int(size)
        for shapes, _ in found
        for shape in re.findall(r"\[(.*?)\]", shapes)
        for size in shape.split(",")
        if size
    }
    assert 256 in sizes and not sizes & {slots, 4 * slots, ROWS}


@functools.cache
def lowered_for_cuda(rows):
    x, y, columns = runs.arrays("ranking", rows)
    data = hb.shard(hb.dataset(hb.fit_bins(x), x, y, **columns), mesh(4))
    state = jax.eval_shape(functools.partial(runs.start, "ranking"), data)
    return jax.jit(hb.train_step).trace(state, data, hb.Hyper()).lower(lowering_platforms=("cuda",)).as_text()


@cards.needs_kernels
def test_the_step_lowers_for_cuda_and_exchanges_the_same_integers_for_any_number_of_rows():
    def exchanged(text):
        assert not re.search(r"all_gather|all_to_all|collective_permute|reduce_scatter", text)
        return re.findall(r'stablehlo\.all_reduce".*?\}\) : \((.*?)\)', text, re.DOTALL)

    text = lowered_for_cuda(ROWS)
    assert "histogram" in cards.kernels(text)
    assert exchanged(text) == exchanged(lowered_for_cuda(700))
    assert {shape[-4:] for shape in exchanged(text)} == {"i32>"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["binary", "multiclass", "ranking", "l1-goss"])
def test_a_mesh_of_one_gpu(name):
    assert jax.devices()[0].platform == "gpu"
    sharded_runs.check(name, jax.make_mesh((1,), ("rows",)))


def on_mesh(function, data, devices, margin):
    """`function(data, margin)` on each shard, and on one device."""
    spread_data = hb.shard(data, devices)
    specs = spread_data.slots.specs(), spread_data.placement.spec()
    mapped = jax.jit(functools.partial(on_each_device, function, devices, specs, EVERYWHERE))
    return mapped(spread_data.slots, into_slots(spread_data, margin)), jax.jit(function)(data, margin)


def awkward_rows(rows=41):
    """Tied margins, and weights of many sizes. The first devices have only rows of weight 0, which hold NaN."""
    rng, x = np.random.default_rng(0), np.zeros((rows, 1), np.float32)
    weight = np.where(np.arange(rows) < 13, 0, 2.0 ** rng.uniform(-12, 0, rows))
    y, margin = (
        np.where(weight > 0, each, np.nan) for each in (rng.integers(0, 2, rows), rng.normal(size=rows).round(1))
    )
    return hb.dataset(hb.fit_bins(x), x, y, weight=weight, offset=margin), np.float32(margin)


def by_position(prediction, y, weight):
    """A metric that needs all rows, in order."""
    return (prediction * 64).astype(jnp.int32) @ jnp.arange(len(y)) + (weight > 0).sum()


@pytest.mark.parametrize(("metrics", "group"), [(["auc", "rmse"], None), (["ndcg@3", by_position], np.arange(41) % 6)])
def test_metrics_are_global_even_if_a_device_has_no_rows(metrics, group):
    config, hyper = hb.Config(objective="binary"), on_device(hb.Hyper())[0]

    def scores(data, margin):
        return [
            each.score(margin, data, hyper)
            for each in resolve_metrics(metrics, resolve_objective(config, data), config, data)
        ]

    data, margin = awkward_rows()
    found, expected = on_mesh(scores, data.replace(group=group), mesh(8), margin)
    assert np.isfinite(expected).all()
    assert_same_bytes(found, expected)


def test_starts_are_global():
    configs = [hb.Config(objective=name) for name in ("poisson", "regression_l1")]
    data, margin = awkward_rows()
    assert_same_bytes(
        *on_mesh(lambda data, _: [resolve_objective(each, data).start(data) for each in configs], data, mesh(8), margin)
    )


def test_digits_carry_between_devices():
    digits = np.random.default_rng(0).integers(-(2**16) + 1, 2**16, (3, 8 * 50), np.int32)
    total = jax.jit(
        functools.partial(
            on_each_device,
            lambda x: sums.digit_total(list(x), ("rows",)),
            mesh(8),
            (PartitionSpec(None, "rows"),),
            EVERYWHERE,
        )
    )(digits)
    assert all(0 <= digit < 2**16 for digit in total[1:])
    assert sum(int(digit) << 16 * (3 - k) for k, digit in enumerate(total)) == sum(
        int(row.sum()) << 16 * (2 - k) for k, row in enumerate(digits)
    )


@pytest.mark.parametrize("group", [None, np.arange(ROWS) * 7 % 90], ids=["rows", "queries"])
def test_columns_read_and_change_in_the_callers_order(group):
    plain = runs.datasets("regression")[0].replace(group=group, weight=None)
    data, y = hb.shard(plain, mesh(4)), np.arange(ROWS, dtype=np.float32)
    assert (data.num_rows, data.weight, data.offset) == (ROWS, None, None)
    assert data.placement.size <= math.ceil(ROWS / 4) + (0 if group is None else 23)
    assert_same_bytes((data.y, data.words), (plain.y, plain.words))
    for changed in (data.replace(y=y, weight=y), jax.jit(lambda data, y: data.replace(y=y, weight=y))(data, y)):
        assert_same_bytes((changed.y, changed.weight), (y, y))
        assert changed.replace(weight=None).weight is None
    regrouped = data.replace(group=np.arange(ROWS) // 30, y=y)
    assert_same_bytes((regrouped.y, hb.shard(regrouped, mesh(3)).y), (y, y))
    ids, weights = (np.asarray(x).reshape(4, -1) for x in (regrouped.slots.query_ids, regrouped.slots.weight))
    assert sum(len(set(own[weight > 0])) for own, weight in zip(ids, weights, strict=True)) == math.ceil(ROWS / 30)


def test_bad_input():
    plain, valid = runs.datasets("regression")
    data, state = hb.shard(plain, mesh(4)), runs.start("regression", plain)
    bad_label = np.where(np.arange(ROWS) == 1500, 2, 1)
    ranked = hb.shard(plain.replace(y=bad_label, group=np.arange(ROWS) % 50, weight=None), mesh(4))
    for call, message in [
        (lambda: hb.shard(plain, jax.devices()), "mesh must be a jax.sharding.Mesh"),
        (lambda: hb.shard(plain, mesh(4), axis="data"), "axis must name"),
        (lambda: hb.shard(plain, mesh(4), row_ids=np.arange(ROWS)[::-1]), "rising"),
        (lambda: hb.shard(plain, mesh(4), row_ids=np.arange(ROWS) + 1), "each number from 0 to 2000 once"),
        (lambda: jax.jit(lambda data: hb.shard(data, mesh(4)))(plain), "outside jit"),
        (lambda: data.replace(y=np.ones(ROWS + 3)), "each of the 2001 rows"),
        (lambda: data.replace(wieght=None), "Did you mean 'weight'"),
        (lambda: hb.init(jax.random.key(0), hb.Config(objective="binary"), ranked, 1), "row 1500 is 2"),
        (lambda: hb.update(state, data, runs.SAMPLED, np.ones(ROWS + 3), np.ones(ROWS + 3)), r"\(2001,\)"),
        (lambda: hb.train(state, plain, runs.SAMPLED, 1, valid={"v": data}), "the training set is not"),
        (lambda: hb.train(state, data, runs.SAMPLED, 1, valid={"v": hb.shard(valid, mesh(2))}), "another mesh"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
