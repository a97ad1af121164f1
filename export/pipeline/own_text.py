"""Calibration text that the model writes itself, which is the kind that it will meet in use."""

from collections.abc import Iterator
from itertools import chain, count, takewhile
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from export.pipeline.progress import progress
from export.pipeline.source import Source
from quantize.corpus import cut_windows
from runtime import Model

COMMON_WORDS = 4000
SAMPLING: dict[str, Any] = {"temperature": 1, "top_k": 200, "top_p": 1, "min_p": 0, "presence_penalty": 0}
"""Close to the model's own distribution, whatever its checkpoint suggests for chats."""


def sample_windows(bundle: Path, source: Source, windows: int, length: int) -> Tensor:
    """Tokens (windows, length), from a bundle of the same model. A machine always gets the same ones."""
    with Model.load(bundle, "cpu", speculate=False) as model:
        tokens = chain.from_iterable(_documents(model, source, length // 2))
        steps = progress(dict.fromkeys(map(str, range(windows)), 1), "Writing its own text")
        return torch.cat([cut_windows([tokens], length, 1, source.opening()) for _ in steps])


def _documents(model: Model, source: Source, most: int) -> Iterator[list[int]]:
    """In turn, a text that starts with a common word, and a chat in which the model also asks the question."""
    tokenizer, random = model.tokenizer, Random(0)

    def sample(start: list[int], tokens: int) -> list[int]:
        return list(model.generate(start, tokens, seed=random.getrandbits(32), **SAMPLING))

    def asking(question: str) -> list[int]:
        return tokenizer.encode_chat([{"role": "user", "content": question}])

    for turn in count():
        if turn % 2 and source.chat.has_template:
            shared = takewhile(lambda pair: pair[0] == pair[1], zip(asking("a"), asking("Z"), strict=False))
            question = sample([token for token, _ in shared], most // 4)
            start = asking(tokenizer.decode(question).strip() or "?")
            yield [*start, *sample(start, most), *source.chat.settings.stop_tokens[:1]]
        else:
            word = random.randrange(min(COMMON_WORDS, source.chat.vocabulary))
            yield [word, *sample([*source.opening(), word], most)]
