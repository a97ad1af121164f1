"""Times onnxruntime-genai, and prints JSON with the same names as `python -m runtime.bench --json`.

    python benchmarks/baselines/genai_timing.py FOLDER [--threads N] [--webgpu [OPTION=VALUE ...]]

It decodes greedily, which is genai's fastest, and with a short `max_length`, as the default allocates gigabytes.
"""

import argparse
import json
import os
from statistics import mean, median
from time import perf_counter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime_genai as og

REPEATS = 3


def load(folder: str, threads: int | None, webgpu: list[str] | None) -> og.Model:
    config = og.Config(folder)
    if threads:
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    if webgpu is not None:
        import onnxruntime_ep_webgpu as plugin

        og.register_execution_provider_library("WebGpuExecutionProvider", plugin.get_library_path())
        for option in webgpu:
            config.set_provider_option("webgpu", *option.split("=", 1))
    return og.Model(config)


def time_reply(model: og.Model, prompt: int, reply: int) -> list[float]:
    """The seconds to the first token, and then those for each of `reply` more."""
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=prompt + reply + 2, min_length=prompt + reply + 2, do_sample=False)
    tokens = np.random.default_rng(0).integers(3, 8000, prompt).tolist()
    generator = og.Generator(model, parameters)
    marks = [perf_counter()]
    generator.append_tokens(tokens)
    for _ in range(1 + reply):
        generator.generate_next_token()
        marks.append(perf_counter())
    logits = generator.get_logits()
    if not (np.isfinite(logits).all() and logits.any()):
        raise SystemExit("genai's logits are all zero, or not finite")
    return np.diff(marks).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", help="a model from genai's builder")
    parser.add_argument("--threads", type=int, metavar="N", help="genai takes half the cores otherwise")
    parser.add_argument("--webgpu", nargs="*", metavar="OPTION=VALUE", help="use the plug-in, with these options")
    parser.add_argument("--prompt", type=int, default=512, metavar="N", help="tokens for prefill")
    parser.add_argument("--depths", type=int, nargs="+", default=[512], metavar="N", help="tokens before decoding")
    parser.add_argument("--tokens", type=int, default=64, metavar="N", help="tokens to decode")
    options = parser.parse_args()

    began = perf_counter()
    model = load(options.folder, options.threads, options.webgpu)
    time_reply(model, 1, 0)
    figures = {"genai": og.__version__, "load_seconds": perf_counter() - began}
    runs = {}
    for depth in sorted({*options.depths, options.prompt}):
        time_reply(model, depth, 3)
        runs[depth] = [time_reply(model, depth, options.tokens) for _ in range(REPEATS)]

    # On WebGPU the first steps of each reply record the graph. The median step does not hold that against genai.
    average = mean if options.webgpu is None else median
    figures["prefill_tokens_per_second"] = options.prompt / median(run[0] for run in runs[options.prompt])
    figures["decode_tokens_per_second"] = {
        depth: 1 / median(average(run[1:]) for run in runs[depth]) for depth in options.depths
    }
    if options.webgpu is None:
        from runtime.bench import peak_memory

        figures["peak_memory_mib"] = peak_memory() / 2**20
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
