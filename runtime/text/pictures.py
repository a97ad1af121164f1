"""Pictures as people save them, and the size and the pixels that a model sees of one."""

import base64
import hashlib
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from runtime.bundle.vision import View, Vision
from runtime.errors import DeltaportError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MOST_BYTES, MOST_PIXELS = 64 << 20, 2**26
_REMEMBERED_SIZES = 1024
_SIZES: dict[bytes, tuple[int, int]] = {}
"""Of the files that were found whole. A client sends each again with every turn."""

type Source = bytes | str | PathLike[str] | Image.Image | Picture


class BadPicture(DeltaportError, ValueError):
    """As a ValueError, it gets its place in a message from pydantic."""


@dataclass(frozen=True)
class Picture:
    data: bytes = field(repr=False)
    """The file."""

    @classmethod
    def of(cls, source: object, paths: bool = False) -> Self:
        """A string is a data URL, or with `paths` also a path. JSON holds no other kind of source."""
        match source:
            case Picture():
                return cls(source.data)
            case Image.Image():
                with _readable():
                    _check_size(source)
                    _in_colour(ImageOps.exif_transpose(source)).save(file := io.BytesIO(), "PNG", compress_level=1)
                return cls(file.getvalue())
            case bytes() | bytearray():
                data = bytes(source)
            case str() if source[:5].lower() == "data:":
                data = _decoded(source)
            case PathLike() | str() if isinstance(source, PathLike) or (paths and "://" not in source):
                data = _read(Path(source).expanduser())
            case _:
                raise BadPicture("a picture must be inline, as data:image/png;base64,... No address is fetched")
        if len(data) > MOST_BYTES:
            raise BadPicture(f"the picture is larger than {MOST_BYTES >> 20} MiB")
        return cls(data)

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest()

    @property
    def url(self) -> str:
        with self._opened() as image:
            return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(self.data).decode()}"

    @property
    def size(self) -> tuple[int, int]:
        """Its width and height when upright. A file that cannot be decoded is refused."""
        if (size := _SIZES.get(self.digest)) is None:
            if len(_SIZES) >= _REMEMBERED_SIZES:
                _SIZES.clear()
            size = _SIZES[self.digest] = _upright(self).size
        return size

    def view(self, vision: Vision, most_tokens: int) -> View:
        side = vision.patch * vision.merge
        most = min(vision.most_pixels, most_tokens * side**2)
        columns, rows = _fitted(self.size, side, min(vision.least_pixels, most), most)
        return View(self.digest, rows, columns, partial(self._pixels, (columns * side, rows * side), vision.resample))

    def _pixels(self, size: tuple[int, int], resample: int) -> np.ndarray:
        image = _upright(self)
        _upright.cache_clear()
        with _readable():
            return np.asarray(_in_colour(image).resize(size, resample))

    @contextmanager
    def _opened(self) -> Iterator[ImageFile.ImageFile]:
        with _readable(), Image.open(io.BytesIO(self.data), formats=FORMATS) as image:
            _check_size(image)
            yield image


@lru_cache(1)
def _upright(picture: Picture) -> Image.Image:
    """A new picture is checked and then read, which need not decode it twice."""
    with picture._opened() as image:
        return ImageOps.exif_transpose(image)


def _decoded(url: str) -> bytes:
    header, _, text = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise BadPicture("a picture's data URL must be in base64")
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError as error:
        raise BadPicture(f"the picture is not valid base64: {error}") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadPicture(f"cannot read the picture {str(path)[:200]}: {error.strerror}") from None


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except BadPicture:
        raise
    except Image.DecompressionBombError:
        raise BadPicture(f"the picture has more than {MOST_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise BadPicture("the file is no PNG, JPEG, WebP, GIF or BMP picture, or its start is damaged") from None
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        raise BadPicture(f"the picture is cut short or damaged: {error}") from None


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise Image.DecompressionBombError


def _in_colour(image: Image.Image) -> Image.Image:
    """8-bit RGB. What is transparent shows white, as on a page."""
    if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey to 8
        values = np.asarray(image)
        grey = np.where(values == image.info.get("transparency"), 255, values.clip(0, 2**16 - 1) >> 8)
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _fitted(size: tuple[int, int], side: int, least: int, most: int) -> tuple[int, int]:
    """Qwen's rule for the columns and rows of tokens: the nearest, unless that has too many or too few pixels."""
    (columns, rows), area = (round(length / side) for length in size), size[0] * size[1]
    if columns * rows * side**2 < least:
        columns, rows = (math.ceil(length * math.sqrt(least / area) / side) for length in size)
    if columns * rows * side**2 > most:
        columns, rows = (max(1, math.floor(length / math.sqrt(area / most) / side)) for length in size)
    longest = max(1, most // side**2)  # for a strip that is thinner than a token
    return min(columns, longest), min(rows, longest)
