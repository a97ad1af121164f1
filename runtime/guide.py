"""Joins llguidance to a model's tokens, and compiles grammars over them."""

import re
from collections.abc import Collection
from functools import cached_property
from threading import Lock
from typing import TYPE_CHECKING

from runtime.errors import DeltaportError
from runtime.generation.constraint import Constraint, Landmarks
from runtime.text.parser import END_THINK, THINK
from runtime.text.tools.forms import FORMS
from runtime.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

TAGS = {THINK, END_THINK, *(tag for form in FORMS for tag in (form.opening, form.closing))}
"""A grammar sees these as text, as the parser does, also where they are control tokens."""
PROSE = b"why not? (and so on)"
REWORDED = {
    r"at \d+\(\d+\): |failed to compile JSON schema: ": "",
    r"regex parse error:.*? error:": "in a pattern,",
    r"oneOf constraints.*with anyOf": "a value could fit several branches of a oneOf. Use anyOf",
}
NUMERAL = re.compile(rb"[ -]*[0-9eE+.]+")


class Guide:
    def __init__(self, vocabulary: Vocabulary, size: int, stop: Collection[int]) -> None:
        self._vocabulary, self._size, self._stop = vocabulary, size, sorted(token for token in stop if token < size)
        self._building = Lock()

    def compile(self, grammar: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits  # A free reply has no use for it.

        if not self._stop:
            raise DeltaportError("this model has no token that ends a reply, so it cannot be held to a format")
        with self._building:
            tokenizer, landmarks = self._tokenizer
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise DeltaportError(f"a schema cannot be enforced: {_reason(matcher.get_error())}")
        return Grammar(matcher, tokenizer, landmarks)

    def forget(self) -> None:
        """Gives back the memory of what the first grammar built."""
        vars(self).pop("_tokenizer", None)

    @cached_property
    def _tokenizer(self) -> tuple[LLTokenizer, Landmarks]:
        from llguidance import LLTokenizer, TokenizerWrapper

        tokens = _Tokens(self._vocabulary, self._size, self._stop)
        numerals = {token: text for token, text in enumerate(tokens.tokens) if NUMERAL.fullmatch(text)}
        closers = [tokens(closer)[0] for closer in (b",", b"]", b"}", b"\n")]
        landmarks = Landmarks(self._stop, tokens(PROSE), numerals, [*closers, *self._stop])
        return LLTokenizer(TokenizerWrapper(tokens), eos_token=self._stop), landmarks


class Grammar:
    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, landmarks: Landmarks) -> None:
        self._matcher, self._tokenizer, self._landmarks = matcher, tokenizer, landmarks

    def after(self, written: str) -> Constraint:
        """For a reply that goes on from this text."""
        matcher, tokens = self._matcher.deep_copy(), self._tokenizer.tokenize_str(written)
        if tokens and matcher.try_consume_tokens(tokens) < len(tokens):
            raise DeltaportError("the assistant's last message is no start of what the format and the tools allow")
        return Constraint(matcher, self._landmarks)


class _Tokens:
    """A tokenizer in the shape that llguidance takes. No grammar allows its special tokens."""

    def __init__(self, vocabulary: Vocabulary, size: int, stop: list[int]) -> None:
        self.tokens = [vocabulary.bytes_of(token) for token in range(size)]
        controls = [token for token, spelling in vocabulary.controls.items() if spelling not in TAGS and token < size]
        self.special_token_ids = [*stop, *controls, *(token for token, text in enumerate(self.tokens) if not text)]
        self.eos_token_id, self.bos_token_id = stop[0], None
        self._vocabulary, self._special = vocabulary, set(self.special_token_ids)
        self._bytes = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell just this. A tokenizer may put a space first, normalize, or find a control token."""
        for before in ("", "\n"):
            tokens = self._vocabulary.encode(before + text.decode())[len(self._vocabulary.encode(before)) :]
            usable = all(token < len(self.tokens) and token not in self._special for token in tokens)
            if usable and b"".join(self.tokens[token] for token in tokens) == text:
                return tokens
        return [self._bytes.get(byte, self.eos_token_id) for byte in text]


def _reason(error: str) -> str:
    """Without the place in our grammar, which the caller has not seen."""
    lines = (line for line in error.splitlines() if not re.match(r"\s*\d+ \||\s*\^|\s*$", line))
    reason = " ".join(map(str.strip, lines))
    for words, ours in REWORDED.items():
        reason = re.sub(words, ours, reason)
    return reason[:300]
