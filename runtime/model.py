"""The public face of the runtime: a bundle, loaded on a device."""

import gc
import logging
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from threading import Event
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from runtime.bundle import Bundle
from runtime.engine.choice import open_engine
from runtime.errors import DeltaportError
from runtime.generation.decoder import Decoder
from runtime.generation.prefixes import STATE_BUDGET
from runtime.generation.sampling import Sampling
from runtime.generation.turns import CLOSED, Cancel, Line
from runtime.generation.work import Generation
from runtime.guide import Grammar, Guide
from runtime.limits import return_freed_memory
from runtime.providers.device import Wishes
from runtime.providers.table import PROVIDERS
from runtime.reply import Reply, Request
from runtime.text.gallery import IMAGE_TOKENS
from runtime.text.grammar import Format, ToolChoice, write_grammar
from runtime.text.messages import Messages, Tool
from runtime.text.parser import Calling, Part, ReplyParser
from runtime.text.prompt import Prompt, Tokenizer
from runtime.text.tools.forms import FORMS
from runtime.text.tools.schema import read_tools
from runtime.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


class SamplingOptions(TypedDict, total=False):
    """What is left out, or None, takes the checkpoint's default."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None


class Model:
    """Every call takes the whole history, and reuses what earlier calls computed. Calls take turns."""

    def __init__(self, bundle: Bundle, tokenizer: Tokenizer, decoder: Decoder) -> None:
        self.bundle, self.tokenizer = bundle, tokenizer
        self._decoder: Decoder | None = decoder
        self._line = Line(PROVIDERS[decoder.provider].exclusive)
        self.name = bundle.manifest.name
        self._stop_tokens = frozenset(bundle.manifest.chat.stop_tokens)
        self._guide = Guide(Vocabulary(tokenizer.stream().backend), bundle.manifest.vocabulary, self._stop_tokens)

    @classmethod
    def load(
        cls,
        folder: str | Path,
        provider: str = "auto",
        context: int | None = None,
        *,
        threads: int | None = None,
        adapter: int | str | None = None,
        speculate: bool = True,
        state_budget: int = STATE_BUDGET,
        image_tokens: int = IMAGE_TOKENS,
    ) -> Self:
        """`adapter` is a GPU's index or a part of its name. `state_budget` bounds the bytes of kept states.

        A picture is scaled down to at most `image_tokens`.
        """
        bundle = Bundle.open(folder)
        tokenizer = Tokenizer.open(bundle, image_tokens)
        engine = open_engine(bundle, provider, context, Wishes(adapter, threads, speculate))
        for note in engine.notes:
            logger.warning(note)
        return cls(bundle, tokenizer, Decoder(engine, speculate, state_budget))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every unfinished call, and gives back the model's memory and files."""
        self._line.close()
        self._guide.forget()
        if self._decoder:
            with self._line.exclusive:
                device, self._decoder = self._decoder.runner.device, None
                gc.collect()  # WebGPU gives memory back only once no buffer is left
                device.close()
                del device
            return_freed_memory()

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            raise DeltaportError(CLOSED)
        return self._decoder

    @property
    def provider(self) -> str:
        """What really runs the model: "dml", "webgpu" or "cpu"."""
        return self.decoder.provider

    @property
    def adapter(self) -> str:
        """The name of the GPU, or "CPU"."""
        return self.decoder.adapter

    @property
    def place(self) -> str:
        """The provider and the adapter, for a sentence."""
        return PROVIDERS[self.provider].label + ("" if self.adapter == "CPU" else f" ({self.adapter})")

    @property
    def notes(self) -> list[str]:
        """What the user should know about the load, such as which provider it chose and why."""
        return self.decoder.notes

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self.decoder.context

    @property
    def can_think(self) -> bool:
        """Whether the chat template provides for reasoning."""
        return self.tokenizer.can_think

    @property
    def can_see(self) -> bool:
        """Whether the bundle has a vision tower."""
        return self.bundle.manifest.vision is not None

    def logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """Returns float32 (len(token_ids), vocabulary), computed from an empty state."""
        return np.concatenate(list(self.stream_logits(token_ids)))

    def stream_logits(self, token_ids: Sequence[int]) -> Iterator[np.ndarray]:
        """Yields the rows of `logits` in blocks, for texts whose logits would not fit in memory."""
        return self.decoder.stream_logits(token_ids).join(self._line, Cancel())

    def generate(
        self,
        token_ids: Sequence[int],
        max_tokens: int | None = None,
        *,
        ignore_stop: bool = False,
        cancel: Event | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Generation:
        """Yields the ids of the tokens that follow, up to a stop token, `max_tokens` or the end of the context."""
        stop = frozenset() if ignore_stop else self._stop_tokens
        values, cancel = self.sampling(**sampling), Cancel(cancel)
        return self.decoder.generate(token_ids, values, max_tokens, stop=stop, cancel=cancel).join(self._line, cancel)

    def complete(
        self,
        prompt: str | Sequence[int],
        max_tokens: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        response_format: Format | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
        cancel: Event | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Reply:
        """Continues raw text or token ids, without the chat template."""
        start = (
            self.tokenizer.text_prompt(prompt, self.context) if isinstance(prompt, str) else Prompt("", list(prompt))
        )
        grammar, _ = self._grammar(start, response_format)
        values = self.sampling(**sampling)
        request = Request(start, values, max_tokens, self._stop_tokens, None, cancel, logprobs, top_logprobs, grammar)
        return Reply(self.decoder, self._line, self.tokenizer, request, ReplyParser(Part.PLAIN, stop))

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        *,
        think: bool | None = None,
        reasoning_budget: int | None = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice | None = "auto",
        parallel_tool_calls: bool = True,
        response_format: Format | None = None,
        logprobs: bool = False,
        top_logprobs: int = 0,
        stop: str | Sequence[str] = (),
        template_variables: Mapping[str, Any] | None = None,
        cancel: Event | None = None,
        **sampling: Unpack[SamplingOptions],
    ) -> Reply:
        """Answers the last message. `think=None` leaves reasoning to the template, and a budget of 0 turns it off."""
        if reasoning_budget is not None and reasoning_budget < 0:
            raise DeltaportError(f"the reasoning budget must be 0 or more, not {reasoning_budget}")
        variables = self.tokenizer.template_variables(False if reasoning_budget == 0 else think, template_variables)
        prompt = self.tokenizer.chat_prompt(messages, self.context, tools or (), **variables)
        values = self.sampling(thinking=prompt.part is Part.REASONING, **sampling)
        calling = self._calling(tools, parallel_tool_calls) if tools else None
        grammar, calling = self._grammar(prompt, response_format, calling, tool_choice)
        request = Request(
            prompt, values, max_tokens, self._stop_tokens, reasoning_budget, cancel, logprobs, top_logprobs, grammar
        )
        parser = ReplyParser(prompt.part, stop, calling, prompt.begun)
        return Reply(self.decoder, self._line, self.tokenizer, request, parser)

    def count_tokens(
        self,
        messages: Messages,
        *,
        think: bool | None = None,
        tools: Sequence[Tool] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> int:
        """The `prompt_tokens` of the same call of `chat`, even beyond the context. It does not wait for a turn."""
        if self._decoder is None:
            raise DeltaportError(CLOSED)
        return self.tokenizer.count(messages, think, tools, template_variables)

    def in_turn[T](self, work: Callable[[Decoder], T]) -> T:
        """Runs `work` while no other call is using the decoder."""

        def steps() -> Generator[list[T]]:
            yield [work(self.decoder)]

        [[result]] = self._line.join(steps(), Cancel())
        return result

    def sampling(self, thinking: bool = False, **options: Unpack[SamplingOptions]) -> Sampling:
        """The checkpoint's defaults, overlaid with `options`."""
        settings = self.bundle.manifest.chat
        defaults = settings.sampling | (settings.thinking_sampling if thinking else {})
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        values: dict[str, Any] = {
            field.name: defaults[field.name] for field in fields(Sampling) if field.name in defaults
        }
        values["top_k"] = int(values.get("top_k", 0))
        if given.get("temperature") == 0:  # Whoever asks for greedy decoding expects the likeliest token.
            values.pop("presence_penalty", None)
        return Sampling(**values | given)

    def _grammar(
        self, prompt: Prompt, answer: Format | None, calling: Calling | None = None, choice: ToolChoice | None = None
    ) -> tuple[Grammar | None, Calling | None]:
        text, calling = write_grammar(prompt.part, answer, calling, choice, spaced=bool(prompt.begun))
        return self._guide.compile(text) if text else None, calling

    def _calling(self, tools: Sequence[Tool], parallel: bool) -> Calling:
        if not (form := self.tokenizer.habits.form):
            known = ", ".join(form.name for form in FORMS)
            raise DeltaportError(f"this model cannot take tools: it writes calls in none of the known forms ({known})")
        return Calling(form, read_tools(tools), parallel)
