"""NVIDIA cards, mocked far enough that JAX lowers kernels for them on a machine with none."""

import contextlib
import dataclasses
import re
from unittest import mock

import jax
import pytest

from pallas_kernels.runtime import lowerings

needs_kernels = pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="the kernels need JAX 0.10")
LOWERINGS = ["triton", "mosaic"] if jax.__version_info__ < (0, 12, 2) else ["mosaic"]
"""Those that the installed JAX has."""
_CALLS = {"triton": "custom_call @__gpu$xla.gpu.triton", "mosaic": "custom_call @mosaic_gpu"}
_NAMES = (
    "tree_shap|histogram|route_rows|search_splits|rank_and_select|make_children|sum_leaves|best_feature|walk_forest"
    "|score_pairs|best_level_cuts|search_features|split_values|take_columns|score_subsets|best_subsets"
    "|add_entries|spread_cells|subtract_cells|search_cells|look_up_bins"
)


@dataclasses.dataclass(frozen=True)
class Card:
    device_kind: str
    compute_capability: str
    core_count: int
    platform: str = "gpu"


CARDS = {
    "T4": Card("Tesla T4", "7.5", 40),
    "A100": Card("NVIDIA A100-SXM4-80GB", "8.0", 108),
    "L4": Card("NVIDIA L4", "8.9", 58),
    "H100": Card("NVIDIA H100 80GB HBM3", "9.0", 132),
    "RTX 5090": Card("NVIDIA GeForce RTX 5090", "12.0", 170),
}


@contextlib.contextmanager
def mocked(name, run_probe=lambda lowered, card: None):
    """This card, as the library and both of Pallas's lowerings see it. `run_probe` stands in for running on it."""
    if jax.__version_info__ < (0, 10):
        yield
        return
    card = CARDS[name]
    patches = {
        "pallas_kernels.runtime.lowerings.cards": lambda: (card,),
        "pallas_kernels.runtime.simt.probe.run": run_probe,
        "jax.extend.backend.get_default_device": lambda: card,
    }
    caches = [lowerings._probed]
    if "triton" in LOWERINGS and jax.__version_info__ >= (0, 11):
        from jax._src.pallas.triton.pallas_call_registration import gpu_info_lib

        patches[f"{gpu_info_lib.__name__}.pxla"] = mock.Mock(get_default_device=lambda: card)
        caches.append(gpu_info_lib.get_gpu_info)
    with contextlib.ExitStack() as stack:
        for target, value in patches.items():
            stack.enter_context(mock.patch(target, value))
        for cache in caches:
            cache.cache_clear()
            stack.callback(cache.cache_clear)
        yield


def kernels(text, lowering=None):
    """The sorted names of a lowered program's kernels: all, or those of one lowering."""
    calls = _CALLS.values() if lowering is None else [_CALLS[lowering]]
    return sorted(re.search(_NAMES, line)[0] for line in text.splitlines() if any(call in line for call in calls))
