"""Runs onnxruntime-genai's builder, with random 4-bit codes in place of rounded weights.

    python benchmarks/baselines/genai_model.py CHECKPOINT FOLDER [--round] [--provider cpu]

Converting and rounding the matrices takes most of the builder's time and memory, and makes no difference to a timing.
`--round` runs the builder untouched. It writes the same model.onnx, and only the weights' values differ.
"""

import argparse
import contextlib
import os
import runpy
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx_ir as ir
import onnxruntime_genai
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantizer

BUILDER = Path(onnxruntime_genai.__file__).with_name("models") / "builder.py"
OPTIONS = [
    "hf_token=false",
    "exclude_mtp=true",  # the model does not load otherwise
    "prune_lm_head=true",
]
HOLLOW = Path("hollow.bin")
"""A sparse file in the working folder, which stands in for every matrix that is to be rounded."""
CODES = np.random.default_rng(0).integers(0, 256, 1_000_003, np.uint8)
SIGNS = np.random.default_rng(1).choice([-1, 1], 100_003)
CODE_SPREAD = 4.6


def random_blocks(quantizer: DefaultWeightOnlyQuantizer, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray, None]:
    """The codes, scales and zero points of a symmetric 4-bit matrix that keeps the size of its input."""
    (inputs, outputs), block = weight.shape, quantizer.config.block_size
    blocks = -(-inputs // block)
    scales = (SIGNS * inputs**-0.5 / CODE_SPREAD).astype(weight.dtype)
    return np.resize(CODES, (outputs, blocks, block // 2)), np.resize(scales, (outputs, blocks)), None


def skip_rounding() -> None:
    from builders.base import Model

    quantize = Model.to_nbits

    def quantize_hollow_matrices(builder: Model) -> ir.Model:
        products = [node for node in builder.model.graph if node.op_type == "MatMul"]
        weights = [node.inputs[1] for node in products if node.name not in builder.quant_attrs["nodes_to_exclude"]]
        weights = [weight for weight in weights if weight.const_value is not None]
        with HOLLOW.open("wb") as file:
            file.truncate(max(weight.const_value.nbytes for weight in weights))
        for weight in weights:
            full = weight.const_value
            weight.const_value = ir.ExternalTensor(HOLLOW, 0, full.nbytes, full.dtype, shape=full.shape, name=full.name)
        return quantize(builder)

    Model.to_nbits = quantize_hollow_matrices
    DefaultWeightOnlyQuantizer.qbits_block_quant = random_blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", metavar="CHECKPOINT", type=Path)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--round", action="store_true", help="round the checkpoint's own weights")
    parser.add_argument("--provider", default="webgpu", choices=("webgpu", "cpu"))
    options = parser.parse_args()

    sys.path.insert(0, str(BUILDER.parent))  # the builder imports its parts as top-level modules
    if not options.round:
        skip_rounding()
    paths = ["-i", str(options.checkpoint.resolve()), "-o", str(options.folder.resolve())]
    capture = ["enable_webgpu_graph=true"] * (options.provider == "webgpu")
    sys.argv[1:] = [*paths, "-p", "int4", "-e", options.provider, "--extra_options", *OPTIONS, *capture]
    with TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        runpy.run_path(str(BUILDER), run_name="__main__")


if __name__ == "__main__":
    main()
