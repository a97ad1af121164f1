"""Trained weights on a real GPU provider."""

import pytest

from export.build import build
from runtime import Model
from runtime.engine.drafter import Drafter
from runtime.text.prompt import Tokenizer
from tests.checkpoints import mean_kl
from tests.programs import model_on, open_program


@pytest.fixture(scope="module")
def tiny(provider, tiny_bundle):
    model = Model.load(tiny_bundle, provider, 128)
    assert not model.notes
    return model


def answer(model, messages, max_tokens):
    return "".join(piece.text for piece in model.chat(messages, max_tokens, temperature=0)).strip()


def test_the_tiny_checkpoint_recalls_a_code_with_the_logits_of_the_cpu(tiny, tiny_bundle):
    messages = []
    for question in ("My code is 48213.", "What is violin?", "What is my code?"):
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer(tiny, messages, 14)})
    assert messages[-1]["content"] == "Your code is 48213."
    tokens = tiny.tokenizer.encode_chat(messages[:-1])
    assert mean_kl(Model.load(tiny_bundle, "cpu").logits(tokens), tiny.logits(tokens)) < 2e-3


@pytest.mark.usefixtures("own_programs_only")
def test_the_draft_layer_guesses_as_on_the_cpu(best, tiny_checkpoint, tmp_path, monkeypatch):
    for module in ("export.graphs.programs", "runtime.engine.shortlist"):
        monkeypatch.setattr(f"{module}.COMMON_TOKENS", 2000)
    bundle = build(tiny_checkpoint, tmp_path / "bundle", quant="rtn", check=False)
    tokens, guesses = Tokenizer.open(bundle).encode("Violin: bowed stringed instrument that is small. " * 2)[:18], []
    for decoder in (open_program(bundle.folder, name, 64) for name in ("cpu", best)):
        drafter = Drafter(decoder.runner, decoder.sequence)
        drafter.follow(decoder.runner.read(decoder.sequence, tokens[:-1]), tokens[-1])
        guesses.append([drafter.guess()[0][0]])
        for _ in range(3):
            drafter.follow_guess(guesses[-1][-1])
            guesses[-1].append(drafter.guess()[0][0])
    assert guesses[0] == guesses[1]


def test_smollm_with_its_large_activations_answers_as_on_the_cpu(best, make_bundle, smollm_checkpoint):
    bundle, messages = (
        make_bundle(smollm_checkpoint, "rtn"),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    model = model_on(bundle, best, 64)
    assert answer(model, messages, 7) == answer(Model.load(bundle, "cpu", speculate=False), messages, 7)
    assert "Paris" in answer(Model.load(bundle, "cpu", speculate=False), messages, 7)
