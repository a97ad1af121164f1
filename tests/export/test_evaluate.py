import json
import sys

import numpy as np
import pytest
import torch

from export import evaluate as command
from export.evaluate import evaluate, table
from export.pipeline import scoring
from export.pipeline.source import Source
from quantize.corpus import built_in_held_out
from runtime import DeltaportError, Model
from tests.checkpoints import llama, mean_kl, reference, save_random


def test_the_figures_are_those_of_transformers_against_the_runtime(random_checkpoint, random_bundle, monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS_AT_ONCE", 100 * 288)
    found = evaluate(random_bundle, random_checkpoint, windows=2, long=1201)

    source, model = Source.open(random_checkpoint), Model.load(random_bundle, "cpu", context=1201)
    float_model = reference(random_checkpoint)

    def scored(tokens, positions):
        return float_model(tokens)[positions, :259], model.logits(tokens)[positions, :259], tokens[1:][positions]

    windows = source.windows(built_in_held_out(), 512, 2).tolist()
    expected, logits, following = map(np.concatenate, zip(*(scored(w, slice(256, 511)) for w in windows), strict=True))
    perplexities = [
        torch.nn.functional.cross_entropy(torch.tensor(each), torch.tensor(following)).exp().item()
        for each in (logits, expected)
    ]
    assert found.scores.tokens == 510
    assert found.scores.kl == pytest.approx(mean_kl(expected, logits), rel=0.01)
    assert [found.scores.perplexity, found.scores.reference_perplexity] == pytest.approx(perplexities, rel=0.01)
    assert found.scores.top1 == pytest.approx((expected.argmax(1) == logits.argmax(1)).mean(), abs=0.01)

    (long,) = source.windows(built_in_held_out(), 1201, 1).tolist()
    assert list(found.long_context) == ["1-300", "301-600", "601-900", "901-1200"]
    assert found.long_context["901-1200"].kl == pytest.approx(mean_kl(*scored(long, slice(900, 1200))[:2]), rel=0.01)
    assert f"{found.scores.kl:.4f}" in table(found)


def test_the_command_prints_json_for_a_short_text(random_checkpoint, make_bundle, tmp_path, monkeypatch, capsys):
    (tmp_path / "short.txt").write_text("A short text. " * 7)
    arguments = (
        make_bundle(random_checkpoint, "none"),
        "--reference",
        random_checkpoint,
        "--text",
        tmp_path / "short.txt",
    )
    monkeypatch.setattr(sys, "argv", ["evaluate", *map(str, arguments), "--json"])
    monkeypatch.setattr(command, "show_progress", lambda: None)
    command.main()
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert (scores["tokens"], scores["top1"]) == (49, 1)
    assert abs(scores["kl"]) < 1e-5


def test_a_chat_that_cannot_be_encoded_is_named_by_its_line(random_checkpoint, tmp_path):
    chats = [{"messages": [{"role": role, "content": "Hello"}]} for role in ("user", "narrator")]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, chats)))
    with pytest.raises(DeltaportError, match=r"a\.jsonl: the chat on line 3: .*role"):
        Source.open(random_checkpoint).windows(tmp_path / "a.jsonl", 512, 1)


def test_another_model_is_refused_as_the_reference(random_bundle, tmp_path):
    with pytest.raises(DeltaportError, match="differs"):
        evaluate(random_bundle, save_random(llama(hidden_size=32), tmp_path))


@pytest.mark.parametrize("options", [{"windows": 0}, {"windows": 10**6}, {"long": 5}, {"long": 10**9}])
def test_sizes_out_of_range_are_refused(random_checkpoint, random_bundle, options):
    with pytest.raises(DeltaportError, match="must be"):
        evaluate(random_bundle, random_checkpoint, **options)
