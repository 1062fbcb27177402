"""Text that was probably meant as numbers: a CSV reader makes text of a whole column for one "?" in it."""

import math
import re
from collections.abc import Sequence

_LIKE_A_NUMBER = re.compile(
    r"\s*[-+\u2212(]?[$€£¥]?\s*(\d+([\s,.']\d{3})*([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£)]?\s*"
)
"""Also as spreadsheets write them: 1,234.5 or 1,5 or $3 or 12%."""
_LEAST_NUMBERS = 10
"""Fewer, as in "2", "3", "4", "5 or more", make good levels."""
_LEAST_SHARE = 0.8
_PROBED = 200


def _parse(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def stray_value(texts: Sequence[str]) -> str | None:
    """Of distinct texts that nearly all look like numbers, a phrase on what keeps them from being so; else None."""
    probed = texts[:: max(1, len(texts) // _PROBED)]
    alike = sum(_LIKE_A_NUMBER.fullmatch(text) is not None for text in probed)
    if alike < max(_LEAST_NUMBERS, _LEAST_SHARE * len(probed)):
        return None
    if strays := [text for text in texts if math.isnan(_parse(text))]:
        stray = next((text for text in strays if not _LIKE_A_NUMBER.fullmatch(text)), strays[0])
        return f"{stray!r} is no number"
    # The stray value may have gone to another part of a split. Whole numbers as text are often codes, though.
    return next((f"its values are numbers such as {text!r}" for text in probed if _parse(text) % 1 > 0), None)
