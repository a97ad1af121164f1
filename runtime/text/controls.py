"""Keeps text that spells a control token from becoming that token."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

import tokenizers
from tokenizers import normalizers

BREAK = "\ufdd0\ufdd1"
"""Unicode noncharacters, put inside the spelling of a control token to keep it text.

The tokenizer picks out control tokens first, and misses the broken spelling. Its normalizer then removes the break.
"""


class Controls:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        """Finds the control tokens of `backend`, and makes it remove breaks."""
        # Tags such as <think> steer a chat too, although they are not marked special.
        added = backend.get_added_tokens_decoder().values()
        controls = [token for token in added if token.special or re.fullmatch(r"<.+>", token.content)]
        self.all = _starts_of(token.content for token in controls)
        self.special = _starts_of(token.content for token in controls if token.special)
        backend.add_tokens([_unnormalized(token) for token in controls if token.normalized])
        unbreak = normalizers.Replace(BREAK, "")
        backend.normalizer = normalizers.Sequence([unbreak, backend.normalizer]) if backend.normalizer else unbreak


def keep_as_text(value: Any, starts: re.Pattern[str]) -> Any:
    """Puts a break after each match of `starts`, in every string of a JSON value."""
    if isinstance(value, str):
        return starts.sub(lambda start: start[0] + BREAK, value)
    if isinstance(value, Mapping):
        return {keep_as_text(key, starts): keep_as_text(item, starts) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [keep_as_text(item, starts) for item in value]
    return value


def _unnormalized(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    """The same token, picked out before the normalizer runs."""
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return tokenizers.AddedToken(token.content, normalized=False, **flags)


def _starts_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling. Grouped by it, a thousand spellings cost a search little."""
    branches = (
        f"{re.escape(first)}(?={'|'.join(re.escape(spelling[1:]) for spelling in group)})"
        for first, group in groupby(sorted(spellings), key=lambda spelling: spelling[0])
    )
    return re.compile("|".join(branches) or "(?!)")
