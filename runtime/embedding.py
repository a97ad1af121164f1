"""Looks tokens up on the host, in the mapped weights file, so that the table takes no memory on a GPU."""

from collections.abc import Sequence

import numpy as np

from runtime.bundle import Bundle


class Embedding:
    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        name = (
            "embedding.weight" if any(n.startswith("embedding.weight") for n in manifest.tensors) else "output.weight"
        )
        self._layout, self._scale = manifest.matrices.get(name), np.array(bundle.tensor("head.embedding_scale"))
        self._parts = {
            n.removeprefix(name): np.asarray(bundle.tensor(n)) for n in manifest.tensors if n.startswith(name)
        }

    def rows(self, tokens: Sequence[int]) -> np.ndarray:
        """The first layer's input, (tokens, hidden) in float32."""
        parts = {suffix: table.take(tokens, 0) for suffix, table in self._parts.items()}
        if self._layout is None:
            return parts[""] * self._scale
        bits, scales = self._layout.bits, parts[".scales"][..., None]
        zeros = unpack(parts[".zeros"], bits)[:, : scales.shape[1], None] if ".zeros" in parts else 2 ** (bits - 1)
        values = (unpack(parts[".codes"], bits).astype(np.float32) - zeros) * scales
        return values.reshape(len(tokens), -1)[:, : len(self._scale)] * self._scale


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """One byte for each code along the last axis, low bits first."""
    fields = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


WIDE = "wide"
"""A graph input named `CODES@wide` takes 2-bit codes as 4-bit ones."""
WIDENED = (unpack(np.arange(256, dtype=np.uint8)[:, None], 2) + 6).reshape(256, 2, 2) @ np.array([1, 16], np.uint8)
"""For each byte of 2-bit codes around a zero of 2, the two bytes of 4-bit codes around a zero of 8."""
