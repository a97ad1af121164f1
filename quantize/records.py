"""The records of a data set in JSON or JSON Lines, as texts and chats."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quantize.errors import TextError

LONGEST_CHAT = 2**20
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_GAP = re.compile(r"[\s,\ufeff]*")


class Chat(list[dict[str, Any]]):
    """Messages in OpenAI's form, and the line of their file on which they begin."""

    def __init__(self, messages: list[dict[str, Any]], line: int) -> None:
        super().__init__(messages)
        self.line = line


Document = str | Chat


def read_records(text: str, path: Path) -> Iterator[Document]:
    line, counted = 1, 0
    for record, start, end in _records(text, path, 0, len(text)):
        line, counted = line + text.count("\n", counted, start), start
        if messages := _messages(record):
            if end - start > LONGEST_CHAT:  # unlike a text, a chat cannot be tokenized in pieces
                raise TextError(f"{path}, line {line} is a chat of more than {LONGEST_CHAT:,} characters, the limit")
            yield Chat(messages, line)
            continue
        match record:
            case str(prose) | {"text": str(prose)}:
                yield prose
            case {"prompt": str(prompt), "completion": str(completion)}:
                yield prompt + completion
            case _:
                raise TextError(
                    f'{path}, line {line} needs "text" with a string, "messages" or "conversations" with roles and '
                    'contents, "instruction" and "output", or "prompt" and "completion"'
                )


def _records(text: str, path: Path, start: int, stop: int, nested: bool = False) -> Iterator[tuple[Any, int, int]]:
    """Each JSON value with its start and end. An outermost array stands for its items, unless they are one chat."""
    decoder = json.JSONDecoder()
    while (gap := _GAP.match(text, start, stop)) and (start := gap.end()) < stop:
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            reason = error if isinstance(error, json.JSONDecodeError) else "nested too deeply or too long a number"
            raise TextError(f"{path}, line {line} is not JSON ({reason})") from None
        if isinstance(value, list) and not nested and not _messages(value):
            yield from _records(text, path, start + 1, end - 1, nested=True)
        else:
            yield value, start, end
        start = end


def _messages(record: Any) -> list[dict[str, Any]] | None:
    match record:
        case {"messages": [*turns]} | {"conversations": [*turns]} | {"conversation": [*turns]} | [*turns]:
            pass
        case {"prompt": [*prompt], "completion": [*completion]}:
            turns = prompt + completion
        case {"instruction": str(instruction), "output": str(output)}:  # Alpaca
            question = "\n\n".join(str(part) for part in (instruction, record.get("input")) if part)
            turns = [{"role": "user", "content": question}, {"role": "assistant", "content": output}]
        case _:
            return None
    if not turns or not all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns):
        return None
    messages = [turn if "role" in turn else _from_sharegpt(turn) for turn in turns]
    system = record.get("system") if isinstance(record, dict) and messages[0]["role"] != "system" else None
    return [{"role": "system", "content": system}, *messages] if system else messages


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    speaker = str(turn["from"])
    return {"role": SHAREGPT_ROLES.get(speaker, speaker), "content": turn.get("value")}
