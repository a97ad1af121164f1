import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantize import corpus
from quantize.corpus import built_in_calibration, built_in_held_out, cut_windows, pieces, read_documents
from quantize.errors import TextError

CHAT = [{"role": "user", "content": "Grüße"}, {"role": "assistant", "content": "你好"}]
LINES = json.dumps({"text": "one\u2028line"}, ensure_ascii=False) + "\n" + json.dumps({"messages": CHAT}) + "\n"
FORMS = {
    "plain": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_read_the_same_however_an_editor_saved_them(tmp_path, form):
    (tmp_path / "a.txt").write_bytes(FORMS[form]("Grüße\n\n你好\n"))
    (tmp_path / "a.JSONL").write_bytes(FORMS[form]("\n" + LINES.replace("\n", "\n  \n")))
    assert read_documents(tmp_path / "a.txt") == ["Grüße\n\n你好\n"]
    assert read_documents(tmp_path / "a.JSONL") == ["one\u2028line", CHAT]


SYSTEM = {"role": "system", "content": "Be brief."}
SHAREGPT = [{"from": "human", "value": "Grüße"}, {"from": "gpt", "value": "你好"}]


@pytest.mark.parametrize(
    ("record", "document"),
    [
        ("words", "words"),
        ({"prompt": "one", "completion": " two"}, "one two"),
        (CHAT, CHAT),
        ({"conversations": CHAT}, CHAT),
        ({"id": 7, "conversations": SHAREGPT}, CHAT),
        ({"conversations": SHAREGPT, "system": "Be brief."}, [SYSTEM, *CHAT]),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, CHAT),
        ({"instruction": "Grüße", "input": "", "output": "你好"}, CHAT),
        ({"instruction": "A", "input": "B", "output": "你好"}, [{"role": "user", "content": "A\n\nB"}, CHAT[1]]),
    ],
)
def test_the_usual_records_are_read_from_lines_and_from_an_array(tmp_path, record, document):
    for text in (f"{json.dumps(record)}\n" * 2, json.dumps([record] * 2), json.dumps([record] * 2, indent=2)):
        (tmp_path / "a.json").write_text(text)
        assert read_documents(tmp_path / "a.json") == [document] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PAR1\x15\x04", "a Parquet file"),
        (gzip.compress(LINES.encode()), "compressed with gzip"),
        (b'{"text": "a"}\0', "NUL bytes"),
        (b'[\n{"text": "a"},\n{"words": "b"}\n]', 'line 3 needs "text"'),
        ('{"text": "café"}'.encode("cp1252"), "not UTF-8"),
        (b'{"text": "a"}\n\n{"text": ', "line 3 is not JSON"),
        (b'{"prompt": "a"}', 'line 1 needs "text"'),
        (b'{"text": 5}', 'line 1 needs "text"'),
        (b'{"messages": ["hello"]}', 'line 1 needs "text"'),
        (b"[" * 100_000, "line 1 is not JSON"),
        (json.dumps({"messages": CHAT * 20_000}).encode(), "line 1 is a chat of more than"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(TextError, match=cause):
        read_documents(tmp_path / "a.jsonl")


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "a.txt").open("wb") as file:
        file.truncate(corpus.LARGEST_FILE + 1)
    with pytest.raises(TextError, match="limit of 64 MiB"):
        read_documents(tmp_path / "a.txt")


@settings(max_examples=100, derandomize=True)
@given(st.text("ab \n"), st.integers(1, 9))
def test_pieces_are_short_and_make_up_the_text(text, size):
    found = list(pieces(text, size))
    assert "".join(found) == text
    assert all(0 < len(piece) <= size for piece in found)


def test_windows_join_documents_and_each_begins_with_the_start_token():
    assert cut_windows([[1, 2], [3, 4, 5], [6, 7]], 4, 5, start=[0]).tolist() == [[0, 1, 2, 3], [0, 4, 5, 6]]


def test_no_more_documents_are_read_than_the_windows_need():
    documents = iter([[1, 2], [3, 4], [5, 6]])
    assert cut_windows(documents, 2, 2).tolist() == [[1, 2], [3, 4]]
    assert next(documents) == [5, 6]


def test_too_little_text_is_refused_unless_a_short_window_will_do():
    with pytest.raises(TextError, match="has 3 tokens, and 4 are needed"):
        cut_windows([[1, 2, 3]], 4, 1)
    assert cut_windows([[1, 2, 3]], 4, 1, least=2).tolist() == [[1, 2, 3]]


def runs_of_words(documents):
    texts = (each if isinstance(each, str) else " ".join(message["content"] for message in each) for each in documents)
    return {
        run
        for words in (text.lower().split() for text in texts)
        for run in zip(*(words[i:] for i in range(8)), strict=False)
    }


def test_the_held_out_text_shares_no_eight_words_with_the_calibration_text():
    assert not runs_of_words(built_in_calibration()) & runs_of_words(built_in_held_out())


@pytest.mark.parametrize("name", ["wikitext-2-test-start.txt", "tiny-qwen3.5-eval.txt"])
def test_the_evaluation_texts_share_no_eight_words_with_the_calibration_text(data, name):
    assert not runs_of_words(built_in_calibration()) & runs_of_words(read_documents(data / "text" / name))
