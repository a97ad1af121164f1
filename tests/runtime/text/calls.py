"""Writes calls as a model would, and reads them."""

import json

from runtime.text.parser import Calling, Part, ReplyParser
from runtime.text.tools.forms import FORMS
from runtime.text.tools.schema import read_tools

XML, JSON, LLAMA, NEMOTRON, MINIMAX = FORMS
STRING = {"type": "string"}


def tool(properties=None, **keywords):
    schema = {"type": "object", "properties": {"title": STRING, "body": STRING, **(properties or {})}, **keywords}
    return {"type": "function", "function": {"name": "act", "description": "Acts", "parameters": schema}}


def parse(chunks, part=Part.OPENING, stop=(), tools=(), form=XML, parallel=True, turn_ended=True):
    """Returns the reasoning, the answer and the calls."""
    parser = ReplyParser(part, stop, Calling(form, read_tools(tools), parallel) if tools else None)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish(turn_ended)
    calls = [(p.tool_call.function.name, p.tool_call.function.arguments) for p in pieces if p.tool_call]
    return "".join(p.reasoning for p in pieces), "".join(p.text for p in pieces), calls


def exact(value):
    """Tells 1 from 1.0 and True, as == does not."""
    return json.dumps(value)
