import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime import DeltaportError, Model
from runtime.generation.sampling import Sampling
from tests.runtime.scripted import CALL, WEATHER, scripted_model, user

HI = [user("Hi")]


def ponder(prompt):
    return ["Done."] if prompt.endswith("</think>\n\n") else ["abcdefghij\n</think>\n\nAt last."]


def test_importing_the_runtime_is_light_and_turns_telemetry_off():
    heavy = {"torch", "transformers", "onnx", "olive", "export", "quantize", "starlette", "prompt_toolkit"}
    program = (
        "import os, sys; os.environ.pop('ORT_DISABLE_TELEMETRY', None); from runtime import *;"
        f"print(os.environ['ORT_DISABLE_TELEMETRY'], *sys.modules.keys() & {heavy})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1"]


def test_reasoning_comes_apart_from_the_answer():
    reply = scripted_model(ponder).chat(HI, think=True)
    message = reply.read()
    assert (message.reasoning_content, message.content, reply.finish) == ("abcdefghij", "At last.", "stop")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"reasoning_budget": 4}, ("abcd", "Done.", "stop")),
        ({"reasoning_budget": 0}, ("", "Done.", "stop")),
        ({"reasoning_budget": 50}, ("abcdefghij", "At last.", "stop")),
        ({"reasoning_budget": 4, "max_tokens": 6}, ("abcd", "Do", "length")),
        ({"reasoning_budget": 4, "max_tokens": 4}, ("abcd", "", "length")),
    ],
)
def test_a_budget_ends_the_reasoning_and_gets_an_answer(options, expected):
    reply = scripted_model(ponder).chat(HI, think=True, **options)
    reply.read()
    assert (reply.reasoning, reply.text, reply.finish) == expected


def test_a_stop_string_stops_the_generation():
    model = scripted_model("one two three")
    reply = model.chat(HI, stop=[" tw"])
    assert (reply.read().content, reply.finish, len(reply.tokens)) == ("one", "stop", 6)
    assert reply.stop_string == " tw"
    assert model.decoder.generations[0].closed.is_set()


def test_a_reply_with_a_call_can_go_back_into_the_history():
    model = scripted_model(CALL)
    reply = model.chat(HI, tools=[WEATHER])
    model.chat([*HI, reply.read(), {"role": "tool", "content": "sunny"}], tools=[WEATHER])
    assert reply.finish == "tool_calls"
    assert '<tool_call>{"name": "get_weather", "arguments": {"city": "Paris"}}' in model.decoder.prompts[1]


def test_sampling_defaults_depend_on_reasoning_and_yield_to_the_caller():
    defaults = {"temperature": 0.7, "top_k": 20, "presence_penalty": 1.5}
    model = scripted_model(sampling=defaults, thinking_sampling={"temperature": 1})
    for options in ({"top_k": None}, {"think": True, "top_k": 5}, {"temperature": 0}):
        model.chat(HI, **options)
    assert model.decoder.samplings == [
        Sampling(temperature=0.7, top_k=20, presence_penalty=1.5),
        Sampling(temperature=1, top_k=5, presence_penalty=1.5),
        Sampling(temperature=0, top_k=20),
    ]


@pytest.mark.parametrize(
    ("script", "options", "text"),
    [
        ("Hm.\n</think>\n\nA é\n\n😀\n", {"think": True}, "A é\n\n😀"),
        ("one twice two", {"stop": " two"}, "one twice"),
        (f"So <b>\n{CALL}", {"tools": [WEATHER]}, "So <b>"),
    ],
)
def test_log_probabilities_cover_the_text_of_the_answer_piece_by_piece(script, options, text):
    reply = scripted_model(script).chat(HI, logprobs=True, top_logprobs=2, **options)
    pieces = list(reply)
    assert all(b"".join(each.bytes for each in piece.logprobs) == piece.text.encode() for piece in pieces)
    assert b"".join(each.bytes for each in reply.logprobs).decode() == reply.text == text
    assert all((len(each.top), each.top[0].logprob) == (2, each.logprob) for each in reply.logprobs)


def test_tokens_are_counted_as_a_chat_would_also_beyond_the_context():
    model, options = scripted_model(context=512), {"think": True, "tools": [WEATHER]}
    count = model.count_tokens(HI, **options)
    assert model.count_tokens([user("Hi" + "!" * 9000)], **options) == count + 9000
    assert not model.decoder.prompts
    assert model.chat(HI, **options).prompt_tokens == count


