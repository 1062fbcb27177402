"""The members' weights, by greedy selection with replacement on out-of-fold margins (Caruana and others, 2004).

Margins are mixed by NumPy, one rounded operation at a time, so the mixtures do not depend on the device.
"""

from collections.abc import Callable, Sequence

import numpy as np

_PICKS = 12
_STRETCH, _MOST_STRETCHES = 1 / 32, 8


def mixture(origin: np.ndarray, margins: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """`origin`, plus the weighted sum of how far each member's trees have moved the margins from there."""
    total = origin
    for margin, weight in zip(margins, weights.astype(np.float32), strict=True):
        total = total + weight * (margin - origin) if weight else total
    return total


def select(
    origin: np.ndarray, margins: Sequence[np.ndarray], rounds: np.ndarray, limit: float, loss: Callable[..., float]
) -> np.ndarray:
    """float32[members]. The `rounds` of the members with a weight add up to at most `limit`."""

    def loss_at(weights: np.ndarray) -> float:
        return loss(mixture(origin, margins, weights))

    counts, one = np.zeros(len(margins)), np.eye(len(margins))
    best, lowest = counts, loss(origin)
    for picks in range(1, _PICKS + 1):
        trials = [each for each in counts + one[rounds > 0] if rounds[each > 0].sum() <= limit]
        if not trials:
            break
        losses = [loss_at(trial / picks) for trial in trials]
        counts = trials[int(np.argmin(losses))]
        if min(losses) < lowest:
            best, lowest = counts / picks, min(losses)
    # Each member stopped where its own noise began to hurt. Their mean has less noise, so it can go further.
    stretched = best
    for step in range(1, _MOST_STRETCHES + 1):
        if (trial := loss_at(best * (1 + step * _STRETCH))) >= lowest:
            break
        stretched, lowest = best * (1 + step * _STRETCH), trial
    return stretched.astype(np.float32)
