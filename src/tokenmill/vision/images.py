"""Reads an image's size from its header, and decodes it to upright RGB within the requests' memory."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import ROWSPERSTRIP, TILELENGTH, TILEWIDTH, TiffImageFile

from tokenmill.errors import InvalidInputError, TokenmillError
from tokenmill.request_memory import REQUEST_MEMORY, check_cancelled, hold

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535  # the cost of resizing grows with a side's length, however thin the image is
MAX_ORDINARY_PIXELS = 2**24  # a larger image is scaled down as it is decoded
PIXEL_BYTES = 4  # as Pillow stores RGB
_MAX_JPEG_SCANS = 1000  # each is a pass over the whole image, and may take only a few bytes
_STRIP_PIXELS = 2**18
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_JPEG_SCAN_MARKER = b"\xff\xda"
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_PNG_ORIENTATION_KEYS = (b"IHDR", b"eXIf", b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
# What makes an image upright, for each EXIF orientation. Those from 5 on swap its sides.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# malloc maps blocks of over 32 MiB by themselves, and so gives them back. Smaller ones stay with each decoding thread.
Image.core.set_block_size(2**26)  # type: ignore[attr-defined]

Size = tuple[int, int]  # a width and a height


@dataclass(frozen=True, eq=False, repr=False)
class ImageData:
    """Holds an image. An ordinary one stays compressed while its request waits, and a large one is kept scaled down."""

    field: str  # its name in the request
    size: Size  # of the upright original
    content: bytes | Image.Image
    orientation: int = 1  # of the content
    digest: bytes = b""  # set by `load`

    def load(self, input_size: Size, resampling: Image.Resampling) -> "ImageData":
        """Checks that the image decodes, and returns it with its digest. The model will resize it to `input_size`."""
        is_large = _area(self.size) > MAX_ORDINARY_PIXELS
        if isinstance(self.content, bytes) and not is_large:
            # The encoder decodes it again, and must not be the first to find that it can never have the memory.
            with REQUEST_MEMORY.borrow(self.field, self.preprocessing_bytes(input_size)):
                self._decode((1, 1), Image.Resampling.NEAREST)
            return replace(self, digest=blake2b(self.content, digest_size=32).digest())
        size = input_size if is_large else self.size
        hold(self.field, PIXEL_BYTES * _area(size))
        with REQUEST_MEMORY.borrow(self.field, self._decoding_bytes(size)):
            pixels = self._decode(size, resampling)
        digest = blake2b(digest_size=32, person=struct.pack("2Q", *self.size))
        for _, strip in _strips(pixels):
            digest.update(strip.tobytes())
        return replace(self, content=pixels, orientation=1, digest=digest.digest())

    def open(self) -> Image.Image:
        """Returns the pixels of an image that has been loaded."""
        return self._decode(self.size, Image.Resampling.NEAREST) if isinstance(self.content, bytes) else self.content

    def preprocessing_bytes(self, input_size: Size) -> int:
        """Returns the most memory that it takes to open the image, resize it to `input_size` and cut it up."""
        width, height = self.size if isinstance(self.content, bytes) else self.content.size
        # Enlarging is left out, or a small image would wait in line with large ones. The model bounds it.
        resized = min(_area(input_size), width * height)
        resizing = PIXEL_BYTES * max((width + input_size[0]) * height + resized, 3 * resized)
        return max(resizing, self._decoding_bytes(self.size)) if isinstance(self.content, bytes) else resizing

    def _decoding_bytes(self, size: Size) -> int:
        """Returns the most memory that `_decode` takes, from the header alone."""
        width, height = _oriented(size, self.orientation)
        with _naming_errors(self.field):
            source = self._source((width, height))
            decoder = _decoder_bytes(source, self.content, self.size) if isinstance(self.content, bytes) else 0
        return PIXEL_BYTES * width * source.height + max(decoder, 2 * PIXEL_BYTES * width * height)

    def _source(self, size: Size) -> Image.Image:
        """Opens the content. A JPEG will be decoded at the smallest scale that covers `size`."""
        if not isinstance(self.content, bytes):
            return self.content
        source = _open(self.content)
        source.draft(None, size)
        return source

    def _decode(self, size: Size, resampling: Image.Resampling) -> Image.Image:
        """Converts and narrows the image a strip at a time, so that no call is long and no full-size copy is made."""
        width, height = _oriented(size, self.orientation)
        with _naming_errors(self.field):
            source = self._source((width, height))
            image = Image.new("RGB", (width, source.height), None)
            for top, strip in _strips(source):
                image.paste(_as_rgb(strip).resize((width, strip.height), resampling), (0, top))
        del source
        if image.height != height:
            image = image.resize((width, height), resampling)
        return image.transpose(_TRANSPOSES[self.orientation]) if self.orientation in _TRANSPOSES else image


def read_image(field: str, content: bytes | Image.Image) -> ImageData:
    """Returns an image with its size, and refuses one that is beyond the limits. No file's pixels are decoded."""
    with _naming_errors(field):
        png_metadata = None
        if isinstance(content, bytes) and content.startswith(_PNG_SIGNATURE):
            content, png_metadata = _split_png(content)
        image = _open(content) if isinstance(content, bytes) else content
        if _area(image.size) > MAX_PIXELS:
            raise Image.DecompressionBombError
        if max(image.size) > MAX_SIDE:
            raise InvalidInputError(field, f"has a side of over {MAX_SIDE} pixels", "send a smaller image")
        if not _area(image.size):
            raise ValueError("it is empty")
        is_jpeg = isinstance(image, JpegImageFile)
        if is_jpeg and isinstance(content, bytes) and content.count(_JPEG_SCAN_MARKER) > _MAX_JPEG_SCANS:
            raise InvalidInputError(field, f"has over {_MAX_JPEG_SCANS} scans", "save it again")
        orientation = _orientation(image, png_metadata)
    return ImageData(field, _oriented(image.size, orientation), content, orientation)


