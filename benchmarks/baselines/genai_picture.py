"""Times onnxruntime-genai's graphs on a 1920x1080 picture, and prints JSON like `benchmarks.pictures`.

    python -m benchmarks.baselines.genai_picture CHECKPOINT FOLDER [--threads N] [--webgpu]

FOLDER is from genai_model.py. genai's builder writes Qwen3.5's tower only beside paged attention, which it refuses on
the CPU. So the first run adds that tower to FOLDER with the builder's own class. ONNX Runtime runs it, and genai then
reads as many tokens. Decoding and scaling the file are not counted against it.
"""

import argparse
import json
import sys
from pathlib import Path
from subprocess import check_call
from time import perf_counter

import numpy as np
import onnxruntime as ort

from benchmarks.baselines.genai_timing import load, og, time_reply
from runtime.bench import peak_memory

GRID = 1, 68, 120


def write_tower(checkpoint: str, folder: Path, webgpu: bool) -> None:
    sys.path.insert(0, str(Path(og.__file__).with_name("models")))
    import onnx_ir as ir
    import transformers
    from builders.qwen3_8.vision import Qwen4ExpVisionModel

    model = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint).model.visual
    model.rotary_pos_emb = model.rotary_emb  # its name in the transformers that the builder was written for
    Qwen4ExpVisionModel(model.config, model, ir.DataType.FLOAT16 if webgpu else ir.DataType.FLOAT).save_model(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--threads", type=int, default=0, metavar="N")
    parser.add_argument("--webgpu", action="store_true")
    parser.add_argument("--only-write", action="store_true", help="write the tower, and time nothing")
    options = parser.parse_args()
    if options.only_write:
        return write_tower(options.checkpoint, options.folder, options.webgpu)
    if not (options.folder / "vision.onnx").exists():  # in a process of its own, whose memory does not count
        check_call([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only-write"], stdout=sys.stderr)

    model, settings = load(str(options.folder), options.threads, [] if options.webgpu else None), ort.SessionOptions()
    settings.intra_op_num_threads = options.threads
    if options.webgpu:
        settings.add_provider_for_devices([each for each in ort.get_ep_devices() if "WebGpu" in each.ep_name][:1], {})
    tower = ort.InferenceSession(options.folder / "vision.onnx", settings)
    [pixels] = (port for port in tower.get_inputs() if port.name == "pixel_values")
    values = np.random.default_rng(0).uniform(-1, 1, (np.prod(GRID), pixels.shape[1]))
    inputs = {"pixel_values": values.astype("float16" if "16" in pixels.type else "float32"), "image_grid_thw": [GRID]}
    for _ in range(1 + options.webgpu):  # a GPU compiles in the first round
        began = perf_counter()
        [embeddings] = tower.run(None, inputs)
        seen = perf_counter() - began
        [read] = time_reply(model, len(embeddings) + 20, 0)
    print(json.dumps({"tower": seen, "first token": seen + read, "peak MiB": peak_memory() / 2**20}))
    return None


if __name__ == "__main__":
    main()
