"""The model card of a shared bundle."""

from typing import Any

from huggingface_hub import ModelCardData

from runtime.bundle import Manifest
from runtime.errors import DeltaportError
from runtime.units import size


def model_card(manifest: Manifest, repository: str, given: dict[str, str]) -> str:
    build: dict[str, Any] = manifest.build
    origin = build.get("origin", {}) | given
    if "license" not in origin:
        raise DeltaportError("the checkpoint named no licence. Give the one that its weights have with --license")
    data = ModelCardData(
        **origin,
        library_name="deltaport",
        pipeline_tag="image-text-to-text" if manifest.vision else "text-generation",
        tags=["onnx", "deltaport"],
    )
    bits = " and ".join(sorted({str(matrix.bits) for matrix in manifest.matrices.values()})) or "32"
    figures = {
        "Weights": f"{size(manifest.weights_bytes)}, at {bits} bits",
        "Method": build.get("settings", {}).get("quant", "unknown"),
        "Licence": origin["license"],
    }
    if scores := build.get("check", {}).get("scores"):
        figures["KL divergence from the float model"] = f"{scores['kl']:.4f}, on {scores['tokens']} held-out tokens"
        figures["The same first choice"] = f"{scores['top1']:.0%}"
    rows = "\n".join(f"| {name} | {value} |" for name, value in figures.items())
    return (
        f"---\n{data.to_yaml()}\n---\n\n# {manifest.name}\n\n"
        "A deltaport bundle, which runs on DirectML, WebGPU or the CPU:\n\n"
        f"    deltaport run {repository}\n\n| | |\n|---|---|\n{rows}\n"
    )
