"""A reply as it is generated: tokens go in, and pieces of reasoning, answer and tool calls come out."""

import time
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from threading import Event
from weakref import proxy

from runtime.engine.scores import Scores, largest
from runtime.errors import DeltaportError
from runtime.generation.decoder import Decoder
from runtime.generation.sampling import Processor, Sampling
from runtime.generation.turns import Cancel, Line
from runtime.generation.work import Generation
from runtime.guide import Grammar
from runtime.providers.errors import device_errors
from runtime.text.logprobs import Logprob
from runtime.text.messages import Message, ToolCall
from runtime.text.parser import END_THINK, THINK, Part, Piece, ReplyParser
from runtime.text.prompt import Prompt, Tokenizer
from runtime.text.vocabulary import Vocabulary

WRAP_UP = f"\n{END_THINK}\n\n"
"""Said for the model when its reasoning has used up the budget."""
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    sampling: Sampling
    max_tokens: int | None
    stop_tokens: frozenset[int]
    reasoning_budget: int | None = None
    cancel: Event | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    grammar: Grammar | None = None

    def __post_init__(self) -> None:
        if self.top_logprobs not in range(MAX_TOP_LOGPROBS + 1):
            raise DeltaportError(f"top_logprobs must be between 0 and {MAX_TOP_LOGPROBS}, not {self.top_logprobs}")
        if self.top_logprobs and not self.logprobs:
            raise DeltaportError("top_logprobs needs logprobs to be true")


class Reply(Iterator[Piece]):
    """Yields pieces as they are generated, to `for` or `async for`. Its attributes describe the reply so far."""

    def __init__(
        self, decoder: Decoder, line: Line, tokenizer: Tokenizer, request: Request, parser: ReplyParser
    ) -> None:
        self.prompt_tokens = len(request.prompt.tokens)
        self.reused = 0
        """How many of the prompt's tokens did not have to be processed again."""
        self.tokens: list[int] = []
        """The tokens that the model chose, without the one that ended the reply."""
        self.reasoning_tokens = 0
        self.first_token_seconds = 0.0
        self.tokens_per_second = 0.0
        """The speed after the first token."""

        self._tokenizer, self._request, self._parser = tokenizer, request, parser
        self._stream = tokenizer.stream(continuing=parser.part is Part.PLAIN or bool(request.prompt.begun))
        self._vocabulary, self._cancel = Vocabulary(self._stream.backend), Cancel(request.cancel)
        self._yielded: list[Piece] = []
        self._finish: str | None = None
        processors = self._constraints(request.prompt.begun.lstrip())
        generation = self._generate(decoder, [], processors)  # Now, so that a bad request fails at the call.
        # Only the steps hold the decoder, and they do not hold the reply. So either can go before the other.
        self._turn = line.join(Reply._run(proxy(self), decoder, generation), self._cancel)

    def __next__(self) -> Piece:
        self._yielded.append(piece := next(self._turn))
        return piece

    async def __aiter__(self) -> AsyncGenerator[Piece]:
        """Leaving the loop, as a cancelled task does, ends the reply."""
        async with aclosing(self._turn.__aiter__()) as pieces:
            async for piece in pieces:
                self._yielded.append(piece)
                yield piece

    def close(self) -> None:
        """Ends the reply early. The model keeps the work done so far."""
        self._turn.close()

    def read(self) -> Message:
        """Generates the rest, and returns the whole reply."""
        for _ in self:
            pass
        return self.message

    @property
    def finish(self) -> str | None:
        """One of stop, tool_calls, length and context. None while the reply runs, and if it was cut short."""
        if not self._turn.read_out:
            return None
        return "tool_calls" if self._finish == "stop" and self.tool_calls else self._finish

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply."""
        return self._parser.stop_string if self.finish else None

    @property
    def logprobs(self) -> list[Logprob]:
        """Of the tokens of `text`, if they were asked for."""
        return [logprob for piece in self._yielded for logprob in piece.logprobs]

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

    def _constraints(self, written: str) -> list[Processor]:
        return [self._request.grammar.after(written)] if self._request.grammar else []

    def _generate(self, decoder: Decoder, said: list[int], processors: list[Processor]) -> Generation:
        request = self._request
        return decoder.generate(
            request.prompt.tokens + said,
            request.sampling,
            request.max_tokens and request.max_tokens - len(self.tokens),
            stop=request.stop_tokens,
            marks=request.prompt.marks,
            cancel=self._cancel,
            cuts=request.prompt.cuts,
            presence=tuple(self.tokens),
            processors=processors,
        )

    def _run(self, decoder: Decoder, generation: Generation) -> Generator[Piece | None]:
        """Yields None after each token, so that no step is long."""
        parser, stream, started = self._parser, self._stream, time.perf_counter()
        try:
            while parser.part is not Part.STOPPED and (token := next(generation, None)) is not None:
                self._count(token, generation.reused, time.perf_counter() - started)
                logprob = self._logprob(token, generation.scores) if self._request.logprobs else None
                yield from parser.feed(stream.feed(token), logprob)
                yield None
                if wrap_up := self._wrap_up(decoder.context):
                    generation.close()
                    opening = THINK if self._request.prompt.part is Part.OPENING else ""
                    generation = self._generate(decoder, self.tokens + wrap_up, self._constraints(opening + WRAP_UP))
                    yield from parser.feed("".join(map(stream.feed, wrap_up)) + stream.flush())
            if not self.tokens:
                self.reused, self.first_token_seconds = generation.reused, time.perf_counter() - started
            yield from parser.feed(stream.flush())
            yield from parser.finish(turn_ended=generation.finish == "stop")
            self._finish = "stop" if parser.part is Part.STOPPED else generation.finish
        finally:
            generation.close()

    def _count(self, token: int, reused: int, seconds: float) -> None:
        if not self.tokens:
            self.reused, self.first_token_seconds = reused, seconds
        elif seconds > self.first_token_seconds:
            self.tokens_per_second = len(self.tokens) / (seconds - self.first_token_seconds)
        self.tokens.append(token)
        self.reasoning_tokens += self._parser.part is Part.REASONING

    def _logprob(self, token: int, scores: Scores | None) -> Logprob:
        assert scores
        with device_errors():
            logits = scores.logits()
        shift, count = scores.logprob(token) - float(logits[token]), int(self._request.top_logprobs)

        def entry(token: int, top: tuple[Logprob, ...] = ()) -> Logprob:
            spelled = self._vocabulary.bytes_of(token)
            return Logprob(spelled.decode(errors="replace"), spelled, min(0.0, float(logits[token]) + shift), top)

        return entry(token, tuple(map(entry, largest(logits, count).tolist())) if count else ())

    def _wrap_up(self, context: int) -> list[int]:
        """The tokens that end the reasoning, once it has used up its budget and if an answer can still follow."""
        budget = self._request.reasoning_budget
        if budget is None or self._parser.part is not Part.REASONING or self.reasoning_tokens < budget:
            return []
        wrap_up = self._tokenizer.encode(WRAP_UP)
        fits = self.prompt_tokens + len(self.tokens) + len(wrap_up) < context
        return wrap_up if fits and len(self.tokens) != self._request.max_tokens else []
