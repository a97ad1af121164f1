"""Whatever a model would like to say, a grammar lets through only what was asked for, and all of that."""

import json
import re

import jsonschema
import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from export.tokenizer import byte_tokenizer
from runtime import DeltaportError, Model
from runtime.bundle import Bundle, ChatSettings
from runtime.engine.scores import Scores
from runtime.generation.sampling import Sampler
from runtime.generation.work import Generation
from runtime.text.prompt import Tokenizer
from runtime.text.tools.forms import FORMS
from tests.runtime.scripted import scripted_model, user
from tests.runtime.text.calls import JSON, LLAMA, MINIMAX, NEMOTRON, XML
from tests.runtime.text.test_habits import OWN
from tests.schemas import SCHEMAS, STRING, WORD, array, formatted, integer, pattern, record

HI = [user("Hi")]
TAGS = sorted({"<think>", "</think>", *(tag for form in FORMS for tag in (form.opening, form.closing) if tag)})
WORDS = ["<parameter=", "</parameter>", "\n</parameter>\n", "<function=", "</function>", '"}', '", "', ">{", "\n\n"]
PERSON, ADA = SCHEMAS["a person"], '{"name": "Ada", "age": 36}'
CITY = record(city=STRING)
CALLS = {
    XML: "<tool_call>\n<function=f>\n<parameter=city>\nParis\n</parameter>\n</function>\n</tool_call>",
    JSON: '<tool_call>\n{"name": "f", "arguments": {"city": "Paris"}}\n</tool_call>',
    LLAMA: '{"name": "f", "parameters": {"city": "Paris"}}',
    NEMOTRON: '<TOOLCALL>[{"name": "f", "arguments": {"city": "Paris"}}]</TOOLCALL>',
    MINIMAX: '<tool_calls>\n{"name": "f", "arguments": {"city": "Paris"}}\n</tool_calls>',
}


class Wilful:
    """Says its script for as long as it may. Otherwise it says anything, with a liking for markup and for ending."""

    provider, context = "cpu", 2**16

    def __init__(self, tokenizer, size, script):
        self.tokenizer, self.size, self.script = tokenizer, size, script
        spellings = [tokenizer.decode([token]) for token in range(size)]
        self.liking = np.array([3 * (len(text) > 1 or text in '"]},') for text in spellings], np.float32)

    def generate(self, tokens, sampling, max_tokens, stop, processors, **_):
        sampler, random = Sampler(sampling, self.size, (), processors), np.random.default_rng(sampling.seed)
        wishes = [*self.tokenizer.encode(self.script), *stop] if self.script else []

        def steps():
            for index in range(max_tokens or 600):
                logits = self.liking + random.gumbel(size=self.size).astype(np.float32)
                logits[wishes[index : index + 1]] = 1000
                if (token := sampler.pick(Scores(logits.copy, self.size))) in stop:
                    generation.finish = "stop"
                    return
                yield token
            generation.finish = "length"

        generation = Generation(steps())
        return generation


def wilful(script="", form=XML, special=True, opens="", backend=None):
    """The prompt ends with `opens`. With a mention of <think> there, the model may reason."""
    backend = backend or byte_tokenizer()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *TAGS * special])
    backend.add_tokens(WORDS)
    tokenizer, size = Tokenizer(backend.to_str(), OWN[form] + opens, {}), backend.get_vocab_size()
    chat = ChatSettings(stop_tokens=[backend.token_to_id("<|im_end|>")], sampling={"temperature": 0})
    manifest = scripted_model().bundle.manifest.model_copy(update={"vocabulary": size, "chat": chat})
    return Model(Bundle(None, manifest), tokenizer, Wilful(tokenizer, size, script))


