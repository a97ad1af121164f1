"""The programs of a bundle, for each provider in order of preference."""

from export.graphs.target import Target
from export.graphs.targets import cpu, directml, webgpu

TARGETS: dict[str, Target] = directml.TARGETS | webgpu.TARGETS | cpu.TARGETS
