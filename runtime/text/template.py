"""Chat templates, rendered as transformers renders them. They come from strangers, so they run in Jinja's sandbox."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from runtime.errors import DeltaportError


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the tokens to train on, and has no effect on the text."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model saw in training."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_SANDBOX = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))


class Template:
    def __init__(self, source: str) -> None:
        try:
            self._compiled = _SANDBOX.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise DeltaportError(f"the chat template has an error on line {error.lineno}: {error.message}") from None
        self.source = source
        self.variables = frozenset(jinja2.meta.find_undeclared_variables(_SANDBOX.parse(source)))
        """The names that the template reads, such as `tools` and `enable_thinking`."""

    def render(self, variables: dict[str, Any]) -> str:
        try:
            return self._compiled.render(variables)
        except Exception as error:  # A template is a program, and can raise anything.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise DeltaportError(f"the chat template failed: {reason}") from None
