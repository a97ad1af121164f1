"""The memory, disk and time that a build will take, from shapes alone."""

import logging
import math
import shutil
import time
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from export.definition import Definition
from export.pipeline.layout import Shapes, within
from export.pipeline.settings import WINDOW, Settings
from export.pipeline.workspace import Workspace
from quantize.coupling import RANK
from quantize.products import linear
from runtime.bundle.vision import TOWER
from runtime.bundle.weights import EMBEDDING, OUTPUT
from runtime.errors import DeltaportError
from runtime.limits import memory_limit
from runtime.units import duration, size

log = logging.getLogger(__name__)

BASE_MEMORY = 2**30
"""Python with its libraries, and the slabs and logits that are in flight."""
ROUNDING_WORK, FEEDBACK_WORK = 800, 6000
"""The time to round one weight, in the operations that a large matrix product would do meanwhile."""
EFFICIENCY = 0.4
"""The share of that product's speed that whole builds reach: measured between 0.25 and 0.55."""


@dataclass(frozen=True)
class Estimate:
    layer_memory: int
    """For the work on one layer, on the device that calibrates."""
    host_memory: int
    disk: int
    seconds_by_part: dict[str, float]
    seconds: float

    @classmethod
    def of(
        cls, definition: Definition, shapes: Shapes, settings: Settings, tokens: int, nbytes: int, device: torch.device
    ) -> Self:
        """`tokens` counts the calibration text, and `nbytes` the bundle."""
        work, memory, pricing, sketches = {}, 0, 0.0, 0
        priced = settings.priced_windows(math.ceil(tokens / WINDOW)) * WINDOW
        for part in definition.parts:
            names = [name for name in shapes.matrices if name.startswith(f"{part}.")]
            if part == "head":
                names = [name for name in (OUTPUT, EMBEDDING) if name in shapes.matrices]
            matrices = [shapes.matrices[name] for name in names]
            weights = sum(rows * columns for rows, columns in matrices)
            held = visited = factoring = 0.0  # of a stack, one expert is in memory and a token visits a few
            for name, (rows, columns) in zip(names, matrices, strict=True):
                count, active = shapes.stacks.get(name, (1, 1))
                held, visited = held + rows * columns / count, visited + rows * columns * active / count
                factoring += count * columns**3 / 2
            squares = [columns**2 for _, columns in matrices]
            work[part] = 1.0 + weights * ROUNDING_WORK
            if part.startswith(TOWER):  # which is only rounded
                continue
            if settings.quant == "awq":
                passes = 0 if part == "head" else 2.5
                feedback = weights * FEEDBACK_WORK + 2 * sum(rows * columns**2 for rows, columns in matrices)
                work[part] += tokens * (2 * passes * visited + 2 * sum(squares)) + factoring + feedback
            dense = [shapes.matrices[name] for name in names if name not in shapes.stacks and part != "head"]
            sketch = sum(rows * min(rows, RANK) for rows, _ in dense) if settings.couples_rows else 0
            sketches += sketch
            pricing += priced * (6 * visited + sum(squares) + 4 * sketch) + factoring * bool(priced)
            if part != "head":
                floats = sum(map(math.prod, within(part, shapes.tensors).values()))
                floats -= 0 if priced else weights - int(held)  # a backward pass keeps every expert
                # The moments, twice if sensitivity is measured, and three more of the widest for its correction.
                moments = (1 + bool(priced)) * sum(squares) + 3 * max(squares, default=0) if tokens else 0
                memory = max(memory, 4 * max(2 * floats, floats + moments + 3 * sketch))  # a load merges copies
        if priced:  # one window's probabilities over the whole table, with their running sums and squares
            memory = max(memory, 3 * 4 * WINDOW * definition.table_rows)
        streams = 8 * tokens * definition.hidden
        widest = max(columns for name, (_, columns) in shapes.matrices.items() if not name.startswith(TOWER))
        kept = 2 * streams if shapes.stacks else streams // 2 + 2 * tokens * widest  # for experts, or a correction
        disk = nbytes + 4 * sketches + max(2 * streams, 4 * priced * definition.hidden * definition.depth)
        speed = EFFICIENCY * _operations_per_second(device)
        seconds = {part: amount / speed for part, amount in work.items()}
        return cls(memory, BASE_MEMORY + streams + kept, disk, seconds, sum(seconds.values()) + pricing / speed)

    def __str__(self) -> str:
        memory = size(self.layer_memory + self.host_memory)
        return f"about {duration(self.seconds)}, {memory} of memory and {size(self.disk)} of disk"

    def require(self, workspace: Workspace, device: torch.device) -> None:
        """Refuses a build that cannot fit."""
        needed = self.host_memory
        if device.type == "cpu":
            needed += self.layer_memory
        elif self.layer_memory > (free := torch.cuda.mem_get_info(device)[0]):
            raise DeltaportError(
                f"calibration needs about {size(self.layer_memory)} on the GPU, which has {size(free)} free. "
                "Add --device cpu"
            )
        limit, holder = memory_limit()
        if needed > limit:
            raise DeltaportError(
                f"the build needs about {size(needed)} of memory, and {holder} {size(limit)}. "
                "--quant rtn and fewer --calibration-tokens need less"
            )
        if needed > (available := psutil.virtual_memory().available):
            log.warning(f"The build needs about {size(needed)} of memory, and only {size(available)} is free")
        # Unfinished work is either continued or deleted, so its space counts as free.
        held = sum(file.stat().st_size for file in workspace.folder.rglob("*") if file.is_file())
        if self.disk > (free := shutil.disk_usage(workspace.folder).free + held):
            raise DeltaportError(
                f"the build needs about {size(self.disk)} of disk in {workspace.output.parent}, "
                f"which has {size(free)} free"
            )


def _operations_per_second(device: torch.device) -> float:
    side = 768 if device.type == "cpu" else 4096
    matrix, fastest = torch.ones(side, side, device=device), math.inf
    for _ in range(3):
        start = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * side**3 / fastest
