import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from export.tokenizer import byte_tokenizer
from runtime.text.prompt import Tokenizer
from tests.runtime.scripted import scripted_model, user


def byte_fallback(*steps):
    words = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "▁▁", "a", "▁a", "\ufffd", "é"]
    backend = tokenizers.Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(list(steps))
    backend.add_special_tokens(["<s>"])
    return backend


def byte_level():
    """Its longer tokens start or end in the middle of a character."""
    letter = byte_tokenizer().id_to_token
    pairs = [b"a\xe2", b"\x82\xac", b"\xacb", b"\xac\xe2", b"\xf0\x9f", b"\xbd "]
    words = [letter(byte) for byte in range(256)] + [letter(first) + letter(second) for first, second in pairs]
    backend = tokenizers.Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>"])
    return backend


LLAMA_2 = byte_fallback(decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1))
BACKENDS = {
    "llama 2": LLAMA_2,
    "metaspace": byte_fallback(decoders.ByteFallback(), decoders.Metaspace()),
    "byte level": byte_level(),
}
CHARACTERS = st.sampled_from("a \n€😀\ufffd").map(lambda character: list(character.encode()))
SINGLES = st.sampled_from([*"€😀".encode(), 0xFF, *range(256, 265)]).map(lambda token: [token])


@pytest.mark.parametrize("name", BACKENDS)
@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(CHARACTERS | SINGLES).map(lambda runs: [token for run in runs for token in run]))
def test_streamed_text_is_the_tokenizers_own_decoding(name, tokens):
    stream = Tokenizer(BACKENDS[name].to_str(), None, {}).stream()
    streamed = "".join(map(stream.feed, tokens)) + stream.flush()
    assert streamed == BACKENDS[name].decode(tokens, skip_special_tokens=False)


def test_a_character_is_released_as_soon_as_it_is_whole():
    stream = Tokenizer(byte_tokenizer().to_str(), None, {}).stream()
    assert [stream.feed(byte) for byte in "a€b".encode()] == ["a", "", "", "€", "b"]


def test_a_continuation_keeps_its_first_space():
    stream = Tokenizer(LLAMA_2.to_str(), None, {}).stream(continuing=True)
    assert stream.feed(LLAMA_2.token_to_id("▁a")) == " a"


@pytest.mark.parametrize(("script", "max_tokens"), [("Oh \ufffd", None), ("Oh 😀", 5)])
def test_a_reply_keeps_a_last_character_that_is_not_whole(script, max_tokens):
    model = scripted_model(script)
    assert model.chat([user("Hi")], max_tokens).read().content == "Oh \ufffd"
    assert model.complete("Hi", max_tokens).read().content == "Oh \ufffd"
