"""Times onnxruntime-genai's graphs on a 1920x1080 picture, and prints JSON like `benchmarks.pictures`.

    python -m benchmarks.baselines.genai_picture CHECKPOINT FOLDER [--threads N] [--webgpu OPTION=VALUE ...]

FOLDER is from genai_model.py. genai's builder writes Qwen3.5's tower only beside paged attention, which it refuses on
the CPU. So the first run adds that tower to FOLDER with the builder's own class. ONNX Runtime runs it, and genai then
reads as many tokens. Pillow and NumPy decode, scale and cut up the file for it, as they do for deltaport.
"""

import argparse
import io
import json
import sys
from pathlib import Path
from subprocess import check_call
from time import perf_counter

import numpy as np
import onnxruntime as ort
from PIL import Image

from benchmarks.baselines.genai_timing import load, og, time_reply
from benchmarks.pictures import screenshot
from runtime.bench import peak_memory

GRID = 1, 68, 120


def patches(file: bytes, dtype: type) -> np.ndarray:
    """In the order of Qwen's image processor, each with two equal frames."""
    _, rows, columns = GRID
    colours = np.asarray(Image.open(io.BytesIO(file)).resize((16 * columns, 16 * rows)))
    squares = colours.reshape(rows // 2, 2, 16, columns // 2, 2, 16, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    return np.linspace(-1, 1, 256, dtype=dtype)[squares.reshape(-1, 3, 1, 256)].repeat(2, 2).reshape(rows * columns, -1)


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
    parser.add_argument("--webgpu", nargs="+", metavar="OPTION=VALUE", help="use the plug-in, with these options")
    parser.add_argument("--only-write", action="store_true", help="write the tower, and time nothing")
    options = parser.parse_args()
    if options.only_write:
        return write_tower(options.checkpoint, options.folder, bool(options.webgpu))
    if not (options.folder / "vision.onnx").exists():  # in a process of its own, whose memory does not count
        check_call([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--only-write"], stdout=sys.stderr)

    model, settings = load(str(options.folder), options.threads, options.webgpu), ort.SessionOptions()
    settings.intra_op_num_threads = options.threads
    if options.webgpu:
        import onnxruntime_ep_webgpu as plugin

        ort.register_execution_provider_library("tower", plugin.get_library_path())  # genai has a runtime of its own
        gpus = [each for each in ort.get_ep_devices() if "WebGpu" in each.ep_name]
        settings.add_provider_for_devices(gpus[:1], dict(option.split("=") for option in options.webgpu))
    tower = ort.InferenceSession(options.folder / "vision.onnx", settings)
    [pixels] = (port for port in tower.get_inputs() if port.name == "pixel_values")
    dtype, file = np.float16 if "16" in pixels.type else np.float32, screenshot()
    for _ in range(3 if options.webgpu else 1):  # a GPU compiles in the first round
        began = perf_counter()
        [embeddings] = tower.run(None, {"pixel_values": patches(file, dtype), "image_grid_thw": [GRID]})
        seen = perf_counter() - began
        [read] = time_reply(model, len(embeddings) + 20, 0)
    print(json.dumps({"tower": seen, "first token": seen + read, "peak MiB": peak_memory() / 2**20}))
    return None


if __name__ == "__main__":
    main()
