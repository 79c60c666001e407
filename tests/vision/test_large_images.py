"""What an image may cost: no pixels before they are needed, and no more memory than was borrowed."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps
from PIL.PngImagePlugin import PngInfo

from tests.support.serving import ThreadedServer, answer, refusal
from tests.support.vision import asking, data_url, noise, saved
from tokenmill import LLM, ContextLengthError, InvalidInputError, SamplingParams
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.vision import images
from tokenmill.vision.images import read_image
from tokenmill.workers import RequestCancelled

BICUBIC = Image.Resampling.BICUBIC
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=1)
MIB = 2**20
# Prints what loading a file and opening it for the encoder borrow at most, and how far the process's peak grows.
MEASURE = """
import pathlib, re, sys
from PIL import Image
from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.vision import images

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

Image.init()
images.MAX_ORDINARY_PIXELS, borrow, borrowed = int(sys.argv[2]), REQUEST_MEMORY.borrow, []
REQUEST_MEMORY.borrow = lambda field, size: borrowed.append(size) or borrow(field, size)
content, before = pathlib.Path(sys.argv[1]).read_bytes(), peak()
images.read_image("image", content).load((512, 512), Image.Resampling.BICUBIC).open().resize((512, 512))
print(max(borrowed), peak() - before)
"""


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.fixture
def forbid_decoding(monkeypatch):
    return lambda: monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))


@pytest.fixture(scope="module")
def server(vision_model):
    with LLM(vision_model("qwen3_vl"), max_model_len=200) as llm:
        server = ThreadedServer(llm)
        yield server
        server.close()


@pytest.mark.parametrize(
    ("mode", "format"),
    [("RGBA", "PNG"), ("P", "PNG"), ("RGB", "JPEG"), ("RGBA", "WEBP"), ("CMYK", "TIFF"), ("RGB", "AVIF"), ("P", "GIF")],
)
def test_an_ordinary_image_has_the_pixels_of_a_whole_decoding(monkeypatch, mode, format):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 200)
    original = noise(37, 23)
    original.putalpha(noise(37, 23, seed=1).convert("L"))
    for orientation in range(1, 9):
        content = saved(original.convert(mode), format, exif=turned(orientation))
        whole = ImageOps.exif_transpose(images._open(content)).convert("RGBA")
        expected = Image.alpha_composite(Image.new("RGBA", whole.size, "white"), whole).convert("RGB")
        for source in (content, images._open(content)):
            image = read_image("image", source).load((8, 8), BICUBIC)
            assert (image.size, image.open().tobytes()) == (expected.size, expected.tobytes())


def test_a_png_may_have_its_orientation_after_its_pixels(forbid_decoding):
    content, chunk = saved(noise(30, 10)), b"eXIf" + turned(6).tobytes()[6:]
    content = content[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + zlib.crc32(chunk).to_bytes(4) + content[-12:]
    assert ImageOps.exif_transpose(images._open(content)).size == (10, 30)
    forbid_decoding()
    assert read_image("image", content).size == (10, 30)


def test_a_png_keeps_none_of_its_text_but_its_orientation():
    text = PngInfo()
    for index in range(70):
        text.add_text(f"note {index}", " " * 1_000_000, zip=True)
    text.add_itxt("XML:com.adobe.xmp", '<a tiff:Orientation="6"/>', zip=True)
    image = read_image("image", saved(noise(30, 10), pnginfo=text))
    assert (image.size, image.content) == ((10, 30), saved(noise(30, 10)))


@pytest.mark.parametrize("kind", ["idefics3", "gemma3", "qwen3_vl"])
def test_a_large_png_gives_the_same_answer_from_fewer_pixels(vision_model, monkeypatch, kind):
    messages = asking("Hi", saved(noise(301, 203)))
    with LLM(vision_model(kind)) as llm:
        [expected] = llm.chat(messages, GREEDY)
        llm._model.engine.reset_prefix_cache()
        monkeypatch.setattr(images, "MAX_ORDINARY_PIXELS", 50_000)
        monkeypatch.setattr(images, "_STRIP_PIXELS", 5_000)
        [result], [prepared] = llm.chat(messages, GREEDY), llm._prepare_chats(messages, None, None, {})
    assert (result.prompt_token_ids, result.outputs) == (expected.prompt_token_ids, expected.outputs)
    assert result.num_cached_tokens == 0
    assert all(max(tile.image.content.size) <= 96 for tile in prepared.request.tiles.values())


def test_a_large_jpeg_is_upright_and_close_to_a_whole_decoding(monkeypatch):
    monkeypatch.setattr(images, "MAX_ORDINARY_PIXELS", 50_000)
    content = saved(noise(8, 6).resize((800, 600), BICUBIC), "JPEG", exif=turned(6))
    expected = ImageOps.exif_transpose(images._open(content)).resize((60, 80), BICUBIC)
    image = read_image("image", content).load((60, 80), BICUBIC)
    assert image.size == (600, 800)
    assert np.abs(np.asarray(image.open()).astype(int) - expected).mean() < 3


@pytest.mark.parametrize(
    ("mode", "format", "options", "is_large", "max_bytes_per_pixel"),
    [
        ("RGBA", "PNG", {"exif": turned(6)}, True, 5),
        ("RGBA", "PNG", {"exif": turned(6)}, False, 12),
        ("I;16", "PNG", {}, True, 5),
        ("P", "GIF", {"transparency": 0}, True, 2),
        ("RGB", "JPEG", {}, True, 1),
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}, True, 7),
        ("RGBA", "WEBP", {"lossless": True, "method": 0}, True, 17),
        ("RGBA", "TIFF", {"compression": "tiff_deflate", "strip_size": 2**30}, True, 13),
    ],
)
def test_decoding_takes_no_more_than_it_borrows(tmp_path, mode, format, options, is_large, max_bytes_per_pixel):
    Image.new(mode, (3000, 3000), 90).save(path := tmp_path / "image", format, **options)
    command = [sys.executable, "-c", MEASURE, path, str(MIB if is_large else 2**24)]
    borrowed, growth = map(int, subprocess.check_output(command).split())
    assert growth - 10 * MIB <= borrowed <= max_bytes_per_pixel * 3000**2  # but for a strip's copies, and code


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (saved(Image.new("1", (1, 65_536))), "has a side of over 65535 pixels"),
        (saved(Image.new("1", (65_536, 1))), "has a side of over 65535 pixels"),
        (saved(noise(8, 8), "JPEG", progressive=True) + b"\xff\xda" * 1000, "has over 1000 scans"),
        (saved(Image.new("RGB", (2000, 2000))), "of memory, and one request may have"),
    ],
    ids=range(4),
)
def test_an_image_beyond_a_limit_is_refused_before_it_is_decoded(server, monkeypatch, forbid_decoding, content, words):
    monkeypatch.setattr(REQUEST_MEMORY, "limit", 32 * MIB)
    forbid_decoding()
    error = refusal(server.chat(asking("Hi", data_url(content))))
    assert (error["param"], words in error["message"]) == ("messages[0].content[0].image", True)


def test_counting_and_refusing_a_prompt_need_no_pixels(server, forbid_decoding):
    url = data_url(saved(noise(64, 64)))
    length = answer(server.chat(asking("Hi", url), max_tokens=1))["usage"]["prompt_tokens"]
    forbid_decoding()
    assert answer(server.http.post("/tokenize", json={"messages": asking("Hi", url)}))["count"] == length
    for messages in (asking("Hi", *[url] * 4), asking("long " * 30, url)):
        with pytest.raises(ContextLengthError):
            server.llm.chat(messages)


def test_what_a_request_keeps_of_its_images_is_counted(server, monkeypatch):
    monkeypatch.setattr(images, "MAX_ORDINARY_PIXELS", 50_000)
    content = saved(noise(300, 300))
    with REQUEST_MEMORY.account() as account:
        server.llm._prepare_chats(asking("Hi", data_url(content)), None, None, {})
        assert account.num_bytes >= len(content) + 64 * 64 * 4


def test_decoding_stops_when_the_client_has_left(monkeypatch):
    image, strips = read_image("image", saved(noise(1024, 1024))), []
    with REQUEST_MEMORY.account() as account:

        def leave(strip):
            strips.append(strip)
            account.is_closed = True
            return strip

        monkeypatch.setattr(images, "_as_rgb", leave)
        with pytest.raises(RequestCancelled):
            image.load((8, 8), BICUBIC)
    assert len(strips) == 1


def test_a_damaged_large_image_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(images, "MAX_ORDINARY_PIXELS", 100)
    with pytest.raises(InvalidInputError, match="image is a damaged image"):
        read_image("image", saved(noise(40, 40))[:900]).load((8, 8), BICUBIC)
