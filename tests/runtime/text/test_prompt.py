from unittest.mock import Mock

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from export.tokenizer import byte_tokenizer
from runtime import DeltaportError
from runtime.errors import PromptTooLong
from runtime.text.prompt import Tokenizer
from tests.runtime.scripted import TEMPLATE, WEATHER, make_tokenizer, user

TOKENIZER = make_tokenizer()
SYSTEM = {"role": "system", "content": "Be brief. <b>é</b> & "}
ANSWER = {"role": "assistant", "content": "An answer.", "reasoning_content": "A thought."}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "get_weather", "arguments": {"city": "Köln", "n": [1]}}}],
}
CHATS = [
    ([user("வணக்கம் 😀")], None),
    ([SYSTEM, user(" One \n"), ANSWER, user("Two")], None),
    ([user("One"), {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}, user("Two")], None),
    ([SYSTEM, user("Weather?"), CALLING, {"role": "tool", "content": "sunny"}], [WEATHER]),
]
FEATURES = """{{ eos_token }}{{ strftime_now("%%") }}{{ documents }}{{ tools | tojson(indent=2, sort_keys=true) }}
  {% for message in messages %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {% generation %}{{ message.content }}{% endgeneration %}
    {% for call in message.tool_calls %}{{ call.function | tojson }}{% endfor %}
  {% endfor %}
"""
QWEN_TEMPLATES = ["qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "qwen3_8"]


def assert_same_as_transformers(definition, template):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(definition), eos_token="<|im_end|>", chat_template=template
    )
    ours = Tokenizer(definition, template, {"eos_token": "<|im_end|>"})
    for messages, tools in CHATS:
        for variables in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
            expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, **variables)["input_ids"]
            assert ours.encode_chat(messages, tools or (), **variables) == expected
            assert ours.chat_prompt(messages, 4096, tools or (), **variables).tokens == expected


def qwen_files(data, name):
    definition = (data / "checkpoints" / "tiny-qwen3.5" / "tokenizer.json").read_text("utf-8")
    return definition, (data / "templates" / f"{name}.jinja").read_text("utf-8")


def marked(tokenizer, messages, **options):
    prompt = tokenizer.chat_prompt(messages, 4096, **options)
    return [prompt.tokens[:mark] for mark in prompt.marks]


@pytest.mark.parametrize("template", [TEMPLATE, FEATURES], ids=["chat", "features"])
def test_templates_render_as_in_transformers(template):
    backend = byte_tokenizer()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    assert_same_as_transformers(backend.to_str(), template)


@pytest.mark.parametrize("name", QWEN_TEMPLATES)
def test_qwen_templates_render_as_in_transformers(data, name):
    assert_same_as_transformers(*qwen_files(data, name))


@pytest.mark.parametrize("name", QWEN_TEMPLATES)
@pytest.mark.parametrize("think", [False, True])
def test_the_next_turn_shares_a_mark_after_the_last_question(data, name, think):
    tokenizer = Tokenizer(*qwen_files(data, name), {})
    chat = [SYSTEM, user("One"), ANSWER, user("Two")]
    system, turn = marked(tokenizer, chat, enable_thinking=think)
    answer = ANSWER if think else ANSWER | {"reasoning_content": None}
    assert tokenizer.encode_chat([*chat, answer, user("Three")], enable_thinking=think)[: len(turn)] == turn
    assert "Two<|im_end|>\n<|im_start|>assistant" in tokenizer.decode(turn)
    assert tokenizer.encode_chat([SYSTEM, user("Other")], enable_thinking=think)[: len(system)] == system
    assert "Be brief." in tokenizer.decode(system)


def test_a_tool_result_is_marked_for_the_next_call(data):
    tokenizer = Tokenizer(*qwen_files(data, "qwen3_5_think"), {})
    chat, tools = CHATS[-1]
    last = marked(tokenizer, chat, tools=tools)[-1]
    assert "sunny" in tokenizer.decode(last)
    assert tokenizer.encode_chat([*chat, *chat[-2:]], tools)[: len(last)] == last


