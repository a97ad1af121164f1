"""A traced call of a whole model, with the ports of a standard decoder. docs/genai.md describes them."""

import onnx
import torch
from torch import Tensor, nn

from export import ops
from export.genai import ports
from export.graphs.lengths import CONTEXT, TOKENS
from export.graphs.tracer import Tracer
from export.step import Recurrence, Step

_MEMORIES = {"window": "conv", "state": "recurrent"}
"""genai's word for each state that a layer names."""


class DecoderStep(Step):
    def __init__(self, tracer: Tracer) -> None:
        """The mask has a 1 for each token so far, and may go on with zeros."""
        seen = tracer.input(ports.MASK, (1, CONTEXT), torch.int64).float().sum([1])
        ones = (seen * 0 + 1).expand(TOKENS)  # only a traced tensor can take a dynamic length
        tokens = ones.sum([0], keepdim=True)
        last = torch.maximum(seen, tokens) - 1  # a first call may end in padding
        super().__init__((ones.cumsum(0) + (last - tokens)).int(), slots=torch.empty(0))
        self.tracer, self.last, self.layer = tracer, last.int(), 0
        self.presents: dict[str, Tensor] = {}

    def recur(self, owner: nn.Module, name: str, shape: tuple[int, ...], update: Recurrence, *rows: Tensor) -> Tensor:
        past = ports.past(_MEMORIES[name]) % self.layer
        output, after = update(*rows, self.tracer.input(past, (1, *shape)).reshape(shape), None)
        self.presents[ports.present(past)] = after[None]
        return output

    def attend(self, owner: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pasts = [ports.past(memory) % self.layer for memory in ("key", "value")]
        keys, values = (self.tracer.input(past, (1, k.shape[1], CONTEXT, k.shape[2])) for past in pasts)
        output, *caches = ops.attend(q, k, v, keys, values, self.last, self.slots)  # the kernel needs no other place
        self.presents.update(zip(map(ports.present, pasts), caches, strict=True))
        return output


def name_lengths(model: onnx.ModelProto) -> None:
    """Gives the ports' lengths their usual names. The tracer has one for a cache before and after a call."""
    for port in (*model.graph.input, *model.graph.output):
        context = "past_sequence_length" if port.name != ports.present(port.name) else "total_sequence_length"
        for size in port.type.tensor_type.shape.dim:
            if size.dim_param:
                size.dim_param = {"tokens": "sequence_length", "context": context}[size.dim_param]
