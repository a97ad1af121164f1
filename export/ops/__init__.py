"""Operators that a provider may have a fused kernel for. Each has a portable body in plain PyTorch."""

from export.ops.attention import attend, attend_all, rotate, rotation
from export.ops.norm import gated_norm, rms_norm
from export.ops.scan import delta_gates, scan
from export.ops.window import delay, last_rows, short_conv

__all__ = [
    "attend",
    "attend_all",
    "delay",
    "delta_gates",
    "gated_norm",
    "last_rows",
    "rms_norm",
    "rotate",
    "rotation",
    "scan",
    "short_conv",
]
