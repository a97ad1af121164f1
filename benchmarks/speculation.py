"""Decoding with and without speculation, in turns, on a bundle of trained weights.

    python benchmarks/speculation.py DIR [--provider dml]

The prompts are model-written. Replies are greedy unless the task says otherwise, and timed from their first token.
"""

import argparse
from statistics import median
from time import perf_counter

from runtime.terminal.options import add_model_options, describe_model, load_model

PASSAGE = (
    "The harbour board met on Tuesday to discuss the new breakwater. Engineers said that the old stone wall had "
    "shifted by almost half a metre since the winter storms, and that repairs would cost more than a replacement. "
    "Several fishermen asked whether the work could wait until after the autumn season. The board agreed to publish "
    "both estimates and to vote on the matter at its next meeting in June."
)
FUNCTION = """def summarize(orders):
    totals = {}
    for order in orders:
        if order["status"] != "cancelled":
            totals[order["customer"]] = totals.get(order["customer"], 0) + order["amount"]
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
"""
TASKS = {
    "questions": ["What is lantern?", "Define glacier.", "What is harpsichord?", "What is meadow?", "Define orchard."],
    "echo": ["Repeat: a green kite above the old stone bridge", "Repeat: three small cups on a long wooden table"],
    "code": ["def parse_args(argv):\n", "class Queue:\n    def __init__(self", "import os\nimport sys\n\n\ndef main("],
    "prose": ["This module provides", "The committee decided that", "A context manager is"],
    "sampled prose": ["The river rises", "This function returns", "An instrument that"],
    "rewrite": [
        f"Fix the spelling in this text, and change nothing else:\n\n{PASSAGE.replace('ee', 'e')}",
        f"Rewrite this function with a docstring:\n\n```python\n{FUNCTION}```",
    ],
}
COMPLETED = {"code", "prose", "sampled prose"}


def run(model, task: str, speculator) -> tuple[float, list[int], int, int]:
    """Tokens per second, the tokens, the verifying calls, and the guesses that they accepted."""
    model.decoder.speculator = speculator
    seconds, tokens, calls, guessed = 0.0, [], 0, 0
    for text in TASKS[task]:
        chat = [{"role": "user", "content": text}]
        prompt = model.tokenizer.encode(text) if task in COMPLETED else model.tokenizer.encode_chat(chat)
        reply = model.generate(prompt, 96, temperature=0.7 if task.startswith("sampled") else 0)
        next(reply)
        began = perf_counter()
        tokens += reply
        seconds += perf_counter() - began
        calls, guessed = calls + reply.verifications, guessed + reply.guessed
    return len(tokens) / seconds, tokens, calls, guessed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_options(parser)
    model = load_model(parser.parse_args())
    speculator = model.decoder.speculator
    run(model, "rewrite", speculator)
    print(
        describe_model(model),
        "",
        "| task | plain tok/s | with speculation | ratio | tokens per verifying call | same tokens |",
        sep="\n",
    )
    print("|---|---|---|---|---|---|")
    for task in TASKS:
        pairs = [(run(model, task, None), run(model, task, speculator)) for _ in range(5)]
        plain, fast = (median(pair[side][0] for pair in pairs) for side in (0, 1))
        calls, guessed = (sum(pair[1][column] for pair in pairs) for column in (2, 3))
        same = all(without[1] == with_[1] for without, with_ in pairs)
        per_call = f"{1 + guessed / calls:.2f}" if calls else "-"
        print(f"| {task} | {plain:.0f} | {fast:.0f} | {fast / plain:.2f} | {per_call} | {'yes' if same else 'no'} |")


if __name__ == "__main__":
    main()
