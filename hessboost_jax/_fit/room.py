"""How many runs a device should take at once."""

from hessboost_jax._data.dataset import Dataset
from hessboost_jax._settings.config import Config
from pallas_kernels.runtime import cores

_HOST_BYTES = 1 << 30
"""The memory for one batch on a device that does not report its own."""
_MOST_RUNS = 1024


def runs_that_fit(config: Config, data: Dataset, outputs: int, num_rounds: int, folds: int) -> int:
    """How many runs to batch, from a generous estimate of each one's arrays. The grower bounds its own histograms."""
    per_row = 64 + 128 * outputs + 8 * data.words.shape[1] + (0 if data.queries is None else 512)
    per_leaf = 48 + (0 if data.bins.levels is None else data.bins.levels.shape[1] // 8)
    per_run = data.num_rows * per_row + num_rounds * outputs * config.leaf_limit * per_leaf
    device = next(iter(data.fingerprint.devices()))
    memory = device.memory_stats() or {}
    free = (memory["bytes_limit"] - memory.get("bytes_in_use", 0)) // 2 if "bytes_limit" in memory else _HOST_BYTES
    # The CPU grows a tree on each core, so a larger batch would only keep stopped members waiting.
    useful = folds * -(-cores.allowed() // folds) if device.platform == "cpu" else _MOST_RUNS
    return max(1, min(free // per_run, useful))
