"""One of two processes, with two devices each. `run_pair` starts both, and returns what each found for each case."""

import json
import os
import socket
import subprocess
import sys
import tempfile

import jax
import numpy as np
import runs
import sharded_runs

import hessboost_jax as hb

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def run_pair(*cases):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{rank}.json" for rank in range(2)]
        workers = [
            subprocess.Popen([sys.executable, __file__, address, str(rank), path, *cases], env=environment)
            for rank, path in enumerate(paths)
        ]
        try:
            assert [worker.wait(900) for worker in workers] == [0, 0]
        finally:
            for worker in workers:
                worker.kill()
        results = []
        for path in paths:
            with open(path) as file:
                results.append(json.load(file))
    return {name: [result[name] for result in results] for name in cases}


def digest(tree):
    return str(runs.digest(tree))


def bins_digest(bins):
    return f"{digest(bins)} {bins.schema.digest.hex()} {bins.layout}"


def own_rows(rank, rows, group=None):
    """A third of the rows for process 0 and the rest for process 1: in two blocks, or else by query."""
    first = np.arange(rows) < rows // 3 if group is None else group % 3 == 1
    return np.flatnonzero(first ^ bool(rank))


def load(rank, name, mesh=None):
    """This process's share of `runs.datasets`, sharded."""
    run, sets, bins = runs.RUNS[name], [], None
    for x, y, columns in (runs.arrays(name), runs.arrays(name, runs.HELD_OUT, 1)):
        own = own_rows(rank, len(x), columns.get("group"))
        columns, ids = {key: value[own] for key, value in columns.items()}, own if "group" in columns else None
        bins = bins or hb.fit_joint_bins(
            x[own], weight=columns.get("weight"), row_ids=ids, categorical=run.categorical, max_bins=run.max_bins
        )
        sets.append(hb.shard(hb.dataset(bins, x[own], y[own], **columns), mesh or sharded_runs.mesh(4), row_ids=ids))
    return sets


@case
def train(rank, name):
    data, valid = load(rank, name)
    state, curve = sharded_runs.train(name, data, valid)
    return digest((hb.trim(state.model), curve, data.fingerprint, state.margin))


def tables():
    """By name: features, and settings for their bins."""
    import pandas as pd
    import scipy.sparse

    x, rows = runs.table(900, 0)[0], np.arange(900)
    frame = pd.DataFrame(x[:, :2], columns=["a", "b"])
    frame["city"] = np.where(
        rows < 300, np.array(["Oslo", "Lima", None])[rows % 3], np.array(["Lima", "Pune"])[rows % 2]
    )
    frame["late"] = pd.Series(np.where(rows < 300, None, "yes"), dtype=object)
    frame["id"], frame["day"] = rows % 7 + 2**60, pd.to_datetime(rows % 50, unit="D")
    weight = rows % 4 / 2
    return {
        "all rows": (x, {"categorical": [5]}),
        "sample": (x, {"weight": weight, "sample_size": 200, "seed": 3, "max_bins": 40}),
        "sample with weight 0": (x, {"weight": weight, "sample_size": 800}),
        "wide": (np.stack([rows % 90 + 10**12, rows], 1), {"sample_size": 500}),
        "sparse": (scipy.sparse.csr_array(np.where(x > 0.5, x, 0)), {"sample_size": 500}),
        "frame": (frame, {"sample_size": 500}),
        "rare": (frame.assign(city=frame["city"].mask(rows % 90 == 1, rows.astype(str))), {"sample_size": 60}),
    }


@case
def bins(rank):
    found = {}
    for name, (x, settings) in tables().items():
        for own, ids in ((own_rows(rank, 900), None), [np.arange(rank, 900, 2)] * 2):
            mine = settings | ({"weight": settings["weight"][own]} if "weight" in settings else {})
            part = x.iloc[own] if hasattr(x, "iloc") else x[own]
            found.setdefault(name, []).append(bins_digest(hb.fit_joint_bins(part, row_ids=ids, **mine)))
    return found


