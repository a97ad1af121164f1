"""The draft layer's guesses, against multi-token prediction as published and assembled from transformers' modules."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from export.build import build
from export.graphs.targets import TARGETS
from runtime.bundle import Bundle
from runtime.engine import shortlist
from runtime.engine.drafter import Drafter
from tests.checkpoints import qwen, save_random
from tests.faults import graph_file, read_graph
from tests.programs import open_program, random_tokens

TOKENS, COMMON = random_tokens(25), 100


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


@pytest.fixture(scope="module")
def few_common(drafting, tmp_path_factory):
    """A bundle whose graph for guesses scores 100 tokens, and on DirectML in slabs."""
    folder = tmp_path_factory.mktemp("few") / "bundle"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("export.graphs.programs.COMMON_TOKENS", COMMON)
        patch.setitem(TARGETS, "dml", replace(TARGETS["dml"], slab=40 * 64))
        build(drafting[0], folder, quant="none", check=False)
    return folder


def test_on_directml_the_shortlist_shares_its_whole_slabs_with_the_head(few_common):
    graphs = (read_graph(graph_file(few_common, "dml", role)).graph for role in ("shortlist", "head"))
    few, every = ({port.name for port in graph.input} for graph in graphs)
    [own] = few - every
    port = Bundle.open(few_common).manifest.programs["dml"].ports[own]
    assert (len(few & every), port.tensor, port.first_row, own[-2:]) == (4, "output.weight", 96, "+4")


@pytest.mark.parametrize("program", ["cpu", "dml", "webgpu"])
@pytest.mark.parametrize("room", [512, 3])
def test_a_guess_is_the_best_of_the_common_tokens_and_the_latest_rare_ones(
    drafting, few_common, program, room, monkeypatch
):
    monkeypatch.setattr(shortlist, "COMMON_TOKENS", COMMON)
    monkeypatch.setattr(shortlist, "RARE_TOKENS", room)
    decoder, rare_guesses = open_program(few_common, program, provider="cpu"), 0
    drafter = Drafter(decoder.runner, decoder.sequence)
    for end in range(1, len(TOKENS) - 1):
        drafter.follow(decoder.runner.read(decoder.sequence, [TOKENS[end - 1]]), TOKENS[end])
        rare = [token for token in TOKENS[1 : end + 1] if token >= COMMON][-room:]
        allowed, logits = [*range(COMMON), *rare], drafting[1][end - 1]
        assert (guess := drafter.guess()[0]) in allowed
        assert logits[guess] > logits[allowed].max() - 0.02
        rare_guesses += drafter.guess(lambda ids, found: found + 99 * (ids >= COMMON))[0] in rare
    assert rare_guesses > 15


@pytest.mark.parametrize("program", ["cpu", "dml", "webgpu"])
def test_a_guess_after_a_whole_prompt_is_the_same(drafting, make_bundle, program):
    decoder = open_program(make_bundle(drafting[0], "none"), program, provider="cpu")
    drafter = Drafter(decoder.runner, decoder.sequence)
    for length in range(17, len(TOKENS) - 1):
        decoder.runner.rewind(decoder.sequence, 0)
        drafter.follow(decoder.runner.read(decoder.sequence, TOKENS[:length]), TOKENS[length])
        logits = drafting[1][length - 1, : decoder.runner.device.bundle.manifest.vocabulary]
        assert logits[drafter.guess()[0]] > logits.max() - 0.02
