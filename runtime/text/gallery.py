"""Puts a chat's pictures among the tokens of its prompt."""

from collections.abc import Iterable
from dataclasses import dataclass

from runtime.bundle.vision import MOST_TOKENS, View, Vision
from runtime.errors import DeltaportError
from runtime.text.messages import Message

IMAGE_TOKENS, MOST_PICTURES = 1024, 64


class TooManyPictures(DeltaportError):
    def __init__(self, count: int) -> None:
        super().__init__(f"the chat has {count:,} pictures, and the limit is {MOST_PICTURES}")


@dataclass(frozen=True)
class Hung:
    keys: list[int]
    growth: dict[int, int]
    """For the place of each token that stood for a picture, how many keys more the picture has."""

    @property
    def ends(self) -> list[int]:
        """The lengths of the prefixes that end with a picture."""
        return self.moved(place + 1 for place in self.growth)

    def moved(self, lengths: Iterable[int]) -> list[int]:
        """From prefixes of the tokens to those of the keys."""
        return [length + sum(more for place, more in self.growth.items() if place < length) for length in lengths]


@dataclass(frozen=True)
class Gallery:
    vision: Vision | None = None
    image_tokens: int = IMAGE_TOKENS
    """The most that a picture takes."""

    def __post_init__(self) -> None:
        if not 1 <= self.image_tokens <= MOST_TOKENS:
            raise DeltaportError(f"a picture can take between 1 and {MOST_TOKENS:,} tokens, not {self.image_tokens:,}")

    @property
    def marker(self) -> tuple[int, ...]:
        return self.vision.tokens if self.vision else ()

    def views(self, messages: list[Message]) -> list[View]:
        shown = [each for message in messages for each in sorted(message.pictures or (), key=lambda each: each.at)]
        if not shown:
            return []
        if self.vision is None:
            raise DeltaportError("this model reads no pictures: its bundle has no vision tower")
        if len(shown) > MOST_PICTURES:
            raise TooManyPictures(len(shown))
        return [each.picture.view(self.vision, self.image_tokens) for each in shown]

    def hang(self, views: list[View], tokens: list[int]) -> Hung:
        """Replaces each token that stands for a picture."""
        places = [place for place, token in enumerate(tokens) if token == self.marker[1]] if views else []
        if len(places) != len(views):
            raise DeltaportError(f"the chat template shows {len(places)} pictures where the chat has {len(views)}")
        keys = list(tokens)
        for place, view in reversed(hung := list(zip(places, views, strict=True))):
            keys[place : place + 1] = view.keys()
        return Hung(keys, {place: view.rows * view.columns - 1 for place, view in hung})
