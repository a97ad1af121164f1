"""A reply as a Response, and as the events that build one."""

import time
from itertools import count

from runtime.server.dialects.base import BlockWriter, Events, arguments_text, logprob_entries, new_id
from runtime.server.dialects.responses.tools import Custom, Member
from runtime.server.errors import ApiError
from runtime.server.request import Json
from runtime.text.messages import ToolCall
from runtime.text.parser import Piece
from runtime.text.tools.custom import INPUT

ID_PREFIXES = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_", "custom_tool_call": "ctc_"}
STREAMED = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
"""For each type of item: the name of its delta and done events, and the field that the deltas add up to."""


class ResponsesWriter(BlockWriter):
    def __init__(self, settings: Json, tools: dict[str, Member]) -> None:
        """`settings` are what a Response repeats of its request."""
        super().__init__()
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time()), **settings}
        self._tools, self._numbers = tools, count()
        self._output: list[Json] = []
        self._item_id = ""

    def close(self) -> Events:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def beat(self) -> Events:
        yield from self.begin()
        yield self._event("in_progress", response=self._response("in_progress"))

    def fail(self, error: ApiError) -> Events:
        """Only the first of these events can carry every code, and some clients read only the second."""
        details = {"code": error.code, "message": str(error), "param": error.param}
        yield {"type": "error", "sequence_number": next(self._numbers), **details}
        cause = {"code": "server_error" if error.status == 500 else "invalid_prompt", "message": str(error)}
        yield self._event("failed", response=self._response("failed", error=cause))

    def whole(self) -> Json:
        [reply] = self.replies
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.reused, "cache_write_tokens": 0},
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + len(reply.tokens),
        }
        if reply.finish in ("length", "context"):
            return self._response("incomplete", usage=usage, incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed", usage=usage, completed_at=int(time.time()))

    def _start(self) -> Events:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def _open_block(self, first: Piece) -> Events:
        item = self._item(first, "in_progress")
        self._item_id = item["id"] = new_id(ID_PREFIXES[item["type"]])
        blank: Json = {STREAMED[item["type"]][1]: ""} if first.tool_call else {"content": []}
        yield self._event("output_item.added", output_index=len(self._output), item=item | blank)
        if not first.tool_call:
            empty = {"text": "", "logprobs": []} if item["type"] == "message" else {"text": ""}
            yield self._event("content_part.added", **self._place(item), part=item["content"][0] | empty)

    def _extend_block(self, piece: Piece) -> Events:
        item = self._item(piece, "in_progress")
        name, field = STREAMED[item["type"]]
        yield self._event(f"{name}.delta", **self._place(item), delta=_holder(item)[field], **_scores(item, piece))

    def _close_block(self, whole: Piece, cut_off: bool) -> Events:
        item = self._item(whole, "incomplete" if cut_off else "completed")
        name, field = STREAMED[item["type"]]
        yield self._event(f"{name}.done", **self._place(item), **{field: _holder(item)[field]}, **_scores(item, whole))
        if not whole.tool_call:
            yield self._event("content_part.done", **self._place(item), part=_holder(item))
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _item(self, piece: Piece, status: str) -> Json:
        head = {"id": self._item_id, "status": status}
        if piece.tool_call:
            return self._call(piece.tool_call, status)
        if piece.reasoning:
            part: Json = {"type": "reasoning_text", "text": piece.reasoning}
            return head | {"type": "reasoning", "summary": [], "content": [part]}
        part = {
            "type": "output_text",
            "text": piece.text,
            "annotations": [],
            "logprobs": logprob_entries(piece.logprobs),
        }
        return head | {"type": "message", "role": "assistant", "content": [part]}

    def _call(self, call: ToolCall, status: str) -> Json:
        namespace, tool = self._tools[call.function.name]
        head: Json = {"id": self._item_id, "call_id": call.id, "name": tool.name}
        if namespace:
            head["namespace"] = namespace
        if isinstance(tool, Custom):
            return head | {"type": "custom_tool_call", "input": call.function.arguments[INPUT]}
        return head | {"type": "function_call", "arguments": arguments_text(call), "status": status}

    def _place(self, item: Json) -> Json:
        place: Json = {"item_id": self._item_id, "output_index": len(self._output)}
        return place | {"content_index": 0} if "content" in item else place

    def _response(self, status: str, **fields: object) -> Json:
        unset = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | unset | {"status": status, "output": list(self._output), **fields}

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _holder(item: Json) -> Json:
    """What has the streamed field: a call itself, or the one part of another item."""
    return item["content"][0] if "content" in item else item


def _scores(item: Json, piece: Piece) -> Json:
    """In the events of a text, log-probabilities come without their bytes."""
    if item["type"] != "message":
        return {}
    return {"logprobs": logprob_entries(piece.logprobs, with_bytes=False)}
