"""Small templates with the habits of published ones, and the published ones themselves."""

import pytest

from tests.runtime.scripted import TEMPLATE, WEATHER
from tests.runtime.text.test_habits import PUBLISHED as WITH_TOOLS

CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
START = "{% if add_generation_prompt %}<|im_start|>assistant\n"
OWN = {
    "one system message": TEMPLATE,
    "forgets reasoning": (
        "{% set asked = namespace(at=none) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set asked.at = loop.index %}{% endif %}{% endfor %}"
        "{% if not asked.at %}{{ raise_exception('Ask something.') }}{% endif %}"
        "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('No.') }}"
        "{% endif %}{{ reasoning_effort }}{{ tools | tojson }}"
        "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and loop.index > asked.at %}<think>\n{{ m.reasoning_content | trim }}\n"
        "</think>\n\n{% endif %}{{ m.content | trim }}" + CALLS + "<|im_end|>{% endfor %}" + START + "<think>\n"
        "{% if enable_thinking is false %}\n\n</think>\n\n{% endif %}{% endif %}"
    ),
    "alternates": (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns.') }}"
        "{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}" + START + "{% endif %}"
    ),
    "always reasons": (
        "{{ messages | selectattr('role', '==', 'system') | map(attribute='content') | list | last }}<|im_end|>"
        "{% for m in messages if m.role in ['user', 'assistant'] %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
        "{% endfor %}" + START + "<think>\n{% endif %}"
    ),
    "takes commands": (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.tool_calls %}"
        + CALLS
        + "{% else %}"
        "{{ m.content | replace('/no_think', '') | replace('/think', '') }}{% endif %}<|im_end|>{% endfor %}"
        + START
        + "<think>{{ '</think>' if '/no_think' in messages | join(attribute='content') else '\\n' }}{% endif %}"
    ),
}
R1 = "published/DeepSeek-R1-Distill-Llama-8B/chat_template.jinja"
NANO_2 = "published/NVIDIA-Nemotron-Nano-9B-v2/chat_template.jinja"
every_template = pytest.mark.parametrize("tokenizer", [*OWN, *WITH_TOOLS, R1], indirect=True)


def tools_for(tokenizer):
    return [WEATHER] if "tools" in tokenizer.template.variables else []


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(city, content="", **fields):
    call = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": {"city": city}}}
    return says("assistant", content, tool_calls=[call], **fields)


def shown(tokenizer, chat, tools=(), **variables):
    """What the model reads."""
    return tokenizer.decode(tokenizer.chat_prompt(chat, 10**6, tools, **variables).tokens)


def reference(tokenizer, chat, tools=(), **options):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = tokenizer.template.source
    return render_jinja_template([chat], list(tools) or None, chat_template=source, **options)[0][0]
