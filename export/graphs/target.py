"""Everything in which the programs of a bundle can differ. Each provider's file in `targets` fills it in."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch
from torch import Tensor

from runtime.bundle import Provider, Role

Key = tuple[Role, int | None]
"""A graph's role, and its only width if it has one."""
Lowering = Callable[..., Any]
"""`(tracer, *arguments)` gives the traced result, or NotImplemented to leave the operator to the next in line."""


@dataclass(frozen=True)
class Target:
    provider: Provider
    onnxruntime: tuple[int, ...] = ()
    """The oldest version that has its operators."""
    serves: Callable[[Collection[str]], bool] = lambda matrices: True
    """Whether it would differ from the other targets, for a model with these quantized matrices."""
    speculates: bool = True
    """Whether it has the graphs to guess tokens and to take them back."""
    leaves: bool = False
    """Whether a draft layer's runners-up fill the rows of a verifying call, which would be padding."""
    vendor_kernels: bool = True

    # Shapes
    widths: tuple[int, ...] = ()
    padded: bool = True
    """Whether there is a graph for each of `widths`. If not, one graph reads any number of tokens up to that."""
    one_way_prompts: bool = False
    """Whether a recording costs so much memory that prompts always read the same set of states, after a `move`."""

    # Weights
    weights_as_inputs: bool = True
    """All graphs can share an input. An initializer is a constant, which the provider may repack."""
    products: torch.dtype = torch.float32
    """The type of quantized matrix products and of attention caches."""
    halves: bool = True
    """Whether it takes float16 weights as they are stored. If not, the runtime widens them as it loads them."""
    feed: torch.dtype = torch.float32
    int8_activations: bool = False
    two_bits: tuple[int, ...] | None = None
    """The ONNX Runtime from which it has a fast kernel for 2-bit weights. None widens them to 4 bits at load."""
    slab: int | None = None
    """The most weights in one product. A larger matrix is multiplied in runs of rows, one after another."""

    # Operators
    lowerings: Mapping[str, Lowering] = field(default_factory=dict)
    """They come before the common ones. A custom operator without any runs its portable body."""
    deep_attention: Lowering | None = None
    """Lowers `attend` in the graph for single tokens deep in a context."""
    stream: Callable[[Tensor], Tensor] = Tensor.float
    """From the fed embeddings to the first layer's input, in float32."""
    experts: Lowering | None = None
    """Lowers `Step.route`."""

    # The head
    candidates: Callable[[Tensor, int, int], tuple[Tensor, Tensor]] | None = None
    """`(logits, vocabulary, k)` gives the k largest of each row and their ids, so the rest can stay on the device."""
    leaps: bool = False
    """Whether round trips cost it so much that it gets the graphs to decode several tokens by itself."""

    # Finished graphs
    own_graphs: Mapping[Key, Callable[[], onnx.ModelProto]] = field(default_factory=dict)
    """What the provider needs whatever the model."""
    rewrites: tuple[Callable[[onnx.ModelProto], None], ...] = ()
    faults: Callable[[onnx.ModelProto], Iterator[str]] | None = None
    """Says why the provider would not run a graph whole, or would compute it wrongly."""
    optional: bool = False
    """Whether a fault costs the bundle this program. If not, it fails the build."""
