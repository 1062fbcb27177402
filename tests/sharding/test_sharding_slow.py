"""Every run on many meshes, and in two processes."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import paths
import pytest
import runs
import sharded_runs
import worker
from runs import ROWS, assert_same_bytes
from sharded_runs import mesh

import hessboost_jax as hb

pytestmark = pytest.mark.slow
MAIN = ["binary", "multiclass", "ranking"]


@pytest.mark.parametrize("devices", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("name", MAIN)
def test_any_number_of_devices(name, devices):
    assert sharded_runs.check(name, mesh(devices, explicit=devices in (2, 3))).stopped


@pytest.mark.parametrize("name", [name for name in runs.RUNS if name not in MAIN])
def test_every_other_run(name):
    sharded_runs.check(name, mesh(2, 2))


@pytest.mark.parametrize("name", MAIN)
def test_two_processes(name):
    model, curve = sharded_runs.expected(name)
    expected = model, curve, runs.datasets(name)[0].fingerprint, hb.predict(model, runs.arrays(name)[0], raw=True)
    assert worker.run_pair(f"train {name}")[f"train {name}"] == [worker.digest(expected)] * 2


def test_two_processes_by_hand():
    data, (x, y, columns), hyper = runs.datasets("regression")[0], runs.arrays("regression"), runs.SAMPLED
    data = data.replace(weight=columns["weight"] ** 2, y=-y)
    model = hb.trim(hb.train_step(runs.start("regression", data), data, hyper)[0].model)
    state = runs.start("regression", data, model=model, margin=hb.predict(model, x, raw=True))
    state = hb.update(state, data, hyper, state.margin - data.y, np.ones(ROWS))[0]
    state = hb.update(state, data, hyper, y, np.ones(ROWS))[0]
    for digest, message in worker.run_pair("by_hand")["by_hand"]:
        assert digest == worker.digest((state.model, state.margin))
        assert "the processes were given different" in message


def test_two_processes_save_and_restore(tmp_path):
    data = runs.datasets("regression")[0]
    state = runs.start("regression", data)
    for _ in range(2):
        state = hb.train_step(state, data, runs.SAMPLED)[0]
    (found,) = worker.run_pair(f"checkpoints {tmp_path}").values()
    assert found == [[worker.digest((state.model, state.margin)), True]] * 2


def test_a_sweep_over_two_processes():
    model = runs.fit("regression", hyper=runs.SAMPLED.replace(learning_rate=0.6), num_rounds=5)[0]
    assert worker.run_pair("sweep")["sweep"] == [worker.digest(model)] * 2


def test_the_example():
    path = paths.ROOT / "examples" / "two_processes.py"
    output = subprocess.run([sys.executable, path], stdout=subprocess.PIPE, text=True, check=True, timeout=900).stdout
    first, second = re.findall(r"rows: (.*?leaves \w{12})", output)  # Gloo prints here too, in the middle of lines.
    assert first == second


@pytest.mark.parametrize("axis", ["rows", ()])
def test_members_of_a_sweep_stop_at_different_rounds(axis):
    data, valid = (hb.shard(each, mesh(2, 2), axis=axis) for each in runs.datasets("ranking"))
    hypers = hb.grid(runs.RUNS["ranking"].hyper, learning_rate=[0.05, 0.1, 0.6, 0.9])

    def sweep(data, valid, **options):
        def member(hyper):
            return hb.train(runs.start("ranking", data), data, hyper, 40, valid={"valid": valid}, patience=3)

        states, history = jax.jit(jax.vmap(member, **options))(hypers)
        return states.model, states.margin, history

    found = sweep(data, valid, spmd_axis_name="members")
    assert found[0].leaves.sharding.spec[0] == "members"
    assert len(set(np.asarray(found[0].num_rounds))) > 1
    assert_same_bytes(found, sweep(*runs.datasets("ranking")))


def test_functions_that_couple_rows_see_them_all_in_order():
    def gradients(margin, y, weight, _):
        return hb.portable.add(margin, -jnp.roll(y["a"], 1)), jnp.ones_like(margin)

    config = hb.Config(objective=hb.Objective(gradients=gradients, start=lambda y, weight: y["a"][-1]), max_leaves=5)
    plain = runs.datasets("ranking")[0]
    plain = plain.replace(y={"a": plain.y.astype(jnp.float32)})

    def run(data):
        metric = hb.Metric(lambda prediction, y, weight: prediction[7], name="seventh")
        state = hb.init(jax.random.key(0), config, data, 3)
        state, history = hb.train(state, data, runs.SAMPLED, 3, valid={"whole": plain, "own": data}, metrics=metric)
        return state.model, state.margin, history

    assert_same_bytes(run(hb.shard(plain, mesh(3))), run(plain))


def test_a_state_moves_between_meshes():
    plain = runs.datasets("huber-dart")[0]
    state, hyper = runs.start("huber-dart", plain), runs.RUNS["huber-dart"].hyper
    for data in (hb.shard(plain, mesh(4)), hb.shard(plain, mesh(3, explicit=True)), plain):
        state = hb.train(state, data, hyper, 6)[0]
    assert_same_bytes(hb.trim(state.model), runs.fit("huber-dart", num_rounds=18)[0])


def test_steps_scan_in_a_mesh_context_and_faults_are_global():
    devices, (plain, _) = mesh(8, explicit=True), runs.datasets("regression")
    with jax.set_mesh(devices):
        data = hb.shard(plain, devices)

        @jax.jit
        def run(data, y):
            data = data.replace(y=y)
            steps = lambda state, _: hb.train_step(state, data, runs.SAMPLED)  # noqa: E731
            return jax.lax.scan(steps, runs.start("regression", data), length=3)[0]

        y = np.asarray(plain.y)
        state, failed = run(data, y), run(data, np.where(np.arange(ROWS) == ROWS - 1, np.float32("nan"), y))
    assert_same_bytes(hb.trim(state.model), runs.fit("regression", num_rounds=3)[0])
    assert {int(shard.data) for shard in failed.status.addressable_shards} == {16}
