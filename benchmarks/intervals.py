"""The coverage and width of 90% conformal intervals on real data sets, as means over random divisions of the rows."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes

import hessboost_jax as hb
from benchmarks.accuracy.sets import DataSet, load, read_tasks
from benchmarks.options import at_least
from benchmarks.reporting import print_header, print_row

_CONFIGS = [
    hb.Config(objective="regression"),
    hb.Config(objective="quantile", quantiles=(0.05, 0.95)),
    hb.Config(objective="normal"),
    hb.Config(objective="lognormal"),
]


def _sets(folder: Path) -> Iterator[tuple[str, DataSet]]:
    x, y = load_diabetes(return_X_y=True)
    yield "diabetes", DataSet("regression", x, y, None, [])
    for name, task in read_tasks(folder).items():
        if task in ("regression", "poisson"):
            yield name, load(folder, name, task)


def _measure(data: DataSet, config: hb.Config, seed: int, rows: int, rounds: int) -> tuple[float, float]:
    """Half of the rows train, a quarter calibrate, and a quarter test."""
    order = np.random.default_rng(seed).permutation(len(data.y))[:rows]
    train, held_out, new = map(data.take, np.split(order, [len(order) // 2, len(order) * 3 // 4]))
    model = hb.fit(train.x, train.y, config, num_rounds=rounds, categorical=data.categorical)
    low, high = np.asarray(hb.predict_interval(model, new.x, hb.conformal(model, held_out.x, held_out.y)))
    return np.mean((low <= new.y) & (new.y <= high)), np.mean(high - low)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.intervals", description=__doc__)
    parser.add_argument("folder", type=Path, help="data sets, as for benchmarks.accuracy")
    parser.add_argument("--seeds", type=at_least(1), default=20)
    parser.add_argument("--rounds", type=at_least(1), default=100)
    parser.add_argument("--rows", type=at_least(40), default=20_000)
    args = parser.parse_args()
    print_header(["data set", "objective", "coverage", "lowest", "highest", "width"])
    for name, data in _sets(args.folder):
        poisson = [hb.Config(objective="poisson")] * (data.task == "poisson")
        for config in _CONFIGS + poisson:
            if config.objective == "lognormal" and data.y.min() <= 0:
                continue
            shares, widths = np.transpose(
                [_measure(data, config, i, args.rows, args.rounds) for i in range(args.seeds)]
            )
            figures = (f"{share:.1%}" for share in (shares.mean(), shares.min(), shares.max()))
            print_row([name, str(config.objective), *figures, f"{widths.mean():.3g}"])


if __name__ == "__main__":
    main()
