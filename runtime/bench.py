"""Times a bundle on this machine: python -m runtime.bench DIR [--json]"""

import argparse
import sys
from collections.abc import Sequence
from statistics import median
from time import perf_counter

import numpy as np
import onnxruntime as ort
import psutil

from runtime.bundle import Record
from runtime.errors import DeltaportError, Parse, run_command
from runtime.model import Model
from runtime.terminal.options import add_model_options, load_model, positive, use_utf8

SHORT_PROMPT = 16


class Timings(Record):
    model: str
    provider: str
    adapter: str
    onnxruntime: str
    context: int
    load_seconds: float
    """From the folder to a first token, graph compilation included."""
    first_token_seconds: float
    prompt_tokens: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: dict[int, float]
    """By the number of tokens before the reply."""
    peak_memory_mib: float
    """Of this process. A GPU's own memory is not counted."""

    def table(self) -> str:
        rows = {
            "Load, to a first token": f"{self.load_seconds:.2f} s",
            f"First token after {SHORT_PROMPT} tokens": f"{1000 * self.first_token_seconds:.0f} ms",
            f"Prefill of {self.prompt_tokens} tokens": f"{self.prefill_tokens_per_second:,.0f} tok/s",
            **{f"Decode at depth {n}": f"{speed:,.1f} tok/s" for n, speed in self.decode_tokens_per_second.items()},
            "Peak memory of the process": f"{self.peak_memory_mib:,.0f} MiB",
        }
        title = (
            f"{self.model}, context {self.context} | {self.adapter} ({self.provider}, ONNX Runtime {self.onnxruntime})"
        )
        return "\n".join([f"| {title} |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())])


def time_reply(model: Model, prompt_tokens: int, reply_tokens: int) -> tuple[float, float]:
    """Seconds to the first token and for all later ones, from a cold state and greedily."""
    prompt = np.random.default_rng(prompt_tokens).integers(0, model.bundle.manifest.vocabulary, prompt_tokens)
    model.decoder.prefixes.clear()
    times = [perf_counter()]
    times += [
        perf_counter() for _ in model.generate(prompt.tolist(), 1 + reply_tokens, ignore_stop=True, temperature=0)
    ]
    return times[1] - times[0], times[-1] - times[1]


def measure(model: Model, began: float, prompt: int, depths: Sequence[int], tokens: int, repeats: int) -> Timings:
    """Each figure is the median of `repeats` runs that follow one to warm up."""

    def timed(prompt_tokens: int, reply_tokens: int) -> list[float]:
        time_reply(model, prompt_tokens, min(reply_tokens, 3))
        runs = [time_reply(model, prompt_tokens, reply_tokens) for _ in range(repeats)]
        return [median(column) for column in zip(*runs, strict=True)]

    if (longest := max(prompt, *(depth + tokens for depth in depths)) + 1) > model.context:
        raise DeltaportError(
            f"these settings need a context of {longest}: raise --context, or lower --prompt or --depths"
        )
    time_reply(model, 1, 0)
    load_seconds = perf_counter() - began
    return Timings(
        model=model.name,
        provider=model.provider,
        adapter=model.adapter,
        onnxruntime=ort.__version__,
        context=model.context,
        load_seconds=load_seconds,
        first_token_seconds=timed(SHORT_PROMPT, 0)[0],
        prompt_tokens=prompt,
        prefill_tokens_per_second=prompt / timed(prompt, 0)[0],
        decode_tokens_per_second={depth: tokens / timed(depth, tokens)[1] for depth in depths},
        peak_memory_mib=peak_memory() / 2**20,
    )


def peak_memory() -> int:
    """In bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main(parse: Parse = argparse.ArgumentParser.parse_args) -> None:
    parser = argparse.ArgumentParser(prog="python -m runtime.bench", description="Times greedy decoding, unspeculated.")
    add_model_options(parser)
    parser.add_argument("--prompt", type=positive, default=512, metavar="N", help="tokens for prefill (default: 512)")
    parser.add_argument(
        "--depths", type=positive, nargs="+", metavar="N", help="tokens before decoding (default: 1 512 1536)"
    )
    parser.add_argument("--tokens", type=positive, default=64, metavar="N", help="tokens to decode (default: 64)")
    parser.add_argument("--repeats", type=positive, default=3, metavar="N", help="runs for each figure (default: 3)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of a Markdown table")
    arguments = parse(parser)
    arguments.speculate = False  # on made-up prompts it would only flatter the figures
    use_utf8()
    began = perf_counter()
    model = load_model(arguments)
    depths = arguments.depths or [1, *(depth for depth in (512, 1536) if depth + arguments.tokens < model.context)]
    prompt = min(arguments.prompt, model.context - 1)
    timings = measure(model, began, prompt, depths, arguments.tokens, arguments.repeats)
    print(timings.model_dump_json() if arguments.json else timings.table())


if __name__ == "__main__":
    run_command(main)
