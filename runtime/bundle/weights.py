"""Reads the weights file: rows of the embedding, and whole tensors in the form that a graph takes them."""

import os
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from runtime.bundle.folder import Bundle
from runtime.bundle.manifest import WEIGHTS
from runtime.bundle.ports import Weight

OUTPUT, EMBEDDING, EMBEDDING_SCALE = "output.weight", "embedding.weight", "head.embedding_scale"
ANCHORS, PLACES = "output.anchors", f"{OUTPUT}.places"
"""If a bundle has them, each row of the output table is stored less the row of the anchors that its place names."""
_SMALL_ARRAY = 2**16
"""Windows takes fresh pages for each array of many more values, which is slower than filling it."""


def byte_codes(bits: int) -> np.ndarray:
    """For each value of a byte, the codes that it holds, low bits first: (256, 8 / bits) in float32."""
    return (np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1).astype(np.float32)


WIDENED = ((byte_codes(2) + 6).reshape(256, 2, 2) @ [1, 16]).astype(np.uint8)
"""For each byte of 2-bit codes around a zero of 2, the two bytes of 4-bit codes around a zero of 8."""


def read_weight(bundle: Bundle, port: Weight, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    rows = bundle.tensor(port.tensor)[port.first_row :]
    if port.form == "transposed":
        rows = rows[: shape[1]].reshape(shape[::-1]).T
    elif port.form == "widened":
        rows = WIDENED.take(rows[: shape[0]], 0).reshape(shape)
    return np.ascontiguousarray(rows[: shape[0]], dtype)


def embedding_name(tensors: Iterable[str]) -> str:
    """A tied table is stored once, as the head's."""
    return EMBEDDING if any(name.startswith(EMBEDDING) for name in tensors) else OUTPUT


class Table:
    """Looks up rows of the embedding or the head on the host, where they take no memory on a GPU."""

    def __init__(self, bundle: Bundle, table: str) -> None:
        manifest = bundle.manifest
        names = [name for name in manifest.tensors if name.startswith(table)]
        self._parts = {name.removeprefix(table): np.asarray(bundle.tensor(name)) for name in names}
        self._bundle, self._file = bundle, bundle.file(WEIGHTS).open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self.columns = manifest.tensors[EMBEDDING_SCALE].shape[0]
        self._layout = manifest.matrices.get(table)
        self._codes = byte_codes(self._layout.bits if self._layout else 8)
        self._anchors = Table(bundle, ANCHORS) if ".places" in self._parts else None

    def fill(self, target: np.ndarray, tokens: Sequence[int], scale: np.ndarray | float = 1.0) -> None:
        """Writes the tokens' rows, times `scale`, into the first rows of `target`."""
        self._bundle.check(WEIGHTS, os.fstat(self._file.fileno()))  # a mapped file that was cut short would crash
        step = max(1, _SMALL_ARRAY // self.columns)
        for start in range(0, len(tokens), step):
            some = tokens[start : start + step]
            np.multiply(self._rows(some), scale, out=target[start : start + len(some)])

    def _rows(self, tokens: Sequence[int]) -> np.ndarray:
        parts = {suffix: table.take(tokens, 0) for suffix, table in self._parts.items()}
        if self._layout is None:
            return parts[""]
        scales = parts[".scales"].astype(np.float32)
        values = self._codes.take(parts[".codes"], 0).reshape(*scales.shape, -1)
        if ".zeros" in parts:
            values -= self._codes.take(parts[".zeros"], 0).reshape(len(tokens), -1, 1)[:, : scales.shape[1]]
        else:
            values -= 2 ** (self._layout.bits - 1)
        values *= scales[..., None]
        rows = values.reshape(len(tokens), -1)[:, : self.columns]
        if self._anchors:
            rows += self._anchors._rows(parts[".places"].tolist())
        return rows
