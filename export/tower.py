"""What a family with a vision tower must say."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from torch import Tensor, nn

from runtime.bundle.vision import BLOCKS, TOWER, Vision

if TYPE_CHECKING:
    from export.definition import Weights

PATCH, MERGE = f"{TOWER}patch", f"{TOWER}merge"


class Tower(ABC):
    vision: Vision
    axes: Tensor
    """(2, pairs): which of the text model's rotated pairs add a token's row in its picture, and which its column."""

    @property
    def parts(self) -> list[str]:
        """A `PatchEmbedding`, each `VisionBlock`, and a `Merger`."""
        return [PATCH, *(f"{BLOCKS}{index}" for index in range(self.vision.depth)), MERGE]

    @abstractmethod
    def assemble(self, part: str, weights: Weights) -> nn.Module: ...
