"""Times a contestant, and watches the GPU's memory meanwhile."""

import subprocess
from pathlib import Path
from time import perf_counter
from typing import Self

from benchmarks.gpu.contestants import Contestant, Shape
from benchmarks.gpu.report import Result
from benchmarks.peers import output_of

FAILURES = (subprocess.SubprocessError, OSError, ValueError)
QUERY_MEMORY = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]


class GpuMemory:
    """The most that NVIDIA's first GPU held within a `with` block, beyond what it held before. None on other GPUs."""

    peak_mib: int | None = None

    def __enter__(self) -> Self:
        try:
            self.before = int(output_of(*QUERY_MEMORY, timeout=20))
        except FAILURES:
            self.poller = None
        else:
            self.poller = subprocess.Popen([*QUERY_MEMORY, "--loop-ms=200"], stdout=subprocess.PIPE, text=True)
        return self

    def __exit__(self, *exception: object) -> None:
        if self.poller:
            self.poller.terminate()
            samples = [int(word) for word in self.poller.communicate()[0].split() if word.isdigit()]
            self.peak_mib = max(samples) - self.before if samples else None


def measure(shape: Shape, contestant: Contestant) -> Result:
    result, model, began = Result(shape.name, contestant.label), shape.folder / contestant.model, perf_counter()
    if not model.exists():
        result.error = "its model could not be made"
        return result
    result.model_bytes = model_bytes(model)
    try:
        with GpuMemory() as memory:
            result.prefill, result.decode, result.reported = contestant.time(model)
        result.gpu_mib = memory.peak_mib
    except FAILURES as error:
        result.error = str(error)
    result.seconds = round(perf_counter() - began, 1)
    return result


def model_bytes(model: Path) -> int:
    """Weights and graphs, without a tokenizer."""
    files = [model] if model.is_file() else model.rglob("*")
    return sum(file.stat().st_size for file in files if file.suffix in {".gguf", ".onnx", ".gz", ".data", ".bin"})
