"""From text and messages to tokens, and back."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import tokenizers
from tokenizers import normalizers

from runtime.bundle import TEMPLATE, TOKENIZER, Bundle
from runtime.errors import DeltaportError, PromptTooLong
from runtime.text.habits import Fields, Habits
from runtime.text.messages import Message, Messages, Tool, read_messages
from runtime.text.parser import THINK, Part
from runtime.text.seams import last_paragraph
from runtime.text.stream import TextStream
from runtime.text.template import Template

BREAK = "\ufdd0\ufdd1"
"""Unicode noncharacters, put inside the spelling of a control token to keep it text.

The tokenizer picks out control tokens first, and misses the broken spelling. Its normalizer then removes the break.
"""
UNKNOWN = "\ufdd2"
"""Stands for what a later request will say."""


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: list[int]
    marks: tuple[int, ...] = ()
    """Lengths of the prefixes of `tokens` that later prompts are likely to share."""
    cuts: tuple[int, ...] = ()
    """Where calls end if the reply is to be repeatable. Later prompts of the same chat start with the same ones."""
    part: Part = Part.PLAIN
    """The part of its reply that the model starts in."""
    begun: str = ""
    """The start of the answer, if the caller gave one. The prompt ends with it, and the model goes on from there."""


class Tokenizer:
    """A checkpoint's tokenizer with its chat template. Without a template, a chat is its messages run together."""

    def __init__(
        self, definition: str, template: str | None, special_tokens: Mapping[str, str], max_context: int | None = None
    ) -> None:
        """`definition` is the text of a tokenizer.json, and `special_tokens` holds variables such as `bos_token`."""
        try:
            self._backend = backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise DeltaportError(f"{TOKENIZER} is damaged: {error}") from None
        self.template = None if template is None else Template(template)
        self._special_tokens, self._max_context = dict(special_tokens), max_context
        self.habits = Habits(self._fill)

        # Tags such as <think> steer a chat too, although they are not marked special.
        added = backend.get_added_tokens_decoder().values()
        controls = [token for token in added if token.special or re.fullmatch(r"<.+>", token.content)]
        self._controls = _starts_of(token.content for token in controls)
        self._specials = _starts_of(token.content for token in controls if token.special)
        backend.add_tokens([_unnormalized(token) for token in controls if token.normalized])
        unbreak = normalizers.Replace(BREAK, "")
        backend.normalizer = normalizers.Sequence([unbreak, backend.normalizer]) if backend.normalizer else unbreak
        backend.no_truncation()
        backend.no_padding()

    @classmethod
    def open(cls, bundle: Bundle) -> Self:
        try:
            definition = (bundle.folder / TOKENIZER).read_text("utf-8-sig")
            template = (
                (bundle.folder / TEMPLATE).read_text("utf-8-sig") if (bundle.folder / TEMPLATE).exists() else None
            )
        except (OSError, UnicodeError) as error:
            raise DeltaportError(
                f"cannot read the tokenizer or the chat template in {bundle.folder}: {error}"
            ) from None
        return cls(definition, template, bundle.manifest.chat.special_tokens, bundle.manifest.max_context)

    @property
    def can_think(self) -> bool:
        template = self.template
        return template is not None and (THINK in template.source or "enable_thinking" in template.variables)

    def template_variables(self, think: bool | None, others: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """What to tell the chat template. A wish that it would not act on is refused."""
        variables = dict(others or {})
        known = self.template.variables if self.template else frozenset()
        if unknown := sorted(variables.keys() - (known - {"messages", "tools"})):
            raise DeltaportError(f"this model's chat template has no option named {', '.join(unknown)}")
        if think and not self.can_think:
            raise DeltaportError("this model's chat template does not provide for reasoning")
        return variables if think is None else variables | {"enable_thinking": think}

    def encode(self, text: str) -> list[int]:
        """Encodes raw text: control tokens that it spells count as such, and nothing is added."""
        return self._encode(text).ids

    def encode_chat(self, messages: Messages, tools: Sequence[Tool] = (), **variables: Any) -> list[int]:
        """Encodes a chat up to the start of the next reply, unless `add_generation_prompt=False` is given."""
        return self._encode(self._render(read_messages(messages), tools, variables), framed=not self.template).ids

    def decode(self, tokens: Iterable[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=False)

    def stream(self, continuing: bool = False) -> TextStream:
        """Some tokenizers drop the space at the start of a text, so one that is `continuing` starts after a letter."""
        return TextStream(self._backend, self.encode("a") if continuing else [])

    def text_prompt(self, text: str, context: int) -> Prompt:
        """The prompt that continues raw text, with the tokenizer's start token if it has one."""
        if not text:
            raise DeltaportError("the prompt is empty")
        return self._prompt(text, forks := [last_paragraph(text)], forks, context, framed=True)

    def chat_prompt(self, messages: Messages, context: int, tools: Sequence[Tool] = (), **variables: Any) -> Prompt:
        """The prompt for the next reply, marked wherever a likely later prompt will part from it."""
        chat = read_messages(messages)
        if not any(message.content or message.role == "tool" for message in chat):
            raise DeltaportError("the prompt is empty")
        text = self._render(chat, tools, variables)

        def fork(other: list[Message]) -> int:
            with suppress(DeltaportError):  # A chat that the template refuses will never come.
                return len(os.path.commonprefix([text, self._render(other, tools, variables)]))  # noqa: RUF071
            return 0

        system, seams = [message for message in chat[:1] if message.role == "system"], self.habits.seams
        opening = fork([*system, Message(role="user", content=UNKNOWN)]) if system or tools else 0
        forks = [opening, *map(fork, _likely_chats(chat))]
        cuts = [opening, *seams.answers(text), *seams.questions(text)] if seams.to_answer.strip() else forks
        return replace(self._prompt(text, forks, cuts, context, not self.template), part=self._first_part(text))

    def _first_part(self, prompt: str) -> Part:
        if not self.template:
            return Part.PLAIN
        if prompt.rstrip().endswith(THINK):
            return Part.REASONING
        return Part.OPENING if self.can_think else Part.ANSWER

    def _prompt(self, text: str, forks: list[int], cuts: list[int], context: int, framed: bool) -> Prompt:
        """`forks` are the marks. They and `cuts` are counted in characters."""
        if len(text) > 16 * context and len(text) > self._longest_token * context:  # Too long to be worth encoding.
            raise PromptTooLong(f"over {len(text) // self._longest_token:,}", context, self._max_context)
        encoding = self._encode(text, framed)
        tokens, offsets = encoding.ids, encoding.offsets
        if len(tokens) >= context:
            raise PromptTooLong(f"{len(tokens):,}", context, self._max_context)

        def lengths(places: list[int]) -> tuple[int, ...]:
            """A retry has to run the last token again for its logits, so none lies beyond that."""
            found = (bisect_right(offsets, place, key=lambda span: span[1]) for place in places if place)
            return tuple(sorted({min(length, len(tokens) - 1) for length in found} - {0}))

        return Prompt(text, tokens, lengths(forks), lengths(cuts))

    def _render(self, chat: list[Message], tools: Sequence[Tool], variables: Mapping[str, Any]) -> str:
        # Tags in an earlier reply are the model's own markup, which the template may look for.
        messages = [
            _keep_as_text(
                {"content": ""} | message.model_dump(exclude_none=True),
                self._specials if message.role == "assistant" else self._controls,
            )
            for message in chat
        ]
        if tools and not (self.template and "tools" in self.template.variables):
            raise DeltaportError("this model's chat template does not take tools")
        return self._fill(self.habits.adapt(messages), tools, variables)

    def _fill(self, messages: list[Fields], tools: Sequence[Tool], variables: Mapping[str, Any] | None = None) -> str:
        if not self.template:
            return "".join(message["content"] for message in messages)
        return self.template.render(
            {"add_generation_prompt": True, "documents": None, **self._special_tokens}
            | _keep_as_text({**(variables or {}), "tools": list(tools) or None}, self._controls)
            | {"messages": messages}
        )

    def _encode(self, text: str, framed: bool = False) -> tokenizers.Encoding:
        if lone := re.search("[\ud800-\udfff]", text):
            raise DeltaportError(f"the text is not valid Unicode: it has the lone surrogate {lone[0]!a}")
        return self._backend.encode(text, add_special_tokens=framed)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._backend.get_vocab()))


