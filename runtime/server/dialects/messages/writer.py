"""A reply as a Message, and as the events that build one."""

from runtime.server.dialects.base import BlockWriter, Events, arguments_text, new_id
from runtime.server.dialects.vendors import Anthropic
from runtime.server.errors import ApiError
from runtime.server.request import Json
from runtime.text.parser import Piece

STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "context": "model_context_window_exceeded",
}
SIGNATURE = "unsigned"
"""Clients drop a thinking block that has none."""


class MessagesWriter(BlockWriter):
    def __init__(self, model_name: str) -> None:
        super().__init__()
        self._head: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model_name}
        self._content: list[Json] = []

    def close(self) -> Events:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def beat(self) -> Events:
        yield from self.begin()
        yield {"type": "ping"}

    def fail(self, error: ApiError) -> Events:
        yield Anthropic.error(error)

    def whole(self) -> Json:
        return self._head | {"content": self._content, **self._ending(), "usage": self._usage()}

    def _start(self) -> Events:
        """A request that is still in the queue has no count yet. The last delta has them all."""
        usage = {"input_tokens": self.replies[0].prompt_tokens if self.replies else 0, "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": message}

    def _open_block(self, first: Piece) -> Events:
        block, blanks = _block(first), {"text": "", "thinking": "", "signature": "", "input": {}}
        yield self._event("start", content_block={key: blanks.get(key, value) for key, value in block.items()})

    def _extend_block(self, piece: Piece) -> Events:
        if piece.tool_call:
            delta = {"type": "input_json_delta", "partial_json": arguments_text(piece.tool_call)}
        elif piece.reasoning:
            delta = {"type": "thinking_delta", "thinking": piece.reasoning}
        else:
            delta = {"type": "text_delta", "text": piece.text}
        yield self._event("delta", delta=delta)

    def _close_block(self, whole: Piece, cut_off: bool) -> Events:
        if whole.reasoning:
            yield self._event("delta", delta={"type": "signature_delta", "signature": SIGNATURE})
        yield self._event("stop")
        self._content.append(_block(whole))

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._content), **fields}

    def _ending(self) -> Json:
        [reply] = self.replies
        if reply.stop_string and reply.finish == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        return {"stop_reason": STOP_REASONS[reply.finish or "stop"], "stop_sequence": None}

    def _usage(self) -> Json:
        """Here the tokens that were reused are not among the input's."""
        [reply] = self.replies
        return {
            "input_tokens": reply.prompt_tokens - reply.reused,
            "cache_read_input_tokens": reply.reused,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }


def _block(piece: Piece) -> Json:
    if call := piece.tool_call:
        return {"type": "tool_use", "id": call.id, "name": call.function.name, "input": call.function.arguments}
    if piece.reasoning:
        return {"type": "thinking", "thinking": piece.reasoning, "signature": SIGNATURE}
    return {"type": "text", "text": piece.text}
