"""Images as people have them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from tests.support.vision import noise, saved
from tokenmill import InvalidInputError
from tokenmill.vision.images import read_image


def load(content, input_size=(48, 48)):
    return read_image("image", content).load(input_size, Image.Resampling.BICUBIC)


def pixels(content):
    image = load(content)
    assert (image.open().mode, image.open().size) == ("RGB", image.size)
    return np.asarray(image.open()).astype(int)


def test_a_photo_is_turned_upright():
    image, exif = Image.new("RGB", (40, 20)), Image.Exif()
    image.paste("white", (20, 0, 40, 20))
    exif[0x0112] = 8
    seen = pixels(saved(image, "JPEG", exif=exif))
    assert seen.shape == (40, 20, 3)
    assert seen[:16].min() > 240 > 15 > seen[24:].max()


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "WEBP"), ("P", "PNG")]
)
def test_transparency_is_white(mode, format):
    image = Image.new("RGBA", (32, 32))
    ImageDraw.Draw(image).ellipse((8, 8, 24, 24), "black")
    seen = pixels(saved(image.convert(mode), format, lossless=True))
    assert (seen[0, 0].tolist(), seen[16, 16].tolist()) == ([255] * 3, [0] * 3)


@pytest.mark.parametrize(
    ("mode", "format"),
    [("P", "PNG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("CMYK", "TIFF"), ("RGB", "WEBP"), ("RGB", "BMP"), ("RGB", "AVIF")],
)
def test_modes_and_formats(mode, format):
    colour = (102, 102, 102) if mode == "L" else (204, 51, 102)
    assert np.abs(pixels(saved(Image.new("RGB", (1, 30), colour).convert(mode), format)) - colour).max() < 5


def test_sixteen_bits_are_scaled():
    assert pixels(saved(Image.fromarray(np.full((2, 2), 0x8080, np.uint16)))).tolist() == [[[128] * 3] * 2] * 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (saved(noise(40, 40))[:900], "is a damaged image"),
        (b"", "is no image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "is no image"),
        (saved(Image.new("1", (9000, 9000)))[:200], "has over 80000000 pixels"),
        (saved(Image.new("1", (14000, 14000)))[:200], "has over 80000000 pixels"),
        (Image.new("RGB", (0, 3)), "it is empty"),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_refusals(content, words):
    with pytest.raises(InvalidInputError, match=words):
        load(content)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(
    st.sampled_from(["PNG", "JPEG", "WEBP", "GIF", "BMP"]), st.dictionaries(st.integers(0, 400), st.integers(0, 255))
)
def test_any_damage_is_read_or_refused(format, damage):
    content = bytearray(saved(noise(12, 9), format))
    for place, value in damage.items():
        content[place % len(content)] = value
    try:
        image = load(bytes(content))
    except InvalidInputError:
        return
    assert image.open().mode == "RGB"


def test_a_callers_image_is_copied_and_known_by_its_shape():
    given = Image.new("RGB", (2, 3))
    image = load(given)
    assert image.digest != load(Image.new("RGB", (3, 2))).digest
    given.paste("red", (0, 0, 2, 3))
    assert image.open().getpixel((0, 0)) == (0, 0, 0)
