"""Grammars for calls, in llguidance's dialect of Lark. They allow only what `forms.py` reads back.

The lexer is greedy and never goes back. So text that could hold a tag shares one terminal with the tag that ends it.
"""

import json
from collections.abc import Iterator

from runtime.text.schemas import Node, Schema, Unenforceable
from runtime.text.tools.custom import INPUT, InputGrammar
from runtime.text.tools.elements import CALL, END_CALL, END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER
from runtime.text.tools.forms import Form

ANY = r"(~/[^\s\S]/)"
"""Any bytes. llguidance sees at once that nothing is left of its negation. With `.*` it would search, and give up."""
_TAGS = (CALL, END_CALL, FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER)
_END_VALUE = f"\n{END_PARAMETER}\n"
_WORDS = {"null": ["null", "None"], "boolean": ["true", "false", "True", "False"]}
"""Qwen's templates print these as Python does."""
_MAX_ALTERNATIVES = 1000


def literal(*texts: str) -> str:
    """Any one of them."""
    options = " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
    return f"({options})".replace("\x7f", r"\u007f")


def without(*texts: str, within: str = "/(?s:.*)/") -> str:
    return f"({within} & ~({ANY} {literal(*texts)} {ANY}))"


class Rules:
    """The lines of a grammar."""

    MAX_CHARACTERS = 2_000_000

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._nested: dict[str, str] = {}
        self._size = 0

    def rule(self, definition: str) -> str:
        return self._name("rule", definition, self._names)

    def terminal(self, definition: str) -> str:
        return self._name("TERMINAL", definition, self._names)

    def nested(self, lark: str) -> str:
        """Refers to a whole grammar. That stays a text of its own, so it can neither see nor change these lines."""
        return f"@{self._name('nested', lark, self._nested)}"

    def grammar(self, start: str) -> str:
        lines = [f"start: {start}", *(f"{name}: {definition}" for definition, name in self._names.items())]
        nested = ({"name": name, "lark_grammar": lark} for lark, name in self._nested.items())
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *nested]})

    def _name(self, kind: str, definition: str, names: dict[str, str]) -> str:
        if definition not in names:
            self._size += len(definition)
            if self._size > self.MAX_CHARACTERS:
                raise Unenforceable(f"the grammar would have more than {self.MAX_CHARACTERS:,} characters")
        return names.setdefault(definition, f"{kind}_{len(names)}")


def calls_rule(rules: Rules, form: Form, calls: list[str], unclosed: list[str], parallel: bool) -> str:
    """All that follows the opening tag. `calls` has one call of each tool, and `unclosed` those that end the turn."""
    call = rules.rule(" | ".join(calls))
    before, between, after = form.layout
    earlier = f"({call} {literal(between)})*" if parallel else ""
    start, end = (literal(text) if text else "" for text in (before, after + form.closing))
    return rules.rule(f"{start} {earlier} ({' | '.join([f'{call} {end}', *unclosed])})")


def object_rule(rules: Rules, form: Form, name: str, schema: Schema | None, spaced: bool) -> str:
    """A call in JSON. Without a schema, any arguments will do."""
    schema = schema or Schema({"type": "object"})
    root = schema.resolve(schema.root)
    if isinstance(root, dict) and not _is_open(root) and root.keys() <= {"type", "properties", "required"}:
        root = root | {"properties": _declared(root), "additionalProperties": False}
    properties = {"name": {"const": name}, form.arguments: {"allOf": [root, {"type": "object"}]}}
    call = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return rules.rule(schema.rule(call, spaced))


def elements_rule(rules: Rules, name: str, schema: Schema | None, spaced: bool) -> tuple[str, set[str]]:
    """A call in XML, and the parameters whose strings it puts in quotes."""
    parameters, quoted = [], set[str]()
    if schema is None or _is_open(root := _flat(schema)):
        tag = rules.terminal(rf"{literal(PARAMETER)} /\w[^<>\n]*>\n/")
        parameters.append(f"({tag} {_closed(rules, without(*_TAGS))})*")
    else:
        for key, node in _declared(root).items():
            value, quotes = _value(rules, schema, node, spaced)
            quoted |= {key} if quotes else set()
            if value:
                parameters.append(f"({_tag(PARAMETER, key)} {value}){'' if key in root.get('required', ()) else '?'}")
            elif key in root.get("required", ()):
                raise Unenforceable(f"no value fits the required parameter {key}")
    return rules.rule(" ".join([_tag(FUNCTION, name), *parameters, literal(END_FUNCTION)])), quoted


