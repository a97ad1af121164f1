"""One call of a model on some tokens, and what its layers remember between calls."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor, nn

from export import ops

Recurrence = Callable[..., tuple[Tensor, Tensor]]
"""`(*rows, state, count) -> (output, next state)`, where each of `rows` has one row per token.

`count` is None, or an int32 tensor (1,): then the next state must be the one after the first `count` rows.
"""


@dataclass
class Step:
    positions: Tensor
    """(tokens,) int32: where each token stands in the sequence."""
    slots: Tensor
    """(context,) int32: 0, 1, 2, ... for each place in an attention cache."""
    memory: dict[tuple[nn.Module, str], Tensor] = field(default_factory=dict)

    @classmethod
    def start(cls, tokens: int, device: str | torch.device = "cpu", context: int | None = None) -> Self:
        """The first `tokens` tokens of a sequence of at most `context`."""
        slots = torch.arange(context or tokens, dtype=torch.int32, device=device)
        return cls(slots[:tokens], slots)

    @property
    def rotary_positions(self) -> Tensor:
        return self.positions

    def then(self, tokens: int) -> Self:
        """The step that continues this one."""
        return replace(self, positions=self.slots[int(self.positions[-1]) + 1 :][:tokens])

    def recur(self, owner: nn.Module, name: str, shape: tuple[int, ...], update: Recurrence, *rows: Tensor) -> Tensor:
        """Passes `rows` through a recurrence whose float32 state starts at zero."""
        output, self.memory[owner, name] = update(*rows, self._recall(owner, name, shape), None)
        return output

    def attend(self, owner: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention over all tokens so far. Shapes are (tokens, heads, size), and `q` is already scaled."""
        shape = (1, k.shape[1], len(self.slots), k.shape[2])
        caches = self._recall(owner, "keys", shape), self._recall(owner, "values", shape)
        output, self.memory[owner, "keys"], self.memory[owner, "values"] = ops.attend(
            q, k, v, *caches, self.positions, self.slots
        )
        return output

    def route(self, experts: nn.Module, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Sums the outputs of each token's `chosen` experts, times their `shares`. Both are (tokens, active)."""
        return experts(x, chosen, shares)

    def _recall(self, owner: nn.Module, name: str, shape: tuple[int, ...]) -> Tensor:
        known = self.memory.get((owner, name))
        return torch.zeros(shape, device=self.slots.device) if known is None else known
