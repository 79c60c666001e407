"""Decodes an image in any common format to upright RGB."""

import io
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tokenmill.errors import InvalidInputError

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


@dataclass(frozen=True)
class ImageData:
    """Holds an image. It stays compressed while its request waits, and is decoded again only for the encoder."""

    digest: bytes
    width: int
    height: int
    content: bytes | Image.Image = field(repr=False, compare=False)

    def open(self) -> Image.Image:
        return _decode("image", self.content) if isinstance(self.content, bytes) else self.content


def read_image(field: str, content: bytes | Image.Image) -> ImageData:
    """Checks that an image decodes, and returns it with its size and a digest of its content."""
    image = _decode(field, content)
    if isinstance(content, bytes):
        return ImageData(blake2b(content, digest_size=32).digest(), *image.size, content)
    digest = blake2b(image.tobytes(), digest_size=32, person=image.width.to_bytes(8)).digest()
    return ImageData(digest, *image.size, image)


def _decode(field: str, content: bytes | Image.Image) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS) if isinstance(content, bytes) else content
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if not (image.width and image.height):
            raise ValueError("it is empty")
        return _as_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise InvalidInputError(field, f"has over {MAX_PIXELS} pixels", "send a smaller image") from None
    except UnidentifiedImageError:
        raise InvalidInputError(field, "is no image that can be read", f"use one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InvalidInputError(field, f"is a damaged image ({str(error)[:100]})", "save it again") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
