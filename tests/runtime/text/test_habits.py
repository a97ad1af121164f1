"""A template's form is recognised, and whatever call it writes is read back."""

import json
import random

import pytest

from runtime import DeltaportError
from runtime.text.parser import Part
from tests.runtime.scripted import make_tokenizer, scripted_model, user
from tests.runtime.text.calls import JSON, LLAMA, MINIMAX, NEMOTRON, STRING, XML, exact, parse, tool


def template(calls, instruction=""):
    return (
        f"{{{{ tools | tojson }}}}{instruction}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
        "{% if message.tool_calls %}{% set calls = message.tool_calls | map(attribute='function') | list %}"
        f"{calls}{{% endif %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def each(call):
    return f"{{% for call in calls %}}{call}{{% endfor %}}"


ELEMENTS = (
    "<tool_call>\n<function={{ call.name }}>\n"
    "{% for key, value in call.arguments | items %}<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>\n"
)
ONE_ONLY = "{% if calls[1] %}{{ raise_exception('One call a turn.') }}{% endif %}"
OWN = {
    XML: template(each(ELEMENTS)),
    JSON: template(each("<tool_call>\n{{ dict(arguments=call.arguments, name=call.name) | tojson }}\n</tool_call>\n")),
    LLAMA: template(ONE_ONLY + each('{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}')),
    NEMOTRON: template("<TOOLCALL>{{ calls | tojson(ensure_ascii=true) }}</TOOLCALL>"),
    MINIMAX: template("<tool_calls>\n" + each("{{ call | tojson }}\n") + "</tool_calls>"),
}
PUBLISHED = {
    "templates/qwen3_5_nothink.jinja": (XML, "<|im_end|>"),
    "templates/qwen3_5_think.jinja": (XML, "<|im_end|>"),
    "templates/qwen3_6.jinja": (XML, "<|im_end|>"),
    "templates/qwen3_8.jinja": (XML, "<|im_end|>"),
    "published/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16/chat_template.jinja": (XML, "<|im_end|>"),
    "published/Qwen3-0.6B/chat_template.jinja": (JSON, "<|im_end|>"),
    "published/qwen2.5-7b-instruct/chat_template.jinja": (JSON, "<|im_end|>"),
    "published/llama-3.1-8b-instruct/chat_template.jinja": (LLAMA, "<|eot_id|>"),
    "published/Llama-3.2-3B-Instruct/chat_template.jinja": (LLAMA, "<|eot_id|>"),
    "published/NVIDIA-Nemotron-Nano-9B-v2/chat_template.jinja": (NEMOTRON, "<SPECIAL_12>"),
    "published/MiniMax-M1/chat_template.jinja": (MINIMAX, "<end_of_sentence>"),
}
WORDS = [
    *("<tool_call>", "</tool_call>", "<function=act>", "</function>", "<parameter=body>", "</parameter>"),
    *("<TOOLCALL>", "]</TOOLCALL>", "</tool_calls>", '{"name": "act"}', "<|python_tag|>"),
    *("3.10", "10115", "true", "None", "['a']", "{", "}", '"', "'", "\\", "\\n", " ", "\t", "é😀", "\x07", "a\n\nb"),
]


def text(draw):
    """No line of several tags starts with one: the XML form cannot tell such a line from its own markup."""
    return draw.choice(WORDS) + "." * draw.randrange(2) if draw.random() < 0.3 else "x" + soup(draw)


def soup(draw):
    return "".join(draw.choices(WORDS, k=draw.randrange(8))) + draw.choice(["", " ", ".\n"])


def nested(draw, depth=2):
    if depth and draw.random() < 0.6:
        items = {text(draw): nested(draw, depth - 1) for _ in range(draw.randrange(3))}
        return draw.choice([items, list(items.values())])
    return draw.choice([None, True, draw.randrange(-9, 9), draw.uniform(-1, 1), text(draw)])


PARAMETERS = {
    "title": (STRING, text),
    "body": ({"allOf": [{"$ref": "#/properties/title"}]}, text),
    "release": ({"enum": ["3.10", 3.1, "false"]}, lambda draw: draw.choice(["3.10", 3.1, "false"])),
    "count": ({"type": "integer", "nullable": True}, lambda draw: draw.choice([None, draw.randrange(10**25)])),
    "ratio": ({"type": "number"}, lambda draw: draw.uniform(-1, 1) * 10 ** draw.randrange(-30, 30)),
    "gift": ({"oneOf": [{"type": "boolean"}, {"const": 1}]}, lambda draw: draw.choice([True, False, 1])),
    "sizes": ({"type": "array"}, lambda draw: [nested(draw)]),
    "flags": ({"type": ["object", "null"]}, lambda draw: {text(draw): nested(draw)}),
    "any other": (None, text),
}
TOOL = tool({key: schema for key, (schema, _) in PARAMETERS.items() if schema}, additionalProperties=STRING)


def calling(*arguments):
    calls = [{"id": f"c{n}", "function": {"name": "act", "arguments": each}} for n, each in enumerate(arguments)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def assert_calls_parse_back(source, form, end_of_turn):
    from transformers.utils.chat_template_utils import render_jinja_template

    def render(*reply):
        return render_jinja_template([[user("Hi"), *reply]], [TOOL], chat_template=source)[0][0]

    assert make_tokenizer(source).habits.form is form
    start = render({"role": "assistant", "content": "@"}, user("Next")).index("@")
    draw = random.Random(source)
    for _ in range(40):
        calls = [
            {key: PARAMETERS[key][1](draw) for key in draw.sample(list(PARAMETERS), draw.randrange(5))}
            for _ in range(1 if form is LLAMA else draw.randint(1, 3))
        ]
        reply = render(calling(*calls), user("Next"))[start:].partition(end_of_turn)[0]
        cuts = sorted(draw.choices(range(len(reply)), k=len(reply) // 3))
        chunks = [reply[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        _, answer, found = parse(chunks, Part.ANSWER, tools=[TOOL], form=form)
        assert (answer, [exact(sorted(got.items())) for _, got in found]) == (
            "",
            [exact(sorted(wanted.items())) for wanted in calls],
        ), reply


@pytest.mark.parametrize("form", OWN, ids=lambda form: form.name)
def test_any_call_that_a_template_renders_parses_back(form):
    assert_calls_parse_back(OWN[form], form, "<|im_end|>")


@pytest.mark.parametrize("file", PUBLISHED)
def test_any_call_that_a_published_template_renders_parses_back(data, file):
    assert_calls_parse_back((data / file).read_text("utf-8"), *PUBLISHED[file])


@pytest.mark.parametrize(
    "calls",
    [
        "",
        "[CALLS]{{ calls | tojson }}",
        each("<call>{{ call | tojson }}</call>"),
        each("<tool_call>{{ call.name }}<key>term</key>{{ call.arguments.term }}</tool_call>"),
        each('<tool_call>{"name": "{{ call.name }}", "input": {{ call.arguments | tojson }}}</tool_call>'),
    ],
)
def test_a_model_whose_form_is_unknown_refuses_tools_and_still_chats(calls):
    model = scripted_model(template=template(calls))
    with pytest.raises(DeltaportError, match="cannot take tools"):
        model.chat([user("Hi")], tools=[tool()])
    assert model.chat([user("Hi")]).read().content == "Hi."


def test_a_turn_with_two_calls_goes_back_into_a_template_that_takes_one():
    calls = [json.dumps({"name": "act", "parameters": {"title": title}}) for title in "ab"]
    model = scripted_model("; ".join(calls), OWN[LLAMA])
    model.chat([user("Hi"), model.chat([user("Hi")], tools=[tool()]).read()], tools=[tool()])
    assert "".join(f"<|im_start|>assistant\n{call}<|im_end|>" for call in calls) in model.decoder.prompts[1]


def test_an_empty_list_of_calls_is_no_call():
    tokenizer = make_tokenizer("{% for m in messages %}{{ 'call' if 'tool_calls' in m else m.content }}{% endfor %}")
    chat = [user("A"), {"role": "assistant", "content": "B", "tool_calls": []}, user("C")]
    assert tokenizer.chat_prompt(chat, 99).text == "ABC"


def assert_a_tool_loop_is_seen(source, result):
    call = '<tool_calls>\n{"name": "act", "arguments": {"title": "Milk"}}\n</tool_calls>'
    model = scripted_model(call, source)
    message = model.chat([user("Buy milk")], tools=[tool()]).read()
    [made] = message.tool_calls
    model.chat(
        [user("Buy milk"), message, {"role": "tool", "tool_call_id": made.id, "content": "Done"}], tools=[tool()]
    )
    for expected in ("Buy milk", call, result):
        assert expected in model.decoder.prompts[1]


def test_a_template_may_only_ask_for_its_form_and_read_only_parts():
    source = template("", 'Call as <tool_calls>\n{"name": NAME, "arguments": OBJECT}\n</tool_calls>')
    parts = "{% for part in message.content %}{{ part.name }}: {{ part.text }}{% endfor %}"
    assert_a_tool_loop_is_seen(source.replace("{{ message.content }}", parts), "act: Done")


def test_minimaxs_own_template_does_both(data):
    source = json.loads((data / "published/MiniMax-M1/tokenizer_config.json").read_bytes())["chat_template"]
    assert_a_tool_loop_is_seen(source, "tool name: act\ntool result: Done")