def _unnormalized(token: tokenizers.AddedToken) -> tokenizers.AddedToken:
    """The same token, picked out before the normalizer runs."""
    flags = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
    return tokenizers.AddedToken(token.content, normalized=False, **flags)


def _starts_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each spelling."""
    return re.compile(f"(?=(?:{'|'.join(map(re.escape, spellings)) or '(?!)'})).", re.DOTALL)


def _keep_as_text(value: Any, controls: re.Pattern[str]) -> Any:
    """Breaks the spellings of control tokens in every string of a JSON value."""
    if isinstance(value, str):
        return controls.sub(rf"\g<0>{BREAK}", value)
    if isinstance(value, Mapping):
        return {_keep_as_text(key, controls): _keep_as_text(item, controls) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_keep_as_text(item, controls) for item in value]
    return value


def _likely_chats(chat: list[Message]) -> Iterable[list[Message]]:
    """What may be asked next. Rendering these shows what a template keeps, without knowing the template."""
    question, answer = Message(role="user", content=UNKNOWN), Message(role="assistant", content=UNKNOWN)
    last = chat[-1]
    yield [*chat, answer, question]
    if last.role == "tool":
        yield [*chat, answer]
    if last.content and (start := last_paragraph(last.content)) and last.role == "user":
        yield [*chat[:-1], Message(role="user", content=last.content[:start] + UNKNOWN)]
