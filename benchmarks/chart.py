"""Draws the results of `benchmarks.speed` as each peer's time per tree over ours."""

import argparse
import json
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from benchmarks.options import OURS

_NAMES = {"xgboost": "XGBoost", "bonsai": "bonsai", "falcata": "Falcata, faster mode", "lightgbm": "LightGBM"}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="from benchmarks.speed --json")
    parser.add_argument("picture", type=Path, help="its suffix gives the format")
    args = parser.parse_args()
    run = json.loads(args.results.read_text())
    ratios: dict[str, dict[str, float]] = {}
    for result in run["results"]:
        if (library := result["library"].split()[0]) != OURS and result["ratio"] is not None:
            own = ratios.setdefault(library, {})
            own[result["workload"]] = min(result["ratio"], own.get(result["workload"], np.inf))
    if not ratios:
        parser.error(f"{args.results} has no peer beside {OURS}")
    workloads = list(dict.fromkeys(name for own in ratios.values() for name in own))

    figure = Figure((7, 1.2 + 0.25 * len(workloads) * len(ratios)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(ratios)
    for number, (library, own) in enumerate(ratios.items()):
        places = [workloads.index(name) + (number + 0.5) * height - 0.4 for name in own]
        bars = axes.barh(places, np.array(list(own.values())) - 1, height, left=1, label=_NAMES[library])
        axes.bar_label(bars, [f"{ratio:.1f}" for ratio in own.values()], padding=3)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.invert_yaxis()
    axes.set_xlabel(f"Time per tree over ours, on {run['device']}")
    figure.legend(loc="outside upper center", ncols=len(ratios), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(args.picture)


if __name__ == "__main__":
    main()
