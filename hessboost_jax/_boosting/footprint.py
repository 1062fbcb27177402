"""The memory that a run's binned rows and histograms take, so that one which cannot fit is refused at its start."""

from collections.abc import Iterable

import jax

from hessboost_jax._data.binning import rows_need
from hessboost_jax._data.dataset import Dataset
from hessboost_jax._data.sparse_binning import bin_counts
from hessboost_jax._grower.grower import check_histograms
from hessboost_jax._grower.plan import Plan
from hessboost_jax._grower.quantise import Precision
from hessboost_jax._objectives.links import OutputSpec
from hessboost_jax._programs.memory import refuse_too_large
from hessboost_jax._settings.config import Config


def check_run(
    config: Config, head: OutputSpec, data: Dataset, valid: Iterable[Dataset] = (), sparse: bool = False
) -> None:
    """Raises if the default device is too small. The rows need not be binned yet.

    Args:
        config: The run's.
        head: Its outputs.
        data: Its training set.
        valid: Its validation sets.
        sparse: Whether the rows stay sparse, and so take about as much as the matrix that the host already holds.
    """
    outputs = head.outputs if config.vector_leaves else 1
    precision = Precision(config.precision, data.num_rows, counts=config.count_rows)
    if jax.default_backend() == "cpu" and config.backend in ("auto", "cpu"):
        # The C++ has a pair of cells for each bin in use, and a histogram only for each leaf that it has made.
        cells = 2 * int(bin_counts(data.bins).sum())
        if sparse:  # The grower cannot count these while it is traced.
            check_histograms(cells * config.leaf_limit)
        cells *= min(config.leaf_limit, data.num_rows) * outputs * precision.limbs
    else:
        ragged = int(bin_counts(data.bins).sum()) + 1 if sparse else 0
        cells = Plan(config, data.bins.layout, precision, outputs, cells=ragged).histogram_cells
    remedy = "Lower max_leaves, max_depth or max_bins, or use fewer features."
    remedy += " Set vector_leaves=False." * (outputs > 1) + " Set precision='int32'." * bool(precision.widths)
    rows = {} if sparse else rows_need(data.bins, data.num_rows + sum(each.num_rows for each in valid))
    refuse_too_large(rows | {"one tree's histograms": (4 * cells, remedy)})