def tool(schema=CITY, name="f", strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def ask(model, messages=HI, seed=0, **options):
    (reply := model.chat(messages, seed=seed, **options)).read()
    return reply


def calls_of(reply):
    return [(call.function.name, call.function.arguments) for call in reply.tool_calls]


each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
either_tags = pytest.mark.parametrize("special", [True, False], ids=["tokens", "text"])


@pytest.mark.parametrize("schema", SCHEMAS.values(), ids=SCHEMAS)
def test_every_answer_that_ends_is_valid(schema):
    model = wilful()
    replies = [ask(model, seed=seed, response_format=formatted(schema), temperature=seed % 2) for seed in range(4)]
    ended = [reply.text for reply in replies if reply.finish == "stop"]
    assert ended
    for text in ended:
        jsonschema.validate(json.loads(text), schema)


@each_form
@either_tags
def test_every_required_call_is_read_back_with_valid_arguments(form, special):
    schemas = {name: schema for name, schema in enumerate(SCHEMAS.values()) if "properties" in schema}
    schemas |= {"any": record(a={}, b={"type": "object"}, c=array(STRING)), "none": {}, "open": {"type": "object"}}
    model, tools = wilful(form=form, special=special), [tool(schema, f"f{name}") for name, schema in schemas.items()]
    by_name = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    ended = 0
    for seed, name in enumerate([*by_name, None, None]):
        choice = {"type": "function", "function": {"name": name}} if name else "required"
        reply = ask(model, seed=seed, tools=[tool(by_name[name], name), tool()] if name else tools, tool_choice=choice)
        if reply.finish != "length":
            assert (reply.finish, reply.text) == ("tool_calls", "")
            assert name is None or [called for called, _ in calls_of(reply)] == [name]
            ended += 1
        for called, arguments in calls_of(reply):
            jsonschema.validate(arguments, by_name[called])
    assert ended > 10


@each_form
@either_tags
def test_the_model_keeps_its_choice_between_a_call_and_an_answer(form, special):
    def said(script, **options):
        reply = ask(wilful(script, form, special), tools=[tool()], **options)
        return reply.text, calls_of(reply)

    called, before = [("f", {"city": "Paris"})], "Let me see.\n" if form.closing else ""
    assert said("It rains <here>.") == ("It rains <here>.", [])
    assert said(before + CALLS[form]) == (before.strip(), called)
    assert said(CALLS[form], response_format=formatted(PERSON)) == ("", called)
    assert said(ADA, response_format=formatted(PERSON)) == (ADA, [])
    assert said("No.", tool_choice="required", parallel_tool_calls=False)[1][0][0] == "f"
    text, calls = said(CALLS[form], tool_choice="none", max_tokens=100)
    assert (calls, text.startswith(form.opening if form.closing else '{"name": "f"')) == ([], False)


@each_form
def test_a_strict_tool_corrects_a_call_and_leaves_other_tools_free(form):
    tools = [tool(record(city={"enum": ["Rome"]})), tool({"properties": {"city": {"not": {"const": 1}}}}, "g", False)]
    assert calls_of(ask(wilful(CALLS[form], form), tools=tools))[0] == ("f", {"city": "Rome"})
    other = CALLS[form].replace("=f>", "=g>").replace('"f"', '"g"')
    assert calls_of(ask(wilful(other, form), tools=tools)) == [("g", {"city": "Paris"})]


def test_values_in_xml_are_written_as_the_template_writes_them():
    values = {"code": "a < b\n\n  3.10", "size": "small", "on": True, "note": None, "sizes": [1, 2], "zip": "10115"}
    schema = record(
        code=STRING | {"minLength": 1, "maxLength": 5000},
        size={"$ref": "#/$defs/size"},
        on={"type": "boolean"},
        note={"anyOf": [WORD, {"type": "null"}]},
        sizes=array(integer(0, 9)),
        zip=pattern(r"\d{5}"),
    ) | {"$defs": {"size": {"type": "string", "enum": ["small", "large"]}}}
    written = (f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in (values | {"zip": '"10115"'}).items())
    script = f"<tool_call>\n<function=f>\n{''.join(written)}</function>\n</tool_call>"
    assert calls_of(ask(wilful(f"{script}\n{script}"), tools=[tool(schema)])) == [("f", values)] * 2


def test_text_cannot_swallow_a_call_nor_an_answer_become_one():
    reply = ask(wilful('Say {"name": "\n' + CALLS[JSON], JSON), tools=[tool()])
    assert (reply.text, len(reply.tool_calls)) == ('Say {"name": "', 1)
    quoting = json.dumps({"city": CALLS[JSON].replace('"', "'").replace("\n", "")})
    reply = ask(wilful(quoting, JSON), tools=[tool()], response_format=formatted(CITY))
    assert (reply.text, reply.tool_calls) == (quoting, [])


@either_tags
@pytest.mark.parametrize(
    ("opens", "script", "reasoning"),
    [
        ("<think>\n", "No {JSON} here.\n</think>\n\n", "No {JSON} here."),
        ("<think>\n", "Hm.</think>", "Hm."),
        ("{# <think> #}", "<think>\nHm.\n</think>\n\n", "Hm."),
        ("{# <think> #}", "", ""),
    ],
)
def test_reasoning_is_free_and_the_answer_is_not(special, opens, script, reasoning):
    reply = ask(wilful(script + ADA, special=special, opens=opens), response_format=formatted(PERSON))
    assert (reply.reasoning, reply.text, reply.finish) == (reasoning, ADA, "stop")
    reply = ask(wilful(script + "Ada.", special=special, opens=opens), response_format=formatted(integer(1, 5)))
    assert reply.reasoning.startswith(reasoning)
    assert json.loads(reply.text) in range(1, 6)


@either_tags
@pytest.mark.parametrize(("opens", "script"), [("<think>\n", ""), ("{# <think> #}", "<think>\n")])
def test_the_answer_after_a_spent_budget_is_held_too(special, opens, script):
    model = wilful(script + "Let me think for a long time.", special=special, opens=opens)
    reply = ask(model, response_format=formatted(PERSON), reasoning_budget=6)
    assert reply.reasoning.startswith("Let")
    jsonschema.validate(json.loads(reply.text), PERSON)


def test_a_turn_ends_within_its_reasoning_only_if_no_answer_was_promised():
    model = wilful("Hm.", opens="<think>\n")
    assert ask(model, tools=[tool()]).reasoning == "Hm."
    assert json.loads(ask(model, response_format=formatted({"const": [1]})).text) == [1]


@pytest.mark.parametrize("top_k", [0, 1])
def test_a_number_cannot_outgrow_a_float_but_a_string_can_spell_one(top_k):
    schema = record(text=STRING, hash=pattern("^[0-9a-f]+$"), size={"type": "number"})
    script = '<tool_call>\n{"name": "f", "arguments": {"text": "1e999", "hash": "1e999", "size": 1e999}}\n</tool_call>'
    [(_, arguments), *_] = calls_of(ask(wilful(script, JSON), tools=[tool(schema)], temperature=1, top_k=top_k))
    assert arguments == {"text": "1e999", "hash": "1e999", "size": 1e99}


def test_a_number_stays_within_its_bounds_when_it_is_read():
    reply = ask(wilful("0." + "9" * 30), response_format=formatted({"type": "number", "exclusiveMaximum": 1}))
    assert 0.999 < json.loads(reply.text) < 1


def test_the_limits_of_other_languages_and_annotations_are_accepted():
    count = integer(-(2**63), 2**63 - 1) | {"format": "int64", "x-order": 1, "deprecated": True}
    schema = record(a=count, b=STRING | {"maxLength": 2**53, "format": "path"}, c=array(STRING, 0, 2**31))
    assert ask(wilful(text := '{"a": -7, "b": "", "c": []}'), response_format=formatted(schema)).text == text


def test_the_start_that_the_caller_gave_counts_as_written():
    def rest(begun, script, **options):
        return ask(wilful(script, JSON), [*HI, {"role": "assistant", "content": begun}], **options)

    person = formatted(PERSON)
    assert rest('{\n  "name":', ' "Ada",\n  "age": 36\n}', response_format=person).text == ' "Ada",\n  "age": 36\n}'
    jsonschema.validate(json.loads('{"name":"A' + rest('{"name":"A', "", response_format=person).text), PERSON)
    assert calls_of(rest(CALLS[JSON][:20], CALLS[JSON][20:], tools=[tool()])) == [("f", {"city": "Paris"})]
    assert rest("One. Two", "\n three. Four", stop=".").text == "\n three"
    with pytest.raises(DeltaportError, match="last message"):
        rest("Sure:", "", response_format=person)


def test_whitespace_cannot_run_on():
    for script in ("\n" * 99, "{" + " " * 99, '{"a":' + " " * 99, "{}" + "\n" * 99):
        reply = ask(model := wilful(script), response_format={"type": "json_object"}, max_tokens=50)
        assert not re.search(r"\s{3}", re.sub('".*?("|$)', "0", model.tokenizer.decode(reply.tokens)))


def test_text_that_spells_a_control_token_is_forced_as_text():
    reply = ask(model := wilful(), response_format=formatted({"const": "a <|im_end|> b"}))
    assert reply.text == '"a <|im_end|> b"'
    assert model.tokenizer.encode("<|im_end|>")[0] not in reply.tokens


def test_a_tokenizer_that_puts_a_space_first_is_held_exactly():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a", "{", '"']
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    reply = ask(wilful(backend=backend), response_format=formatted(record(é={"const": "a a"})))
    assert (reply.text, vocabulary["▁a"] in reply.tokens) == ('{"é": "a a"}', True)


def test_a_schema_cannot_change_how_it_is_enforced():
    schema = {"x-guidance": {"lenient": True}, "oneOf": [integer(0, 5), integer(3, 9)]}
    with pytest.raises(DeltaportError, match="oneOf"):
        wilful().chat(HI, response_format=formatted(schema))


def chained(links, last):
    steps = {str(link): record(a={"$ref": f"#/$defs/{link + 1}"}) for link in range(links)}
    return {"$defs": steps | {str(links): last}, "$ref": "#/$defs/0"}


def nested(depth):
    schema = STRING
    for _ in range(depth):
        schema = array(schema)
    return schema


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (array(STRING) | {"uniqueItems": True}, "uniqueItems"),
        (record(a={"not": STRING}), "keyword not"),
        ({"if": STRING, "then": WORD}, "keyword if"),
        ({"dependencies": {"a": ["b"]}}, "dependencies"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        (STRING | {"format": "regex"}, "format"),
        (pattern("^(?=a)b"), "pattern, look-around"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#a", "$defs": {"a": {"$anchor": "a"}}}, r"\$ref"),
        ({"type": "text"}, "text"),
        (integer(2, 1), "minimum"),
        (False, "nsatisfiable"),
        (chained(900, STRING), "nested"),
        (chained(40, {"$ref": "#"}), "nested"),
        ({"$ref": "#"}, r"\$ref"),
        (record(**dict.fromkeys(map(str, range(500)), STRING)), "properties"),
        (nested(110), "nested"),
        (nested(5000), "nested"),
        ({"enum": [f"value {index}" for index in range(20_000)]}, "characters"),
        (array(STRING, 10**9, 10**9), "minItems"),
        ({"allOf": [{"anyOf": [{"required": [f"{i}{j}"]} for j in range(9)]} for i in range(9)]}, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, cause):
    with pytest.raises(DeltaportError, match=cause):
        wilful().chat(HI, response_format=formatted(schema))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"response_format": {"type": "yaml"}}, "response_format must"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format must"),
        ({"tool_choice": "required"}, "needs tools"),
        ({"tool_choice": "any", "tools": [tool()]}, "tool_choice must"),
        ({"tool_choice": {"type": "function", "function": {"name": "g"}}, "tools": [tool()]}, "names g"),
        ({"tools": [tool(record(a={"contains": STRING}))]}, "tool f .* contains"),
        ({"tools": [tool(chained(400, STRING), strict=False)]}, "nested"),
        ({"tools": [tool({"anyOf": [CITY, PERSON]})]}, "anyOf"),
    ],
)
def test_a_bad_request_fails_at_the_call(options, cause):
    with pytest.raises(DeltaportError, match=cause):
        wilful().chat(HI, **options)
