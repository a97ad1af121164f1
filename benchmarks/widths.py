"""Times one call of each width that a bundle has for a GPU: python benchmarks/widths.py DIR dml|webgpu

With experts, width 1 gathers the chosen ones, and the wide graphs multiply by them all. It also runs widths that a load
would not use, which may make Windows reset a small GPU.
"""

import sys

from runtime import Model
from runtime.engine.pace import time_call
from runtime.engine.runner import Runner

loaded = Model.load(sys.argv[1], sys.argv[2], 2, speculate=False).decoder.runner
runner = Runner(loaded.device, loaded.program)
sequence = runner.start(1024)
print("| tokens in a call | ms a call | ms a token |\n|---|---|---|")
for width in runner.widths:
    milliseconds = 1000 * time_call(runner, sequence, width)
    print(f"| {width} | {milliseconds:,.0f} | {milliseconds / width:.1f} |", flush=True)
