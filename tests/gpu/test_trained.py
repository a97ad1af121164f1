"""Trained weights on a real GPU provider."""

import pytest

from runtime import Model
from runtime.bundle import Bundle
from runtime.text.prompt import Tokenizer
from tests.checkpoints import mean_kl
from tests.programs import model_on, open_program


@pytest.fixture(scope="module")
def tiny(provider, tiny_bundle):
    model = Model.load(tiny_bundle, provider, 128, speculate=False)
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


def test_the_draft_layer_guesses_as_on_the_cpu(best, tiny_bundle):
    tokens, guesses = Tokenizer.open(Bundle.open(tiny_bundle)).encode("Violin: bowed stringed instrument that is"), []
    for decoder in (open_program(tiny_bundle, name, 32, speculate=True) for name in ("cpu", best)):
        decoder.drafter.follow(decoder.runner.read(decoder.sequence, tokens[:6]), tokens[6])
        guesses.append([decoder.drafter.guess()[0]])
        for _ in range(3):
            decoder.drafter.follow_guess(guesses[-1][-1])
            guesses[-1].append(decoder.drafter.guess()[0])
    assert guesses[0] == guesses[1]


def test_smollm_with_its_large_activations_answers_as_on_the_cpu(best, make_bundle, smollm_checkpoint):
    bundle, messages = (
        make_bundle(smollm_checkpoint, "rtn"),
        [{"role": "user", "content": "What is the capital of France?"}],
    )
    model = model_on(bundle, best, 64)
    assert answer(model, messages, 7) == answer(Model.load(bundle, "cpu", speculate=False), messages, 7)
    assert "Paris" in answer(Model.load(bundle, "cpu", speculate=False), messages, 7)
