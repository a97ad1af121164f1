"""What the build computed in PyTorch, for the self-tests to compare with."""

from typing import Self

from pydantic import ValidationError

from runtime.bundle import SELF_TEST, Bundle, Record
from runtime.errors import DeltaportError, describe

TOLERANCE = 0.2
"""Of the relative error. Float16 and int8 arithmetic stay under 0.06, and a broken kernel gives about 1."""


class Expected(Record):
    tokens: list[int]
    positions: list[int]
    ids: list[list[int]]
    """For each of `positions`, the most likely tokens and some spread over the vocabulary."""
    logits: list[list[float]]
    picture: list[list[float]] = []
    """A sample of the vision tower's embeddings."""

    @classmethod
    def read(cls, bundle: Bundle) -> Self:
        try:
            return cls.model_validate_json((path := bundle.file(SELF_TEST)).read_bytes())
        except ValidationError as invalid:
            raise DeltaportError(f"{path} is damaged: {describe(invalid)}") from None
