"""Times the calls of research code: a jitted step in a Python loop, and a predictor within other JAX programs."""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import hessboost_jax as hb
from benchmarks.options import at_least
from benchmarks.reporting import print_header, print_row
from benchmarks.speed.measuring import timed

_FEATURES, _TRAINING_ROWS, _MEMBERS = 28, 10_000, 8
_CONFIG = hb.Config(objective="binary")
Calls = dict[str, Callable[[], Any]]


def _rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((count, _FEATURES), np.float32)
    terms = (np.sin(x[:, k] * (1 + k % 3)) * x[:, (k + 5) % _FEATURES] + 0.3 * x[:, k] for k in range(_FEATURES))
    return x, np.float32(sum(terms) + rng.normal(size=count) > 0)


def _training(start: hb.State, data: hb.Dataset, rounds: int) -> Calls:
    hyper = hb.Hyper()

    def loop(step: Callable[..., Any], settings: Callable[[int], hb.Hyper] = lambda _: hyper) -> hb.State:
        state = jax.tree.map(jnp.copy, start)
        for number in range(rounds):
            state = step(state, data, settings(number))[0]
        return state

    step, donating = jax.jit(hb.train_step), jax.jit(hb.train_step, donate_argnums=0)
    return {
        "`train`": lambda: hb.train(start, data, hyper, rounds),
        "A jitted `train_step`": lambda: loop(step),
        "With the state donated": lambda: loop(donating),
        "And a new `Hyper` for each round": lambda: loop(
            donating, lambda k: hyper.replace(learning_rate=0.1 + k / 1e6)
        ),
    }


def _predicting(model: hb.Model, x: Array, y: Array, backend: Any) -> Calls:
    def margin(model: hb.Model, x: Array) -> Array:
        return hb.predict(model, x, raw=True, backend=backend)

    def refit(model: hb.Model, x: Array, y: Array) -> Array:
        return hb.refit(model, x, y, _CONFIG.replace(backend=backend), hb.Hyper()).leaves

    exported = jax.export.export(jax.jit(lambda x: hb.predict(model, x, raw=True)))(x)
    calls: dict[str, tuple[Any, ...]] = {
        "`predict`": (margin, model, x),
        "Exported": (exported.call if backend == "auto" else functools.partial(margin, model), x),
        "`leaf_index`": (functools.partial(hb.leaf_index, backend=backend), model, x),
        "`predict_stages`": (functools.partial(hb.predict_stages, backend=backend), model, x),
        "The gradient in the leaves": (
            jax.grad(lambda leaves, x: margin(hb.with_leaves(model, leaves), x).sum()),
            model.leaves,
            x,
        ),
        f"A stack of {_MEMBERS}": (jax.vmap(margin, (0, None)), hb.stack([model] * _MEMBERS), x),
        "`refit`": (refit, model, x, y),
    }
    return {name: functools.partial(jax.jit(function), *args) for name, (function, *args) in calls.items()}


def _milliseconds(call: Callable[[], Any], repeats: int) -> float:
    return 1e3 * statistics.median([timed(lambda: jax.block_until_ready(call()))[1] for _ in range(repeats + 1)][1:])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.research", description=__doc__)
    parser.add_argument("--rows", type=at_least(_TRAINING_ROWS), default=500_000, help="rows to predict")
    parser.add_argument("--rounds", type=at_least(1), default=200)
    parser.add_argument("--repeats", type=at_least(1), default=7, help="timed calls, of which the median counts")
    args = parser.parse_args()
    x, y = _rows(args.rows)
    data = hb.dataset(hb.fit_bins(x[:_TRAINING_ROWS]), x[:_TRAINING_ROWS], y[:_TRAINING_ROWS])
    start = hb.init(jax.random.key(0), _CONFIG, data, args.rounds)
    print(f"{jax.devices()[0].device_kind}; JAX {jax.__version__}; {args.rounds} trees of 31 leaves\n")

    print_header([f"{_TRAINING_ROWS:,} rows", "ms a round", "over the first"])
    times = {name: _milliseconds(call, args.repeats) for name, call in _training(start, data, args.rounds).items()}
    for name, each in times.items():
        print_row([name, f"{each / args.rounds:.3f}", f"{each / next(iter(times.values())):.2f}"])

    model = hb.train(start, data, hb.Hyper(), args.rounds)[0].model
    calls, references = (_predicting(model, *jax.device_put((x, y)), backend) for backend in ("auto", "xla"))
    print()
    print_header([f"{args.rows:,} rows", "ms", "over the first", "the bits of backend='xla'"])
    times = {name: _milliseconds(call, args.repeats) for name, call in calls.items()}
    for name, each in times.items():
        same = bool(jnp.array_equal(calls[name](), references[name]()))
        print_row([name, f"{each:.2f}", f"{each / next(iter(times.values())):.1f}", "yes" if same else "no"])


if __name__ == "__main__":
    main()
