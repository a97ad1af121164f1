"""The checkpoint on which speculation is timed."""

import json

import torch
import transformers

from benchmarks.inflate import inflate


def test_an_inflated_checkpoint_computes_what_the_small_one_does(tiny_checkpoint, tmp_path):
    config = json.loads((tiny_checkpoint / "config.json").read_bytes())
    small = config["text_config"]
    grown = {name: 2 * small[name] for name in small if name.endswith("_heads")}
    grown |= {"hidden_size": 640, "intermediate_size": 1100, "vocab_size": 9000, "num_hidden_layers": 9}
    config["text_config"] = small | grown | {"layer_types": [*small["layer_types"], "linear_attention"]}
    (tmp_path / "large.json").write_text(json.dumps(config))
    inflate(tiny_checkpoint, tmp_path / "large.json", tmp_path / "large")

    models = [
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
        for folder in (tiny_checkpoint, tmp_path / "large")
    ]
    expected, found = (model(torch.arange(100, 130)[None]).logits for model in models)
    assert (models[1].config.linear_num_value_heads, found.shape[2]) == (8, 9000)
    torch.testing.assert_close(found[..., : expected.shape[2]], expected, atol=0.03, rtol=0)
