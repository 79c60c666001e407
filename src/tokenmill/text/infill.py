"""Builds fill-in-the-middle prompts, which ask a code model for the text between a prefix and a suffix."""

from collections.abc import Callable

from tokenmill.checkpoint.gguf.control_tokens import FIM_ENDINGS
from tokenmill.errors import InvalidInputError
from tokenmill.text.tokenizer import Tokenizer

# Each key is a token that identifies a family, and its value is the prompt that the family was trained on.
_LAYOUTS = {
    "<|fim_middle|>": "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",
    "<fim_middle>": "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",
    "<|code_middle|>": "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",
    "<｜fim▁hole｜>": "<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>",
    "[SUFFIX]": "[SUFFIX]{suffix}[PREFIX]{prefix}",
}
# A code model was trained to go on to padding, or to the next file or repository, once it has filled the gap.
_ENDINGS = (
    *(token for spellings in FIM_ENDINGS.values() for token in spellings),
    *("<|file_separator|>", "<file_sep>", "<repo_name>", "<|endoftext|>"),
)


def infill_ending_ids(tokenizer: Tokenizer) -> list[int]:
    """Returns the ids that end the answer to an infill prompt, besides the model's own end of sequence."""
    return [token for token in map(tokenizer.backend.token_to_id, _ENDINGS) if token is not None]


def can_infill(has_token: Callable[[str], bool]) -> bool:
    return any(map(has_token, _LAYOUTS))


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str) -> str:
    for marker, layout in _LAYOUTS.items():
        if tokenizer.backend.token_to_id(marker) is not None:
            return layout.format(prefix=prefix, suffix=suffix)
    fix = "leave it out, or use a code model"
    raise InvalidInputError("suffix", "needs a model with fill-in-the-middle tokens", fix)
