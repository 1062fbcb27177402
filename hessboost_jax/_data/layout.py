"""The static arrangement of features in binned rows and in histograms."""

import dataclasses
import functools

import numpy as np

from pallas_kernels.packing import SPAN, WINDOW, Packing, round_up


def size_for(values: int, categorical: bool) -> int:
    """The bins to set aside for a feature, with one for missing values. Rounded up, so that data sets share code."""
    if values >= WINDOW:
        return round_up(values + 1, SPAN)
    return max(32, 1 << values.bit_length()) if categorical else WINDOW


@dataclasses.dataclass(frozen=True)
class Layout:
    """`sizes` has each feature's room for bins. Bin 0 is for missing values."""

    sizes: tuple[int, ...]
    categorical: tuple[int, ...] = ()

    @property
    def num_features(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def packing(self) -> Packing:
        wide = tuple(size for size in self.sizes if size > WINDOW)
        return Packing(self.num_features - len(wide), wide)

    @functools.cached_property
    def features(self) -> np.ndarray:
        """The features in their packed order: those of one byte first."""
        return np.argsort(np.array(self.sizes) > WINDOW, kind="stable").astype(np.int32)

    @functools.cached_property
    def fields(self) -> np.ndarray:
        """Each feature's place in a packed row."""
        return self.packing.fields()[np.argsort(self.features)]

    @functools.cached_property
    def first_windows(self) -> np.ndarray:
        """Each feature's first window in a histogram."""
        return self.packing.first_windows()[np.argsort(self.features)]

    @functools.cached_property
    def is_categorical(self) -> np.ndarray:
        return np.isin(np.arange(self.num_features), self.categorical)

    def largest(self, categorical: bool) -> int:
        """The most bins of any categorical feature, or of any numeric one."""
        return int(np.array(self.sizes)[self.is_categorical == categorical].max(initial=32))
