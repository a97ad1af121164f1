"""The layers that families are assembled from. Activations are (tokens, hidden): one sequence, with no batch axis.

On a GPU a quantized linear layer returns float16, so layers call `.float()` where the range matters.
"""

from export.layers.attention import Attention
from export.layers.basic import (
    Block,
    Branch,
    NormedResidual,
    Parallel,
    Residual,
    RMSNorm,
    linear,
    merge,
    parameter,
    scaled,
)
from export.layers.deltanet import GatedDeltaNet, KimiDelta, ShortConv
from export.layers.experts import Experts, Mixture, Router
from export.layers.head import Draft, Head
from export.layers.latent import LatentAttention
from export.layers.lightning import LightningAttention
from export.layers.mamba import Mamba2
from export.layers.mlp import MLP, SQUARED_RELU, SWIGLU, Activation, squared_relu

__all__ = [
    "MLP",
    "SQUARED_RELU",
    "SWIGLU",
    "Activation",
    "Attention",
    "Block",
    "Branch",
    "Draft",
    "Experts",
    "GatedDeltaNet",
    "Head",
    "KimiDelta",
    "LatentAttention",
    "LightningAttention",
    "Mamba2",
    "Mixture",
    "NormedResidual",
    "Parallel",
    "RMSNorm",
    "Residual",
    "Router",
    "ShortConv",
    "linear",
    "merge",
    "parameter",
    "scaled",
    "squared_relu",
]
