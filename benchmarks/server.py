"""Times decoding through HTTP beside the Python API, and /health while requests past a limit are refused.

    python -m benchmarks.server DIR [--provider dml]

The server is a process of its own. It takes turns with a second copy of the model in this one.
"""

import json
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from statistics import median
from time import perf_counter, sleep
from urllib.parse import urlsplit

from runtime import Model
from runtime.errors import run_command
from runtime.server.limits import MAX_BODY
from runtime.terminal.options import add_model_options, describe_model, load_model

CHAT = [{"role": "user", "content": "Write a long story about a lighthouse."}]
TOKENS, REPEATS = 200, 9
STREAMS = {
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": TOKENS, "reasoning_effort": "none"},
    "/v1/responses": {"input": CHAT, "max_output_tokens": TOKENS, "reasoning": {"effort": "none"}},
    "/v1/messages": {"messages": CHAT, "max_tokens": TOKENS},
}


def past_limits() -> dict[str, bytes]:
    def chat(*messages: dict, **options: object) -> bytes:
        return json.dumps({"messages": messages, **options}).encode()

    def calling(arguments: str) -> bytes:
        return chat({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]})

    return {
        "1.3 million messages": b'{"messages":[' + b"{}," * 1_300_000 + b"{}]}",
        "290,000 unknown fields": json.dumps(dict.fromkeys(map(str, range(290_000)), 1)).encode(),
        "arguments nested 100,000 deep": calling("[" * 100_000),
        "arguments of 2 million objects": calling('{"a":[' + "{}," * 2_000_000 + "{}]}"),
        "a prompt that fills the body": chat({"role": "user", "content": "a word, " * (MAX_BODY // 8 - 20)}),
        "a prompt of 1 MB": chat({"role": "user", "content": "1 2 3 4 " * 125_000}),
        "a schema of 290,000 values": chat(
            *CHAT, tools=[{"type": "function", "function": {"parameters": {"enum": [1] * 290_000}}}]
        ),
        "a body of 64 MiB": b" " * (64 << 20),
    }


@contextmanager
def server(arguments: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "runtime.serve", *arguments, "--port", "0", "--api-key", "benchmark"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield urlsplit(process.stdout.readline().split()[-1]).netloc
        finally:
            process.terminate()


def fetch(address: str, path: str, body: bytes | None = None) -> tuple[int, float]:
    """The status, and the seconds to the last byte."""
    began = perf_counter()
    with closing(HTTPConnection(address)) as connection:
        connection.request("POST" if body else "GET", path, body, {"x-api-key": "benchmark"})
        response = connection.getresponse()
        response.read()
    return response.status, perf_counter() - began


def compare_decoding(model: Model, address: str) -> None:
    """A greedy reply is the same each time, and its prompt has been read before."""
    seconds: dict[str, list[float]] = {name: [] for name in ("Python", *STREAMS)}
    for _ in range(REPEATS + 1):
        began = perf_counter()
        (reply := model.chat(CHAT, TOKENS, temperature=0, think=False)).read()
        seconds["Python"].append(perf_counter() - began)
        for path, body in STREAMS.items():
            status, taken = fetch(address, path, json.dumps(body | {"stream": True, "temperature": 0}).encode())
            assert status == 200, status
            seconds[path].append(taken)
    print(f"| {len(reply.tokens)} tokens through | tok/s | of Python's |\n|---|---|---|")
    for name, times in seconds.items():
        share = median(own / other for own, other in zip(seconds["Python"][1:], times[1:], strict=True))
        print(f"| {name} | {len(reply.tokens) / median(times[1:]):.1f} | {share:.1%} |")


def watch_health(address: str) -> None:
    print("\n| request | status | refused in | slowest /health |\n|---|---|---|---|")
    with ThreadPoolExecutor(1) as pool:
        for name, body in past_limits().items():
            refusal, waits = pool.submit(fetch, address, "/v1/chat/completions", body), []
            while not (waits and refusal.done()):
                waits.append(fetch(address, "/health")[1])
                sleep(0.005)
            status, seconds = refusal.result()
            print(f"| {name} | {status} | {seconds:.2f} s | {max(waits):.3f} s |")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add_model_options(parser)
    model = load_model(parser.parse_args())
    print(describe_model(model), "\n")
    with server(sys.argv[1:]) as address:
        compare_decoding(model, address)
        watch_health(address)


if __name__ == "__main__":
    run_command(main)
