"""Times one DirectML call of each width that a bundle has: python benchmarks/widths.py DIR

With experts, width 1 gathers the chosen ones, and the wide graphs multiply by them all.
"""

import sys
from time import perf_counter

from runtime import Model

engine = Model.load(sys.argv[1], "dml", 1024, speculate=False).decoder.engine
print("| tokens in a call | ms a call | ms a token |\n|---|---|---|")
for width in engine.program.widths:
    seconds = []
    for _ in range(6):  # the first two calls compile and record
        began = perf_counter()
        engine.read([index % 256 for index in range(width)], 0)
        engine.scores()
        seconds.append(perf_counter() - began)
    print(f"| {width} | {1000 * min(seconds):,.0f} | {1000 * min(seconds) / width:.1f} |", flush=True)
