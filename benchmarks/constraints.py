"""Constrained against free decoding, in turns.

    python -m benchmarks.constraints DIR [--provider webgpu] [--tokenizer FILE]

A bundle from benchmarks.shapes has no real tokenizer. Give it the tokenizer.json of a byte-level one, which is filled
up to the bundle's vocabulary with made-up words. Random weights are the hard case: they seldom offer a valid token.
"""

import argparse
import json
import random
from pathlib import Path
from statistics import median
from time import perf_counter

from runtime import Model
from runtime.terminal.options import add_model_options, describe_model, load_model
from runtime.text.prompt import Tokenizer
from runtime.text.vocabulary import BYTES
from tests.schemas import STRING, array, formatted, integer, record

TOKENS, ROUNDS = 96, 5
CHECKS = ("contains_personal_information", "needs_a_human_review", "mentions_a_competitor", "is_written_in_english")
GRADES = ("customer_satisfaction_score", "urgency_of_the_request", "technical_difficulty", "estimated_days_to_resolve")
SCHEMAS = {
    "strings": array(STRING, TOKENS, TOKENS),
    "digits": {"type": "string", "pattern": f"^[0-9]{{{3 * TOKENS}}}$"},
    "mostly fixed keys": array(
        record(**{key: {"type": "boolean"} for key in CHECKS}, **dict.fromkeys(GRADES, integer(1, 5))), 3, 3
    ),
}


def filled_up(file: Path, size: int) -> str:
    """Adds words that join two of its own, and Chinese, Cyrillic and Arabic ones, in about Qwen's shares."""
    definition, draw = json.loads(file.read_bytes()), random.Random(0)
    vocabulary, spelling = definition["model"]["vocab"], {byte: letter for letter, byte in BYTES.items()}
    vocabulary |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    starts = [word for word in vocabulary if word.isalpha() and len(word) < 8]
    ends = [word for word in starts if word.isascii() and word.islower() and len(word) < 5]
    scripts = [(0x4E00, 0x6000, 4), (0x430, 0x44F, 8), (0x627, 0x63A, 6)]
    while len(vocabulary) < size:
        first, last, longest = draw.choice(scripts)
        foreign = "".join(chr(draw.randint(first, last)) for _ in range(draw.randint(1, longest)))
        words = draw.choice(starts) + draw.choice(ends), "".join(map(spelling.get, foreign.encode()))
        vocabulary.setdefault(draw.choice(words), len(vocabulary))
    return json.dumps(definition)


def with_tokenizer(model: Model, file: Path) -> Model:
    manifest = model.bundle.manifest
    tokenizer = Tokenizer(filled_up(file, manifest.vocabulary), None, {})
    return Model(model.bundle, tokenizer, model.decoder)


def run(model: Model, schema: object, seed: int) -> tuple[float, float]:
    """Seconds for the call, which compiles the schema, and for each token after the first."""
    began = perf_counter()
    reply = model.complete("A report in JSON:\n", TOKENS, response_format=schema and formatted(schema), seed=seed)
    called = perf_counter() - began
    reply.read()
    return called, 1 / reply.tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_options(parser)
    parser.add_argument("--tokenizer", metavar="FILE", type=Path, help="use this one, filled up, and not the bundle's")
    arguments = parser.parse_args()
    model = load_model(arguments)
    model = with_tokenizer(model, arguments.tokenizer) if arguments.tokenizer else model
    print(describe_model(model), f"{model.bundle.manifest.vocabulary:,} tokens", sep=", ")
    print(f"The first constrained call takes {run(model, SCHEMAS['mostly fixed keys'], 0)[0]:.2f} s.\n")
    print("| schema | call, ms | free tok/s | constrained tok/s | ratio |", "|---|---|---|---|---|", sep="\n")
    for name, schema in SCHEMAS.items():
        pairs = [(run(model, None, seed), run(model, schema, seed)) for seed in range(ROUNDS)]
        free, held = (median(pair[side][1] for pair in pairs) for side in (0, 1))
        called = median(pair[1][0] for pair in pairs)
        print(f"| {name} | {1000 * called:.0f} | {1 / free:.1f} | {1 / held:.1f} | {free / held:.2f} |", flush=True)


if __name__ == "__main__":
    main()