@case
def mistakes(rank):
    """The message of each mistake, which one process makes or both."""
    import pandas as pd

    mesh, own, (x, y, _) = sharded_runs.mesh(4), own_rows(rank, runs.ROWS), runs.arrays("regression")
    bins, key, config = hb.fit_bins(x), jax.random.key(0), hb.Config(max_leaves=3)
    local = hb.dataset(bins, x[own], y[own])
    data = hb.shard(local, mesh)
    state = hb.init(key, config, data, 3)
    calls = {
        "features": lambda: hb.fit_joint_bins(x[own, rank:]),
        "names": lambda: hb.fit_joint_bins(pd.DataFrame(x[own, :2], columns=["a", "bc"[rank]])),
        "kinds": lambda: hb.fit_joint_bins(pd.DataFrame({"a": [[1.5, "x"][rank]] * 3})),
        "max_bins": lambda: hb.fit_joint_bins(x[own], max_bins=20 + rank),
        "one fails": lambda: hb.fit_joint_bins(x[own], weight=np.full(len(own), 1 - 2 * rank)),
        "own bins": lambda: hb.shard(hb.dataset(hb.fit_bins(x[own]), x[own], y[own]), mesh),
        "weight": lambda: hb.shard(local.replace(weight=np.ones(len(own)) if rank else None), mesh),
        "all rows": lambda: hb.shard(hb.dataset(bins, x, y), mesh),
        "row_ids": lambda: hb.shard(local, mesh, row_ids=own - rank),
        "split query": lambda: hb.shard(local.replace(group=[f"q{row // 100}" for row in own]), mesh),
        "replace": lambda: data.replace(y=y[own] * [1, np.nan][rank]),
        "config": lambda: hb.init(key, config.replace(max_leaves=3 + rank), data, 3),
        "traced": lambda: jax.jit(jax.vmap(lambda data, _: hb.init(key, config, data, 3 + rank), (None, 0)))(data, y),
        "key": lambda: hb.init(jax.random.key(rank), config, data, 3),
        "hyper": lambda: hb.train(state, data, hb.Hyper(learning_rate=[0.1, 0.2][rank]), 2),
        "rounds": lambda: hb.train(state, data, hb.Hyper(), 1 + rank),
        "valid": lambda: hb.train(state, data, hb.Hyper(), 1, valid={"valid": local}),
        "order": lambda: hb.shard(local, mesh) if rank else hb.fit_joint_bins(x[own]),
    }
    return {name: message(call) for name, call in calls.items()}


def message(call):
    try:
        call()
    except ValueError as error:
        return str(error)


@case
def by_hand(rank):
    """Steps, new columns and a start from a model, with arrays of this process's rows and of all."""
    data, (x, y, columns), hyper = load(rank, "regression")[0], runs.arrays("regression"), runs.SAMPLED
    own = own_rows(rank, runs.ROWS)
    data = data.replace(weight=columns["weight"][own] ** 2).replace(y=-y)
    state = hb.train_step(runs.start("regression", data), data, hyper)[0]
    model = hb.trim(state.model)
    state = runs.start("regression", data, model=model, margin=hb.predict(model, x[own], raw=True))
    state = hb.update(state, data.replace(y=data.y), hyper, state.margin - data.y, jax.numpy.ones_like(data.y))[0]
    state = hb.update(state, data, hyper, y[own], np.ones(len(own)))[0]
    differing = hb.update(state, data, hyper.replace(subsample=0.5 + rank / 4), y, np.ones(len(y)))[0]
    return digest((state.model, state.margin)), message(lambda: hb.check(differing))


@case
def checkpoints(rank, folder):
    """Both save, and both restore."""
    data, checkpoint = load(rank, "regression")[0], hb.Checkpoint(folder)
    state = hb.train_step(fresh := runs.start("regression", data), data, runs.SAMPLED)[0]
    checkpoint.save(state, data, runs.SAMPLED)
    state = hb.train_step(checkpoint.restore(fresh, data, runs.SAMPLED), data, runs.SAMPLED)[0]
    predictions = hb.predict(state.model, runs.arrays("regression")[0][own_rows(rank, runs.ROWS)])
    return digest((state.model, state.margin)), predictions.is_fully_addressable


@case
def sweep(rank):
    """Each process has all rows, and runs its own members."""
    from jax.experimental.multihost_utils import process_allgather

    data = hb.shard(runs.datasets("regression")[0], sharded_runs.mesh(2, 2), axis="rows")
    hypers = hb.grid(runs.SAMPLED, learning_rate=[0.1, 0.6])

    def member(data, hyper):
        return hb.train(runs.start("regression", data), data, hyper, 5)[0].model

    models = jax.jit(jax.vmap(member, (None, 0), spmd_axis_name="members"))(data, hypers)
    return digest(hb.trim(jax.tree.map(lambda x: x[1], process_allgather(models, tiled=True))))


if __name__ == "__main__":
    address, rank, path, *cases = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address, shutdown_timeout_seconds=20)
    found = {each: CASES[each.split()[0]](int(rank), *each.split()[1:]) for each in cases}
    with open(path, "w") as file:
        json.dump(found, file)
