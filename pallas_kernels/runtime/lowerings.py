"""Which of Pallas's CUDA lowerings work with this JAX and these cards. Pallas is imported only from here."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    from pallas_kernels.runtime.simt import Launcher

LOWERINGS = ("triton", "mosaic")
"""In the order that `auto` tries them."""
REQUIREMENT = ">=0.10.1,<=0.12.2"
"""The versions of JAX on which every kernel is known to lower, as in the CUDA extras."""
_AMPERE, _HOPPER = (8, 0), (9, 0)
_HOPPER_SHARED_BYTES = 112 << 10
"""Hopper lets a kernel declare more shared memory than the usual 48 KiB. Two such blocks fit a processor."""


class Unavailable(Exception):
    """A backend cannot run its kernels. The message says why."""


def cards() -> tuple[Any, ...]:
    """This machine's CUDA devices. It has none when lowering ahead of time for another."""
    try:
        return tuple(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return ()


def _capability(card: Any) -> tuple[int, ...]:
    return tuple(map(int, card.compute_capability.split(".")))


def launcher(name: str) -> "Launcher":
    """What runs kernels through this lowering, once a test kernel has run through it. Raises `Unavailable`."""
    if jax.__version_info__ < (0, 10):
        raise Unavailable(f"they need JAX 0.10 or newer, and this is {jax.__version__}")
    for card in cards():
        if _capability(card) < _AMPERE:
            raise Unavailable(f"they need an Ampere card or newer, and this is a {card.device_kind}")
        # Until 0.11, Mosaic opens every kernel with a fence that only Hopper has.
        if name == "mosaic" and _capability(card) < _HOPPER and jax.__version_info__ < (0, 11):
            raise Unavailable(f"mosaic needs JAX 0.11 or newer on a {card.device_kind}, and this is {jax.__version__}")
    try:
        return _probed(name, cards(), jax.sharding.get_abstract_mesh().abstract_device, jax.config.jax_default_device)  # type: ignore[attr-defined]
    except Exception as error:  # The lowerings rest on JAX's internals, which can fail in any way.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Unavailable(f"{name} fails on JAX {jax.__version__} ({type(error).__name__}: {cause})") from error


@functools.cache
def _probed(name: str, cards: tuple[Any, ...], abstract_device: Any, default_device: Any) -> "Launcher":
    from pallas_kernels.runtime.simt import Launcher, probe

    call, card = importlib.import_module(f"pallas_kernels.runtime.simt.{name}").call, cards[0] if cards else None
    launch = Launcher(call) if card is None else Launcher(call, card.core_count)
    if cards and all(_capability(each) == _HOPPER for each in cards):
        launch = Launcher(call, launch.processors, _HOPPER_SHARED_BYTES)
    probe.check(launch, card, abstract_device, default_device)
    return launch


def remedy() -> str:
    """What to do if no lowering works."""
    if any(_capability(card) < _AMPERE for card in cards()):
        return "Use a newer card, or the CPU, with JAX_PLATFORMS=cpu."
    return f"Install 'jax[cuda13]{REQUIREMENT}', or 'jax[cuda12]{REQUIREMENT}' for an older driver."
