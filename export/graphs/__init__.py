"""From a model's definition to the ONNX graphs of a bundle."""

from export.graphs import aten, matrices  # noqa: F401 - they register their lowerings
from export.graphs.programs import write_decoder, write_programs

__all__ = ["write_decoder", "write_programs"]
