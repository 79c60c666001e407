"""Prompts that ask a code model for the text between a prefix and a suffix."""

from tokenmill.errors import InvalidInputError
from tokenmill.text.tokenizer import Tokenizer

# A token that tells the style, and the prompt that models with it were trained on.
_LAYOUTS = {
    "<|fim_middle|>": "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",
    "<fim_middle>": "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",
    "<|code_middle|>": "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",
    "<｜fim▁hole｜>": "<｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>",
    "[SUFFIX]": "[SUFFIX]{suffix}[PREFIX]{prefix}",
}


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str) -> str:
    for marker, layout in _LAYOUTS.items():
        if tokenizer.has_token(marker):
            return layout.format(prefix=prefix, suffix=suffix)
    raise InvalidInputError("suffix", "needs a model with fill-in-the-middle tokens; leave it out, or use a code model")
