"""A checkpoint's tokenizer gives the ids of `AutoTokenizer`."""

import base64
import json
import shutil

import pytest
import tokenizers
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from export.build import build
from export.tokenizer import ChatFiles
from runtime import DeltaportError
from tests.checkpoints import llama, save_random
from tests.families import checkpoint_of

pytestmark = pytest.mark.usefixtures("cpu_programs_only")

TEXT = "नमस्ते दुनिया, यह हिन्दी है। It's 12345 cafe\u0301s,  isn't it?\n\n  Yes<|im_end|> and <tool>no <pad>"


@pytest.fixture
def vocabulary():
    """Merges that cross every border between words, so that any change of rule changes the ids."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([TEXT], trainer)
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def both(folder, model_type):
    write(folder, config={"model_type": model_type})
    return ChatFiles.read(folder, {"model_type": model_type}), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe_text", "qwen2", "qwen3_next"])
def test_a_tokenizer_saved_through_qwen2s_class_gets_its_familys_rule(tmp_path, vocabulary, model_type):
    (saved := transformers.Qwen2Tokenizer(**vocabulary)).save_pretrained(tmp_path)
    ours, theirs = both(tmp_path, model_type)
    assert ours.tokenizer.encode(TEXT) == theirs.encode(TEXT)
    assert (theirs.encode(TEXT) != saved.encode(TEXT)) == model_type.startswith("qwen3_5")


def test_a_rule_that_is_neither_of_qwens_stays(tiny_checkpoint):
    files = ChatFiles.read(tiny_checkpoint, json.loads((tiny_checkpoint / "config.json").read_bytes()))
    trained = tokenizers.Tokenizer.from_file(str(tiny_checkpoint / "tokenizer.json"))
    assert files.tokenizer.encode(TEXT) == trained.encode(TEXT).ids


def test_the_tokenizer_config_adds_tokens_and_changes_their_flags(tmp_path, vocabulary):
    transformers.Qwen2Tokenizer(**vocabulary, extra_special_tokens=["<|im_end|>"]).save_pretrained(tmp_path)
    listed = {321: {"content": "<|im_end|>", "special": True, "rstrip": True}, 322: {"content": "<tool>"}}
    write(tmp_path, tokenizer_config={"added_tokens_decoder": listed, "tokenizer_class": "PreTrainedTokenizerFast"})
    ours, theirs = both(tmp_path, "llama")
    assert ours.tokenizer.encode(TEXT) == theirs.encode(TEXT)


def test_qwens_older_files_serve_in_place_of_tokenizer_json(tmp_path, vocabulary):
    (tmp_path / "merges.txt").write_text("#version: 0.2\n" + "\n".join(map(" ".join, vocabulary["merges"])), "utf-8")
    write(
        tmp_path,
        vocab=vocabulary["vocab"],
        added_tokens={"<|im_end|>": 321, "<|endoftext|>": 320, "<tool>": 322},
        tokenizer_config={"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>"},
        special_tokens_map={"eos_token": "<|im_end|>", "pad_token": {"content": "<pad>"}},
    )
    ours, theirs = both(tmp_path, "qwen2")
    assert ours.tokenizer.encode(TEXT) == theirs.encode(TEXT)
    assert ours.settings.stop_tokens == (theirs.eos_token_id,) == (321,)


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_spaces_are_marked_as_transformers_marks_them(tmp_path, options):
    words = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(models.BPE({w: n for n, w in enumerate(words)}, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(words[:3])
    backend.save(str(tmp_path / "tokenizer.json"))
    write(tmp_path, tokenizer_config={"tokenizer_class": "LlamaTokenizer", **options})
    ours, theirs = both(tmp_path, "llama")
    for text in ("a é</s>a</s> a", " a"):
        assert ours.tokenizer.text_prompt(text, 64).tokens == (tokens := theirs.encode(text))
        assert ours.tokenizer.decode(tokens[1:]) == theirs.decode(tokens[1:])
    assert ours.settings.special_tokens == theirs.special_tokens_map


def test_kimi_builds_from_tiktokens_ranks(tmp_path, tmp_path_factory):
    folder = shutil.copytree(checkpoint_of("kimi-linear", tmp_path_factory), tmp_path / "kimi")
    (folder / "tokenizer.json").unlink()
    words = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b"abc", b"cD", b"12", b"34", b"123", b"a\xe4"]
    lines = (b"%s %d\n" % (base64.b64encode(word), rank) for rank, word in enumerate(words))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    listed = {266: {"content": "<|im_end|>", "special": True}, 264: {"content": "<|im_start|>", "special": True}}
    write(folder, tokenizer_config={"added_tokens_decoder": listed})
    bundle = build(folder, tmp_path / "bundle", quant="none", check=False)
    backend = tokenizers.Tokenizer.from_file(str(bundle.folder / "tokenizer.json"))
    # Kimi's rule cuts before a capital, after three digits, and around Han. In a word, the lowest rank merges first.
    assert backend.encode("abcabcD1234a中<|im_end|>").ids == [258, 258, *b"D", 262, *"4a中".encode(), 266]
    assert 266 in bundle.manifest.chat.stop_tokens


@pytest.mark.parametrize(("rows", "token"), [(200, "."), (258, "<|im_end|>")])
def test_a_tokenizer_with_more_tokens_than_the_model_has_rows_is_refused(tmp_path, rows, token):
    folder = save_random(llama(vocab_size=rows, eos_token_id=1), tmp_path / "model")
    with pytest.raises(
        DeltaportError, match=f"tokenizer does not fit.*{token}.*vocab_size is {rows}".replace("|", ".")
    ):
        build(folder, tmp_path / "bundle", olive=False)


def test_an_added_token_without_a_row_is_refused_only_in_a_text(tmp_path):
    folder = save_random(llama(vocab_size=259), tmp_path / "model")
    write(folder, tokenizer_config={"pad_token": "<pad>"})
    assert ChatFiles.read(folder, {"vocab_size": 259}).vocabulary == 259
    (tmp_path / "text.txt").write_text("<pad> " * 600)
    with pytest.raises(DeltaportError, match=r"text\.txt: the tokenizer does not fit.*<pad>"):
        build(folder, tmp_path / "bundle", calibration=tmp_path / "text.txt", olive=False)
