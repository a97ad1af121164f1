"""The seconds and the memory to the first token for a 1920x1080 screenshot, beside onnxruntime-genai.

    python -m benchmarks.pictures DIR [--provider webgpu] [--genai CHECKPOINT FOLDER]

Each row is a new process. The memory is the host's. On a GPU, an earlier picture has compiled the graphs, and
genai's row is the best of its settings.
"""

import argparse
import io
import json
import sys
from operator import itemgetter
from time import perf_counter

from PIL import Image

from benchmarks.gpu.contestants import GENAI_SETTINGS
from benchmarks.peers import last_record
from runtime import Model
from runtime.bench import peak_memory
from runtime.bundle.vision import views
from runtime.text.gallery import IMAGE_TOKENS

WHOLE = 2040
"""The screenshot's tokens, if it is not scaled down."""


def screenshot() -> bytes:
    """Noise, so that each is new."""
    Image.effect_noise((1920, 1080), 50).convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def first_token(model: Model) -> dict[str, float]:
    picture = {"type": "image_url", "image_url": {"url": screenshot()}}
    began = perf_counter()
    prompt = model.tokenizer.encode_chat([{"role": "user", "content": ["What is this?", picture]}])
    model.decoder.runner.sight.look(views(prompt))
    seen = perf_counter() - began
    next(model.generate(prompt, 1, ignore_stop=True))
    return {"tower": seen, "first token": perf_counter() - began, "peak MiB": peak_memory() / 2**20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", metavar="DIR")
    parser.add_argument("--provider", default="cpu", choices=("cpu", "dml", "webgpu"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--genai", nargs=2, metavar=("CHECKPOINT", "FOLDER"), help="see baselines/genai_picture.py")
    parser.add_argument("--only", type=int, metavar="TOKENS", help="time deltaport at this cap, and print JSON")
    options = parser.parse_args()
    if options.only:
        model = Model.load(options.bundle, options.provider, 4096, threads=options.threads, image_tokens=options.only)
        print(json.dumps([first_token(model) for _ in range(1 if options.provider == "cpu" else 3)][-1]))
        return

    ours = __spec__.name, options.bundle, f"--provider={options.provider}", "--only"
    rows = {f"deltaport, {cap:,} tokens": [[*ours, cap]] for cap in (IMAGE_TOKENS, WHOLE)}
    if options.genai:
        settings = [["--webgpu", *each] for each in GENAI_SETTINGS] if options.provider == "webgpu" else [[]]
        theirs = "benchmarks.baselines.genai_picture", *options.genai
        rows[f"genai, {WHOLE:,} tokens"] = [[*theirs, *flags] for flags in settings]
    print("| | tower, s | first token, s | peak MiB |\n|---|---|---|---|")
    for name, commands in rows.items():
        records = (last_record(sys.executable, "-m", *command, f"--threads={options.threads}") for command in commands)
        found = min(records, key=itemgetter("first token"))
        print(f"| {name} | {found['tower']:.2f} | {found['first token']:.2f} | {found['peak MiB']:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
