"""The machine's GPUs, and the choice among them."""

import platform
import sys

import psutil

from runtime.errors import DeltaportError
from runtime.providers.adapters.adapter import Adapter
from runtime.providers.adapters.dxgi import dxgi_adapters, is_integrated
from runtime.providers.adapters.vulkan import vulkan_adapters

__all__ = ["Adapter", "choose_adapter", "list_adapters", "usable_bytes"]


def list_adapters() -> list[Adapter]:
    if sys.platform == "darwin":
        return [Adapter(0, "Apple GPU", platform.mac_ver()[0], 0, psutil.virtual_memory().total)]
    return dxgi_adapters() if sys.platform == "win32" else vulkan_adapters()


def usable_bytes(adapter: Adapter) -> int:
    """A discrete GPU reaches shared memory only across its bus, many times slower, so that does not count."""
    integrated = not adapter.dedicated_bytes or (sys.platform == "win32" and is_integrated(adapter.index))
    return adapter.dedicated_bytes + adapter.shared_bytes * integrated


def choose_adapter(adapters: list[Adapter], wanted: int | str | None) -> Adapter:
    """Picks by index or by part of the name. By default, takes the real GPU with the most memory of its own."""
    if not adapters:
        raise DeltaportError(
            "Windows reports no DirectX 12 GPU" if sys.platform == "win32" else "Vulkan reports no GPU"
        )
    if wanted is not None:
        text = str(wanted).casefold()
        matches = [a for a in adapters if text == str(a.index)] or [
            a for a in adapters if text in a.name.casefold() and len(text) > 1
        ]
        if not matches:
            listed = ", ".join(f"{adapter.index} ({adapter.name})" for adapter in adapters)
            raise DeltaportError(f"there is no adapter {wanted!r}. This machine has: {listed}")
        adapters = matches
    return max(adapters, key=lambda adapter: (not adapter.software, adapter.dedicated_bytes))
