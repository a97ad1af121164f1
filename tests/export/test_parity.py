"""Float bundles against transformers, on the CPU."""

from functools import cache

import pytest

from export.ops.scan import CHUNK
from tests.checkpoints import llama, mean_kl, qwen, reference, save_random
from tests.programs import logits_in_calls, open_program, random_tokens

CONFIGS = {
    "one value head per key head": qwen(1),
    "two value heads per key head": qwen(2, tie_word_embeddings=True),
    "three value heads per key head": qwen(3),
    "llama 3 with biases": llama(attention_bias=True, mlp_bias=True),
}
CASES = {
    **{f"{n} tokens": (random_tokens(n), [n]) for n in (1, 2, CHUNK - 1, CHUNK, CHUNK + 1, 4 * CHUNK + 9)},
    "one token repeated": ([42] * 300, [300]),
    "decoding after a prompt": (random_tokens(90), [70, *[1] * 6, 5, *[1] * 9]),
}


@pytest.fixture(scope="module", params=[*CONFIGS, "tiny_checkpoint", "smollm_checkpoint"])
def checkpoint(request, tmp_path_factory):
    if request.param in CONFIGS:
        return save_random(CONFIGS[request.param], tmp_path_factory.mktemp("parity"))
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def expected(checkpoint):
    return cache(reference(checkpoint))


@pytest.mark.parametrize("program", ["cpu-fused", "cpu"])
def test_logits_match_transformers(make_bundle, checkpoint, expected, program):
    decoder = open_program(make_bundle(checkpoint, "none", only="cpu"), program)
    errors = {
        case: mean_kl(expected(tuple(tokens)), logits_in_calls(decoder, tokens, calls))
        for case, (tokens, calls) in CASES.items()
    }
    print(f"worst mean KL {max(errors.values()):.1e}")
    assert all(error < 1e-4 for error in errors.values()), errors
