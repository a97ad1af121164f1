"""What each provider can do: the one place where the programs of a bundle differ."""

from dataclasses import dataclass
from typing import Literal

import torch


@dataclass(frozen=True)
class Target:
    provider: Literal["cpu", "dml"]
    fused: frozenset[str]
    """The custom operators that are lowered to a kernel. The others run their portable bodies."""
    products: torch.dtype = torch.float32
    """The type of quantized matrix products and of attention caches."""
    int8_activations: bool = False
    two_bits: bool = False
    """Whether it has a fast kernel for 2-bit weights. The others get them widened to 4 bits at load."""
    needs: tuple[str, ...] = ()
    fallback: bool = False
    """Serves only when a faster program computes wrongly on the user's device, so it has just the basic graphs."""

    @property
    def static(self) -> bool:
        """DirectML compiles a graph for each number of tokens, and those graphs share their weights as inputs.

        The CPU provider repacks the weights for each graph, so it gets one graph for any number of tokens.
        """
        return self.provider == "dml"


_CPU = frozenset({"rms_norm", "rotate", "attend"})

TARGETS = {
    "dml": Target("dml", frozenset({"rms_norm", "rotate"}), torch.float16),
    "dml-plain": Target("dml", frozenset(), fallback=True),
    "cpu-fused": Target("cpu", _CPU | {"scan"}, int8_activations=True, two_bits=True, needs=("LinearAttention",)),
    "cpu": Target("cpu", _CPU, int8_activations=True),
    "cpu-plain": Target("cpu", _CPU, fallback=True),
}
"""In order of preference."""
