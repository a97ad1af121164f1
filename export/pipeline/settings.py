"""What a build is asked to do."""

from pathlib import Path
from typing import Any, Final, Literal, Self

import torch
from pydantic import ByteSize, Field, ValidationError, model_validator

from quantize.formats import Format
from runtime.bundle import Record
from runtime.errors import DeltaportError, explain

DEFAULT_BLOCK: Final = 32
DEFAULT_ZEROS: Final = True
WINDOW = 512
"""The length of a calibration or evaluation sequence, in tokens."""
SENSITIVITY_WINDOWS = 8


class Settings(Record):
    format: Literal["bundle", "genai"] = Field(
        "bundle", description="bundle: for deltaport's runtime. genai: one ONNX model, for onnxruntime-genai and others"
    )
    quant: Literal["awq", "rtn", "none"] = Field(
        "awq", description="awq: calibrated, the most accurate. rtn: plain rounding, the fastest. none: float32"
    )
    name: str | None = Field(None, min_length=1, description="the bundle's name (default: that of the checkpoint)")
    base: str | None = Field(
        None, description="the model into which a LoRA adapter is merged (default: the one it names)"
    )
    definition: Path | None = Field(
        None, description="a Python file that defines a model of your own. It is run, so it must be one that you trust"
    )
    calibration: Path | None = Field(
        None, description="a text file, or JSON Lines of text or messages, in place of the built-in text"
    )
    calibration_tokens: int = Field(16384, ge=WINDOW, le=2**20, description="the most tokens to calibrate on")
    max_size: ByteSize | None = Field(
        None, description="choose each matrix's format for the best model within this size, such as 105MB or 15GiB"
    )
    thorough: bool = Field(
        False, description="take longer for more accuracy at the same size, by measuring the loss on all the text"
    )
    block: Literal[16, 32, 64, 128] = Field(DEFAULT_BLOCK, description="how many weights share a scale")
    zero_points: bool = Field(DEFAULT_ZEROS, description="store a zero point for each block")
    draft: bool | None = Field(
        None,
        description="keep the checkpoint's draft layer, which speeds up replies "
        "(default: yes, unless --max-size is given and the layer is over a twentieth of the model)",
    )
    vision: bool | None = Field(
        None,
        description="keep the checkpoint's vision tower, with which the model reads pictures (default: if it has one)",
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="where to calibrate. cuda also means ROCm")
    check: bool = Field(True, description="measure the bundle against the checkpoint, and try the GPUs' graphs")

    @classmethod
    def parse(cls, **options: Any) -> Self:
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise DeltaportError(explain(error)) from None

    @model_validator(mode="after")
    def _refuse_idle_options(self) -> Self:
        option = "--thorough" if self.max_size is None else "--max-size"
        if self.chooses_formats and self.quant == "none":
            raise ValueError(f"{option} cannot be met without quantizing. Use it with --quant awq or rtn")
        if self.chooses_formats and self.block_format != Format(4, DEFAULT_BLOCK, DEFAULT_ZEROS):
            raise ValueError(f"{option} chooses blocks and zero points itself. Leave out either it or them")
        if self.calibration is not None and not self.reads_text:
            raise ValueError(f"--quant {self.quant} has no use for --calibration")
        if self.format == "genai" and (self.draft or self.vision):
            raise ValueError(f"--format genai has no use for --{'draft' if self.draft else 'vision'}")
        if self.format == "genai" and self.definition is not None:
            raise ValueError("--format genai cannot take --definition. Build a bundle instead")
        return self

    @property
    def block_format(self) -> Format:
        return Format(4, self.block, self.zero_points)

    @property
    def reads_text(self) -> bool:
        return self.quant == "awq" or self.chooses_formats

    @property
    def chooses_formats(self) -> bool:
        return self.max_size is not None or self.thorough

    @property
    def couples_rows(self) -> bool:
        """Feedback across rows needs the gradients of all the text, or it would favour the text's own kind."""
        return self.thorough and self.quant == "awq"

    def priced_windows(self, windows: int) -> int:
        """How many of the text's windows sensitivity is measured on."""
        if not self.chooses_formats:
            return 0
        return windows if self.thorough else min(windows, SENSITIVITY_WINDOWS)


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise DeltaportError("--device cuda needs a CUDA or ROCm build of PyTorch and a GPU that it finds")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")
