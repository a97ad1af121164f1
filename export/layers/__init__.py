"""The layers that families are assembled from. Activations are (tokens, hidden): one sequence, with no batch axis.

On DirectML a quantized linear layer returns float16, so layers call `.float()` where the range matters.
"""

from export.layers.attention import Attention
from export.layers.basic import MLP, Block, Residual, RMSNorm, linear, merge, parameter
from export.layers.deltanet import GatedDeltaNet, ShortConv
from export.layers.head import Draft, Head

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "Draft",
    "GatedDeltaNet",
    "Head",
    "RMSNorm",
    "Residual",
    "ShortConv",
    "linear",
    "merge",
    "parameter",
]
