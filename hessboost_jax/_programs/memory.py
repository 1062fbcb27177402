"""The memory of the default device, and the refusal of arrays that it cannot hold."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SURELY_FITS = 1 << 27
"""Smaller needs are spared asking the device."""


@functools.cache
def _host_bytes() -> int | None:
    """The machine's memory, or a container's limit, with the swap. None where swap has no set size, as on macOS."""
    try:
        swap = re.findall(r"SwapTotal:\s*(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        return None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No limit is written as "max".
            limits.append(int(Path(path).read_text()))
    return min(limits) + 1024 * sum(map(int, swap))


def default_device() -> Any:
    """Where a call runs unless one of its arrays is pinned elsewhere."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def capacity() -> int | None:
    """The most bytes that JAX can hold on its default device, or None if that is not known."""
    device = default_device()
    return _host_bytes() if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit") or None


def spare_bytes() -> int:
    """The most that a copy may take which is made only for speed."""
    return (capacity() or 0) // 16


def refuse_too_large(needs: Mapping[str, tuple[int, str]]) -> None:
    """Raises if arrays that exist together cannot fit even on an idle device.

    Args:
        needs: By the name of each, its bytes and what would make it smaller.
    """
    total = sum(size for size, _ in needs.values())
    if total <= _SURELY_FITS or (limit := capacity()) is None or total <= limit:
        return
    sizes = ", and ".join(f"{name} would take {size / 2**30:,.2f} GiB" for name, (size, _) in needs.items())
    # Shrinking a part helps only if the rest fits, or if the rest must shrink as well.
    enough = [remedy for size, remedy in needs.values() if total - size < limit]
    remedies = " ".join(enough or (remedy for _, remedy in needs.values()))
    raise ValueError(f"{sizes[0].upper()}{sizes[1:]}, but the device has {limit / 2**30:,.2f} GiB. {remedies}")
