"""The one graph of the genai format. Other programs run it, on the CPU or on WebGPU, with settings of their own."""

from dataclasses import replace

from export.graphs.decoder import name_lengths
from export.graphs.targets import cpu
from export.graphs.targets.webgpu import rewrites

TARGET = replace(
    cpu.TARGETS["cpu-fused"],
    speculates=False,
    rewrites=(rewrites.end_in_kernels, name_lengths),
)
