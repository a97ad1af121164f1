"""Files as phones and Windows save them, and the sizes that transformers gives them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from runtime import DeltaportError, Message
from runtime.bundle.vision import Place, View, Vision
from runtime.text.messages import read_messages
from runtime.text.pictures import Picture, _fitted
from tests.sights import noise, saved, showing

VISION = Vision(
    depth=1,
    patch=4,
    merge=2,
    tokens=(1, 2, 3),
    least_pixels=64,
    most_pixels=2**20,
    resample=3,
    scale=(1, 1, 1),
    shift=(0, 0, 0),
)
GREYS = np.kron([[0, 51, 102], [153, 204, 255]], np.ones((16, 16))).astype(np.uint8)
GREY = Image.fromarray(GREYS)
COLOUR = GREY.convert("RGB")


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def see_through(mode):
    """Its white square is black, and transparent."""
    return Image.fromarray(np.dstack([GREYS * (GREYS < 255), 255 * (GREYS < 255)]).astype(np.uint8)).convert(mode)


DARKENED = Image.fromarray(np.where(GREYS == 255, 7, GREYS).astype(np.uint8))
FILES = {
    **{kind: saved(COLOUR, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP")},
    "sideways JPEG": saved(COLOUR.rotate(90, expand=True), "JPEG", exif=turned(6)),
    "mirrored WebP": saved(COLOUR.transpose(Image.FLIP_LEFT_RIGHT), "WEBP", exif=turned(2)),
    "upside-down PNG": saved(COLOUR.rotate(180), exif=turned(3)),
    "phone's JPEG with a depth map": saved(COLOUR, "MPO", save_all=True, append_images=[noise(8, 8)]),
    "motion photo": saved(COLOUR, "JPEG", progressive=True) + b"\0\0\0\x18ftypmp42" + bytes(99),
    "animation": saved(COLOUR, "GIF", save_all=True, append_images=[noise(48, 32)]),
    "CMYK": saved(COLOUR.convert("CMYK"), "JPEG"),
    "grey": saved(GREY, "JPEG"),
    "palette": saved(COLOUR.quantize(6), "BMP"),
    "16 bits": saved(Image.fromarray(GREYS.astype(np.uint16) * 257)),
    "alpha": saved(see_through("RGBA")),
    "grey with alpha": saved(see_through("LA")),
    "transparent index": saved(DARKENED.convert("P"), transparency=7),
    "transparent colour": saved(DARKENED.convert("RGB"), transparency=(7, 7, 7)),
}


def pixels(source):
    return Picture.of(source).view(VISION, 1024).pixels().astype(int)


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_shows_the_same_picture(name):
    opened = Image.open(io.BytesIO(FILES[name]))
    for source in (FILES[name], opened, Picture.of(FILES[name]).url):
        assert np.abs(pixels(source) - np.asarray(COLOUR)).mean() < 1.5


@settings(derandomize=True, database=None, max_examples=300)
@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([1, 64, 100, 1024, 4096]))
def test_the_size_is_that_of_transformers_and_never_passes_the_cap(width, height, cap):
    least, most = min(64, cap) * 32**2, cap * 32**2
    columns, rows = _fitted((width, height), 32, least, most)
    assert 1 <= columns * rows <= cap
    if max(width, height) <= 200 * min(width, height):
        expected = smart_resize(height, width, 32, least, most)
        assert (32 * rows, 32 * columns) == expected or expected[0] * expected[1] > most


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 5), (4096, 1), (1, 4096)])
def test_a_key_holds_its_place_and_fits_a_saved_state(rows, columns):
    keys = np.array(View(b"x", rows, columns, None).keys(), np.int64).tolist()
    places = list(map(Place.of, keys))
    assert [place[:2] for place in places] == list(np.ndindex(rows, columns))
    assert [place.advance for place in places] == [0] * (len(keys) - 1) + [max(rows, columns)]
    assert not set(keys) & set(View(b"y", rows, columns, None).keys())


def bomb(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return (png := FILES["PNG"])[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        *((saved(noise(64, 64), kind)[:900], "damaged") for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP")),
        (bomb(9000), "more than 67,108,864 pixels"),
        (bomb(60000), "more than 67,108,864 pixels"),
        (b"\0\0\0\x18ftypmp42" + bytes(99), "no PNG, JPEG"),
        (saved(COLOUR, "TIFF"), "no PNG, JPEG"),
        (b"", "no PNG, JPEG"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "must be in base64"),
        ("https://example.invalid/a.png", "No address is fetched"),
        ("no such file.png", "cannot read the picture no such file.png"),
        (None, "must be inline"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_whole_picture_is_refused_by_its_cause(source, reason):
    with pytest.raises(DeltaportError, match=reason):
        Picture.of(source, paths=True).view(VISION, 1024)


def test_only_the_programs_own_messages_may_name_a_path(tmp_path):
    COLOUR.save(file := tmp_path / "a.png")
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(file)}}]}
    assert read_messages([message]) == read_messages([showing(file)]) == [Message(**showing(file.read_bytes()))]
    for fields in (message, {"role": "user", "content": "", "pictures": [{"picture": str(file)}]}):
        with pytest.raises(ValueError, match="must be inline"):
            Message.model_validate(fields)


def test_a_message_keeps_the_places_of_its_pictures_through_json():
    wrapped = "data:image/png;base64," + base64.encodebytes(FILES["PNG"]).decode()
    parts = [*showing("a", "b", FILES["GIF"], "c")["content"], {"type": "image_url", "image_url": wrapped}]
    message = Message(role="user", content=parts)
    assert (message.content, [each.at for each in message.pictures]) == ("a\nbc", [3, 4])
    assert Message.model_validate_json(message.model_dump_json()) == message


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (showing(FILES["PNG"], role="system"), "only a user's or a tool's"),
        (showing(FILES["PNG"], role="assistant"), "only a user's or a tool's"),
        ({"role": "user", "content": [{"type": "video_url", "video_url": {"url": "x"}}]}, "no video"),
    ],
)
def test_a_video_and_a_picture_in_the_wrong_role_are_refused(message, reason):
    with pytest.raises(DeltaportError, match=reason):
        read_messages([message])
