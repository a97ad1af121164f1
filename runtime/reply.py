"""A reply as it is generated: tokens go in, and pieces of reasoning, answer and tool calls come out."""

import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from threading import Event

from runtime.generation.decoder import Decoder
from runtime.generation.sampling import Sampling
from runtime.generation.work import Generation
from runtime.text.messages import Message, ToolCall
from runtime.text.parser import END_THINK, Part, Piece, ReplyParser
from runtime.text.prompt import Prompt, Tokenizer

WRAP_UP = f"\n{END_THINK}\n\n"
"""Said for the model when its reasoning has used up the budget."""


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: Sampling
    max_tokens: int | None
    stop_tokens: frozenset[int]
    reasoning_budget: int | None = None
    cancel: Event | None = None


class Reply(Iterator[Piece]):
    """Yields pieces as they are generated. Its attributes describe the reply so far."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, request: Request, parser: ReplyParser) -> None:
        self.prompt_tokens = len(request.prompt.tokens)
        self.reused = 0
        """How many of the prompt's tokens did not have to be processed again."""
        self.tokens: list[int] = []
        """The tokens that the model chose, without the one that ended the reply."""
        self.reasoning_tokens = 0
        self.finish: str | None = None
        """One of stop, tool_calls, length and context. None while the reply runs, and if it was cut short."""
        self.first_token_seconds = 0.0
        self.tokens_per_second = 0.0
        """The speed after the first token."""

        self._decoder, self._tokenizer, self._request, self._parser = decoder, tokenizer, request, parser
        self._yielded: list[Piece] = []
        self._generation = self._generate([])  # Now, so that a bad request fails at the call.
        self._pieces = self._run()

    def __next__(self) -> Piece:
        self._yielded.append(piece := next(self._pieces))
        return piece

    def close(self) -> None:
        """Ends the reply early. The model keeps the work done so far."""
        self._pieces.close()
        self._generation.close()

    def read(self) -> Message:
        """Generates the rest, and returns the whole reply."""
        for _ in self:
            pass
        return self.message

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._yielded)

    @property
    def reasoning(self) -> str:
        return "".join(piece.reasoning for piece in self._yielded)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [piece.tool_call for piece in self._yielded if piece.tool_call]

    @property
    def message(self) -> Message:
        """The reply so far, to append to the history."""
        reasoning, calls = self.reasoning or None, self.tool_calls or None
        return Message(role="assistant", content=self.text, reasoning_content=reasoning, tool_calls=calls)

    def _generate(self, said: list[int]) -> Generation:
        request = self._request
        return self._decoder.generate(
            request.prompt.tokens + said,
            request.sampling,
            request.max_tokens and request.max_tokens - len(self.tokens),
            stop=request.stop_tokens,
            marks=request.prompt.marks,
            cancel=request.cancel,
            cuts=request.prompt.cuts,
            presence=tuple(self.tokens),
        )

    def _run(self) -> Generator[Piece, None, None]:
        parser = self._parser
        stream = self._tokenizer.stream(continuing=parser.part is Part.PLAIN)
        started = time.perf_counter()
        try:
            while parser.part is not Part.STOPPED and (token := next(self._generation, None)) is not None:
                self._count(token, time.perf_counter() - started)
                yield from parser.feed(stream.feed(token))
                if wrap_up := self._wrap_up():
                    self._generation.close()
                    self._generation = self._generate(self.tokens + wrap_up)
                    yield from parser.feed("".join(map(stream.feed, wrap_up)) + stream.flush())
            if not self.tokens:
                self.reused, self.first_token_seconds = self._generation.reused, time.perf_counter() - started
            yield from parser.feed(stream.flush())
            yield from parser.finish(turn_ended=self._generation.finish == "stop")
            finish = "stop" if parser.part is Part.STOPPED else self._generation.finish
            self.finish = "tool_calls" if finish == "stop" and self.tool_calls else finish
        finally:
            self._generation.close()

    def _count(self, token: int, seconds: float) -> None:
        if not self.tokens:
            self.reused, self.first_token_seconds = self._generation.reused, seconds
        elif seconds > self.first_token_seconds:
            self.tokens_per_second = len(self.tokens) / (seconds - self.first_token_seconds)
        self.tokens.append(token)
        self.reasoning_tokens += self._parser.part is Part.REASONING

    def _wrap_up(self) -> list[int]:
        """The tokens that end the reasoning, once it has used up its budget and if an answer can still follow."""
        budget = self._request.reasoning_budget
        if budget is None or self._parser.part is not Part.REASONING or self.reasoning_tokens < budget:
            return []
        wrap_up = self._tokenizer.encode(WRAP_UP)
        fits = self.prompt_tokens + len(self.tokens) + len(wrap_up) < self._decoder.context
        return wrap_up if fits and len(self.tokens) != self._request.max_tokens else []
