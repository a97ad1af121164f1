"""The vision tower of Qwen3.5, with or without experts."""

import math
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import nn

from export.checkpoint import Checkpoint, read_optional_json
from export.config import AttentionConfig, Depth, Size
from export.definition import Weights
from export.layers import linear
from export.layers.vision import Merger, PatchEmbedding, VisionBlock
from export.tower import MERGE, PATCH, Tower
from runtime.bundle import Record
from runtime.bundle.vision import Vision

FIRST_TENSOR = ".patch_embed.proj.weight"
type Colours[T] = Annotated[tuple[T, T, T], BeforeValidator(lambda x: x if isinstance(x, list) else [x] * 3)]


class Settings(Record):
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


class Axial(Settings):
    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: float = Field(default=10_000.0, gt=1)


class TowerConfig(Settings):
    depth: Depth = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    num_heads: Size = 16
    out_hidden_size: Size = 3584
    num_position_embeddings: Size = 2304
    patch_size: Size = 16
    spatial_merge_size: Size = 2
    temporal_patch_size: Size = 2
    hidden_act: Literal["gelu_pytorch_tanh", "gelu"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    rope_parameters: Axial = Axial()

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("hidden_size must be a multiple of 4 times num_heads")
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError("num_position_embeddings must be a square")
        return self


class Wrapper(Settings):
    vision_config: TowerConfig
    vision_start_token_id: NonNegativeInt = 248053
    image_token_id: NonNegativeInt = 248056
    vision_end_token_id: NonNegativeInt = 248054


class Area(Settings):
    """In pixels, despite the names."""

    shortest_edge: PositiveInt = 2**16
    longest_edge: PositiveInt = 2**24


class Preprocessor(Settings):
    """Many fine-tunes lack the file, so the defaults are Qwen3.5's own."""

    size: Area = Area()
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None
    patch_size: Size | None = None
    merge_size: Size | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    do_resize: Literal[True] = True
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: Colours[float] = (0.5, 0.5, 0.5)
    image_std: Colours[PositiveFloat] = (0.5, 0.5, 0.5)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """As in transformers, the processor's file comes first."""
        fields: Any = read_optional_json(folder / "processor_config.json").get("image_processor")
        fields = fields if isinstance(fields, dict) else read_optional_json(folder / "preprocessor_config.json")
        return cls.model_validate({key: value for key, value in fields.items() if value is not None})

    def describe(self, wrapper: Wrapper) -> Vision:
        c = wrapper.vision_config
        if self.patch_size not in (None, c.patch_size) or self.merge_size not in (None, c.spatial_merge_size):
            raise ValueError("the preprocessor's patch_size or merge_size differs from that of config.json")
        means, deviations = (self.image_mean, self.image_std) if self.do_normalize else ((0, 0, 0), (1, 1, 1))
        return Vision.model_validate(
            {
                "depth": c.depth,
                "patch": c.patch_size,
                "merge": c.spatial_merge_size,
                "tokens": (wrapper.vision_start_token_id, wrapper.image_token_id, wrapper.vision_end_token_id),
                "least_pixels": self.min_pixels or self.size.shortest_edge,
                "most_pixels": self.max_pixels or self.size.longest_edge,
                "resample": self.resample,
                "scale": [(self.rescale_factor if self.do_rescale else 1) / each for each in deviations],
                "shift": [-mean / each for mean, each in zip(means, deviations, strict=True)],
            }
        )


class Qwen35Tower(Tower):
    def __init__(self, checkpoint: Checkpoint, root: str, text: AttentionConfig) -> None:
        wrapper = Wrapper.model_validate(checkpoint.config)
        self.root, self.config, self.hidden = root, wrapper.vision_config, text.hidden_size
        self.vision = Preprocessor.read(checkpoint.folder).describe(wrapper)
        # The axes of time, row and column take turns, each for as many pairs as its section has.
        pairs, sections = torch.arange(len(text.frequencies)), text.rope_parameters.mrope_section
        self.axes = torch.stack([(pairs % 3 == axis) & (pairs < 3 * sections[axis]) for axis in (1, 2)]).float()

    def assemble(self, part: str, weights: Weights) -> nn.Module:
        w, c = weights.at(self.root), self.config
        if part == PATCH:
            shape = c.hidden_size, 3, c.temporal_patch_size, c.patch_size, c.patch_size
            kernel = w("patch_embed.proj.weight", *shape).sum(2).flatten(1)  # a picture is a video of equal frames
            grid = w("pos_embed.weight", c.num_position_embeddings, c.hidden_size)
            return PatchEmbedding(linear(kernel, w("patch_embed.proj.bias", c.hidden_size)), linear(grid.T))
        if part == MERGE:
            w, merged = w.at("merger"), c.hidden_size * c.spatial_merge_size**2
            up, down = w.linear("linear_fc1", merged, merged, True), w.linear("linear_fc2", self.hidden, merged, True)
            return Merger(self._norm(w, "norm"), up, down)
        return self._block(w.at(f"blocks.{part.rpartition('.')[2]}"))

    def _block(self, w: Weights) -> VisionBlock:
        c, width = self.config, self.config.hidden_size
        qkv = w.linear("attn.qkv", 3 * width, width, bias=True)
        return VisionBlock(
            (self._norm(w, "norm1"), self._norm(w, "norm2")),
            linear(qkv.weight[:width], qkv.bias[:width]),
            linear(qkv.weight[width:], qkv.bias[width:]),
            w.linear("attn.proj", width, width, bias=True),
            w.linear("mlp.linear_fc1", c.intermediate_size, width, bias=True),
            w.linear("mlp.linear_fc2", width, c.intermediate_size, bias=True),
            heads=c.num_heads,
            theta=c.rope_parameters.rope_theta,
            activation=partial(F.gelu, approximate="none" if c.hidden_act == "gelu" else "tanh"),
        )

    def _norm(self, w: Weights, name: str) -> nn.LayerNorm:
        return w.at(name).fill(nn.LayerNorm(self.config.hidden_size, eps=1e-6))