class _CancellableFile(io.BytesIO):
    """Ends the decoding between two reads if the request's client has left."""

    def read(self, size: int | None = -1, /) -> bytes:
        check_cancelled()
        return super().read(size)


def _open(content: bytes) -> Image.Image:
    return Image.open(_CancellableFile(content), formats=_FORMATS)


@contextmanager
def _naming_errors(field: str) -> Iterator[None]:
    try:
        yield
    except TokenmillError:
        raise
    except Image.DecompressionBombError:
        raise InvalidInputError(field, f"has over {MAX_PIXELS} pixels", "send a smaller image") from None
    except UnidentifiedImageError:
        raise InvalidInputError(field, "is no image that can be read", f"use one of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InvalidInputError(field, f"is a damaged image ({str(error)[:100]})", "save it again") from None


def _orientation(image: Image.Image, png_metadata: bytes | None) -> int:
    if isinstance(image, TiffImageFile):  # Pillow turns these itself
        return 1
    # PNG's own `getexif` would decode the pixels, since EXIF data may follow them.
    exif = Image.Image.getexif(_open(png_metadata)) if png_metadata else image.getexif()
    orientation = exif.get(ExifTags.Base.Orientation)
    return int(orientation) if orientation in _TRANSPOSES else 1


def _split_png(content: bytes) -> tuple[bytes, bytes]:
    """Returns a PNG without its text, which may inflate a thousandfold, and one with only its orientation's chunks."""
    view, without_text, metadata = memoryview(content), io.BytesIO(), {}
    kept_until, end, chunk_type = 0, len(_PNG_SIGNATURE), b""
    while (start := end) + 12 <= len(content) and chunk_type != b"IEND":
        check_cancelled()
        length, chunk_type = struct.unpack_from(">I4s", content, start)
        end, key = start + length + 12, chunk_type  # a chunk has its length, its type, its data and a checksum
        if chunk_type in _PNG_TEXT_CHUNKS:
            key = content[start + 8 : start + 88].partition(b"\0")[0]
            without_text.write(view[kept_until:start])
            kept_until = end
        if key in _PNG_ORIENTATION_KEYS and end <= len(content):
            metadata[key] = view[start:end]
    if kept_until:
        without_text.write(view[kept_until:])
    return without_text.getvalue() or content, b"".join([_PNG_SIGNATURE, *metadata.values(), b"\0\0\0\0IDAT"])


def _decoder_bytes(source: Image.Image, content: bytes, full_size: Size) -> int:
    """Returns the memory that Pillow takes to decode a file: the pixels, and its library's own buffers."""
    pixels = _area(source.size) * (1 if source.mode in ("1", "L", "P") else PIXEL_BYTES)
    if source.format in ("WEBP", "AVIF"):
        return 4 * PIXEL_BYTES * _area(source.size)
    if isinstance(source, TiffImageFile):  # one strip or tile, of up to 8 bytes a pixel
        tags, longest = source.tag_v2, max(source.size)
        tile = int(tags.get(TILEWIDTH, 0)) * int(tags.get(TILELENGTH, 0))
        strip = min(int(tags.get(ROWSPERSTRIP, longest)) * longest, _area(source.size))
        num_copies = 1 if tags.get(ExifTags.Base.Orientation, 1) == 1 else 2
        return num_copies * pixels + 8 * (tile or strip)
    if isinstance(source, JpegImageFile) and _has_several_scans(source, content):
        # Every coefficient is kept in 16 bits, whatever the scale.
        samples = [across * down for _, across, down, _ in source.layer]
        return pixels + 2 * _area(full_size) * sum(samples) // max(samples)
    return pixels


def _has_several_scans(source: JpegImageFile, content: bytes) -> bool:
    """Says whether a JPEG is progressive, or has a scan that lacks some of its channels."""
    # A scan's header gives its length, and then its number of channels.
    partial_scans = (_JPEG_SCAN_MARKER + bytes([0, 6 + 2 * count, count]) for count in range(1, source.layers))
    return "progressive" in source.info or any(header in content for header in partial_scans)


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Yields the image's rows a few at a time, each strip with the number of its first row."""
    num_rows = _STRIP_PIXELS // image.width
    for top in range(0, image.height, num_rows):
        check_cancelled()
        yield top, image.crop((0, top, image.width, min(top + num_rows, image.height)))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _oriented(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if orientation >= 5 else size


def _area(size: Size) -> int:
    return size[0] * size[1]
