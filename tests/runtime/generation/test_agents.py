"""An agent's long history keeps its state, whatever other requests come in between."""

import os
import shutil
from dataclasses import replace

import pytest

from runtime import Model
from tests.families import FAMILIES
from tests.runtime.scripted import user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def bundle(tiny_checkpoint, make_bundle, tmp_path_factory):
    """A small random hybrid with a draft layer, and the tiny checkpoint's tokenizer and template."""
    family, folder = FAMILIES["qwen3.5-moe"], tmp_path_factory.mktemp("agent") / "model"
    sizes = {"vocab_size": 8192, "linear_key_head_dim": 128, "linear_value_head_dim": 128}  # states outweigh keys
    config = type(family.config)(**family.config.to_dict() | sizes)
    replace(family, config=config).save(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copyfile(tiny_checkpoint / name, folder / name)
    return make_bundle(folder, "rtn")


@pytest.mark.parametrize(
    ("temperature", "aside"), [(0, "a title"), (0.7, "a title"), (0.7, "the same system prompt"), (0, "a summary")]
)
def test_each_step_of_a_tool_loop_reads_only_what_is_new(bundle, data, temperature, aside):
    """The budget has room for 20 states, as for a 4B by default. For a title it has none for a copy of the caches."""
    model = Model.load(bundle, "cpu")
    sequence, program = model.decoder.sequence, model.decoder.runner.program
    budget = 20 * sum(state.nbytes for state in sequence.states().values())
    assert budget < sum(cache.nbytes(8000) for cache in program.caches.values())
    copies = 0 if aside == "a title" else 2
    model.decoder.prefixes.budget = budget + copies * sum(cache.nbytes(12_000) for cache in program.caches.values())
    text = model.tokenizer.decode(model.tokenizer.encode(next(data.glob("text/*")).read_text("utf-8")[:60_000])[:8000])
    chat, earlier = [{"role": "system", "content": text}, user("What is the weather?")], []

    def step():
        (reply := model.chat(chat, 2, tools=TOOLS, think=True, temperature=temperature)).read()
        tokens = model.tokenizer.encode_chat(chat, TOOLS, enable_thinking=True)
        return reply.reused, [len(os.path.commonprefix([tokens, each])) for each in earlier], tokens  # noqa: RUF071

    for number in range(30):
        reused, shared, tokens = step()
        assert reused >= max(shared, default=0) - 3, number
        earlier.append(tokens)
        call = {"id": str(number), "type": "function", "function": {"name": "get_weather", "arguments": {"city": "A"}}}
        chat += [{"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]}]
        chat += [{"role": "tool", "tool_call_id": str(number), "content": f"{number} degrees"}]
        before = {"a title": [], "the same system prompt": chat[:1], "a summary": chat}[aside]
        model.chat([*before, user(f"Name chat {number}.")], 2, tools=TOOLS if before else None).read()
    chat += [{"role": "assistant", "content": "Warm."}, user("Thanks.")]  # the template now drops all reasoning
    reused, shared, _ = step()
    assert reused >= max(shared) - 3 > 8000
