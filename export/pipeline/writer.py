"""Writes tensors at their places in the weights file."""

import os
from dataclasses import dataclass
from typing import BinaryIO

from torch import Tensor

from export.pipeline.layout import Layout
from quantize.formats import QuantizedMatrix


@dataclass(frozen=True)
class WeightWriter:
    file: BinaryIO
    layout: Layout

    def write(self, name: str, value: Tensor | QuantizedMatrix, first_row: int = 0) -> None:
        """Writes a whole tensor, or its rows from `first_row` on."""
        if isinstance(value, QuantizedMatrix):
            for key, field in value.pack().items():
                self.write(f"{name}.{key}", field, first_row)
            return
        stored, array = self.layout.tensors[name], value.contiguous().cpu().numpy()
        assert (array.dtype.name, array.shape[1:]) == (stored.dtype, stored.shape[1:]), name
        self.file.seek(stored.offset + first_row * (stored.nbytes // stored.shape[0]))
        self.file.write(array.data)

    def sync(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())
