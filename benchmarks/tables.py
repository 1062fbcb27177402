"""Tables on the host that several benchmarks share."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.feature_extraction.text import TfidfTransformer


def _dense(rng: np.random.Generator, rows: int, columns: int) -> tuple[Any, Any]:
    x = rng.standard_normal((rows, columns), np.float32)
    return x, sum(np.sin(x[:, column]) * x[:, (column + 5) % 28] for column in range(0, 28, 3))


def _onehot(rng: np.random.Generator, rows: int, columns: int) -> tuple[Any, Any]:
    """Variables of 200 skewed levels."""
    firsts = np.arange(0, columns, 200)
    ones = (firsts + np.minimum(rng.zipf(1.3, (rows, len(firsts))), 200) - 1).ravel()
    starts = np.arange(0, len(ones) + 1, len(firsts))
    x = scipy.sparse.csr_matrix((np.ones(len(ones), np.float32), ones, starts), (rows, columns))
    return x, x @ rng.standard_normal(columns) / 3


def _text(rng: np.random.Generator, rows: int, columns: int) -> tuple[Any, Any]:
    """TF-IDF of documents of 150 words, which follow Zipf's law."""
    frequency = 1 / np.arange(1, columns + 1)
    words = rng.choice(columns, rows * 150, p=frequency / frequency.sum())
    counts = scipy.sparse.csr_matrix((np.ones(len(words), np.float32), (np.arange(len(words)) // 150, words)))
    counts.resize(rows, columns)
    x = TfidfTransformer().fit_transform(counts)
    return x, 3 * x @ rng.standard_normal(columns)


def _many_levels(rng: np.random.Generator, rows: int, columns: int) -> tuple[Any, Any]:
    """A frame, half of whose columns are categories of 100 to 200 levels."""
    codes = [rng.integers(levels, size=rows) for levels in np.linspace(100, 200, columns // 2, dtype=int)]
    numbers = rng.standard_normal((columns - len(codes), rows))
    frame = pd.DataFrame({f"x{place}": each for place, each in enumerate([*map(pd.Categorical, codes), *numbers])})
    return frame, np.sin(numbers).sum(0) + sum(rng.standard_normal(200)[each] for each in codes) / 2


def _weak(rng: np.random.Generator, rows: int, columns: int) -> tuple[Any, Any]:
    """Products of fast waves and other columns, of which a shallow tree finds little."""
    x = rng.standard_normal((rows, columns), np.float32)
    return x, sum(np.sin(x[:, column] * (1 + column % 3)) * x[:, (column + 5) % 28] for column in range(0, 28, 3))


def _five_values(rng: np.random.Generator, rows: int, columns: int) -> tuple[Any, Any]:
    """Whole numbers from 0 to 4. The first tenth of the columns count."""
    x, counted = rng.integers(0, 5, (rows, columns), np.uint8), columns // 10
    return x.astype(np.float32), (x[:, :counted].sum(1, np.float32) - 2 * counted) / 30


_MAKERS = {
    "dense": _dense,
    "onehot": _onehot,
    "text": _text,
    "many-levels": _many_levels,
    "weak": _weak,
    "five-values": _five_values,
}


def synthetic(name: str, rows: int, columns: int) -> tuple[Any, np.ndarray]:
    """Features of one of the kinds in `_MAKERS`, and binary labels from their margins with noise."""
    rng = np.random.default_rng(0)
    x, margin = _MAKERS[name](rng, rows, columns)
    middle = 0 if isinstance(x, np.ndarray) else np.median(margin)
    return x, np.asarray(margin + rng.standard_normal(rows, margin.dtype) > middle, np.float32)


def real(name: str, folder: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """The features and labels of a set in the folder that `benchmarks.accuracy` takes, shuffled."""
    frame = pd.read_parquet(folder / f"{name}.parquet").sample(frac=1, random_state=0)
    return frame, frame.pop("target").to_numpy(np.float32)
