"""The bytes that each token stands for."""

from functools import cached_property

import tokenizers

from runtime.text.stream import BYTE_TOKEN

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = sorted({*range(256)} - {*_VISIBLE})
BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + index): byte for index, byte in enumerate(_HIDDEN)}
"""How GPT-2, and each byte-level tokenizer since, spells a byte."""


class Vocabulary:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend, self._byte_level = backend, "ByteLevel" in str(backend.decoder)

    @property
    def controls(self) -> dict[int, str]:
        """The tokens that are marked special, with their spellings."""
        added = self._backend.get_added_tokens_decoder()
        return {token: each.content for token, each in added.items() if each.special}

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def bytes_of(self, token: int) -> bytes:
        """Within a text. Empty for an id that the tokenizer lacks."""
        spelling = self._backend.id_to_token(token) or ""
        if self._byte_level:
            try:
                return bytes(map(BYTES.__getitem__, spelling))
            except KeyError:  # an added token, which is spelled as it reads
                return spelling.encode()
        if BYTE_TOKEN.fullmatch(spelling):
            return bytes([int(spelling[3:5], 16)])
        return self._backend.decode([*self._letter, token], skip_special_tokens=False)[1:].encode()

    @cached_property
    def _letter(self) -> list[int]:
        """Some tokenizers drop the space at the start of a text, so a token is decoded after this."""
        return self.encode("a")
