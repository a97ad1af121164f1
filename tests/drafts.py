"""A checkpoint with a draft layer, as published and assembled from transformers' modules, and checks of its leaves."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from runtime.engine.drafter import Drafter
from runtime.generation.guesses import Guesses, Leaf
from tests.checkpoints import mean_kl, qwen, reference, save_random
from tests.programs import random_tokens

TOKENS = random_tokens(25)


class Prediction(torch.nn.Module):
    """norm(layer(fc([norm(embedding of token t + 1); norm(final hidden state at t)]))), which the head then reads."""

    def __init__(self, **changes):
        super().__init__()
        config = qwen(num_hidden_layers=1, layer_types=["full_attention"], **changes)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = Qwen3_5RMSNorm(64), Qwen3_5RMSNorm(64)
        self.fc, self.model = torch.nn.Linear(128, 64, bias=False), transformers.Qwen3_5TextModel(config)
        self.model.embed_tokens = None
        for parameter in self.requires_grad_(False).parameters():
            parameter += (0.4 if parameter.ndim == 1 else 0.1) * torch.randn_like(parameter)

    def forward(self, embedded, hidden, **options):
        joined = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))
        return self.model(inputs_embeds=joined[None], use_cache=False, **options).last_hidden_state[0]


@torch.no_grad()
def save_drafting(folder):
    """A checkpoint with a draft layer, and the logits of its guess after each token and of one that follows a guess."""
    save_random(qwen(), folder)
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


def check_leaves(decoder, checkpoint):
    """In random trees, each row has the logits of its own text, and a call leaves no trace of its leaves."""
    runner, sequence, exact, random = decoder.runner, decoder.sequence, reference(checkpoint), np.random.default_rng(0)
    for length, count in ((1, 14), (4, 11), (14, 1), (6, 3)):
        first, *chain = random_tokens(1 + length, seed=length)
        leaves = [Leaf(int(random.integers(length)), token) for token in random_tokens(count, seed=99)]
        text = [*sequence.keys, first]
        call = runner.forward(sequence, Guesses(chain, leaves).after([first], len(sequence)))
        branches = [chain[:place] for place in range(1 + length)] + [[*chain[:at], token] for at, token in leaves]
        for branch, scores in zip(branches, call.all_scores(), strict=True):
            assert mean_kl(exact(text + branch)[-1], scores.fetch()) < 1e-4
        call.commit(1 + length // 2)


def check_guess_after_a_leaf(decoder, expected):
    runner, sequence, drafter = decoder.runner, decoder.sequence, Drafter(decoder.runner, decoder.sequence)
    runner.rewind(sequence, 0)
    for end in (3, 4, 9, 18):
        guesses = Guesses([7, 8], [Leaf(0, 9), Leaf(1, TOKENS[end]), Leaf(0, TOKENS[end]), Leaf(0, 10)])
        call = runner.forward(sequence, guesses.after(unread := TOKENS[len(sequence) : end], len(sequence)))
        call.commit(len(unread))
        drafter.follow(call, *TOKENS[end : end + 2])
        tokens, shares = zip(*drafter.guess(), strict=True)
        np.testing.assert_allclose(np.divide(shares, sum(shares)), expected[end, list(tokens)].softmax(0), rtol=0.03)
