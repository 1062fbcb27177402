"""One of two processes of a job in which one fails. `run_pair` starts both, and returns how each ended."""

import os
import socket
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import hessboost_jax as hb
from hessboost_jax._sharding import liveness

PATIENCE_SECONDS = 150
"""Half of the five minutes for which JAX alone would hold the job."""


def run_pair(case, failing):
    """Each process's exit status and output."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile("w+") as first, tempfile.TemporaryFile("w+") as second:
        command = [sys.executable, __file__, address, case, str(failing)]
        workers = [
            subprocess.Popen([*command, str(rank)], env=environment, stdout=file, stderr=file)
            for rank, file in enumerate((first, second))
        ]
        try:
            statuses = [worker.wait(PATIENCE_SECONDS) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
        first.seek(0), second.seek(0)
        return list(zip(statuses, (first.read(), second.read()), strict=True))


def work(case, fails):
    x = np.arange(8, dtype=np.float32)[:, None] + jax.process_index()
    if case == "loading" and fails:
        raise OSError("the rows cannot be read")
    bins = hb.fit_joint_bins(x)
    if case == "dataset":
        data = hb.dataset(bins, x, np.full(8, np.nan if fails else 1))
        hb.shard(data, jax.make_mesh((jax.device_count(),), ("rows",)))
    elif case == "collective":
        from jax.experimental.multihost_utils import process_allgather

        if fails:
            raise OSError("the rows cannot be read")
        process_allgather(x)
    elif case == "exit":
        if fails:
            sys.exit(3)
        hb.fit_joint_bins(x)
    elif case == "caught" and fails:
        try:
            hb.dataset(bins, x, np.full(8, np.nan))
        except ValueError:
            sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()  # As pytest does.
    elif case == "caught":
        time.sleep(liveness.GRACE_SECONDS + 2)


if __name__ == "__main__":
    address, case, failing, rank = sys.argv[1:]
    if case in ("collective", "exit", "caught"):
        liveness.GRACE_SECONDS = 1
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    try:
        work(case, rank == failing)
    except ValueError as error:
        print(f"Raised here: {error}; local work gives {jax.numpy.arange(4).sum()}", flush=True)
        raise
