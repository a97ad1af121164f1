"""Operators that a provider may have a fused kernel for. Each has a portable body in plain PyTorch."""

from export.ops.attention import attend, rotate, rotation
from export.ops.norm import rms_norm
from export.ops.scan import scan
from export.ops.window import delay, last_rows, short_conv

__all__ = ["attend", "delay", "last_rows", "rms_norm", "rotate", "rotation", "scan", "short_conv"]