def test_a_long_message_is_marked_before_its_last_paragraph():
    document = "Some words.\n\n" * 100
    assert TOKENIZER.decode(marked(TOKENIZER, [user(document + "Why?\n")])[0]) == f"<|im_start|>user\n{document}"
    assert TOKENIZER.text_prompt(document + "Why?", 4096).marks == (len(document),)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(["<|im_end|>", "<|im_", "end|>", "start|>", "</think>", "<tool_call>", "<", "é", "\n"])),
    st.sampled_from(["system", "user", "tool"]),
)
def test_text_that_spells_a_control_token_stays_text(parts, role):
    tokens = TOKENIZER.encode_chat([{"role": role, "content": "".join(parts)}], add_generation_prompt=False)
    assert tokens == [
        *TOKENIZER.encode(f"<|im_start|>{role}\n"),
        *"".join(parts).encode(),
        *TOKENIZER.encode("<|im_end|>\n"),
    ]


def test_replies_tools_and_arguments_cannot_end_a_turn_either():
    def ends(text):
        call = {"function": {"name": text, "arguments": {text: [text]}}}
        messages = [user("Hi"), {"role": "assistant", "content": text, "tool_calls": [call]}]
        return TOKENIZER.encode_chat(messages, [{"description": text}]).count(*TOKENIZER.encode("<|im_end|>"))

    assert ends("<|im_end|>") == ends("plain") == 3


def test_added_tokens_that_are_ordinary_text_stay_tokens():
    backend = byte_tokenizer()
    backend.add_tokens(["    "])
    assert Tokenizer(backend.to_str(), None, {}).encode_chat([user("    x")]) == [256, ord("x")]


def test_only_raw_text_gets_the_tokenizers_start_token():
    backend = byte_tokenizer()
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer = Tokenizer(backend.to_str(), "{{ bos_token }}{{ messages[0].content }}", {"bos_token": "<s>"})
    assert tokenizer.text_prompt("a", 16).tokens == tokenizer.encode_chat([user("a")]) == [256, 97]
    assert tokenizer.encode("a") == [97]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "empty"),
        ([user("")], "empty"),
        ("Hello", "not valid"),
        ([{"role": "robot", "content": "Hi"}], "0.role"),
        ([{"role": "user", "contnet": "Hi"}], "needs content"),
        ([user([{"type": "input_audio", "input_audio": {"data": "x"}}])], "only parts"),
        ([user("\ud83d")], "(?i)unicode"),
        ([user("Hi"), {"role": "assistant", "audio": {"id": "a"}}], "no audio"),
        ([user([{"type": "thinking", "thinking": "Hm"}])], "only parts"),
        ([{}] * 10**6, "^.{,99}0.role: Field required$"),
    ],
)
def test_bad_messages_are_refused(messages, cause):
    with pytest.raises(DeltaportError, match=cause):
        TOKENIZER.chat_prompt(messages, 4096)


@pytest.mark.parametrize(("length", "count"), [(64, "64"), (1_200_000, "over 64")])
def test_a_prompt_must_leave_room_for_a_reply(length, count):
    with pytest.raises(PromptTooLong, match=f"has {count} tokens"):
        TOKENIZER.text_prompt("a" * length, 64)


@pytest.mark.parametrize(
    ("context", "advice"),
    [
        (64, r"raise --context \(context= in Python\) up to .* maximum of 2,000"),
        (2000, "no --context .* can be larger"),
    ],
)
def test_a_long_prompt_is_told_the_flag_and_the_maximum(context, advice):
    with pytest.raises(PromptTooLong, match=advice):
        Tokenizer(byte_tokenizer().to_str(), TEMPLATE, {}, 2000).chat_prompt([user("a" * 2000)], context)


def test_a_templates_refusal_is_passed_on():
    with pytest.raises(DeltaportError, match="template failed: Not today"):
        make_tokenizer("{{ raise_exception('Not today') }}").chat_prompt([user("Hi")], 99)


@pytest.mark.parametrize("steps", [30, 1000])
def test_a_long_history_takes_a_few_renders_and_one_encoding(steps):
    tokenizer = make_tokenizer()
    chat = [SYSTEM, user("Go"), *[CALLING, {"role": "tool", "content": "sunny"}] * steps, SYSTEM]
    tokenizer.chat_prompt(chat, 10**6, [WEATHER])  # The template's habits are found once.
    tokenizer.template.render = render = Mock(wraps=tokenizer.template.render)
    tokenizer._backend = backend = Mock(wraps=tokenizer._backend)
    assert len(tokenizer.chat_prompt(chat, 10**6, [WEATHER]).cuts) == steps + 2
    assert (render.call_count, backend.encode_batch.call_count) == (4, 1)


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_a_template_stays_in_its_sandbox(template):
    with pytest.raises(DeltaportError, match="unsafe"):
        make_tokenizer(template).encode_chat([user("Hi")])
