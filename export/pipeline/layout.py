"""Where each tensor goes in the weights file. Shapes and formats settle that before any weight is read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch

from export.calibration.experts import RoutedExperts
from export.definition import Definition
from quantize import anchors
from quantize.formats import FINE, Format, fine_format
from quantize.layer import quantized_linears
from quantize.ternary import ternary_format, ternary_linears
from runtime.bundle import ALIGNMENT, StoredMatrix, StoredTensor
from runtime.bundle.vision import TOWER
from runtime.bundle.weights import ANCHORS, EMBEDDING, OUTPUT, PLACES
from runtime.errors import DeltaportError

SLAB_WEIGHTS = 2**22
"""The two tables are read and written in runs of rows that hold about this many weights."""
TOWER_FORMAT = Format(8, 32, zeros=False)
"""docs/pictures.md says what fewer bits would cost."""

Formats = Mapping[str, Format]


@dataclass(frozen=True)
class Shapes:
    tensors: dict[str, tuple[int, ...]]
    """Every tensor of the bundle as it would be in float."""
    matrices: dict[str, tuple[int, int]]
    """Those that can be quantized."""
    fixed: dict[str, Format]
    """The matrices that only one format suits: the ternary ones, and the vision tower's."""
    stacks: dict[str, tuple[int, int]]
    """For each matrix that is a stack of experts, how many it holds and how many a token reads."""

    @classmethod
    def of(cls, definition: Definition) -> Self:
        tensors: dict[str, tuple[int, ...]] = {}
        matrices: dict[str, tuple[int, int]] = {}
        fixed: dict[str, Format] = {}
        stacks: dict[str, tuple[int, int]] = {}
        for part in definition.parts:
            module = definition.load(part, "meta")
            tensors |= {f"{part}.{key}": _shape(f"{part}.{key}", tensor) for key, tensor in module.state_dict().items()}
            ternary, stacked = ternary_linears(module), RoutedExperts(module).stacks()
            for key in [*quantized_linears(module), *ternary, *stacked]:
                rows, columns = tensors[f"{part}.{key}"]
                matrices[f"{part}.{key}"] = rows, columns
            fixed |= {f"{part}.{key}": ternary_format(linear.in_features) for key, linear in ternary.items()}
            if part.startswith(TOWER):
                fixed |= {f"{part}.{key}": TOWER_FORMAT for key in quantized_linears(module)}
            stacks |= {f"{part}.{key}": (each.experts.count, each.router.active) for key, each in stacked.items()}
        tables = dict.fromkeys(
            [OUTPUT] + [EMBEDDING] * (not definition.tied), (definition.table_rows, definition.hidden)
        )
        return cls(tensors | tables, matrices | tables, fixed, stacks)


def _shape(name: str, tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.dtype != torch.float32 or not tensor.ndim:
        raise DeltaportError(
            f"{name} is {tensor.dtype} of shape {list(tensor.shape)}, but a parameter or a persistent buffer "
            "must be float32 and have an axis"
        )
    return tuple(tensor.shape)


@dataclass(frozen=True)
class Layout:
    tensors: dict[str, StoredTensor]
    matrices: dict[str, StoredMatrix]
    nbytes: int

    @classmethod
    def of(cls, shapes: Shapes, formats: Formats) -> Self:
        """A matrix that has no format is stored in float32."""
        tensors, end, wanted = {}, 0, dict(shapes.tensors)
        rows, hidden = wanted[OUTPUT]
        if OUTPUT in formats and (count := anchors.anchor_count(rows)):
            wanted, formats = wanted | {ANCHORS: (count, hidden), PLACES: (rows,)}, {**formats, ANCHORS: anchors.FORMAT}
        for name, shape in wanted.items():
            fields = {name: (torch.int32 if name == PLACES else torch.float32, shape)}
            if name in formats:
                fields = {f"{name}.{key}": field for key, field in formats[name].fields(*shape).items()}
            for key, (dtype, field_shape) in fields.items():
                record = {"dtype": str(dtype).removeprefix("torch."), "shape": field_shape}
                tensors[key] = stored = StoredTensor.model_validate(record | {"offset": end + -end % ALIGNMENT})
                end = stored.offset + stored.nbytes
        fine = {f"{name}.{FINE}": fine_format(wanted[name][1]) for name, form in formats.items() if form.fine_rows}
        matrices = {
            name: StoredMatrix(bits=form.bits, block=form.block) for name, form in (fine | dict(formats)).items()
        }
        return cls(tensors, matrices, end)


def within[T](part: str, named: Mapping[str, T]) -> dict[str, T]:
    """The entries of one part, by their keys in its `state_dict`."""
    return {name.removeprefix(f"{part}."): value for name, value in named.items() if name.startswith(f"{part}.")}


def slabs(definition: Definition) -> Iterator[slice]:
    """The runs of rows that cover a table."""
    step = max(1, SLAB_WEIGHTS // definition.hidden)
    return (slice(start, start + step) for start in range(0, definition.table_rows, step))
