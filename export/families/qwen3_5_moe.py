"""Qwen3.5 and 3.6 with experts, and Qwen3-Next, which differs from them only in the order of some rows."""

from typing import Literal

import torch

from export.config import Size
from export.definition import Weights
from export.families.qwen3_5 import Qwen35, Qwen35Config
from export.families.shared import Projections, experts, mlp
from export.layers import Branch, Mixture, Router, linear


class Qwen35MoeConfig(Qwen35Config):
    intermediate_size: Size = 1  # no layer has a dense MLP
    num_experts: Size
    num_experts_per_tok: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size
    norm_topk_prob: Literal[True] = True
    decoder_sparse_step: Literal[1] = 1
    use_sliding_window: Literal[False] = False


class Qwen35Moe(Qwen35):
    config_type = Qwen35MoeConfig
    config: Qwen35MoeConfig

    def feed_forward(self, w: Weights) -> Branch:
        c = self.config
        return Mixture(
            Router(w("gate.weight", c.num_experts, self.hidden), c.num_experts_per_tok),
            experts(w.at("experts"), c.num_experts, self.hidden, c.moe_intermediate_size),
            shared=mlp(w.at("shared_expert"), self.hidden, c.shared_expert_intermediate_size),
            gate=w("shared_expert_gate.weight", 1, self.hidden),
        )


class Qwen3Next(Qwen35Moe):
    def deltanet_inputs(self, w: Weights, channels: int, values: int, heads: int) -> Projections:
        """The checkpoint holds the rows of each key head together: its q, k, v and z, and its b and a."""
        groups, dk = self.config.linear_num_key_heads, self.config.linear_key_head_dim
        qkvz = w("in_proj_qkvz.weight", channels + values, self.hidden).unflatten(0, (groups, -1))
        *qkv, z = (part.flatten(0, 1) for part in qkvz.split([dk, dk, values // groups, values // groups], 1))
        b, a = w("in_proj_ba.weight", 2 * heads, self.hidden).unflatten(0, (groups, 2, -1)).unbind(1)
        return linear(torch.cat(qkv)), linear(z), linear(a.flatten(0, 1)), linear(b.flatten(0, 1))
