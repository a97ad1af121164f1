import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from export.tokenizer import ChatFiles
from export.vocabulary import byte_tokenizer
from runtime.errors import DeltaportError

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
END_OF_TEXT, START, END = 256, 257, 258
CONFIG = {"model_type": "llama", "vocab_size": 320, "eos_token_id": END_OF_TEXT}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def folder(tmp_path):
    backend = byte_tokenizer()
    backend.add_special_tokens(["<|endoftext|>", "<|start|>", "<|end|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def save(file: Path, content, encoding="utf-8"):
    text = content if isinstance(content, str) else json.dumps(content, indent=2)
    file.write_text(text, encoding, newline="\r\n")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat_template.jinja", TEMPLATE),
        ("chat_template.json", {"chat_template": TEMPLATE}),
        ("tokenizer_config.json", {"chat_template": TEMPLATE}),
        (
            "tokenizer_config.json",
            {"chat_template": [{"name": "rag", "template": "no"}, {"name": "default", "template": TEMPLATE}]},
        ),
    ],
)
def test_finds_the_template_in_each_usual_place_as_notepad_saves_it(folder, name, content):
    save(folder / name, content, "utf-8-sig")
    tokenizer = ChatFiles.read(folder, CONFIG).tokenizer
    assert tokenizer.decode(tokenizer.encode_chat(HELLO)) == "<|start|>user\nHello<|end|>\n<|start|>assistant\n"


@pytest.mark.parametrize("in_files", [False, True])
def test_a_template_for_tools_is_used_as_transformers_uses_it(folder, in_files):
    templates = {"default": f"\n{TEMPLATE}\n  \n", "tool_use": "\n{{ tools | tojson }}" + TEMPLATE + " \n"}
    expected = transformers.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"), chat_template=templates)
    expected.save_pretrained(folder, save_jinja_files=in_files)
    tokenizer = ChatFiles.read(folder, CONFIG).tokenizer
    for tools in (None, [{"type": "function", "function": {"name": "act"}}]):
        text = expected.apply_chat_template(HELLO, tools, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(tokenizer.encode_chat(HELLO, tools or ())) == text


def test_minimaxs_template_gets_the_lists_of_parts_that_it_reads(folder, data):
    shutil.copyfile(data / "published" / "MiniMax-M1" / "tokenizer_config.json", folder / "tokenizer_config.json")
    chat = [{"role": role, "content": f"As {role}."} for role in ("system", "user", "assistant", "user")]
    parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in chat]
    expected = transformers.TokenizersBackend.from_pretrained(folder)
    tokenizer = ChatFiles.read(folder, CONFIG).tokenizer
    assert tokenizer.encode_chat(chat) == expected.apply_chat_template(parts, add_generation_prompt=True)["input_ids"]


def test_a_base_model_has_no_template_and_writes_none(folder, tmp_path_factory):
    files = ChatFiles.read(folder, CONFIG)
    files.write(bundle := tmp_path_factory.mktemp("bundle"))
    assert not files.has_template
    assert [file.name for file in bundle.iterdir()] == ["tokenizer.json"]
    assert files.tokenizer.encode_chat(HELLO) == list(b"Hello")


def test_stop_tokens_are_the_union_of_every_source(folder):
    save(folder / "chat_template.jinja", TEMPLATE)
    save(folder / "generation_config.json", {"eos_token_id": [1, 2, 9999]})
    save(folder / "special_tokens_map.json", {"eos_token": {"content": "<|endoftext|>"}})
    files = ChatFiles.read(folder, {"eos_token_id": 3, "text_config": {"vocab_size": 320, "eos_token_id": [4]}})
    assert files.settings.stop_tokens == (1, 2, 3, 4, END_OF_TEXT, END)
    assert files.vocabulary == END + 1


def test_control_tokens_listed_only_in_the_tokenizer_config_are_added(folder):
    save(folder / "tokenizer_config.json", {"added_tokens_decoder": {"259": {"content": "<think>", "special": False}}})
    files = ChatFiles.read(folder, CONFIG)
    assert files.tokenizer.encode("<think>") == [259]
    assert files.vocabulary == 260


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text())
def test_the_byte_tokenizer_is_utf8(text):
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().to_str())
    assert backend.encode(text).ids == list(text.encode())
    assert backend.decode(list(text.encode())) == text


def test_only_a_vocabulary_of_256_may_lack_a_tokenizer(tmp_path):
    assert ChatFiles.read(tmp_path, {"vocab_size": 256}).tokenizer.encode("é") == [0xC3, 0xA9]
    with pytest.raises(DeltaportError, match=r"has no tokenizer\.json"):
        ChatFiles.read(tmp_path, CONFIG)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer.json", '{"model": ', "not valid JSON"),
        ("tokenizer.json", {"model": 3}, "tokenizer.json is damaged"),
        ("tokenizer_config.json", [], "does not hold a JSON object"),
        ("tokenizer_config.json", {"chat_template": [{"name": "rag", "template": "x"}]}, "default"),
        ("generation_config.json", {"top_p": 7}, "top_p"),
        ("generation_config.json", {"no_repeat_ngram_size": 3}, "sets no_repeat_ngram_size"),
        ("chat_template.jinja", "\n{% if %}", "error on line 2"),
        ("chat_template.jinja", "{{ 1 // 0 }}", "template failed.*zero"),
        ("chat_template.jinja", "", "wrote nothing"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(folder, name, content, cause):
    save(folder / name, content)
    with pytest.raises(DeltaportError, match=cause) as caught:
        ChatFiles.read(folder, CONFIG)
    assert "\n" not in str(caught.value)


def test_the_trained_checkpoint_stops_at_the_end_of_a_turn(data):
    folder = data / "checkpoints" / "tiny-qwen3.5"
    files = ChatFiles.read(folder, json.loads((folder / "config.json").read_bytes()))
    assert files.tokenizer.decode(files.settings.stop_tokens) == "<|endoftext|><|im_end|>"
    assert files.vocabulary == 8137
