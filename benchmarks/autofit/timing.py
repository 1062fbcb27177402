"""The time of one `autofit` of 50,000 rows. Run it twice: the second process finds the compiled programs on disk."""

import argparse
import hashlib
import time

import jax
import numpy as np

import hessboost_jax as hb
from benchmarks.options import at_least


def table(rows: int, categorical: int) -> tuple[np.ndarray, np.ndarray]:
    """20 columns, of which the first few have 30 levels, and a label with interactions and little noise."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 20)).astype(np.float32)
    levels, effects = rng.integers(0, 30, (rows, categorical)), rng.normal(size=30)
    x[:, :categorical] = effects[levels]
    score = x[:, 0] * x[:, 10] + np.abs(x[:, 1] + x[:, 11]) - x[:, 12] ** 2 + x[:, 2:16].sum(1) / 3
    x[:, :categorical] = levels
    return x, score + rng.normal(size=rows) / 2 > 0


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.autofit.timing", description=__doc__)
    parser.add_argument("--rows", type=at_least(100), default=50_000)
    parser.add_argument("--categorical", type=int, choices=range(11), default=4, help="columns of levels")
    options = parser.parse_args()
    x, y = table(options.rows, options.categorical)
    began = time.perf_counter()
    model, report = hb.autofit(x, y, categorical=list(range(options.categorical)), return_report=True)
    seconds = time.perf_counter() - began
    digest = hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in jax.tree.leaves(model))).hexdigest()
    for member, weight in zip(report.members, report.weights, strict=True):
        print(f"{weight:.3f} {member.rounds:5} rounds, {member.score:.5f}, {member.outcome}: {member.config}")
    print(f"{jax.devices()[0].device_kind}: {seconds:.1f} s, {report}, {model}, SHA-256 {digest[:16]}")


if __name__ == "__main__":
    main()
