"""Category levels that come in another float type than in training: 0.1 as float32 is not 0.1 as float64."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hessboost_jax._data.schema import to_pairs


def _rounded(values: np.ndarray, dtype: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(np.float64)


def refuse_blurred(name: str, levels: Sequence[Any] | np.ndarray, dtype: Any) -> None:
    """Raises if this float type rounds one of the whole `levels`, which then cannot be told from its neighbours."""
    if isinstance(levels, np.ndarray):
        pairs = to_pairs(levels)
        lost = [int(pair.real) + int(pair.imag) for pair in pairs[_rounded(pairs.real, dtype) != pairs][:1]]
    else:
        whole = [level for level in levels if type(level) is int and abs(level) < 2**64]
        near = _rounded(np.array(whole, np.float64), dtype).tolist()
        lost = [level for level, value in zip(whole, near, strict=True) if level != value]
    if lost:
        raise TypeError(
            f"{name} held levels such as {lost[0]} in training, which {np.dtype(dtype)} cannot tell apart, and now it "
            f"is {np.dtype(dtype)}. Pass it as {'int64' if dtype == np.float64 else 'float64 or int64'}."
        )


def match_levels(name: str, labels: Sequence[Any], values: np.ndarray, dtype: Any = np.float64) -> np.ndarray:
    """Distinct float64 `values`, each as the one of the sorted `labels` that it stands for, or else as it is.

    Two numbers are one level if one is the other rounded to float32, unless both are whole. The values came as `dtype`.
    """
    known = np.array(labels, np.float64)
    if np.all(known == np.floor(known)):
        return values
    exact = np.isin(values, known)
    if not exact.all():
        _refuse_float16(name, known, values[~exact])
    short_known, short = _rounded(known, np.float32), _rounded(values, np.float32)
    first, stop = (np.searchsorted(short_known, short, side) for side in ("left", "right"))
    is_short = short == values
    # A float64 that equals a label means that label. A float32 could have been any of those that round to it.
    if np.any(unclear := (stop - first > 1) & is_short & (~exact | (dtype != np.float64))):
        one, other = known[first[unclear][0] :][:2]
        raise TypeError(
            f"{name} held the levels {one} and {other} in training, which float32 cannot tell apart, and now it holds "
            "float32 values. Pass it as float64."
        )
    match = np.where(is_short, known[np.minimum(first, len(known) - 1)], short)
    found = np.where(is_short, stop > first, np.isin(short, known))
    return np.where(found & ~exact & ((match != np.floor(match)) | (values != np.floor(values))), match, values)


def _refuse_float16(name: str, known: np.ndarray, new: np.ndarray) -> None:
    """float16 is too coarse to match by: 0.1 becomes 0.09998, as do its neighbours."""
    for halves, others in ((known, new), (new, known)):
        for half in halves[np.isin(halves, _rounded(others, np.float16)) & (halves != np.floor(halves))].tolist():
            # Nobody names a level 0.0999755859375; but 0.5 and 0.5001 may well be two.
            if float(f"{half:.6g}") != half:
                raise TypeError(
                    f"{name} has the level {half}, which was rounded to float16, in only one of training and these "
                    "rows. Pass it in the type that it had in training."
                )


def refuse_mixed_types(name: str, ours: Sequence[Any], theirs: Sequence[Any], sides: str) -> None:
    """Raises if the labels of two `sides`, such as a model and new bins, spell one level in two types."""
    if not any(isinstance(label, str) for label in (*ours[:1], *theirs[:1])):
        values = np.array(theirs, np.float64)
        for value in values[match_levels(name, ours, values) != values][:1]:
            raise TypeError(
                f"{name} has the level {value} as float32 in one of {sides}, and as float64 in the other. "
                "Train on the column in one type."
            )
