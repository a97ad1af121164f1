"""Tensor layouts that several families have in common."""

from typing import Any

import torch
from torch import Tensor, nn

from export.config import AttentionConfig
from export.definition import Weights
from export.layers import MLP, SWIGLU, Activation, Experts, Mamba2, ShortConv, merge

Projections = tuple[nn.Linear, nn.Linear, nn.Linear, nn.Linear]
PROJECTIONS, MIXTRAL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def mlp(w: Weights, hidden: int, inner: int, bias: bool = False, activation: Activation = SWIGLU) -> MLP:
    ups = PROJECTIONS[:2] if activation.gated else PROJECTIONS[1:2]
    up = merge(*(w.linear(name, inner, hidden, bias) for name in ups))
    return MLP(up, w.linear("down_proj", hidden, inner, bias), activation)


def qkvo(w: Weights, c: Any, bias: bool = False, out_bias: bool = False) -> Projections:
    """The four projections of attention, for a config with `num_attention_heads`, `kv_heads` and `head_size`."""
    queries, keys = c.num_attention_heads * c.head_size, c.kv_heads * c.head_size
    rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
    q, k, v = (w.linear(name, count, c.hidden_size, bias) for name, count in rows.items())
    return q, k, v, w.linear("o_proj", c.hidden_size, queries, out_bias)


def head_options(c: AttentionConfig) -> dict[str, Any]:
    """The size of attention's heads and their rotation, as keywords for `Attention`."""
    return {"head_size": c.head_size, "frequencies": c.frequencies, "rotary_gain": c.rotary_gain}


def mamba(
    w: Weights, project: nn.Linear, out: nn.Linear, heads: int, taps: int, conv_bias: bool, **options: Any
) -> Mamba2:
    channels = project.out_features - out.in_features - heads
    conv = ShortConv(w("conv1d.weight", channels, 1, taps), w("conv1d.bias", channels) if conv_bias else None)
    a_log, dt_bias, skip = (w(name, heads) for name in ("A_log", "dt_bias", "D"))
    return Mamba2(project, out, conv=conv, a_log=a_log, dt_bias=dt_bias, skip=skip, **options)


def experts(
    w: Weights,
    count: int,
    hidden: int,
    inner: int,
    names: tuple[str, str, str] = PROJECTIONS,
    activation: Activation = SWIGLU,
) -> Experts:
    """Experts that are stacked in two tensors, or stored one by one with the gate, up and down matrices `names`."""
    stacked_up = "gate_up_proj" if activation.gated else "up_proj"
    if stacked_up in w:
        stacks = (
            w.require(stacked_up, count, inner * (1 + activation.gated), hidden),
            w.require("down_proj", count, hidden, inner),
        )

        def read(index: int) -> tuple[Tensor, Tensor]:
            up, down = (w.checkpoint.rows(name, slice(index, index + 1))[0] for name in stacks)
            return up, down

    else:
        shapes = list(zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True))
        shapes = shapes if activation.gated else shapes[1:]
        singles = [[w.require(f"{index}.{name}.weight", *shape) for name, shape in shapes] for index in range(count)]

        def read(index: int) -> tuple[Tensor, Tensor]:
            *ups, down = map(w.checkpoint.rows, singles[index])
            return torch.cat(ups), down

    return Experts(read, count, hidden, inner, activation, w.device)
