"""Decodes tokens as they come, to the very text that decoding them all at once would give."""

import re

import tokenizers

BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
"""Tokenizers such as Llama 2's decode a run of these as one: a single bad byte turns all of them into U+FFFD."""
LONGEST_CHARACTER = 4


class TextStream:
    def __init__(self, backend: tokenizers.Tokenizer, before: list[int]) -> None:
        self.backend = backend
        self._before = before
        """The tokens of the last piece, on which the spacing of the next can depend."""
        self._held: list[int] = []

    def feed(self, token: int) -> str:
        """Returns the text that no later token can change."""
        if (spelling := self.backend.id_to_token(token)) is None:
            return ""
        self._held.append(token)
        if BYTE_TOKEN.fullmatch(spelling) or self._decode(self._held[-LONGEST_CHARACTER:]).endswith("\ufffd"):
            return ""
        return self.flush()

    def flush(self) -> str:
        """Returns all that was held back."""
        text = self._decode(self._before + self._held)[len(self._decode(self._before)) :]
        self._before, self._held = self._held or self._before, []
        return text

    def _decode(self, tokens: list[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=False)
