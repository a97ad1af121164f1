"""Trains the byte-level model on a CPU, and saves it as a checkpoint."""

import argparse
import json
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from model import ByteConfig, ByteModel
from safetensors.torch import save_file

BATCH, RATE, HELD_OUT = 2048, 4e-3, 8192


def bits_per_byte(model: ByteModel, text: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(text[:-1]), text[1:]) / math.log(2)


def train(model: ByteModel, text: torch.Tensor, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / 30, 1 - step / steps)
        starts = torch.randint(len(text) - BATCH, (8, 1))  # one sequence of several passages, for variety
        loss = bits_per_byte(model, text[starts + torch.arange(BATCH // 8)].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: {loss.item():.2f} bits a byte", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to save the checkpoint")
    parser.add_argument("--text", type=Path, help="any file (default: the language reference that comes with Python)")
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--levels", type=int, default=8, help="the model sees 2^LEVELS bytes")
    parser.add_argument("--hidden", type=int, default=128)
    options = parser.parse_args()
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # each once, as the topics overlap
    data = options.text.read_bytes() if options.text else "\n\n".join(paragraphs).encode()
    if len(data) < 2 * HELD_OUT:
        parser.error(f"the text must have at least {2 * HELD_OUT} bytes")

    torch.manual_seed(0)
    config = ByteConfig(
        vocab_size=256,  # with no tokenizer.json beside it, this makes the tokens bytes
        hidden_size=options.hidden,
        intermediate_size=2 * options.hidden,
        num_hidden_layers=options.levels,
    )
    model, text = ByteModel(config), torch.tensor(list(data))
    train(model, text[:-HELD_OUT], options.steps)
    with torch.no_grad():
        print(f"held out: {bits_per_byte(model, text[-HELD_OUT:]):.2f} bits a byte")
    options.folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), options.folder / "model.safetensors")
    (options.folder / "config.json").write_text(json.dumps(config.model_dump(), indent=2))


if __name__ == "__main__":
    main()
