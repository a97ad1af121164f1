"""Samples replies over twenty schemas, and validates each that ends with the jsonschema package.

python -m benchmarks.schemas DIR [--replies 500]
"""

import argparse
import json
from collections import Counter

import jsonschema

from runtime.terminal.options import add_model_options, describe_model, load_model
from tests.schemas import SCHEMAS, formatted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_model_options(parser)
    parser.add_argument("--replies", metavar="N", type=int, default=500, help="in all (default: %(default)s)")
    arguments = parser.parse_args()
    model, topics, counts = load_model(arguments), list(SCHEMAS), Counter[str]()
    for seed in range(arguments.replies):
        schema = SCHEMAS[topic := topics[seed % len(topics)]]
        messages = [{"role": "user", "content": f"Describe {topic} in JSON."}]
        reply = model.chat(messages, 256, response_format=formatted(schema), temperature=1, seed=seed)
        reply.read()
        if reply.finish != "stop":
            counts["cut off"] += 1
        elif jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(reply.text)):
            counts["valid"] += 1
        else:
            counts["invalid"] += 1
            print(f"{topic}, seed {seed}: {reply.text}")
    print(describe_model(model), *(f"{counts[kind]} {kind}" for kind in ("valid", "invalid", "cut off")), sep="\n")
    raise SystemExit(counts["invalid"] > 0)


if __name__ == "__main__":
    main()
