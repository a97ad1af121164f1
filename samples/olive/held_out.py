"""Text for Olive's evaluators. Olive's own data sets feed attention caches, but no recurrent states."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
from olive.data.registry import Registry
from tokenizers import Tokenizer

from export.genai.session import Reader
from quantize.corpus import built_in_held_out


@Registry.register_dataset()
def held_out_text(folder: str, windows: int = 2, length: int = 256) -> list[tuple[dict[str, np.ndarray], np.ndarray]]:
    """For the model in `folder`: each window as the inputs of a first call, and as labels."""
    text = "\n\n".join(map(str, built_in_held_out()))
    tokens = np.array(Tokenizer.from_file(str(Path(folder, "tokenizer.json"))).encode(text).ids, np.int64)
    start = Reader(ort.InferenceSession(Path(folder, "model.onnx")))
    return [(start.feed(window), window[None]) for window in tokens[: windows * length].reshape(-1, length)]