def input_rule(rules: Rules, name: str, grammar: InputGrammar) -> tuple[str, list[str]]:
    """A custom tool's call in XML, and the starts of it at which the turn may end.

    A terminal of a Lark grammar can take the line break before the closing tag, so that is optional. One such as
    /(.|\\n)+/ takes all the tags too, and the turn could never end unless it may do so wherever the input is complete.
    """
    head = f"{_tag(FUNCTION, name)} {_tag(PARAMETER, INPUT)}"
    if grammar.regex:
        return rules.rule(f"{head} {_closed(rules, without(*_TAGS, within=grammar.regex))} {literal(END_FUNCTION)}"), []
    unclosed = rules.rule(f"{head} {rules.nested(grammar.lark)}")
    return rules.rule(rf'{unclosed} "\n"? {literal(_END_VALUE.lstrip())} {literal(END_FUNCTION)}'), [unclosed]


def _is_open(root: Node) -> bool:
    """Whether it takes any arguments. Other tools get only those that they name."""
    return root in ({"type": "object"}, {"type": "object", "additionalProperties": True})


def _declared(root: Node) -> Node:
    properties, others = root.get("properties", {}), root.get("additionalProperties", True)
    return properties | {key: others for key in root.get("required", ()) if key not in properties}


def _flat(schema: Schema) -> Node:
    root = schema.resolve(schema.root)
    if not isinstance(root, dict) or "object" not in root.get("type", "object"):
        raise Unenforceable("its type must be object")
    others = root.keys() - {"type", "properties", "required"}
    if root.get("properties") or not isinstance(root.get("additionalProperties"), dict):
        others.discard("additionalProperties")
    if others:
        raise Unenforceable(f"a call in XML lists its parameters one by one, so {min(others)} must be within one")
    return root


def _tag(start: str, name: str) -> str:
    if not name or {*name} & {*"<>\n"}:
        raise Unenforceable(f"a tag cannot hold the name {name!r}")
    return literal(f"{start}{name}>\n")


def _closed(rules: Rules, text: str) -> str:
    return rules.terminal(f"({text}) {literal(_END_VALUE)}")


def _value(rules: Rules, schema: Schema, node: Node | bool, spaced: bool) -> tuple[str, bool]:
    """Strings are bare where that can be enforced. All else is JSON. Also says whether no string is bare."""
    bare, words, others = [], [], []
    for option in _alternatives(schema, node):
        kind, rest = option.get("type", "string"), option.keys() - {"type"}
        if kind == "string" and rest <= {"minLength", "maxLength"}:
            most = int(option["maxLength"]) if "maxLength" in option else ""
            bare.append(without(*_TAGS, within=f"/(?s:.{{{int(option.get('minLength', 0))},{most}}})/"))
        elif kind == "string" and rest == {"const"} and _is_bare(option["const"]):
            bare.append(literal(option["const"]))
        elif kind in _WORDS and not rest:
            words.append(literal(*_WORDS[kind]))
        else:
            others.append(option)
    values = [_closed(rules, " | ".join(bare + words))] if bare or words else []
    if others:
        values.append(f"{rules.rule(schema.rule({'anyOf': others}, spaced))} {literal(_END_VALUE)}")
    return f"({' | '.join(values)})" if values else "", not bare


def _is_bare(value: object) -> bool:
    return isinstance(value, str) and bool(value) and not any(tag in value for tag in _TAGS)


def _alternatives(schema: Schema, start: Node | bool) -> Iterator[Node]:
    """Splits a schema at anyOf, a list of types and enum."""
    nodes = [start]
    for count, each in enumerate(nodes):
        match node := schema.resolve(each):
            case bool():
                pass
            case _ if count > _MAX_ALTERNATIVES:
                yield node
            case {"anyOf": options} if len(node) == 1:
                nodes += options
            case {"type": list(kinds)}:
                nodes += [node | {"type": kind} for kind in kinds]
            case {"enum": values} if node.keys() <= {"enum", "type"}:
                kind = {"type": node["type"]} if "type" in node else {}
                yield from ({"const": value, **kind} for value in values)
            case _:
                yield node
