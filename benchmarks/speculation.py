"""Decoding with and without speculation, in turns, on a bundle of trained weights.

    python benchmarks/speculation.py DIR [--provider dml] [--no-lookup] [--tasks prose questions]

The prompts are model-written. Each task runs greedily and at the model's default sampling, timed from its first token.
"""

import argparse
from itertools import product
from statistics import median
from time import perf_counter
from typing import NamedTuple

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
    "prose": ["This module provides", "The committee decided that", "A context manager is", "The river rises"],
    "rewrite": [
        f"Fix the spelling in this text, and change nothing else:\n\n{PASSAGE.replace('ee', 'e')}",
        f"Rewrite this function with a docstring:\n\n```python\n{FUNCTION}```",
    ],
}
COMPLETED = {"code", "prose"}


class Run(NamedTuple):
    speed: float
    calls: int
    """Those that verified guesses."""
    guessed: int
    replies: list[list[int]]


def run(model, task: str, speculator, **sampling) -> Run:
    model.decoder.speculator = speculator
    seconds, calls, guessed, replies = 0.0, 0, 0, []
    for text in TASKS[task]:
        chat = [{"role": "user", "content": text}]
        prompt = model.tokenizer.encode(text) if task in COMPLETED else model.tokenizer.encode_chat(chat)
        next(reply := model.generate(prompt, 64, **sampling))
        began = perf_counter()
        replies.append(list(reply))
        seconds += perf_counter() - began
        calls, guessed = calls + reply.verifications, guessed + reply.guessed
    return Run(sum(map(len, replies)) / seconds, calls, guessed, replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_options(parser)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rounds", type=int, default=3, metavar="N", help="each with another seed (default: 3)")
    parser.add_argument("--no-lookup", action="store_true", help="guess with the draft layer alone")
    options = parser.parse_args()
    model = load_model(options)
    speculator = model.decoder.speculator
    if options.no_lookup:
        speculator.longest_match = 0
    run(model, "echo", speculator)
    print(describe_model(model), end="\n\n")
    print("| task | plain tok/s | with speculation | ratio | tokens for each call | same replies |")
    print("|---" * 6 + "|")
    for task, (name, sampling) in product(options.tasks, {"greedy": {"temperature": 0}, "sampled": {}}.items()):
        pairs = [
            [run(model, task, each, seed=seed, **sampling) for each in (None, speculator)]
            for seed in range(options.rounds)
        ]
        plain, fast = (median(pair[side].speed for pair in pairs) for side in (0, 1))
        calls, guessed = sum(ours.calls for _, ours in pairs), sum(ours.guessed for _, ours in pairs)
        same = [a == b for first, second in pairs for a, b in zip(first.replies, second.replies, strict=True)]
        figures = f"{plain:.1f} | {fast:.1f} | {fast / plain:.2f} | {1 + guessed / max(calls, 1):.2f}"
        print(f"| {task}, {name} | {figures} | {sum(same)} of {len(same)} |", flush=True)


if __name__ == "__main__":
    main()
