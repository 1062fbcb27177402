"""Trains one model in two local processes, each of which loads only its own rows.

Run it without arguments. On a cluster, start `train` on each machine, where `jax.distributed.initialize()` usually
needs no arguments.
"""

import hashlib
import socket
import subprocess
import sys

import jax
import numpy as np

import hessboost_jax as hb

PROCESSES, FILES = 2, 6


def load(files: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stands in for reading these files."""
    X = np.concatenate([np.random.default_rng(file).normal(size=(2000 + file, 8)) for file in files])
    return X[:, :-1].astype(np.float32), X[:, 0] * X[:, 1] + X[:, 2] + X[:, -1] > 0


def train() -> None:
    rank, count = jax.process_index(), jax.process_count()
    files = np.array_split(np.arange(FILES), count)[rank]
    (X, y), (X_valid, y_valid) = load(files), load(FILES + files)

    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    bins = hb.fit_joint_bins(X)
    data = hb.shard(hb.dataset(bins, X, y), mesh)
    valid = {"valid": hb.shard(hb.dataset(bins, X_valid, y_valid), mesh)}

    state = hb.init(jax.random.key(0), hb.Config(objective="binary", max_leaves=15), data, 100)
    hyper = hb.Hyper(learning_rate=0.3, subsample=0.8)
    state, history = hb.train(state, data, hyper, 100, valid=valid, metrics="auc", patience=5)
    hb.check(state)

    model = jax.device_get(hb.trim(state.model))  # Every process has the whole model.
    digest = hashlib.sha256(np.asarray(hb.leaves(model)).tobytes()).hexdigest()[:12]
    auc = np.nanmax(np.asarray(history["valid"]["auc"]))
    line = f"Process {rank} loaded {len(X)} rows: {model.num_rounds} rounds, AUC {auc:.4f}, leaves {digest}\n"
    print(line, end="", flush=True)  # One write, so that the processes' lines do not mix.


def launch() -> None:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, str(rank)]) for rank in range(PROCESSES)]
    sys.exit(max(abs(worker.wait()) for worker in workers))


if __name__ == "__main__":
    if len(sys.argv) == 1:
        launch()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(sys.argv[1], PROCESSES, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
    train()
