"""From text and messages to tokens, and back."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tokenizers

from runtime.bundle import TEMPLATE, TOKENIZER, Bundle
from runtime.errors import DeltaportError, PromptTooLong
from runtime.text.controls import Controls
from runtime.text.gallery import IMAGE_TOKENS, Gallery
from runtime.text.habits import Fields
from runtime.text.history import leading_system
from runtime.text.messages import Messages, Tool, read_messages
from runtime.text.parser import Part
from runtime.text.seams import common_start, last_paragraph
from runtime.text.stream import TextStream
from runtime.text.template import Template
from runtime.text.writer import Writer

UNKNOWN = "\ufdd2"
"""Stands for what a later request will say."""
MOST_COUNTED = 2**22
"""`count` refuses a prompt with this many tokens."""
SAID = ("content", "reasoning_content", "tool_calls")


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
        self,
        definition: str,
        template: str | None,
        special_tokens: Mapping[str, str],
        max_context: int | None = None,
        gallery: Gallery | None = None,
    ) -> None:
        """`definition` is the text of a tokenizer.json, and `special_tokens` holds variables such as `bos_token`."""
        try:
            self._backend = backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises nothing narrower.
            raise DeltaportError(f"{TOKENIZER} is damaged: {error}") from None
        self.template = None if template is None else Template(template)
        self._gallery = gallery or Gallery()
        marker = "".join(backend.id_to_token(token) or "" for token in self._gallery.marker)
        self._writer = Writer(self.template, special_tokens, Controls(backend), marker)
        self.habits, self._max_context = self._writer.habits, max_context
        backend.no_truncation()
        backend.no_padding()

    @classmethod
    def open(cls, bundle: Bundle, image_tokens: int = IMAGE_TOKENS) -> Self:
        try:
            definition = (bundle.folder / TOKENIZER).read_text("utf-8-sig")
            template = (
                (bundle.folder / TEMPLATE).read_text("utf-8-sig") if (bundle.folder / TEMPLATE).exists() else None
            )
        except (OSError, UnicodeError) as error:
            raise DeltaportError(
                f"cannot read the tokenizer or the chat template in {bundle.folder}: {error}"
            ) from None
        manifest, gallery = bundle.manifest, Gallery(bundle.manifest.vision, image_tokens)
        return cls(definition, template, manifest.chat.special_tokens, manifest.max_context, gallery)

    @property
    def can_think(self) -> bool:
        return self._writer.thinking.possible

    def are_special(self, tokens: Iterable[int]) -> bool:
        """Then no text can spell them."""
        added = self._backend.get_added_tokens_decoder()
        return all(token in added and added[token].special for token in tokens)

    def template_variables(self, think: bool | None, others: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """What to tell the chat template. Any takes `reasoning_effort`. Other names that it ignores are refused."""
        variables = dict(others or {})
        effort = variables.pop("reasoning_effort", None)
        known = self.template.variables if self.template else frozenset()
        if unknown := sorted(variables.keys() - (known - {"messages", "tools"})):
            raise DeltaportError(f"this model's chat template has no option named {', '.join(unknown)}")
        return variables | self._writer.thinking.variables(think, effort)

    def encode(self, text: str) -> list[int]:
        """Encodes raw text: control tokens that it spells count as such, and nothing is added."""
        return self._encode(text).ids

    def encode_chat(self, messages: Messages, tools: Sequence[Tool] = (), **variables: Any) -> list[int]:
        """Encodes a chat up to the start of the reply, or as a transcript if `add_generation_prompt=False`."""
        views = self._gallery.views(messages := read_messages(messages))
        chat, variables = self._writer.prepare(messages, tools, variables)
        tokens = self._encode(self._writer.write(chat, variables).text, framed=not self.template).ids
        return self._gallery.hang(views, tokens).keys

    def decode(self, tokens: Iterable[int]) -> str:
        return self._backend.decode([token for token in tokens if token >= 0], skip_special_tokens=False)

    def stream(self, continuing: bool = False) -> TextStream:
        """Some tokenizers drop the space at the start of a text, so one that is `continuing` starts after a letter."""
        return TextStream(self._backend, self.encode("a") if continuing else [])

    def text_prompt(self, text: str, context: int) -> Prompt:
        """The prompt that continues raw text, with the tokenizer's start token if it has one."""
        if not text:
            raise DeltaportError("the prompt is empty")
        encoding = self._fitting(text, context, framed=True)
        marks = _lengths(encoding, [last_paragraph(text)])
        return Prompt(text, encoding.ids, marks, cuts=marks)

    def chat_prompt(self, messages: Messages, context: int, tools: Sequence[Tool] = (), **variables: Any) -> Prompt:
        """The prompt for the next reply, marked wherever a likely later prompt will part from it."""
        views = self._gallery.views(messages := read_messages(messages))
        chat, variables = self._writer.prepare(messages, tools, variables)
        if not any(message["role"] == "tool" or any(map(message.get, SAID)) for message in chat):
            raise DeltaportError("the prompt is empty")
        draft = self._writer.write(chat, variables)
        encoding = self._fitting(draft.text, context, framed=not self.template)
        if len((hung := self._gallery.hang(views, encoding.ids)).keys) >= context:
            raise PromptTooLong(f"{len(hung.keys):,}", context, self._max_context, pictures=True)
        marks, cuts = (hung.moved(_lengths(encoding, places)) for places in self._places(draft.text, chat, variables))
        marks, cuts = sorted({*marks, *hung.ends[-1:]}), sorted({*cuts, *hung.ends})
        return Prompt(draft.text, hung.keys, tuple(marks), tuple(cuts), draft.part, draft.begun)

    def count(
        self,
        messages: Messages,
        think: bool | None,
        tools: Sequence[Tool] | None,
        template_variables: Mapping[str, Any] | None,
    ) -> int:
        variables = self.template_variables(think, template_variables)
        return len(self.chat_prompt(messages, MOST_COUNTED, tools or (), **variables).tokens)

    def _places(self, text: str, chat: list[Fields], variables: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """The marks and the cuts of the chat's prompt, counted in characters."""

        def fork(other: list[Fields]) -> int:
            try:
                return common_start(text, self._writer.write(other, variables).text)
            except DeltaportError:  # A chat that the template refuses will never come.
                return 0

        system, seams = leading_system(chat), self.habits.seams
        opening = fork([*system, _unknown("user")]) if system or variables["tools"] else 0
        marks = [opening, *map(fork, _likely_chats(chat))]
        if not seams.to_answer:
            return marks, marks
        answers = seams.answers(text)
        # A question may make the template rewrite a tool loop, which its next step keeps. A begun answer may change.
        marks += [answer for answer in answers[-1:] if marks[1] < answer or chat[-1]["role"] == "assistant"]
        return marks, [opening, *answers, *seams.questions(text)]

    def _fitting(self, text: str, context: int, framed: bool) -> tokenizers.Encoding:
        length = 6 * context + 4096
        while 2 * length < len(text):  # If its start is far too long, the rest is not worth encoding.
            if len(self._encode(text[:length])) > context + 256:
                raise PromptTooLong(f"over {context:,}", context, self._max_context)
            length *= 2
        if len(encoding := self._encode(text, framed)) >= context:
            raise PromptTooLong(f"{len(encoding):,}", context, self._max_context)
        return encoding

    def _encode(self, text: str, framed: bool = False) -> tokenizers.Encoding:
        if lone := re.search("[\ud800-\udfff]", text):
            raise DeltaportError(f"the text is not valid Unicode: it has the lone surrogate {lone[0]!a}")
        return self._backend.encode_batch([text], add_special_tokens=framed)[0]  # `encode` would hold the GIL.


def _unknown(role: str, start: str = "") -> Fields:
    return {"role": role, "content": start + UNKNOWN}


def _likely_chats(chat: list[Fields]) -> Iterator[list[Fields]]:
    """What may be asked next, a new question first. Rendering these shows what a template keeps."""
    *earlier, last = chat
    yield [*chat, _unknown("user")] if last["role"] == "assistant" else [*chat, _unknown("assistant"), _unknown("user")]
    if last["role"] == "user" and (start := last_paragraph(last["content"])):
        yield [*earlier, _unknown("user", last["content"][:start])]
    # Clients move a reminder along with the end of the chat.
    answered = max((index for index, message in enumerate(chat) if message["role"] == "assistant"), default=0)
    start = max(answered, len(leading_system(chat)))
    if len(kept := [message for message in chat[start:] if message["role"] != "system"]) < len(chat) - start:
        yield [*chat[:start], *kept]


def _lengths(encoding: tokenizers.Encoding, places: list[int]) -> tuple[int, ...]:
    """Counts places in tokens. A retry has to run the last token again for its logits, so none lies beyond that."""
    offsets = encoding.offsets
    found = (bisect_right(offsets, place, key=lambda span: span[1]) for place in places if place)
    return tuple(sorted({min(length, len(offsets) - 1) for length in found} - {0}))
