"""Reads more and more of a text with a byte-level bundle, and prints what a byte costs after each stretch."""

import argparse
import itertools
from pydoc_data.topics import topics
from time import perf_counter

import psutil

from runtime import Model

REPLY = 200

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("bundle")
parser.add_argument("--provider", default="auto")
parser.add_argument("--threads", type=int)
parser.add_argument("--bytes", type=int, default=200_000)
options = parser.parse_args()

model = Model.load(options.bundle, options.provider, threads=options.threads, speculate=False)
source, history = itertools.cycle("\n".join(topics.values()).encode()), list[int]()
print("| bytes read | µs a byte read | µs a byte generated | resident MiB |\n|---|---|---|---|")
for length in (options.bytes * quarter // 4 for quarter in range(1, 5)):
    history += itertools.islice(source, length - len(history))
    began = perf_counter()
    generation = model.generate(history, REPLY + 1, temperature=0.6, seed=0)
    reply, first = [next(generation)], perf_counter()
    reply += generation
    reading, writing = (first - began) / (length - generation.reused), (perf_counter() - first) / REPLY
    resident = psutil.Process().memory_info().rss >> 20
    print(f"| {length:,} | {reading * 1e6:.1f} | {writing * 1e6:.0f} | {resident} |")
    history += reply  # the next call resumes from here
print("\n" + ascii(bytes(reply).decode(errors="replace")))
