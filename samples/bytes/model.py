"""A byte-level language model with a hierarchy of delays in place of attention, and its definition for a build.

Level i mixes into each position the one 2^i before it. So L levels see 2^L bytes, each along one path, and a text of
N bytes that is seen whole costs O(N log N). The design is our own, inspired by VBS-NN (github.com/ega4l/VBS-NN).
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from export import ops
from export.config import Config, Size
from export.definition import Definition, Weights
from export.layers import Head
from export.step import Step
from quantize.groups import Fold, ScaleGroup

EPS = 1e-5


class Level(nn.Module):
    """Plain PyTorch but for `step.recur`, which carries the last `distance` rows from one call to the next."""

    def __init__(self, hidden: int, inner: int, distance: int) -> None:
        super().__init__()
        self.window = distance, hidden
        self.mix_norm, self.mlp_norm = nn.RMSNorm(hidden, EPS), nn.RMSNorm(hidden, EPS)
        self.gate = nn.Linear(2 * hidden, hidden)
        self.message = nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, hidden))
        self.up, self.down = nn.Linear(hidden, 2 * inner, bias=False), nn.Linear(inner, hidden, bias=False)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        """x is (tokens, hidden)."""
        here = self.mix_norm(x)
        earlier = step.recur(self, "earlier", self.window, ops.delay, here)
        x = x + self.gate(torch.cat([here, earlier], 1)).sigmoid() * self.message(earlier)
        gate, up = self.up(self.mlp_norm(x)).chunk(2, 1)
        return x + self.down(F.silu(gate) * up)

    def scale_groups(self) -> list[ScaleGroup]:
        """Optional: where AWQ can hide a scale on a matrix's input."""
        return [
            ScaleGroup((self.up,), (Fold(self.mlp_norm.weight),)),
            ScaleGroup((self.down,), (Fold(self.up.weight[self.down.in_features :]),)),
        ]


class ByteConfig(Config):
    intermediate_size: Size


class ByteModel(nn.Module):
    """The whole model, for training."""

    def __init__(self, config: ByteConfig) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        self.levels = nn.ModuleList(level(config, index) for index in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, EPS)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(self, text: Tensor) -> Tensor:
        """From bytes (length,) to the logits (length, 256) of the byte after each."""
        x, step = self.embedding(text), Step.start(len(text))
        for each in self.levels:
            x = each(x, step)
        return self.lm_head(self.norm(x))


def level(config: ByteConfig, index: int) -> Level:
    return Level(config.hidden_size, config.intermediate_size, 2**index)


class ByteDefinition(Definition[ByteConfig]):
    """What `--definition` looks for: how a checkpoint of `ByteModel` becomes layers."""

    config_type = ByteConfig
    embedding_name = "embedding.weight"

    def layer(self, index: int, weights: Weights) -> nn.Module:
        return weights.at(f"levels.{index}").fill(level(self.config, index))

    def head(self, weights: Weights) -> Head:
        return Head(weights.norm("norm", self.hidden, EPS))
