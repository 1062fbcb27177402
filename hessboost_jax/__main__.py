"""`python -m hessboost_jax`: what this machine trains with, and whether it gives the CPU's bits."""

import argparse
import hashlib
import platform
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import hessboost_jax as hb
from hessboost_jax._typing import BackendName
from pallas_kernels import native
from pallas_kernels.runtime import backends, cores, lowerings
from pallas_kernels.runtime.dispatch import Target

EXPECTED = "907e2a2c8dd6c543"
"""The digest of the small model, which is the same on every machine."""


def train_small_model(device: Any, backend: BackendName) -> str:
    """The digest of a fixed model, trained on `device`, and of its predictions there."""
    number = np.arange(300)
    x = np.stack([number * 37 % 101, number * 53 % 47, number * 7 % 11], 1).astype(np.float32)
    y = (x[:, 0] + 2 * x[:, 1] + 40 * (x[:, 2] % 3) + number * 29 % 60) > 160
    x[::13, 0] = np.nan
    config = hb.Config(objective="binary", max_leaves=5, backend=backend)
    hyper = hb.Hyper(subsample=0.9, colsample_bynode=0.7, min_child_samples=5)
    with jax.default_device(device):
        model = hb.fit(x, y, config, hyper, num_rounds=10, weight=1 + number % 3 / 4, progress=False)
        arrays = (hb.leaves(model), model.trees.gain, model.trees.threshold, hb.predict(model, x, backend=backend))
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()[:16]


def _platform(device: Any) -> str:
    """The name that programs are lowered for. CUDA and ROCm devices both call themselves "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def _report(device: Any, backend: BackendName) -> str:
    chosen = backends.choose(backend, Target(_platform(device))).name
    print(f"Training on {_platform(device)} with the {chosen} backend: ", end="", flush=True)
    print(digest := train_small_model(device, backend))
    return digest


def _cpu_backend() -> str:
    try:
        native.library()
    except lowerings.Unavailable as error:
        return f"cannot run, as {error}."
    return f"loaded, with up to {cores.allowed()} threads"


def _compare(backend: BackendName) -> bool:
    print(f"hessboost_jax {hb.__version__}, JAX {jax.__version__}, Python {platform.python_version()}")
    print(f"System: {platform.system()} {platform.release()} on {platform.machine()}")
    for each in jax.local_devices():
        print(f"Device {each.id}: {each.device_kind} ({_platform(each)})")
    print(f"The cpu backend: {_cpu_backend()}")
    device = jax.local_devices()[0]
    digests = [_report(device, backend)]
    if device.platform == "cpu" and backend in ("auto", "cpu", "xla"):
        print("JAX is using no accelerator, so only the CPU is checked.")
    else:
        try:
            cpu = jax.local_devices(backend="cpu")[0]
        except RuntimeError:
            print("JAX_PLATFORMS leaves out the CPU, so only the expected digest is compared.")
        else:
            digests.append(_report(cpu, "xla"))
    print(f"Expected on every machine: {EXPECTED}")
    return set(digests) == {EXPECTED}


def main(arguments: Sequence[str] | None = None) -> int:
    """Prints the report, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m hessboost_jax",
        description="Trains a small model on JAX's default device and on the CPU, and compares the bits.",
        epilog="The exit status is 0 if the bits agree, 1 if they differ, and 2 if the check could not run.",
    )
    parser.add_argument("--backend", choices=backends.BACKENDS, default="auto", help="for the default device")
    try:
        agree = _compare(parser.parse_args(arguments).backend)
    except Exception as error:
        traceback.print_exc()
        print(f"\nThe check could not run: {error}")
        return 2
    print("The bits agree." if agree else "The bits DIFFER. Please report this, with the lines above.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
