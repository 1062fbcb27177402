"""How a row's bins are packed into int32 words, and where each column lies in a histogram.

A row holds its narrow columns (at most 256 bins) as bytes, then its wide columns as 16-bit halves. Each part is padded
to 16 bytes. A histogram is a list of 256-bin windows: one for each narrow column, then four for each 1,024 bins of a
wide one. Each of these parts is padded to 16 windows.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.runtime.metal import metal_safe

WINDOW = 256
GROUP = 16
"""Windows that one block of a kernel holds in shared memory."""
SPAN = 4 * WINDOW
"""A wide column takes its bins in multiples of this."""


def round_up(size: int, step: int) -> int:
    """The least multiple of `step` that is at least `size`."""
    return size + -size % step


@dataclasses.dataclass(frozen=True)
class Packing:
    """`narrow` columns of one byte, followed by one wide column for each bin count in `wide`."""

    narrow: int
    wide: tuple[int, ...] = ()

    @property
    def narrow_windows(self) -> int:
        return round_up(self.narrow, GROUP)

    @property
    def windows(self) -> int:
        return self.narrow_windows + round_up(sum(self.wide) // WINDOW, GROUP)

    @property
    def words(self) -> int:
        return (self.narrow_windows + round_up(2 * len(self.wide), 16)) // 4

    def first_windows(self) -> np.ndarray:
        """Each column's first window."""
        ends = np.cumsum([0, *self.wide]) // WINDOW
        return np.concatenate([np.arange(self.narrow), self.narrow_windows + ends[:-1]]).astype(np.int32)

    def fields(self) -> np.ndarray:
        """Each column's place in a row, for `read_field`: twice its byte offset, plus 1 if it is wide."""
        halves = self.narrow_windows + 2 * np.arange(len(self.wide))
        return np.concatenate([2 * np.arange(self.narrow), 2 * halves + 1]).astype(np.int32)

    def pack(self, bins: Array) -> Array:
        """int32[rows, words] from int32[rows, columns]."""
        parts = []
        for part, bits in ((bins[:, : self.narrow], 8), (bins[:, self.narrow :], 16)):
            if part.shape[1]:
                padded = jnp.pad(part, ((0, 0), (0, -part.shape[1] % (128 // bits))))
                lanes = padded.reshape(len(part), -1, 32 // bits)
                parts.append((lanes << np.arange(0, 32, bits, dtype=np.int32)[None, None]).sum(2, dtype=jnp.int32))
        return jnp.concatenate(parts, 1)

    def by_column(self, words: Array, spare_bytes: int = 0) -> Array | None:
        """uint8[4 * words, rows padded to 512]: a copy for routing and for column samples, which read few columns.

        It is None where it would not pay: for few rows, for sparse ones, and with wide columns. Long rows get it only
        on a GPU, and within `spare_bytes`.
        """
        (rows, length), on_cpu = words.shape, jax.default_backend() == "cpu"
        affordable = length <= 16 or (not on_cpu and 4 * rows * length <= spare_bytes)
        if rows < 1 << (15 if on_cpu else 18) or not length or not affordable or self.wide:
            return None
        return jnp.pad(metal_safe(lambda x: x.view(jnp.uint8), words).T, ((0, 0), (0, -len(words) % 512)))

    def unpack(self, words: Array) -> Array:
        """int32[rows, columns] from int32[rows, words]."""
        split = self.narrow_windows // 4
        parts = ((words[:, :split], jnp.uint8, self.narrow), (words[:, split:], jnp.uint16, len(self.wide)))
        return jnp.concatenate(
            [part.view(kind)[:, :count].astype(jnp.int32) for part, kind, count in parts if count], 1
        )


def word_of(field: Array) -> Array:
    """The word of a row that holds this field."""
    return field >> 3


def read_field(word: Array, field: Array) -> Array:
    """The bin that `field` names within its word."""
    return (word >> ((field & 6) << 2)) & ((field & 1) * 0xFF00 + 0xFF)


def pack_bits(flags: Array) -> Array:
    """int32[..., n / 32] bit sets from bool[..., n], lowest bit first."""
    lanes = flags.reshape(*flags.shape[:-1], -1, 32).astype(jnp.int32)
    return (lanes << lax.broadcasted_iota(jnp.int32, lanes.shape, lanes.ndim - 1)).sum(-1, dtype=jnp.int32)


def unpack_bits(words: Array) -> Array:
    """The inverse of `pack_bits`."""
    places = lax.broadcasted_iota(jnp.int32, (*words.shape, 32), words.ndim)
    return ((words[..., None] >> places) & 1).astype(bool).reshape(*words.shape[:-1], 32 * words.shape[-1])
