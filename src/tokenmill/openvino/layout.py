"""Says how an image stands in a prompt that OpenVINO will tokenize and fill in by itself."""

import math
import secrets
from collections.abc import Callable
from functools import lru_cache

from PIL import Image

from tokenmill.checkpoint.config import Config
from tokenmill.errors import InvalidInputError
from tokenmill.openvino.messages import VlmPrompt
from tokenmill.openvino.request import OpenVinoRequest
from tokenmill.text.plain_data import well_formed
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.vision.images import MAX_ORDINARY_PIXELS, ImageData, Size
from tokenmill.vision.processors import Tile

_TAG = "<ov_genai_image_"
_PLACEHOLDER_KEYS = ("image_token_id", "image_token_index")
_OPENING_KEYS = ("boi_token_id", "boi_token_index", "vision_start_token_id")
_FIXED_SIZE_FAMILIES = ("gemma3", "gemma3n", "llava", "llava-qwen2")
# The line breaks that genai puts before and after an image. They may merge with the text's own into one token.
_MARGINS = dict.fromkeys(("gemma3", "gemma3n"), ("\n\n", "\n\n"))
_MARGINS |= dict.fromkeys(("llava", "llava_next", "llava_next_video", "llava-qwen2", "internvl_chat"), ("", "\n"))
_MARGINS |= dict.fromkeys(("minicpmv", "minicpmo", "phi3_v", "videochat_flash_qwen"), ("", "\n"))


class RuntimeLayout:
    """Treats an image as one tile. OpenVINO measures its length on a blank image, so no family's rule is needed."""

    is_written_by_template = False
    takes_all_pixels = True
    resampling = Image.Resampling.BICUBIC

    def __init__(self, config: Config, tokenizer: Tokenizer, count: Callable[[VlmPrompt], int]) -> None:
        self._tokenizer, self._count = tokenizer, count
        named = (token for key in _PLACEHOLDER_KEYS for token in config.token_ids(key) if tokenizer.decode([token]))
        if (token_id := next(named, max(tokenizer.special_ids, default=None))) is None:
            config.fail(f"{_PLACEHOLDER_KEYS[0]} names no token of the tokenizer; check that the files belong together")
        self.token_id = token_id
        self.marker = self.in_text = f"<image{secrets.token_hex(8)}>"
        placeholder = tokenizer.decode([token_id])
        openings = (tokenizer.decode([token]) for key in _OPENING_KEYS for token in config.token_ids(key))
        self.reserved = frozenset(filter(None, (_TAG, placeholder, *openings)))
        family = str(config.get("model_type"))
        self._text = placeholder.join(_MARGINS.get(family, ("", "")))
        self._has_fixed_size = family in _FIXED_SIZE_FAMILIES
        self._length = lru_cache(maxsize=4096)(self._measure)

    def lay_out(self, image: ImageData) -> tuple[str, list[Tile]]:
        size = (64, 64) if self._has_fixed_size else self.input_size(image.size)
        return self._text, [Tile(image, 0, 1, self._length(size))]

    def input_size(self, size: Size) -> Size:
        """Scales a large image down to the size of the largest ordinary one. OpenVINO resizes it from there."""
        scale = min(math.sqrt(MAX_ORDINARY_PIXELS / math.prod(size)), 1)
        return int(size[0] * scale), int(size[1] * scale)

    def check(self, request: OpenVinoRequest) -> None:
        """Raises unless the prompt survives the trip through text, which is all that a vision pipeline takes."""
        text = self._text_of(request)
        if request.prompt_text is None and self._encode(text) != request.prompt_token_ids:
            raise InvalidInputError(
                "prompt_token_ids", "are not what their text tokenizes to, and a vision IR takes only text", "send that"
            )
        if _TAG in text:
            raise InvalidInputError("prompt", f"has {_TAG}, which OpenVINO takes for an image", "remove it")

    def vlm_prompt(self, request: OpenVinoRequest) -> VlmPrompt:
        text = self._text_of(request)
        if not request.tiles:
            return VlmPrompt(text, [], adds_special_tokens=self._encode(text) != request.prompt_token_ids)
        length = len(request.prompt_token_ids) - sum(tile.length - 1 for tile in request.tiles.values())
        first, *rest = text.split(self._text)
        tagged = first + "".join(f"{_TAG}{index}>{after}" for index, after in enumerate(rest))
        return VlmPrompt(tagged, [tile.image for tile in request.tiles.values()], len(self._encode(text)) != length)

    def _text_of(self, request: OpenVinoRequest) -> str:
        given = request.prompt_text
        return self._tokenizer.decode(request.prompt_token_ids) if given is None else well_formed(given)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _measure(self, size: tuple[int, int]) -> int:
        margins = len(self._encode(self._text)) - 1
        return self._count(VlmPrompt(f"{_TAG}0>", [size])) - margins
