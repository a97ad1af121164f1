"""Checks constrained replies against logits that the CPU computes in one call, for any program on any provider."""

import json

import jsonschema
import numpy as np

from runtime import Model
from runtime.bundle import Bundle
from runtime.text.prompt import Tokenizer
from tests.programs import logits_in_calls, open_program
from tests.runtime.scripted import user
from tests.schemas import formatted, pattern, record

HI = [user("Hi")]
FORM = record(first_choice=pattern("^[0-9]$"), second_choice=pattern("^[x-z]{2}$"))
"""With a tokenizer of bytes, all but three of its tokens are forced."""


def model_with(folder, decoder):
    bundle = Bundle.open(folder)
    return Model(bundle, Tokenizer.open(bundle), decoder)


def reference_logits(folder, program, model, reply):
    tokens = [*model.tokenizer.encode_chat(HI), *reply.tokens][:-1]
    return logits_in_calls(open_program(folder, program), tokens, [len(tokens)])[-len(reply.tokens) :]


def check_form(folder, model, tolerance, reference="cpu-plain"):
    """Each free token is the best of those allowed, and each token's log-probability is the model's own."""
    reply = model.chat(HI, response_format=formatted(FORM), temperature=0, logprobs=True)
    jsonschema.validate(json.loads(reply.read().content), FORM)
    rows, text = reference_logits(folder, reference, model, reply), model.tokenizer.decode(reply.tokens)
    exact = rows[np.arange(len(rows)), reply.tokens] - np.logaddexp.reduce(rows[:, :259], 1)
    np.testing.assert_allclose([each.logprob for each in reply.logprobs], exact[-len(reply.text) :], atol=tolerance)
    for place, allowed in ((text.index(":") + 3, "0123456789"), (-4, "xyz"), (-3, "xyz")):
        assert rows[place, reply.tokens[place]] >= rows[place, model.tokenizer.encode(allowed)].max() - tolerance
