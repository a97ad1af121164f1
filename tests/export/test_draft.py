"""The draft layer's guesses, against multi-token prediction as published and assembled from transformers' modules."""

from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from runtime.engine.drafter import Drafter
from tests.checkpoints import qwen, save_random
from tests.programs import open_program, random_tokens

TOKENS = random_tokens(25)


class Prediction(torch.nn.Module):
    """norm(layer(fc([norm(embedding of token t + 1); norm(final hidden state at t)]))), which the head then reads."""

    def __init__(self):
        super().__init__()
        config = qwen(num_hidden_layers=1, layer_types=["full_attention"])
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = Qwen3_5RMSNorm(64), Qwen3_5RMSNorm(64)
        self.fc, self.model = torch.nn.Linear(128, 64, bias=False), transformers.Qwen3_5TextModel(config)
        self.model.embed_tokens = None
        for parameter in self.requires_grad_(False).parameters():
            parameter += (0.4 if parameter.ndim == 1 else 0.1) * torch.randn_like(parameter)

    def forward(self, embedded, hidden):
        joined = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))
        return self.model(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0]


@pytest.fixture(scope="module")
@torch.no_grad()
def drafting(tmp_path_factory):
    """A checkpoint with a draft layer, and the logits of its guess after each token and of one that follows a guess."""
    folder = save_random(qwen(), tmp_path_factory.mktemp("drafting"))
    main, prediction = transformers.AutoModelForCausalLM.from_pretrained(folder), Prediction()
    embedded = main.model.embed_tokens(torch.tensor(TOKENS))
    hidden = main.model(torch.tensor([TOKENS[:-2]]), use_cache=False).last_hidden_state[0]
    hidden = torch.cat([hidden, prediction(embedded[1:-1], hidden)[-1:]])
    expected = main.lm_head(prediction(embedded[1:], hidden))
    del main

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors |= {f"mtp.{name.removeprefix('model.')}": tensor for name, tensor in prediction.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder, expected


@pytest.mark.parametrize("program", ["cpu", "dml", "webgpu"])
def test_the_guesses_are_those_of_the_published_formula(drafting, make_bundle, program):
    checkpoint, expected = drafting
    decoder = open_program(make_bundle(checkpoint, "none"), program, provider="cpu")
    drafter, guesses = Drafter(decoder.runner, decoder.sequence), []
    for token, following in pairwise(TOKENS[:-1]):
        drafter.follow(decoder.runner.read(decoder.sequence, [token]), following)
        guesses.append(drafter.guess()[0])
    drafter.follow_guess(TOKENS[-1])
    guesses.append(drafter.guess()[0])

    logits = expected[:, : decoder.runner.device.bundle.manifest.vocabulary]
    assert len(set(guesses)) > 10
    torch.testing.assert_close(logits[range(len(logits)), guesses], logits.amax(1), atol=0.02, rtol=0)
