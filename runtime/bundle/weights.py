"""Reads the mapped weights file: rows of the embedding, and whole tensors in the form that a graph takes them."""

from collections.abc import Sequence

import numpy as np

from runtime.bundle.folder import Bundle
from runtime.bundle.ports import Weight


def unpack(packed: np.ndarray, bits: int) -> np.ndarray:
    """One byte for each code along the last axis, low bits first."""
    fields = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(fields, -1).reshape(*packed.shape[:-1], -1)


_BYTES = np.arange(256, dtype=np.uint8)[:, None]
WIDENED = (unpack(_BYTES, 2) + 6).reshape(256, 2, 2) @ np.array([1, 16], np.uint8)
"""For each byte of 2-bit codes around a zero of 2, the two bytes of 4-bit codes around a zero of 8."""


def read_weight(bundle: Bundle, port: Weight, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    rows = bundle.tensor(port.tensor)[port.first_row :]
    if port.form == "transposed":
        rows = rows[: shape[1]].reshape(shape[::-1]).T
    elif port.form == "widened":
        rows = WIDENED.take(rows, 0).reshape(shape)
    return np.ascontiguousarray(rows[: shape[0]], dtype)


class Embedding:
    """Looks tokens up on the host, so that the table takes no memory on a GPU."""

    def __init__(self, bundle: Bundle) -> None:
        manifest = bundle.manifest
        tied = not any(name.startswith("embedding.weight") for name in manifest.tensors)
        table = "output.weight" if tied else "embedding.weight"
        names = [name for name in manifest.tensors if name.startswith(table)]
        self._parts = {name.removeprefix(table): np.asarray(bundle.tensor(name)) for name in names}
        self._scale = np.array(bundle.tensor("head.embedding_scale"))
        self._layout = manifest.matrices.get(table)
        self._codes = unpack(_BYTES, self._layout.bits if self._layout else 8).astype(np.float32)
        """The codes in each byte."""

    def rows(self, tokens: Sequence[int]) -> np.ndarray:
        """The first layer's input, (tokens, hidden) in float32."""
        parts = {suffix: table.take(tokens, 0) for suffix, table in self._parts.items()}
        if self._layout is None:
            return parts[""] * self._scale
        scales = parts[".scales"].astype(np.float32)
        values = self._codes.take(parts[".codes"], 0).reshape(*scales.shape, -1)
        if ".zeros" in parts:
            values -= self._codes.take(parts[".zeros"], 0).reshape(len(tokens), -1, 1)[:, : scales.shape[1]]
        else:
            values -= 2 ** (self._layout.bits - 1)
        values *= scales[..., None]
        return values.reshape(len(tokens), -1)[:, : len(self._scale)] * self._scale