def test_a_base_model_completes_text():
    model = scripted_model(" a time\n", template=None)
    assert model.chat([user("Once upon")]).read().content == model.complete("Once upon").read().content == " a time\n"
    assert model.decoder.prompts == ["Once upon"] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [WEATHER]}, "does not take tools"),
        ({"think": True}, "does not provide for reasoning"),
        ({"template_variables": {"colour": "red"}}, "no option named colour"),
        ({"reasoning_budget": -1}, "budget"),
        ({"stop": [""]}, "stop string"),
        ({"temperature": -1}, "temperature"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 1}, "needs logprobs"),
        ({"response_format": {"type": "json_object"}}, "no token that ends"),
    ],
)
def test_what_cannot_be_honoured_fails_at_the_call(options, cause):
    with pytest.raises(DeltaportError, match=cause):
        scripted_model(template="{{ messages[0].content }}").chat(HI, **options)


def test_the_trained_model_remembers_and_processes_only_what_is_new(tiny_bundle):
    model, messages, last = Model.load(tiny_bundle, "cpu"), [], None
    for question in ("My code is 48213.", "What is violin?", "What is my code?"):
        reply = model.chat([*messages, user(question)], temperature=0, max_tokens=64)
        messages += [user(question), reply.read()]
        if last:
            rewritten = model.tokenizer.encode("<think>\n\n</think>\n\n")
            assert reply.reused == last.prompt_tokens - len(rewritten)
        last = reply
    assert reply.text == "Your code is 48213."


def test_the_trained_model_answers_after_its_reasoning_is_cut(tiny_bundle):
    reply = Model.load(tiny_bundle, "cpu").chat(
        [user("Define river.")], 40, think=True, reasoning_budget=3, temperature=0
    )
    assert reply.read().content
    assert reply.reasoning_tokens == 3
    assert "The user asks for the meaning of river.".startswith(reply.reasoning)


@pytest.fixture(scope="module", params=["random_checkpoint", "tiny_checkpoint"])
def warm_and_cold(request, make_bundle):
    bundle = make_bundle(request.getfixturevalue(request.param), "rtn")
    return Model.load(bundle, "cpu", 1024), Model.load(bundle, "cpu", 1024)


@settings(max_examples=10, derandomize=True, deadline=None)
@given(
    steps=st.lists(
        st.tuples(
            st.sampled_from(["ask", "ask", "edit", "retry", "interrupt", "new chat"]),
            st.sampled_from(["My code is 48213.", "What is violin?", "What is my code?", "Repeat: a red sail 😀"]),
            st.integers(0, 5),
        ),
        min_size=4,
        max_size=7,
    )
)
def test_replies_equal_a_cold_starts_after_any_edits_retries_and_interruptions(warm_and_cold, steps):
    warm, cold = warm_and_cold
    system, turns = {"role": "system", "content": "Be brief."}, []
    for action, text, number in steps:
        if action == "retry" and turns:
            turns = turns[:-1]
        else:
            kept = {"edit": turns[: 2 * (number % (len(turns) // 2 + 1))], "new chat": []}.get(action, turns)
            turns = [*kept, user(text)]
        options = {"max_tokens": 8, "temperature": 0, "think": warm.can_think and number % 2 == 1}
        reply = warm.chat([system, *turns], **options)
        if action == "interrupt":
            list(zip(range(number), reply, strict=False))
            reply.close()
        else:
            reply.read()
        cold.decoder.prefixes.clear()
        expected = cold.chat([system, *turns], **options)
        expected.read()
        assert expected.reused == 0
        assert reply.tokens == expected.tokens[: len(reply.tokens) if action == "interrupt" else None]
        turns.append(reply.message)


def test_retries_edits_new_chats_and_documents_reuse_the_state(random_bundle):
    model = Model.load(random_bundle, "cpu", 2048)

    def unread(*messages):
        reply = model.chat(messages, max_tokens=2, temperature=0)
        reply.read()
        return model.tokenizer.decode(model.tokenizer.encode_chat(messages)[reply.reused :])

    system, answer = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "Yes."}
    assert "Be brief." in unread(system, user("One"))
    assert "One" not in unread(system, user("One"), answer, user("Two"))
    assert "Two" not in unread(system, user("One"), answer, user("Two"))
    assert "One" not in unread(system, user("One"), answer, user("Edited"))
    assert "brief" not in unread(system, user("Other"))
    document = "Some words. " * 100
    assert "words" in unread(user(f"{document}\n\nWhy?"))
    assert "words" not in unread(user(f"{document}\n\nHow?"))
